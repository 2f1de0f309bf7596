//! Watches the expiry of the token of a kubeconfig's `oidc` auth provider.
//!
//! The controller leaves refreshing to kubectl. kube could do it, but keeps the new refresh token only in memory, and with a
//! provider that rotates them that would end the user's own login.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use kube::Config;
use sandboxctl_host::time::now_ms;
use sandboxd_proto::{Reason, Result};
use serde_json::Value;

/// When the ID token expires, in milliseconds since the epoch. `None` for other credentials.
pub(crate) fn expiry_ms(config: &Config) -> Option<i64> {
    let provider = config.auth_info.auth_provider.as_ref()?;
    if provider.name != "oidc" {
        return None;
    }
    let payload = provider.config.get("id-token")?.split('.').nth(1)?;
    let claims = BASE64_URL_SAFE_NO_PAD
        .decode(payload.trim_end_matches('='))
        .ok()?;
    let claims: Value = serde_json::from_slice(&claims).ok()?;
    Some((claims["exp"].as_f64()? * 1000.0) as i64)
}

pub(crate) fn require_unexpired(config: &Config) -> Result<()> {
    if expiry_ms(config).is_none_or(|expiry| expiry > now_ms()) {
        return Ok(());
    }
    Err(Reason::Setup
        .because("the token of the kubeconfig's `oidc` auth provider has expired, and only kubectl refreshes it")
        .hint("run `kubectl get pods`, or change to a credential plugin such as kubelogin, which needs no such step"))
}
