//! Blocking `Read` and `Write` on the ends of async channels.

use std::io::{self, Read, Write};

use bytes::{Buf, Bytes};
use tokio::sync::mpsc;

/// The input of a [`Reader`]. A channel that closes without `End` was interrupted.
pub enum Piece {
    Data(Bytes),
    End,
}

/// Reads the pieces of a channel. It reports the end of the stream only after [`Piece::End`].
pub struct Reader {
    pieces: mpsc::Receiver<Piece>,
    current: Bytes,
    ended: bool,
}

pub fn reader() -> (mpsc::Sender<Piece>, Reader) {
    let (sender, pieces) = mpsc::channel(4);
    (
        sender,
        Reader {
            pieces,
            current: Bytes::new(),
            ended: false,
        },
    )
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() && !self.ended {
            match self.pieces.blocking_recv() {
                Some(Piece::Data(data)) => self.current = data,
                Some(Piece::End) => self.ended = true,
                None => {
                    return Err(io::Error::new(
                        io::ErrorKind::UnexpectedEof,
                        "the transfer was cut short",
                    ));
                }
            }
        }
        let length = buffer.len().min(self.current.len());
        self.current.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

/// Hands what is written to `send` in chunks. `send` returns false once nobody listens. Flush it at the end.
pub struct Writer<F> {
    send: F,
    chunk: Vec<u8>,
    chunk_size: usize,
}

impl<F: FnMut(Bytes) -> bool> Writer<F> {
    pub fn new(chunk_size: usize, send: F) -> Self {
        Self {
            send,
            chunk: Vec::new(),
            chunk_size,
        }
    }
}

impl<F: FnMut(Bytes) -> bool> Write for Writer<F> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let length = data.len().min(self.chunk_size - self.chunk.len());
        self.chunk.extend_from_slice(&data[..length]);
        if self.chunk.len() == self.chunk_size {
            self.flush()?;
            self.chunk.reserve(self.chunk_size);
        }
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.chunk.is_empty() || (self.send)(std::mem::take(&mut self.chunk).into()) {
            return Ok(());
        }
        Err(io::ErrorKind::BrokenPipe.into())
    }
}
