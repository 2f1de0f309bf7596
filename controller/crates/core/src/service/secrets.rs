//! A team's secrets. No operation returns a value.

use sandboxctl_host::principal::Principal;
use sandboxd_proto::{Result, controller::*};
use serde_json::json;

use super::{Operation, Service};
use crate::controller::Change;

impl Service {
    pub fn set_secret(
        &self,
        principal: &Principal,
        request: SetSecretRequest,
    ) -> Result<SetSecretResponse> {
        let controller = self.authorize(principal, Operation::SetSecret)?;
        let secrets = controller.vault.for_team(principal.own_team())?;
        secrets.set(&request.name, request.value.into())?;
        controller.record_change(principal, change("secret_set", principal, &request.name));
        Ok(SetSecretResponse {})
    }

    pub fn list_secrets(&self, principal: &Principal) -> Result<ListSecretsResponse> {
        let controller = self.authorize(principal, Operation::ListSecrets)?;
        let stored = controller.vault.for_team(principal.own_team())?.list()?;
        let secrets = stored
            .into_iter()
            .map(|(name, set_ms)| StoredSecret { name, set_ms })
            .collect();
        Ok(ListSecretsResponse { secrets })
    }

    pub fn remove_secret(
        &self,
        principal: &Principal,
        request: RemoveSecretRequest,
    ) -> Result<RemoveSecretResponse> {
        let controller = self.authorize(principal, Operation::RemoveSecret)?;
        let secrets = controller.vault.for_team(principal.own_team())?;
        secrets.remove(&request.name)?;
        controller.record_change(principal, change("secret_rm", principal, &request.name));
        Ok(RemoveSecretResponse {})
    }
}

fn change<'a>(command: &'static str, principal: &'a Principal, name: &'a str) -> Change<'a> {
    Change {
        command,
        team: Some(principal.own_team()),
        summary: name,
        arguments: json!({"name": name}),
    }
}
