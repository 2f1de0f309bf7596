//! Connections from the host to a sandbox's ports.

use futures_util::{Stream, StreamExt, stream::BoxStream};
use sandboxctl_host::principal::Principal;
use sandboxd_proto::{
    Result,
    controller::{ForwardRequest, ForwardResponse},
    daemon::carry_request::Step,
    pipe::{self, Pipe},
};
use serde_json::json;

use super::{Operation, Service, relay::with_stall_timeout};

impl Service {
    /// Carries one connection. `first` names the sandbox and the port, and `rest` has the client's bytes.
    pub async fn forward(
        &self,
        principal: &Principal,
        first: ForwardRequest,
        rest: impl Stream<Item = Result<ForwardRequest>> + Send + 'static,
    ) -> Result<BoxStream<'static, ForwardResponse>> {
        let controller = self.authorize(principal, Operation::Forward)?;
        let sandbox = controller.use_sandbox(principal, &first.sandbox)?;
        let port = first.port;
        let entry = sandbox.recorder.command(
            principal,
            "forward",
            &format!("port {port}"),
            &json!({"port": port}),
        )?;
        let store = controller.store.clone();
        let connect = async {
            let daemon = sandbox.daemon().await?;
            with_stall_timeout(daemon.open_tunnel(Step::Port(port), None)).await?
        };
        let server = match connect.await {
            Ok(server) => server,
            Err(failure) => {
                store.conclude(entry, Err(&failure));
                return Err(failure);
            }
        };
        store.save(&entry)?;

        let (sender, outgoing) = pipe::outgoing();
        let incoming = rest.map(|request| Some(request.ok()?.data));
        tokio::spawn(async move {
            let _in_use = sandbox;
            let client = Pipe::for_server(sender, incoming);
            let outcome = match pipe::join(client, server).await {
                Ok((bytes_in, bytes_out)) => format!("{bytes_in} bytes in, {bytes_out} out"),
                Err(error) => format!("ended: {}", error.kind()),
            };
            store.conclude(entry, Ok(&outcome));
        });
        Ok(outgoing.map(|data| ForwardResponse { data }).boxed())
    }
}
