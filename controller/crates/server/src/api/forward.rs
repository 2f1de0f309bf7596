//! Connections from the host to a sandbox's ports.

use futures_util::{StreamExt, stream::BoxStream};
use sandboxd_proto::{
    controller::{forward_service_server::ForwardService, *},
    daemon::carry_request::Step,
    pipe::{self, Pipe},
};
use serde_json::json;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, open, transfer::unstalled};

#[tonic::async_trait]
impl ForwardService for Api {
    type ForwardStream = BoxStream<'static, Result<ForwardResponse, Status>>;

    async fn forward(
        &self,
        request: Request<Streaming<ForwardRequest>>,
    ) -> Result<Response<Self::ForwardStream>, Status> {
        let (store, (principal, mut requests)) = (self.controller.store.clone(), open(request));
        let ForwardRequest { sandbox, port, .. } = requests.message().await?.unwrap_or_default();
        let sandbox = self.using(&principal, &sandbox)?;
        let entry = sandbox.recorder.command(
            &principal,
            "forward",
            &format!("port {port}"),
            &json!({"port": port}),
        )?;
        let server =
            match async { unstalled(sandbox.daemon().await?.carry(Step::Port(port), None)).await? }
                .await
            {
                Ok(server) => server,
                Err(failure) => {
                    store.conclude(entry, Err(&failure));
                    return Err(failure.into());
                }
            };
        store.save(&entry)?;
        let (sender, outgoing) = pipe::outgoing();
        tokio::spawn(async move {
            let _in_use = sandbox;
            let carried = pipe::join(
                Pipe::of_server(sender, requests.map(|request| Some(request.ok()?.data))),
                server,
            )
            .await;
            store.conclude(
                entry,
                Ok(&carried.map_or_else(
                    |error| format!("ended: {}", error.kind()),
                    |(to, from)| format!("{to} bytes in, {from} out"),
                )),
            );
        });
        Ok(Response::new(
            outgoing.map(|data| Ok(ForwardResponse { data })).boxed(),
        ))
    }
}
