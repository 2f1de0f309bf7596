//! Where the cells of Code Mode run.

use std::{any::Any, ffi::OsString, io, process::Stdio};

use tokio::io::{AsyncRead, AsyncWrite};

/// Runs cells somewhere other than in the sandbox. A model writes them, so choose a place that is as well isolated.
#[tonic::async_trait]
pub trait CodeModeHost: Send + Sync + 'static {
    /// Starts the engine for one cell: `sandboxd cell`, or another program with the same line protocol.
    async fn start(&self) -> io::Result<CellProcess>;
}

/// The standard streams of an engine.
pub struct CellProcess {
    #[doc(hidden)]
    pub input: Box<dyn AsyncWrite + Send + Unpin>,
    #[doc(hidden)]
    pub output: Box<dyn AsyncRead + Send + Unpin>,
    #[doc(hidden)]
    pub guard: Box<dyn Any + Send>,
}

impl CellProcess {
    /// `guard` is dropped when the cell is over, and should end the engine then.
    pub fn new(
        input: impl AsyncWrite + Send + Unpin + 'static,
        output: impl AsyncRead + Send + Unpin + 'static,
        guard: impl Any + Send,
    ) -> Self {
        Self {
            input: Box::new(input),
            output: Box::new(output),
            guard: Box::new(guard),
        }
    }
}

/// Starts each engine with a command, such as `docker run --rm -i --network none IMAGE sandboxd cell`.
pub struct CommandHost(Vec<OsString>);

impl CommandHost {
    /// `words` are a program and its arguments.
    pub fn new(words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self(words.into_iter().map(Into::into).collect())
    }
}

#[tonic::async_trait]
impl CodeModeHost for CommandHost {
    async fn start(&self) -> io::Result<CellProcess> {
        let Some((program, arguments)) = self.0.split_first() else {
            return Err(io::Error::other("the command is empty"));
        };
        let mut command = tokio::process::Command::new(program);
        let mut child = command
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let input = child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(CellProcess::new(input, output, child))
    }
}
