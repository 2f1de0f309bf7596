//! The backends that a program was built with.

use std::sync::Arc;

use sandboxctl_config::BackendName;
use sandboxctl_host::progress::ProgressReporter;
use sandboxd_proto::{Reason, Result};

use super::{
    Backend, BackendFactory, BackendSpec, HostEnv, ImageBuilder,
    attached::AttachedFactory,
    missing::{MissingBackend, not_built_in},
    no_machine::NoMachine,
};
use crate::EmbeddedDaemon;

/// The registry of backends, with the daemon that they start.
///
/// Clones share the factories and their connections, so make a new registry for each controller.
#[derive(Clone)]
pub struct Backends {
    factories: Vec<Arc<dyn BackendFactory>>,
    daemon: EmbeddedDaemon,
}

impl Backends {
    /// A registry with only the `attached` backend, which starts nothing.
    pub fn new(daemon: EmbeddedDaemon) -> Self {
        Self {
            factories: vec![Arc::new(AttachedFactory)],
            daemon,
        }
    }

    pub fn register(&mut self, factory: impl BackendFactory + 'static) {
        self.factories.push(Arc::new(factory));
    }

    pub fn daemon(&self) -> EmbeddedDaemon {
        self.daemon
    }

    /// The factories in the order of their registration.
    pub fn factories(&self) -> &[Arc<dyn BackendFactory>] {
        &self.factories
    }

    /// Fails if the program was built without this backend.
    pub(crate) fn factory(&self, name: &str) -> Result<&dyn BackendFactory> {
        match self.factories.iter().find(|factory| factory.name() == name) {
            Some(factory) => Ok(factory.as_ref()),
            None => Err(not_built_in(name)),
        }
    }

    /// Loads a stored sandbox's backend. If that is not built in, the sandbox is still listed, and each use of it fails.
    pub(crate) fn load(&self, spec: &BackendSpec) -> Result<Arc<dyn Backend>> {
        let Some(name) = spec.factory_name() else {
            return Ok(Arc::new(NoMachine));
        };
        match self.factory(name) {
            Ok(factory) => factory.load(spec),
            Err(failure) => Ok(Arc::new(MissingBackend(failure))),
        }
    }

    /// The variables of this process that some backend needs.
    pub fn host_env(&self) -> HostEnv {
        let mut env = HostEnv::new();
        for factory in &self.factories {
            factory.collect_host_env(&mut env);
        }
        env
    }

    /// Fills in the controller's own variables for those that a caller did not send.
    pub(crate) fn complete_host_env(&self, caller: HostEnv) -> HostEnv {
        if self
            .factories
            .iter()
            .any(|factory| factory.is_host_env_complete(&caller))
        {
            return caller;
        }
        let mut env = self.host_env();
        env.extend(caller);
        env
    }

    /// Whether a caller with these variables has the container engine that runs images by default.
    pub fn has_engine(&self, env: &HostEnv) -> bool {
        self.factory(BackendName::ENGINE.as_str())
            .is_ok_and(|factory| factory.is_installed(env))
    }

    /// The builder of the first backend that has one. Each line of a build goes to `progress`.
    pub async fn image_builder(
        &self,
        env: &HostEnv,
        progress: ProgressReporter,
    ) -> Result<Box<dyn ImageBuilder>> {
        for factory in &self.factories {
            if let Some(builder) = factory.image_builder(self.daemon, env, &progress).await {
                return builder;
            }
        }
        Err(Reason::Setup
            .because("this build of sandboxctl has no backend that builds images")
            .hint("use a build with the default cargo features"))
    }

    pub(crate) async fn close(&self) {
        for factory in &self.factories {
            factory.close().await;
        }
    }
}
