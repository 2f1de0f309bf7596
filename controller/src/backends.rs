//! The backends and the daemon that this program is built with.

use sandboxctl_sandbox::{Backends, EmbeddedDaemon};

/// The build script builds the daemon.
static DAEMON: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sandboxd"));

/// A new registry of the backends. `doctor` checks them in this order.
pub fn backends() -> Backends {
    let mut backends = Backends::new(EmbeddedDaemon {
        bytes: DAEMON,
        hash: env!("SANDBOXD_HASH"),
    });
    backends.register(sandboxctl_local::LocalFactory);
    #[cfg(feature = "docker")]
    backends.register(sandboxctl_docker::DockerFactory::default());
    #[cfg(feature = "kubernetes")]
    backends.register(sandboxctl_kubernetes::KubernetesFactory::default());
    backends
}
