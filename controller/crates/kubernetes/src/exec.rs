//! The standard input and output of a program in a pod, as one stream.

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::AttachParams};
use sandboxd_proto::{Failure, Reason, Result, transport::CHUNK};
use tokio::{
    io::{self, BufReader, DuplexStream},
    time,
};
use tokio_util::sync::CancellationToken;

use super::cluster::{ANSWER, Cluster, refusal, silence};

impl Cluster {
    /// The token is cancelled once the stream has ended, whichever side ended it.
    pub(super) async fn exec(
        &self,
        (pod, container): (&str, &str),
        argv: &[&str],
    ) -> Result<(DuplexStream, CancellationToken)> {
        let (pods, size) = (
            Api::<Pod>::namespaced(self.streams.clone(), &self.address.namespace),
            4 * CHUNK,
        );
        let options = AttachParams::default()
            .container(container)
            .stdin(true)
            .stderr(false);
        let options = options.max_stdin_buf_size(size).max_stdout_buf_size(size);
        let started = time::timeout(ANSWER, pods.exec(pod, argv.iter().copied(), &options)).await;
        let mut process = started
            .map_err(|_| silence(&self.address.server))?
            .map_err(|error| {
                let failure = refusal(&format!("open an exec stream to the pod {pod}"), &error);
                match error {
                    kube::Error::Api(status) if status.code == 403 => {
                        failure.hint("grant `get` and `create` on pods/exec")
                    }
                    // Its container may be about to start.
                    kube::Error::Api(status) if status.code != 401 => Failure {
                        reason: Reason::Unavailable,
                        ..failure
                    }
                    .hint("try again"),
                    _ => failure,
                }
            })?;
        let (Some(mut input), Some(output)) = (process.stdin(), process.stdout()) else {
            return Err(Reason::Internal.because("the exec stream has no input or no output"));
        };
        let ((ours, theirs), ended) = (io::duplex(size), CancellationToken::new());
        let guard = ended.clone().drop_guard();
        // To drop kube's own halves would not end the stream.
        tokio::spawn(async move {
            let ((from_us, mut to_us), _held) = (io::split(theirs), (process, guard));
            let (mut from_us, mut output) = (
                BufReader::with_capacity(CHUNK, from_us),
                BufReader::with_capacity(CHUNK, output),
            );
            tokio::select! { _ = io::copy_buf(&mut from_us, &mut input) => {}, _ = io::copy_buf(&mut output, &mut to_us) => {} }
        });
        Ok((ours, ended))
    }
}
