//! The `[images]` table: how the controller pulls and unpacks the images of `local` sandboxes.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use serde::Deserialize;

use super::{HostPattern, NetworkSettings, SecretName, ServiceUrl, Size};

const DEFAULT_MAX_LAYER_BYTES: u64 = 64 << 30;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageStoreSettings {
    /// For each registry, the mirrors to try before it.
    pub mirrors: BTreeMap<String, Vec<ServiceUrl>>,
    /// The private addresses that a team's pull may reach.
    pub allow_private: Vec<HostPattern>,
    max_layer_size: Option<Size>,
    hosts: BTreeMap<String, IpAddr>,
    upstream_proxy: Option<ServiceUrl>,
    upstream_proxy_auth: Option<SecretName>,
    no_proxy: Vec<HostPattern>,
    ca_file: Option<PathBuf>,
}

impl ImageStoreSettings {
    pub fn max_layer_bytes(&self) -> u64 {
        self.max_layer_size
            .map_or(DEFAULT_MAX_LAYER_BYTES, |size| size.0)
    }

    /// How to reach registries. As in Docker, this machine is never reached through the proxy.
    pub fn network(&self) -> NetworkSettings {
        let mut no_proxy = self.no_proxy.clone();
        no_proxy.extend(
            ["localhost", "127.0.0.1", "[::1]"]
                .iter()
                .flat_map(|host| host.parse()),
        );
        NetworkSettings {
            hosts: self.hosts.clone(),
            upstream_proxy: self.upstream_proxy.clone(),
            upstream_proxy_auth: self.upstream_proxy_auth.clone(),
            no_proxy,
            ca_file: self.ca_file.clone(),
            ..Default::default()
        }
    }
}
