//! The controller itself, secrets and tokens.

use sandboxd_proto::controller::{
    controller_service_server::ControllerService, secret_service_server::SecretService,
    token_service_server::TokenService, *,
};
use tonic::{Request, Response};

use super::{Api, GrpcResult, split, unary};

#[tonic::async_trait]
impl ControllerService for Api {
    async fn status(&self, request: Request<StatusRequest>) -> GrpcResult<StatusResponse> {
        let (principal, _) = split(request);
        let mut response = self.service.status(&principal)?;
        response.url = self.url.clone();
        Ok(Response::new(response))
    }

    async fn stop(&self, request: Request<StopRequest>) -> GrpcResult<StopResponse> {
        let (principal, request) = split(request);
        unary(self.service.stop(&principal, request))
    }

    async fn prune(&self, request: Request<PruneRequest>) -> GrpcResult<PruneResponse> {
        let (principal, request) = split(request);
        unary(self.service.prune(&principal, request).await)
    }
}

#[tonic::async_trait]
impl SecretService for Api {
    async fn set_secret(
        &self,
        request: Request<SetSecretRequest>,
    ) -> GrpcResult<SetSecretResponse> {
        let (principal, request) = split(request);
        unary(self.service.set_secret(&principal, request))
    }

    async fn list_secrets(
        &self,
        request: Request<ListSecretsRequest>,
    ) -> GrpcResult<ListSecretsResponse> {
        let (principal, _) = split(request);
        unary(self.service.list_secrets(&principal))
    }

    async fn remove_secret(
        &self,
        request: Request<RemoveSecretRequest>,
    ) -> GrpcResult<RemoveSecretResponse> {
        let (principal, request) = split(request);
        unary(self.service.remove_secret(&principal, request))
    }
}

#[tonic::async_trait]
impl TokenService for Api {
    async fn create_token(
        &self,
        request: Request<CreateTokenRequest>,
    ) -> GrpcResult<CreateTokenResponse> {
        let (principal, request) = split(request);
        unary(self.service.create_token(&principal, request))
    }

    async fn list_tokens(
        &self,
        request: Request<ListTokensRequest>,
    ) -> GrpcResult<ListTokensResponse> {
        let (principal, _) = split(request);
        unary(self.service.list_tokens(&principal))
    }

    async fn revoke_token(
        &self,
        request: Request<RevokeTokenRequest>,
    ) -> GrpcResult<RevokeTokenResponse> {
        let (principal, request) = split(request);
        unary(self.service.revoke_token(&principal, request))
    }
}
