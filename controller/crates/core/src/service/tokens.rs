//! Creating, listing and revoking bearer tokens.

use sandboxctl_host::principal::Principal;
use sandboxd_proto::{Result, controller::*};

use super::{Operation, Service};

impl Service {
    pub fn create_token(
        &self,
        principal: &Principal,
        request: CreateTokenRequest,
    ) -> Result<CreateTokenResponse> {
        let controller = self.authorize(principal, Operation::CreateToken)?;
        let sandbox = match &request.sandbox {
            Some(name) => Some(controller.sandboxes.find(principal, name)?),
            None => None,
        };
        controller
            .tokens
            .create(principal, request, sandbox.as_deref())
    }

    pub fn list_tokens(&self, principal: &Principal) -> Result<ListTokensResponse> {
        let controller = self.authorize(principal, Operation::ListTokens)?;
        Ok(ListTokensResponse {
            tokens: controller.tokens.list(principal),
        })
    }

    pub fn revoke_token(
        &self,
        principal: &Principal,
        request: RevokeTokenRequest,
    ) -> Result<RevokeTokenResponse> {
        let controller = self.authorize(principal, Operation::RevokeToken)?;
        controller.tokens.revoke(principal, &request.token)?;
        Ok(RevokeTokenResponse {})
    }
}
