//! Tunnels a TCP connection through a bidirectional gRPC stream. An empty message closes one direction. A stream that
//! ends without one was interrupted.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::TcpStream,
    sync::mpsc,
};
use tokio_stream::{Stream, StreamExt};
use tokio_util::sync::{CancellationToken, PollSender};

const BUFFER_SIZE: usize = 128 * 1024;
/// How long one direction may be silent once the other has ended.
const HALF_OPEN_TIMEOUT: Duration = Duration::from_secs(600);

type Incoming = Pin<Box<dyn Stream<Item = Option<Bytes>> + Send>>;

pub struct Pipe {
    incoming: Incoming,
    unread: Bytes,
    outgoing: PollSender<Bytes>,
    has_read_all: bool,
    has_written_all: bool,
    is_client: bool,
}

/// The sending half of a pipe that is yet to be joined, and the stream of what will be written to it.
pub fn outgoing() -> (
    mpsc::Sender<Bytes>,
    impl Stream<Item = Bytes> + Send + 'static,
) {
    let (sender, receiver) = mpsc::channel(2);
    (
        sender,
        tokio_stream::wrappers::ReceiverStream::new(receiver),
    )
}

impl Pipe {
    /// Like [`join`], and resets `stream` if the connection was cut.
    pub async fn join(self, mut stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        if join(self, &mut stream).await.is_err() {
            let _ = stream.set_zero_linger();
        }
    }

    /// The server's end. `incoming` gives `None` for a message that is not data.
    pub fn for_server(
        outgoing: mpsc::Sender<Bytes>,
        incoming: impl Stream<Item = Option<Bytes>> + Send + 'static,
    ) -> Self {
        Self {
            incoming: Box::pin(incoming),
            unread: Bytes::new(),
            outgoing: PollSender::new(outgoing),
            has_read_all: false,
            has_written_all: false,
            is_client: false,
        }
    }

    /// The client's end. It keeps `incoming` until the server has taken the last byte.
    pub fn for_client(
        outgoing: mpsc::Sender<Bytes>,
        incoming: impl Stream<Item = Option<Bytes>> + Send + 'static,
    ) -> Self {
        let mut pipe = Self::for_server(outgoing, incoming);
        pipe.is_client = true;
        pipe
    }

    fn poll_send(&mut self, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<()>> {
        let sent = ready!(self.outgoing.poll_reserve(context))
            .and_then(|()| self.outgoing.send_item(Bytes::copy_from_slice(data)));
        Poll::Ready(sent.map_err(|_| io::ErrorKind::BrokenPipe.into()))
    }
}

/// Copies bytes both ways until both directions have closed. Returns the bytes read from `one`, and written to it.
///
/// After a failure, reset a socket rather than close it, or a cut transfer looks whole.
pub async fn join(
    one: impl AsyncRead + AsyncWrite,
    other: impl AsyncRead + AsyncWrite,
) -> io::Result<(u64, u64)> {
    let (from_one, to_one) = tokio::io::split(one);
    let (from_other, to_other) = tokio::io::split(other);
    let half_closed = CancellationToken::new();
    tokio::try_join!(
        copy(from_one, to_other, &half_closed),
        copy(from_other, to_one, &half_closed)
    )
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    half_closed: &CancellationToken,
) -> io::Result<u64> {
    let mut buffer = Vec::with_capacity(BUFFER_SIZE);
    let mut total = 0;
    let _signal_on_return = half_closed.drop_guard_ref();
    loop {
        buffer.clear();
        let half_open_timeout = async {
            half_closed.cancelled().await;
            tokio::time::sleep(HALF_OPEN_TIMEOUT).await
        };
        let length = tokio::select! {
            biased;
            length = from.read_buf(&mut buffer) => length?,
            () = half_open_timeout => return Err(io::ErrorKind::TimedOut.into()),
        };
        let written = if length == 0 {
            to.shutdown().await
        } else {
            to.write_all(&buffer).await
        };
        match written {
            Ok(()) if length == 0 => return Ok(total),
            Ok(()) => total += length as u64,
            // A peer that has closed may have sent data that the other direction has yet to read, so this is no
            // failure.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::BrokenPipe | io::ErrorKind::NotConnected
                ) =>
            {
                return Ok(total);
            }
            Err(error) => return Err(error),
        }
    }
}

impl AsyncRead for Pipe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() && !self.has_read_all {
            self.unread = ready!(self.incoming.as_mut().poll_next(context))
                .flatten()
                .ok_or(io::ErrorKind::ConnectionReset)?;
            self.has_read_all = self.unread.is_empty();
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let data = &data[..data.len().min(BUFFER_SIZE)];
        if data.is_empty() {
            Poll::Ready(Ok(0))
        } else {
            self.poll_send(context, data).map_ok(|()| data.len())
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.has_written_all {
            ready!(self.poll_send(context, &[]))?;
            self.has_written_all = true;
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Pipe {
    /// Drains the replies in the background. Dropping them would reset the stream, and lose what the client sent last.
    fn drop(&mut self) {
        if self.is_client
            && self.has_written_all
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let mut incoming =
                std::mem::replace(&mut self.incoming, Box::pin(tokio_stream::empty()));
            runtime.spawn(async move { while incoming.next().await.flatten().is_some() {} });
        }
    }
}
