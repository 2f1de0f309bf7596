//! A TCP connection on the two directions of a gRPC stream. Empty data ends a direction, and a stream that stops without
//! it was cut.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::mpsc,
};
use tokio_stream::{Stream, StreamExt};
use tokio_util::sync::PollSender;

const BUFFER: usize = 128 * 1024;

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
pub fn outgoing() -> (mpsc::Sender<Bytes>, impl Stream<Item = Bytes> + Send + 'static) {
    let (sender, receiver) = mpsc::channel(2);
    (sender, tokio_stream::wrappers::ReceiverStream::new(receiver))
}

impl Pipe {
    /// The server's end. `incoming` gives `None` for a message that is not data.
    pub fn of_server(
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
    pub fn of_client(
        outgoing: mpsc::Sender<Bytes>,
        incoming: impl Stream<Item = Option<Bytes>> + Send + 'static,
    ) -> Self {
        let mut pipe = Self::of_server(outgoing, incoming);
        pipe.is_client = true;
        pipe
    }

    fn poll_send(&mut self, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<()>> {
        let sent = ready!(self.outgoing.poll_reserve(context))
            .and_then(|()| self.outgoing.send_item(Bytes::copy_from_slice(data)));
        Poll::Ready(sent.map_err(|_| io::ErrorKind::BrokenPipe.into()))
    }
}

/// Carries bytes both ways until both have ended. Returns how many went from the first, and how many to it.
pub async fn join(
    mut one: impl AsyncRead + AsyncWrite + Unpin,
    mut other: impl AsyncRead + AsyncWrite + Unpin,
) -> io::Result<(u64, u64)> {
    tokio::io::copy_bidirectional_with_sizes(&mut one, &mut other, BUFFER, BUFFER).await
}

impl AsyncRead for Pipe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() && !self.has_read_all {
            self.unread =
                ready!(self.incoming.as_mut().poll_next(context)).flatten().ok_or(io::ErrorKind::ConnectionReset)?;
            self.has_read_all = self.unread.is_empty();
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let data = &data[..data.len().min(BUFFER)];
        if data.is_empty() { Poll::Ready(Ok(0)) } else { self.poll_send(context, data).map_ok(|()| data.len()) }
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
    /// A client that drops its replies resets the whole stream, and so loses what it sent last.
    fn drop(&mut self) {
        if let (true, Ok(runtime)) = (self.is_client && self.has_written_all, tokio::runtime::Handle::try_current()) {
            let mut incoming = std::mem::replace(&mut self.incoming, Box::pin(tokio_stream::empty()));
            runtime.spawn(async move { while incoming.next().await.flatten().is_some() {} });
        }
    }
}
