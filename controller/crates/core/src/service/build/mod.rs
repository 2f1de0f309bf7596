//! Building an image from a Dockerfile.

mod runner;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt};
use sandboxctl_build::{Builder, Dockerfile, Plan, Runner};
use sandboxctl_host::principal::Principal;
use sandboxctl_images::{Image, ImageName, ImageRequest};
use sandboxctl_layers::{Layers, Owners, Stack};
use sandboxctl_sandbox::backend::require_architecture;
use sandboxd_proto::{
    Reason, Result,
    controller::{
        BuildOptions, BuildRequest, BuildResponse, build_request::Step, build_response::Event,
    },
    daemon::layer_job::Work,
};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use self::runner::SandboxRunner;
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
        let principal = principal.clone();
        let timeout = match options.timeout_ms {
            0 => DEFAULT_TIMEOUT,
            timeout_ms => Duration::from_millis(timeout_ms),
        };
        Ok(spawn_stream(|responder| async move {
            let runner =
                SandboxRunner::new(controller.clone(), principal, &options, responder.clone())?;
            let built = tokio::select! {
                built = responder.until_closed(build(&runner, &options, rest)) => built,
                () = tokio::time::sleep(timeout) => Err(Reason::TimedOut
                    .because(format!("the build took longer than {} s", timeout.as_secs()))
                    .hint("raise --timeout; the finished steps are cached")),
                () = controller.stopping.cancelled() => Err(Reason::Unavailable
                    .because("the controller is stopping")
                    .hint("try again; the finished steps are cached")),
            };
            runner.wait_for_cleanup().await;
            responder.send(response(Event::Image(built?.id))).await
        }))
    }
}

fn response(event: Event) -> BuildResponse {
    BuildResponse { event: Some(event) }
}

async fn build(
    runner: &SandboxRunner,
    options: &BuildOptions,
    context: impl Stream<Item = Result<BuildRequest>> + Unpin,
) -> Result<Image> {
    let host = runner.controller.sandboxes.host();
    let team = runner.principal.own_team();
    ImageName::parse_tag(&options.tag)?;
    let file = Dockerfile::parse(
        &options.dockerfile,
        options.target.as_deref(),
        options.arguments.clone(),
        host.binary.architecture,
    )?;
    for name in file.unused_arguments() {
        runner
            .log(format!(
                "warning: no ARG declares the build argument {name}"
            ))
            .await?;
    }
    let owners = host.layers.image_owners().await?;
    host.layers.require_overlays(&owners, false).await?;
    let bases = find_images(runner, &file, options).await?;
    let plan = Plan::new(file, bases)?;
    let context = receive_context(&host.layers, &owners, context).await?;

    let builder = Builder {
        layers: &host.layers,
        images: &host.images,
        owners: &owners,
        team,
        no_cache: options.no_cache,
        context: &context,
        runner,
    };
    let (config, layers) = builder.build(&plan).await?;
    let image = host.images.add(config, layers)?;
    host.images.tag(team, &options.tag, &image)?;
    // The values of arguments stay out of the history.
    let argument_names: Vec<_> = options.arguments.keys().collect();
    let change = Change {
        command: "image_build",
        team: Some(team),
        summary: &options.tag,
        arguments: json!({"tag": options.tag, "id": image.id, "target": options.target, "arguments": argument_names}),
    };
    runner.controller.record_change(&runner.principal, change);
    Ok(image)
}

async fn find_images(
    runner: &SandboxRunner,
    file: &Dockerfile,
    options: &BuildOptions,
) -> Result<BTreeMap<String, Image>> {
    let host = runner.controller.sandboxes.host();
    let host_env = runner
        .controller
        .sandboxes
        .host_env_for(&runner.principal, options.host_env.clone());
    let progress = runner
        .responder
        .progress_reporter(|progress| response(Event::Progress(progress)));
    let mut images = BTreeMap::new();
    for name in file.images() {
        let request = ImageRequest {
            name,
            pull: options.pull,
            principal: &runner.principal,
            host_env: &host_env,
            progress: &progress,
        };
        let image = host.images.find_or_pull(&request).await?;
        require_architecture(name, &image.config.architecture, host.binary.architecture)?;
        images.insert(name.to_owned(), image);
    }
    Ok(images)
}

/// Passes the client's archive unread to the layer helper, which stores it as a layer.
async fn receive_context(
    layers: &Arc<Layers>,
    owners: &Owners,
    mut requests: impl Stream<Item = Result<BuildRequest>> + Unpin,
) -> Result<Stack> {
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
