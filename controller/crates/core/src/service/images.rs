//! The images that `local` sandboxes run.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use sandboxctl_host::principal::Principal;
use sandboxctl_images::ImageRequest;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{pull_image_response::Event, *},
};
use serde_json::json;
use tokio::{sync::mpsc, time::timeout};

use super::{Operation, ResponseStream, Service, stream::spawn_stream};
use crate::controller::{Change, Controller, run_to_completion};

/// How long an import waits for the next part of its archive. An engine may prepare a large one for minutes.
const IMPORT_TIMEOUT: Duration = Duration::from_secs(1800);

impl Service {
    pub fn pull_image(
        &self,
        principal: &Principal,
        request: PullImageRequest,
    ) -> Result<ResponseStream<PullImageResponse>> {
        let controller = self.authorize(principal, Operation::PullImage)?.clone();
        let principal = principal.clone();
        Ok(spawn_stream(|responder| async move {
            let progress = responder.progress_reporter(|progress| PullImageResponse {
                event: Some(Event::Progress(progress)),
            });
            let wanted = ImageRequest {
                name: &request.name,
                pull: !request.if_missing,
                principal: &principal,
                host_env: &controller
                    .sandboxes
                    .host_env_for(&principal, request.host_env),
                progress: &progress,
            };
            let image = responder
                .until_closed(controller.sandboxes.images().find_or_pull(&wanted))
                .await?;
            record(&controller, &principal, "image_pull", &[request.name]);
            let pulled = PulledImage {
                id: image.id,
                labels: image
                    .config
                    .config
                    .unwrap_or_default()
                    .labels
                    .unwrap_or_default(),
            };
            drop(image.layers);
            let event = Some(Event::Pulled(pulled));
            responder.send(PullImageResponse { event }).await
        }))
    }

    /// `first` has the options, and `rest` continues its data.
    pub async fn import_images(
        &self,
        principal: &Principal,
        first: ImportImagesRequest,
        rest: impl Stream<Item = Result<ImportImagesRequest>> + Send,
    ) -> Result<ImportImagesResponse> {
        let controller = self.authorize(principal, Operation::ImportImages)?;
        let tag = first.tag.clone();
        let parts = Box::pin(stream::iter([Ok(first)]).chain(rest));
        let content = stream::try_unfold((parts, false), |(mut parts, is_committed)| async move {
            if is_committed {
                return Ok(None);
            }
            match timeout(IMPORT_TIMEOUT, parts.next()).await {
                Ok(Some(Ok(part))) => Ok(Some((part.data, (parts, part.commit)))),
                Ok(Some(Err(failure))) => Err(failure),
                Ok(None) | Err(_) => Err::<_, Failure>(
                    Reason::Cancelled
                        .because("the archive was cut short")
                        .hint("try again"),
                ),
            }
        });
        let images = controller.sandboxes.images();
        let names = images
            .import(principal.own_team(), tag.as_deref(), content)
            .await?;
        record(controller, principal, "image_import", &names);
        Ok(ImportImagesResponse { names })
    }

    pub fn export_image(
        &self,
        principal: &Principal,
        request: ExportImageRequest,
    ) -> Result<ResponseStream<ExportImageResponse>> {
        let controller = self.authorize(principal, Operation::ExportImage)?.clone();
        let principal = principal.clone();
        Ok(spawn_stream(|responder| async move {
            let (sender, mut chunks) = mpsc::channel(1);
            let export =
                controller
                    .sandboxes
                    .images()
                    .export(principal.own_team(), &request.name, sender);
            let relay = async {
                while let Some(data) = chunks.recv().await {
                    responder.send(ExportImageResponse { data }).await?;
                }
                Ok(())
            };
            tokio::try_join!(responder.until_closed(export), relay)?;
            record(&controller, &principal, "image_export", &[request.name]);
            Ok(())
        }))
    }

    pub async fn list_images(&self, principal: &Principal) -> Result<ListImagesResponse> {
        let controller = self.authorize(principal, Operation::ListImages)?;
        let images = controller
            .sandboxes
            .images()
            .list(principal.team.as_deref())
            .await?;
        Ok(ListImagesResponse { images })
    }

    pub async fn remove_image(
        &self,
        principal: &Principal,
        request: RemoveImageRequest,
    ) -> Result<RemoveImageResponse> {
        let controller = self.authorize(principal, Operation::RemoveImage)?.clone();
        let principal = principal.clone();
        run_to_completion(async move {
            controller
                .sandboxes
                .images()
                .remove(principal.own_team(), &request.name)
                .await?;
            record(&controller, &principal, "image_rm", &[request.name]);
            Ok(RemoveImageResponse {})
        })
        .await
    }

    pub async fn prune_images(
        &self,
        principal: &Principal,
        request: PruneImagesRequest,
    ) -> Result<PruneImagesResponse> {
        let controller = self.authorize(principal, Operation::PruneImages)?.clone();
        let principal = principal.clone();
        run_to_completion(async move {
            let names = controller
                .sandboxes
                .images()
                .prune(principal.own_team(), request.all)
                .await?;
            record(&controller, &principal, "image_prune", &names);
            Ok(PruneImagesResponse { names })
        })
        .await
    }
}

fn record(controller: &Controller, principal: &Principal, command: &'static str, names: &[String]) {
    let change = Change {
        command,
        team: Some(principal.own_team()),
        summary: &names.join(", "),
        arguments: json!({"names": names}),
    };
    controller.record_change(principal, change);
}
