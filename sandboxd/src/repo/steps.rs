//! Lets blocking code read a transfer's steps. The data of each part is read through [`Read`].

use std::io::{self, Read, Write};

use bytes::{Buf, Bytes};
use sandboxd_proto::{Reason, Result, daemon::receive_request::Step};
use tokio::sync::mpsc;

pub(super) struct StepReader {
    queue: mpsc::Receiver<Step>,
    /// The step that ended the last part.
    peeked: Option<Step>,
    data: Bytes,
}

impl StepReader {
    pub(super) fn new(queue: mpsc::Receiver<Step>) -> Self {
        Self {
            queue,
            peeked: None,
            data: Bytes::new(),
        }
    }

    pub(super) fn next(&mut self) -> Result<Step> {
        self.peeked
            .take()
            .or_else(|| self.queue.blocking_recv())
            .ok_or_else(|| Reason::Unavailable.because("the transfer was cut short"))
    }

    /// Writes the rest of the current part in the pieces that it came in.
    pub(super) fn copy_to(&mut self, to: &mut impl Write) -> io::Result<()> {
        while self.fill()? {
            to.write_all(&std::mem::take(&mut self.data))?;
        }
        Ok(())
    }

    /// Returns false at the end of the part.
    fn fill(&mut self) -> io::Result<bool> {
        while self.data.is_empty() && self.peeked.is_none() {
            match self
                .queue
                .blocking_recv()
                .ok_or_else(|| io::Error::new(io::ErrorKind::UnexpectedEof, "it was cut short"))?
            {
                Step::Data(data) => self.data = data,
                other => self.peeked = Some(other),
            }
        }
        Ok(!self.data.is_empty())
    }
}

impl Read for StepReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill()?;
        let length = buffer.len().min(self.data.len());
        self.data.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}
