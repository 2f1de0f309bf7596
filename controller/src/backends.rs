//! The backends that this program is built with.

use sandboxctl_sandbox::{Backends, EmbeddedDaemon};

/// A new registry of the backends. `doctor` checks them in this order.
pub fn backends() -> Backends {
    let mut backends = Backends::new(EmbeddedDaemon::BUILT_IN);
    backends.register(sandboxctl_local::LocalFactory);
    #[cfg(feature = "docker")]
    backends.register(sandboxctl_docker::DockerFactory::default());
    #[cfg(feature = "kubernetes")]
    backends.register(sandboxctl_kubernetes::KubernetesFactory::default());
    backends
}
