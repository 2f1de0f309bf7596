//! The operator's secrets.

use sandboxd_proto::controller::{secret_service_server::SecretService, *};
use tonic::{Request, Response, Status};

use super::Api;

#[tonic::async_trait]
impl SecretService for Api {
    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Result<Response<SetSecretResponse>, Status> {
        let SetSecretRequest { name, value } = request.into_inner();
        self.0.secrets.set(&name, value.into())?;
        Ok(Response::new(SetSecretResponse {}))
    }

    async fn list_secrets(&self, _: Request<ListSecretsRequest>) -> Result<Response<ListSecretsResponse>, Status> {
        let secrets = self.0.secrets.list()?.into_iter().map(|(name, set_ms)| StoredSecret { name, set_ms }).collect();
        Ok(Response::new(ListSecretsResponse { secrets }))
    }

    async fn remove_secret(
        &self,
        request: Request<RemoveSecretRequest>,
    ) -> Result<Response<RemoveSecretResponse>, Status> {
        self.0.secrets.remove(&request.get_ref().name)?;
        Ok(Response::new(RemoveSecretResponse {}))
    }
}
