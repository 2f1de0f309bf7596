//! Serves HTTP/1 and HTTP/2 on one connection.
//!
//! Nothing here is generic, so that hyper's code is compiled once, and not for each kind of stream.

use std::{convert::Infallible, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join},
};
use http::{Request, Response};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::{conn::auto, graceful::GracefulShutdown},
};
use sandboxd_proto::transport::{self, ByteStream};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;

/// How long a connection that is to be closed has to send its last responses.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(200);
/// A client that has vanished must not keep its calls and ephemeral sandboxes.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
const MAX_STREAMS: u32 = 10_000;

pub type Handler = Box<dyn Fn(Request<Incoming>) -> BoxFuture<'static, Response<Body>> + Send>;

/// Serves until the peer goes away or `closing` is cancelled. A remote peer is pinged, to notice if it vanishes.
pub fn serve(
    stream: Box<dyn ByteStream>,
    is_remote: bool,
    handler: Handler,
    closing: CancellationToken,
) -> BoxFuture<'static, ()> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(is_remote.then_some(KEEP_ALIVE))
        .keep_alive_timeout(KEEP_ALIVE)
        .initial_stream_window_size(transport::STREAM_WINDOW)
        .initial_connection_window_size(transport::CONNECTION_WINDOW)
        .max_frame_size(transport::MAX_FRAME)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(4096);
    let service = service_fn(move |request| handler(request).map(Ok::<_, Infallible>));
    let connection = builder.serve_connection(TokioIo::new(stream), service);
    let graceful = GracefulShutdown::new();
    // A connection's error is ignored: however it ends, the client's next step is the same.
    let mut serving = graceful.watch(connection.into_owned()).map(drop).boxed();
    Box::pin(async move {
        if closing.run_until_cancelled(&mut serving).await.is_none() {
            let shutdown = join(graceful.shutdown(), serving);
            let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, shutdown).await;
        }
    })
}
