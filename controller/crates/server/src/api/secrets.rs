//! A team's secrets.

use sandboxd_proto::controller::{secret_service_server::SecretService, *};
use tonic::{Request, Response, Status};

use super::{Api, open};

#[tonic::async_trait]
impl SecretService for Api {
    async fn set_secret(
        &self,
        request: Request<SetSecretRequest>,
    ) -> Result<Response<SetSecretResponse>, Status> {
        let (principal, SetSecretRequest { name, value }) = open(request);
        self.controller
            .vault
            .of(principal.own_team())?
            .set(&name, value.into())?;
        Ok(Response::new(SetSecretResponse {}))
    }

    async fn list_secrets(
        &self,
        request: Request<ListSecretsRequest>,
    ) -> Result<Response<ListSecretsResponse>, Status> {
        let (principal, _) = open(request);
        let secrets = self
            .controller
            .vault
            .of(principal.own_team())?
            .list()?
            .into_iter()
            .map(|(name, set_ms)| StoredSecret { name, set_ms })
            .collect();
        Ok(Response::new(ListSecretsResponse { secrets }))
    }

    async fn remove_secret(
        &self,
        request: Request<RemoveSecretRequest>,
    ) -> Result<Response<RemoveSecretResponse>, Status> {
        let (principal, RemoveSecretRequest { name }) = open(request);
        self.controller
            .vault
            .of(principal.own_team())?
            .remove(&name)?;
        Ok(Response::new(RemoveSecretResponse {}))
    }
}
