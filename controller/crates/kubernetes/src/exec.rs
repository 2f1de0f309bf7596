//! The standard input and output of a program in a pod, as one stream.

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::AttachParams};
use sandboxd_proto::{Failure, Reason, Result, transport::CHUNK};
use tokio::{
    io::{self, BufReader, DuplexStream},
    time,
};
use tokio_util::sync::CancellationToken;

use crate::{
    cluster::{API_TIMEOUT, Cluster},
    errors::{api_error, timeout_error},
};

const BUFFER_SIZE: usize = 4 * CHUNK;

pub(crate) struct ExecStream {
    pub stream: DuplexStream,
    /// Cancelled once the stream has ended, whichever side ended it.
    pub closed: CancellationToken,
}

impl Cluster {
    pub(crate) async fn exec(
        &self,
        pod: &str,
        container: &str,
        argv: &[&str],
    ) -> Result<ExecStream> {
        let pods = Api::<Pod>::namespaced(self.exec_client.clone(), &self.address.namespace);
        let options = AttachParams::default()
            .container(container)
            .stdin(true)
            .stderr(false)
            .max_stdin_buf_size(BUFFER_SIZE)
            .max_stdout_buf_size(BUFFER_SIZE);
        let mut process =
            time::timeout(API_TIMEOUT, pods.exec(pod, argv.iter().copied(), &options))
                .await
                .map_err(|_| timeout_error(&self.address.server))?
                .map_err(|error| exec_error(pod, &error))?;
        let (Some(mut stdin), Some(stdout)) = (process.stdin(), process.stdout()) else {
            return Err(Reason::Internal.because("the exec stream has no input or no output"));
        };
        let (stream, task_end) = io::duplex(BUFFER_SIZE);
        let closed = CancellationToken::new();
        let close_guard = closed.clone().drop_guard();
        // Dropping kube's own halves would not end the stream. So a task copies between them, and then drops the process.
        tokio::spawn(async move {
            let (from_caller, mut to_caller) = io::split(task_end);
            let _close_guard = close_guard;
            let _process = process;
            let mut from_caller = BufReader::with_capacity(CHUNK, from_caller);
            let mut stdout = BufReader::with_capacity(CHUNK, stdout);
            tokio::select! {
                _ = io::copy_buf(&mut from_caller, &mut stdin) => {}
                _ = io::copy_buf(&mut stdout, &mut to_caller) => {}
            }
        });
        Ok(ExecStream { stream, closed })
    }
}

fn exec_error(pod: &str, error: &kube::Error) -> Failure {
    let mut failure = api_error(&format!("open an exec stream to the pod {pod}"), error);
    let kube::Error::Api(status) = error else {
        return failure;
    };
    match status.code {
        401 => failure,
        403 => failure.hint("grant `get` and `create` on pods/exec"),
        // The container may be about to start.
        _ => {
            failure.reason = Reason::Unavailable;
            failure.hint("try again")
        }
    }
}
