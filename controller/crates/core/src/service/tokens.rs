//! Creating, listing and revoking bearer tokens.

use sandboxctl_host::principal::Principal;
use sandboxd_proto::{Result, controller::*};
use serde_json::json;

use super::{Operation, Service};
use crate::controller::Change;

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
        let (token, secret) = controller
            .tokens
            .create(principal, request, sandbox.as_deref())?;
        controller.record_change(principal, change("token_create", &token));
        Ok(CreateTokenResponse {
            token: Some(token),
            secret,
        })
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
        let token = controller.tokens.revoke(principal, &request.token)?;
        controller.record_change(principal, change("token_revoke", &token));
        // A revoked token must stay revoked after a power cut.
        controller.store.sync()?;
        Ok(RevokeTokenResponse {})
    }
}

fn change<'a>(command: &'static str, token: &'a Token) -> Change<'a> {
    Change {
        command,
        team: token.team.as_deref(),
        summary: &token.name,
        arguments: json!({
            "id": token.id,
            "name": token.name,
            "role": token.role,
            "sandbox": token.sandbox,
            "expires_ms": token.expires_ms,
        }),
    }
}
