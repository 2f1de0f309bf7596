//! The backend that a build is for: where its base images come from, and where its result goes.
//!
//! Every build runs in the controller's own store. An engine's builder would give each `RUN` a network that no profile
//! has granted.

use futures_util::StreamExt;
use sandboxctl_config::{BUILT_IMAGE_PREFIX, BackendName, Profile, parse_choice};
use sandboxctl_host::{principal::Role, progress::ProgressReporter};
use sandboxctl_images::{Image, ImageRequest, Images, SCRATCH};
use sandboxctl_sandbox::backend::{HostEnv, ImageBuilder};
use sandboxd_proto::{
    Detail, Reason, Result,
    controller::{BuildOptions, build_response::Event},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{response, runner::SandboxRunner};

/// The start of the name under which the store keeps its copy of an engine's image. The rest is the engine's ID.
const ENGINE_COPY_PREFIX: &str = "sandboxctl.invalid/base:";

/// An operator's image may hold shared credentials, so its name is not one that `builds` lets an orchestrator use.
const OPERATOR_BUILD_PREFIX: &str = "sandboxctl.invalid/built-by-operator:";

pub(super) struct BuildTarget<'a> {
    runner: &'a SandboxRunner,
    options: &'a BuildOptions,
    host_env: HostEnv,
    progress: ProgressReporter,
    /// `None` if the image is for the `local` backend.
    engine: Option<Box<dyn ImageBuilder>>,
}

impl<'a> BuildTarget<'a> {
    pub(super) async fn new(
        runner: &'a SandboxRunner,
        options: &'a BuildOptions,
        profile: &Profile,
    ) -> Result<Self> {
        let sandboxes = &runner.controller.sandboxes;
        let backends = &sandboxes.host().backends;
        let host_env = sandboxes.host_env_for(&runner.principal, options.host_env.clone());
        let progress = runner
            .responder
            .progress_reporter(|progress| response(Event::Progress(progress)));
        let backend = match options.backend.as_deref() {
            None => BackendName::Local,
            Some("auto") => {
                let mut settings = profile.sandbox.clone().unwrap_or_default();
                settings.lacks_engine = !backends.has_engine(&host_env);
                settings.backend_for_images()
            }
            Some(name) => parse_choice("backend", name)?,
        };
        if backend == BackendName::Docker && !options.tag.is_empty() {
            // All teams share the engine's names.
            runner
                .principal
                .require_host_owner("choose a tag in the engine")?;
        }
        let engine = match backend {
            BackendName::Local => None,
            BackendName::Docker => Some(backends.image_builder(&host_env, progress.clone()).await?),
            BackendName::Kubernetes => {
                return Err(Reason::Setup
                    .because("the kubernetes backend takes only prebuilt images")
                    .hint("push the image to a registry that the cluster can pull from, and name it instead of a Dockerfile").detail(Detail::PrebuiltOnly));
            }
        };
        Ok(Self {
            runner,
            options,
            host_env,
            progress,
            engine,
        })
    }

    /// Finds an image where a sandbox on the backend would find it, and makes sure that the store has it.
    pub(super) async fn find_base(&self, name: &str) -> Result<Image> {
        let name = match &self.engine {
            Some(engine) if name != SCRATCH => return self.copy_from(engine.as_ref(), name).await,
            _ => name,
        };
        let request = ImageRequest {
            name,
            pull: self.options.pull,
            principal: &self.runner.principal,
            host_env: &self.host_env,
            progress: &self.progress,
        };
        self.images().find_or_pull(&request).await
    }

    /// Names the finished image, and gives it to the backend. Returns the name.
    pub(super) async fn publish(&self, image: &Image) -> Result<String> {
        let has_own_tag = !self.options.tag.is_empty();
        let name = if has_own_tag {
            self.options.tag.clone()
        } else if self.runner.principal.role == Role::Operator {
            name_from_id(OPERATOR_BUILD_PREFIX, &image.id)
        } else {
            name_from_id(BUILT_IMAGE_PREFIX, &image.id)
        };
        self.images().tag(self.team(), &name, image)?;
        let Some(engine) = &self.engine else {
            return Ok(name);
        };
        // A name that comes from the ID always stands for the same files.
        if has_own_tag || !engine.has(&name).await? {
            let (sender, chunks) = mpsc::channel(1);
            let loading = engine.load(ReceiverStream::new(chunks).boxed());
            tokio::try_join!(loading, self.images().export(self.team(), &name, sender))?;
        }
        Ok(name)
    }

    async fn copy_from(&self, engine: &dyn ImageBuilder, name: &str) -> Result<Image> {
        let id = engine
            .base_id(name, self.options.pull, &self.runner.principal)
            .await?;
        let copy = name_from_id(ENGINE_COPY_PREFIX, &id);
        if let Some(image) = self.images().find_stored(self.team(), &copy)? {
            return Ok(image);
        }
        self.progress
            .announce(&format!("Copying {name} from the engine"));
        let archive = engine.save(&id).await?;
        self.images()
            .import(self.team(), Some(&copy), archive)
            .await?;
        self.images()
            .find_stored(self.team(), &copy)?
            .ok_or_else(|| {
                Reason::Unavailable
                    .because(format!("the copy of {name} was removed during the build"))
                    .hint("try again")
            })
    }

    fn images(&self) -> &Images {
        self.runner.controller.sandboxes.images()
    }

    fn team(&self) -> &str {
        self.runner.principal.own_team()
    }
}

fn name_from_id(prefix: &str, id: &str) -> String {
    format!("{prefix}{}", id.trim_start_matches("sha256:"))
}
