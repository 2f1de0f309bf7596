//! Building an image from a Dockerfile.

mod runner;
mod target;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt};
use sandboxctl_build::{Builder, Dockerfile, Plan, Runner};
use sandboxctl_config::{self as config, Profile, Size};
use sandboxctl_host::principal::{Principal, Role};
use sandboxctl_images::{Image, ImageName, SCRATCH};
use sandboxctl_layers::{Layers, Owners, Stack};
use sandboxctl_sandbox::{backend::require_architecture, check_may_build};
use sandboxd_proto::{
    Detail, Failure, Reason, Result,
    controller::{
        BuildOptions, BuildRequest, BuildResponse, build_request::Step, build_response::Event,
    },
    daemon::layer_job::Work,
};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use self::{runner::SandboxRunner, target::BuildTarget};
use super::{Operation, ResponseStream, Service, stream::spawn_stream};
use crate::controller::Change;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2 * 3600);

impl Service {
    /// `first` has the options, and `rest` has the context.
    pub fn build(
        &self,
        principal: &Principal,
        first: BuildRequest,
        rest: impl Stream<Item = Result<BuildRequest>> + Unpin + Send + 'static,
    ) -> Result<ResponseStream<BuildResponse>> {
        let controller = self.authorize(principal, Operation::Build)?.clone();
        let Some(Step::Options(options)) = first.step else {
            return Err(Reason::InvalidInput.because("a build starts with its options"));
        };
        let profile = config::load(
            &controller.home.config,
            options.profile.as_deref().unwrap_or("default"),
        )?;
        check_may_build(principal, &options, &profile)?;
        let principal = principal.clone();
        let timeout = match options.timeout_ms {
            0 => DEFAULT_TIMEOUT,
            timeout_ms => Duration::from_millis(timeout_ms),
        };
        Ok(spawn_stream(|responder| async move {
            let runner = SandboxRunner::new(
                controller.clone(),
                principal,
                &options,
                &profile,
                responder.clone(),
            )?;
            let built = tokio::select! {
                built = responder.until_closed(build(&runner, &options, &profile, rest)) => built,
                () = tokio::time::sleep(timeout) => Err(Reason::TimedOut
                    .because(format!("the build took longer than {} s", timeout.as_secs()))
                    .hint("raise --timeout; the finished steps are cached")),
                () = controller.stopping.cancelled() => Err(Reason::Unavailable
                    .because("the controller is stopping")
                    .hint("try again; the finished steps are cached")),
            };
            runner.wait_for_cleanup().await;
            responder.send(built?).await
        }))
    }
}

fn response(event: Event) -> BuildResponse {
    BuildResponse {
        event: Some(event),
        ..Default::default()
    }
}

/// Returns the last response.
async fn build(
    runner: &SandboxRunner,
    options: &BuildOptions,
    profile: &Profile,
    context: impl Stream<Item = Result<BuildRequest>> + Unpin,
) -> Result<BuildResponse> {
    let host = runner.controller.sandboxes.host();
    let team = runner.principal.own_team();
    if !options.tag.is_empty() {
        ImageName::parse_tag(&options.tag)?;
    }
    let target = BuildTarget::new(runner, options, profile).await?;
    let file = Dockerfile::parse(
        &options.dockerfile,
        options.target.as_deref(),
        options.arguments.clone(),
        host.binary.architecture,
    )
    .map_err(blame_dockerfile)?;
    for name in file.unused_arguments() {
        runner
            .log(format!(
                "warning: no ARG declares the build argument {name}"
            ))
            .await?;
    }
    let owners = host.layers.image_owners().await?;
    host.layers.require_overlays(&owners, false).await?;
    let bases = find_images(runner, &target, &file, profile).await?;
    let plan = Plan::new(file, bases).map_err(blame_dockerfile)?;
    let max_context_bytes = match &profile.sandbox {
        Some(settings) if runner.principal.role < Role::Operator => settings.disk,
        _ => None,
    };
    let context = receive_context(&host.layers, &owners, context, max_context_bytes).await?;

    let builder = Builder {
        layers: &host.layers,
        images: &host.images,
        owners: &owners,
        team,
        no_cache: options.no_cache,
        context: &context,
        runner,
    };
    let (config, layers) = builder.build(&plan).await.map_err(blame_dockerfile)?;
    let image = host.images.add(config, layers)?;
    let name = target.publish(&image).await?;
    // The values of arguments stay out of the history.
    let argument_names: Vec<_> = options.arguments.keys().collect();
    let change = Change {
        command: "image_build",
        team: Some(team),
        summary: &name,
        arguments: json!({"tag": name, "id": image.id, "target": options.target, "arguments": argument_names}),
    };
    runner.controller.record_change(&runner.principal, change);
    Ok(BuildResponse {
        event: Some(Event::Image(image.id)),
        name,
    })
}

async fn find_images(
    runner: &SandboxRunner,
    target: &BuildTarget<'_>,
    file: &Dockerfile,
    profile: &Profile,
) -> Result<BTreeMap<String, Image>> {
    let architecture = runner.controller.sandboxes.host().binary.architecture;
    let mut images = BTreeMap::new();
    for name in file.images() {
        if name != SCRATCH && !profile.lists_image(name) {
            let action = format!("build on {name}, which the profile's `images` does not list");
            runner.principal.require_role(Role::Operator, &action)?;
        }
        let image = target
            .find_base(name)
            .await
            .map_err(|failure| match failure.reason {
                Reason::InvalidInput => blame_dockerfile(failure),
                _ => failure,
            })?;
        require_architecture(name, &image.config.architecture, architecture)?;
        images.insert(name.to_owned(), image);
    }
    Ok(images)
}

/// Marks a failure that the Dockerfile or its context has caused, so that a harness can tell it from the controller's own.
fn blame_dockerfile(failure: Failure) -> Failure {
    match failure.reason {
        Reason::InvalidInput | Reason::NotFound | Reason::ToolFailed
            if failure.detail != Some(Detail::NoSandbox) =>
        {
            failure.detail(Detail::BuildFailed)
        }
        _ => failure,
    }
}

/// Passes the client's archive unread to the layer helper, which stores it as a layer.
async fn receive_context(
    layers: &Arc<Layers>,
    owners: &Owners,
    mut requests: impl Stream<Item = Result<BuildRequest>> + Unpin,
    max_bytes: Option<Size>,
) -> Result<Stack> {
    let mut received_bytes = 0;
    let layer = layers.create(owners)?;
    let mut helper = layers
        .start(owners, Work::ExtractContext(layer.top().into()))
        .await?;
    while let Some(input) = &mut helper.stdin {
        match requests
            .next()
            .await
            .transpose()?
            .and_then(|request| request.step)
        {
            Some(Step::Context(chunk)) => {
                received_bytes += chunk.len() as u64;
                if let Some(limit) = max_bytes
                    && received_bytes > limit.0
                {
                    return Err(Reason::LimitExceeded
                        .because(format!(
                            "the build's context is larger than the profile's disk limit of {limit}"
                        ))
                        .hint("list what the build does not need in .dockerignore"));
                }
                // A helper that has stopped reading says why in its report.
                if input.write_all(&chunk).await.is_err() {
                    break;
                }
            }
            Some(Step::End(_)) => break,
            _ => return Err(Reason::InvalidInput.because("the build's context was cut short")),
        }
    }
    Layers::finish(helper).await?;
    Ok(layer)
}
