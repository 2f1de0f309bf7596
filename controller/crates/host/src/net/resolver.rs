//! Resolves host names, and keeps only the addresses that a [`Guard`] allows.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    sync::Arc,
};

use futures_util::future::BoxFuture;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use sandboxctl_config::{HostPattern, NetworkSettings};
use sandboxd_proto::{Reason, Result};
use tokio::sync::Semaphore;

use super::{Guard, HOST_LOOPBACK_NAME, errors::unreachable, guard::parse_ip};

const MAX_CONCURRENT_LOOKUPS: usize = 16;

/// Returns the addresses of a host name. A function, so that a test can replace DNS.
pub(super) type Lookup =
    Arc<dyn Fn(String) -> BoxFuture<'static, io::Result<Vec<IpAddr>>> + Send + Sync>;

/// A lookup that tries the profile's `network.hosts`, and then the system's resolver.
pub(super) fn system_lookup(settings: &NetworkSettings) -> Lookup {
    let loopback = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let mut static_hosts = BTreeMap::from([(HOST_LOOPBACK_NAME.to_owned(), loopback)]);
    for (name, address) in &settings.hosts {
        if let Some(name) = HostPattern::normalize(name) {
            static_hosts.insert(name, vec![*address]);
        }
    }
    let slots = Arc::new(Semaphore::new(MAX_CONCURRENT_LOOKUPS));
    Arc::new(move |name| match static_hosts.get(&name) {
        Some(addresses) => Box::pin(std::future::ready(Ok(addresses.clone()))),
        None => Box::pin(resolve_with_system(name, slots.clone())),
    })
}

async fn resolve_with_system(name: String, slots: Arc<Semaphore>) -> io::Result<Vec<IpAddr>> {
    let slot = slots.acquire_owned().await;
    let lookup = tokio::task::spawn_blocking(move || {
        // A lookup cannot be cancelled, so its thread holds the slot even if the caller gives up.
        let _slot = slot;
        (name, 0).to_socket_addrs()
    });
    let addresses = lookup.await??;
    Ok(addresses.map(|address| address.ip()).collect())
}

/// Resolves names for connections to one port.
#[derive(Clone)]
pub(super) struct GuardedResolver {
    pub lookup: Lookup,
    pub guard: Guard,
    pub port: u16,
}

impl GuardedResolver {
    /// Returns the addresses of `host` that the guard allows. Fails if there are none.
    pub(super) async fn allowed_addresses(&self, host: &str) -> Result<Vec<IpAddr>> {
        let addresses = match parse_ip(host) {
            Some(address) => vec![address],
            None => (self.lookup)(host.to_owned())
                .await
                .map_err(|error| unreachable(host, &error))?,
        };
        let mut allowed = Vec::new();
        let mut refusal = None;
        for address in addresses {
            match self.guard.check_address(host, address, self.port) {
                Ok(()) => allowed.push(address),
                Err(failure) => refusal = Some(failure),
            }
        }
        if !allowed.is_empty() {
            return Ok(allowed);
        }
        match refusal {
            Some(failure) => Err(failure),
            None => Err(Reason::Unavailable.because(format!("{host} has no address"))),
        }
    }
}

impl Resolve for GuardedResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let resolver = self.clone();
        Box::pin(async move {
            let host = name.as_str().trim_end_matches('.');
            let allowed = resolver.allowed_addresses(host).await?;
            // The client replaces port 0 with the port of its target, which may be a proxy.
            let addresses: Addrs = Box::new(allowed.into_iter().map(|ip| SocketAddr::new(ip, 0)));
            Ok(addresses)
        })
    }
}
