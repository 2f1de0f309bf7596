//! gRPC over one byte stream that the caller already has, whichever side dialled.

use std::{
    future::Future,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use hyper::{
    body::Incoming, client::conn::http2 as client, server::conn::http2 as server,
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};
use tonic::{Status, body::Body, codegen::Service, service::Routes};

use crate::{Reason, Result, address::Address};

/// The size of the pieces that streams of bytes are sent in.
pub const CHUNK: usize = 64 * 1024;

/// The largest request that a server takes: the largest arguments of a tool, with room to spare.
pub const MAX_REQUEST: usize = 20 << 20;

/// How much of one stream may be in flight, and so how much memory a reader that stops can pin.
pub const STREAM_WINDOW: u32 = 1 << 20;
/// Far above the stream window, so that stalled streams never hold up the others.
pub const CONNECTION_WINDOW: u32 = 1 << 30;
pub const MAX_FRAME: u32 = 256 * 1024;
const MAX_HEADERS: u32 = 64 * 1024;

/// The response header in which the controller sends a warning for the user, whatever the call.
pub const WARNING_HEADER: &str = "sandboxctl-warning";

/// A connection of any kind.
pub trait ByteStream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> ByteStream for T {}

type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Serves `routes` until the peer goes away.
pub async fn serve(stream: impl ByteStream, routes: Routes) {
    serve_guarded(stream, routes, |_| true).await
}

/// Like [`serve`], but rejects each request for which `authorize` returns false, before its body is read.
pub async fn serve_guarded(
    stream: impl ByteStream,
    routes: Routes,
    authorize: impl Fn(&http::request::Parts) -> bool + Send + 'static,
) {
    serve_boxed(Box::new(stream), routes, Box::new(authorize)).await
}

/// This is not generic, so that the daemon holds one copy of hyper's server, and not one for each kind of stream.
async fn serve_boxed(
    stream: Box<dyn ByteStream>,
    routes: Routes,
    authorize: Box<dyn Fn(&http::request::Parts) -> bool + Send>,
) {
    let service = service_fn(move |request: http::Request<Incoming>| {
        let (parts, body) = request.into_parts();
        let response = if authorize(&parts) {
            Some(routes.clone().call(http::Request::from_parts(parts, body)))
        } else {
            None
        };
        async {
            if let Some(response) = response {
                return response.await;
            }
            let failure = Reason::Unauthorized
                .because("the token is missing or wrong")
                .hint("send it as `authorization: Bearer TOKEN`");
            Ok(Status::from(failure).into_http())
        }
    });
    // However the connection ends, the caller's next step is the same.
    let _ = server::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
        .max_concurrent_streams(None)
        .max_pending_accept_reset_streams(4096)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

/// The client's end of a connection. Any generated client takes a clone of it. It never reconnects.
#[derive(Clone)]
pub struct Channel {
    sender: client::SendRequest<Body>,
    /// Sent with every request.
    headers: Arc<Vec<(http::HeaderName, http::HeaderValue)>>,
    on_warning: fn(&str),
}

impl Channel {
    pub async fn open(stream: impl ByteStream) -> Result<Self> {
        Self::open_boxed(Box::new(stream)).await
    }

    /// The stream and the future are boxed, so that hyper's client is compiled once, here, and not in each crate that calls this.
    fn open_boxed(stream: Box<dyn ByteStream>) -> BoxFuture<Result<Self>> {
        Box::pin(Self::handshake(stream))
    }

    async fn handshake(stream: Box<dyn ByteStream>) -> Result<Self> {
        let (sender, connection) = client::Builder::new(TokioExecutor::new())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME)
            .max_header_list_size(MAX_HEADERS)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| {
                Reason::Unavailable.because(format!("cannot open a connection: {error}"))
            })?;
        tokio::spawn(connection);
        Ok(Self {
            sender,
            headers: Arc::default(),
            on_warning: |_| {},
        })
    }

    /// Connects to `address`. Without `resolve_names`, the host must be an IP address, since a static binary cannot
    /// resolve names.
    pub async fn dial(address: &Address, resolve_names: bool) -> Result<Self> {
        let connect_error = |error: std::io::Error| {
            Reason::Unavailable
                .because(crate::Failure::io(format_args!("reach {address}"), error).message)
        };
        match address {
            Address::Unix(path) => {
                Self::open(UnixStream::connect(path).await.map_err(connect_error)?).await
            }
            Address::Tcp(host) if resolve_names || host.parse::<std::net::SocketAddr>().is_ok() => {
                let stream = TcpStream::connect(host).await.map_err(connect_error)?;
                stream.set_nodelay(true).map_err(connect_error)?;
                Self::open(stream).await
            }
            Address::Tcp(_) => Err(Reason::InvalidInput
                .because("the daemon does not resolve host names")
                .hint("give an address, as in 127.0.0.1:7070")),
        }
    }

    /// Sends `token` with every request.
    pub fn with_token(self, token: &str) -> Result<Self> {
        self.with_header("authorization", &format!("Bearer {token}"))
    }

    pub fn with_header(mut self, name: &'static str, value: &str) -> Result<Self> {
        let mut value = http::HeaderValue::try_from(value).map_err(|_| {
            Reason::InvalidInput.because(format!("the {name} header holds a control character"))
        })?;
        value.set_sensitive(true);
        Arc::make_mut(&mut self.headers).push((http::HeaderName::from_static(name), value));
        Ok(self)
    }

    /// Calls `on_warning` with the [`WARNING_HEADER`] of each response that has one.
    #[must_use]
    pub fn with_warning_handler(self, on_warning: fn(&str)) -> Self {
        Self { on_warning, ..self }
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }
}

impl Service<http::Request<Body>> for Channel {
    type Response = http::Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.sender.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        let mut uri = std::mem::take(request.uri_mut()).into_parts();
        uri.scheme = Some(http::uri::Scheme::HTTP);
        uri.authority = Some(http::uri::Authority::from_static("localhost"));
        *request.uri_mut() = http::Uri::from_parts(uri).unwrap_or_default();
        request.headers_mut().extend(self.headers.iter().cloned());
        let response = self.sender.send_request(request);
        let on_warning = self.on_warning;
        Box::pin(async move {
            let response = response.await?;
            if let Some(warning) = response.headers().get(WARNING_HEADER) {
                on_warning(&String::from_utf8_lossy(warning.as_bytes()));
            }
            Ok(response)
        })
    }
}
