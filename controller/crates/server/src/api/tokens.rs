//! The tokens that TCP clients bring.

use sandboxd_proto::controller::{token_service_server::TokenService, *};
use tonic::{Request, Response, Status};

use super::{Api, open};

#[tonic::async_trait]
impl TokenService for Api {
    async fn create_token(
        &self,
        request: Request<CreateTokenRequest>,
    ) -> Result<Response<CreateTokenResponse>, Status> {
        let (principal, request) = open(request);
        let sandbox = request
            .sandbox
            .as_ref()
            .map(|name| self.controller.sandboxes.find(&principal, name))
            .transpose()?;
        let (token, secret) =
            self.controller
                .tokens
                .create(&principal, request, sandbox.as_deref())?;
        Ok(Response::new(CreateTokenResponse {
            token: Some(token),
            secret,
        }))
    }

    async fn list_tokens(
        &self,
        request: Request<ListTokensRequest>,
    ) -> Result<Response<ListTokensResponse>, Status> {
        Ok(Response::new(ListTokensResponse {
            tokens: self.controller.tokens.list(&open(request).0),
        }))
    }

    async fn revoke_token(
        &self,
        request: Request<RevokeTokenRequest>,
    ) -> Result<Response<RevokeTokenResponse>, Status> {
        let (principal, RevokeTokenRequest { token }) = open(request);
        self.controller.tokens.revoke(&principal, &token)?;
        Ok(Response::new(RevokeTokenResponse {}))
    }
}
