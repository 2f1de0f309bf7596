//! Carries a TCP connection, whether a program has made it directly or through the proxy's CONNECT.

use std::sync::Arc;

use sandboxctl_config::HostPattern;
use sandboxd_proto::{
    Reason, Result,
    daemon::{AnswerRequest, TcpTarget},
    pipe,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::OwnedSemaphorePermit,
};

use super::{
    Endpoint, Gateway,
    admit::{Admission, Server},
    link::Link,
};

impl Gateway {
    /// Serves a connection that a program has made without the proxy. The daemon completes it only once the server has.
    pub(super) async fn serve_tcp(self: &Arc<Self>, link: &Link, id: u64, target: TcpTarget) {
        let refusal = AnswerRequest {
            id,
            ..Default::default()
        };
        let host = HostPattern::normalize(&target.host);
        let (Some(host), Ok(port @ 1..)) = (host, u16::try_from(target.port)) else {
            return link.answer(refusal).await;
        };
        let endpoint = Endpoint { host, port };
        let Some(connected) = link
            .unless_replaced(self.admit_and_connect(&endpoint))
            .await
        else {
            return;
        };
        match connected {
            Ok((mut admission, slot, server)) => match link.take_connection(id, slot).await {
                Some(client) => Box::pin(self.relay(client, server, admission)).await,
                None => admission.record.end_ok("the program had given up"),
            },
            Err(failure) => {
                self.note_refusal(failure, Some(endpoint));
                link.answer(refusal).await;
            }
        }
    }

    async fn admit_and_connect(
        self: &Arc<Self>,
        endpoint: &Endpoint,
    ) -> Result<(Admission, OwnedSemaphorePermit, Server)> {
        let mut admission = self.admit(endpoint, &endpoint.to_string()).await?;
        let slot = self.connection_slot().await?;
        // The wait for a slot can be long.
        if !admission.grant.follow(&self.settings()) {
            let failure = Reason::Denied.because(format!("{endpoint} is no longer allowed"));
            return admission.record.end_on_error(Err(failure));
        }
        let server = Box::pin(self.connect(endpoint, &mut admission)).await?;
        Ok((admission, slot, server))
    }

    /// Copies bytes between `client` and `server`, until they close or the settings no longer allow the connection.
    pub(super) async fn relay(
        &self,
        client: impl AsyncRead + AsyncWrite,
        mut server: Server,
        mut admission: Admission,
    ) {
        let mut settings = self.settings.subscribe();
        let join = async {
            match &mut server {
                Server::Outside(stream) => pipe::join(client, stream).await,
                Server::Peer(pipe, _in_use) => pipe::join(client, pipe).await,
            }
        };
        let joined = tokio::select! {
            biased;
            _ = settings.wait_for(|current| !admission.grant.follow(current)) => None,
            joined = join => Some(joined),
        };
        let outcome = match joined {
            Some(Ok((sent, received))) => {
                return admission
                    .record
                    .end_ok(&format!("{sent} bytes out, {received} in"));
            }
            Some(Err(error)) => format!("ended: {}", error.kind()),
            None => "closed: no longer allowed".to_owned(),
        };
        admission.record.end_ok(&outcome);
        // A zero linger resets the connection, so that the server can tell a cut from a clean end. A pipe does that itself.
        if let Server::Outside(stream) = server {
            let _ = stream.set_zero_linger();
        }
    }
}
