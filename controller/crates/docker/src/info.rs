//! Reads what an engine reports about itself, including the fields that only Podman has.

use std::path::Path;

use bollard::{BollardRequest, Docker, errors::Error, models::SystemInfo};
use futures_util::TryStreamExt;
use serde_json::Value;

/// This file exists where SELinux is enabled, and holds 0 if it is permissive.
pub(crate) const SELINUX_ENFORCE: &str = "/sys/fs/selinux/enforce";

pub(crate) struct Report {
    pub info: SystemInfo,
    pub is_podman: bool,
}

pub(crate) async fn fetch(client: &Docker, is_on_this_machine: bool) -> Result<Report, Error> {
    let raw = fetch_raw(client).await?;
    let is_podman = raw["BuildahVersion"].is_string();
    let is_rootless = raw["Rootless"] == true;
    let mut info: SystemInfo = serde_json::from_value(raw)?;
    // Podman 4.3 lists neither of these options.
    let options = info.security_options.get_or_insert_default();
    if is_rootless {
        options.push("name=rootless".into());
    }
    if is_podman && is_on_this_machine && Path::new(SELINUX_ENFORCE).exists() {
        options.push("name=selinux".into());
    }
    Ok(Report { info, is_podman })
}

/// bollard's `info` drops unknown fields, and it has no call for an arbitrary path. So this redirects a call that returns its
/// body unparsed.
async fn fetch_raw(client: &Docker) -> Result<Value, Error> {
    let client = client.clone().with_request_modifier(redirect_to_info);
    let chunks: Vec<_> = client.export_container("info").try_collect().await?;
    Ok(serde_json::from_slice(&chunks.concat())?)
}

fn redirect_to_info(mut request: BollardRequest) -> BollardRequest {
    let uri = request.uri().to_string();
    if let Ok(redirected) = uri.replace("/containers/info/export", "/info").parse() {
        *request.uri_mut() = redirected;
    }
    request
}
