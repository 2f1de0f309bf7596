//! Pulls an image from its registry, or from a mirror of that.

use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::{StreamExt, TryStreamExt};
use sandboxctl_config::HostPattern;
use sandboxctl_host::{
    net::{self, Guard, Net},
    principal::DEFAULT_TEAM,
};
use sandboxd_proto::{Failure, Reason, Result};

use crate::{
    Image, ImageName, ImageRequest, Images,
    manifest::{
        Descriptor, MAX_INDEX_DEPTH, Manifest, choose_platform, during, invalid, parse,
        parse_config,
    },
    name::Version,
    registry::{Endpoint, Repository},
    unpack::{LayerSource, too_large},
};

impl Images {
    /// Pulls an image, and gives it to the principal's team under its name.
    pub(crate) async fn pull(&self, name: &ImageName, request: &ImageRequest<'_>) -> Result<Image> {
        let settings = self.settings()?;
        let max_bytes = settings.max_layer_bytes();
        let secrets = self.host.vault.for_team(DEFAULT_TEAM)?;
        let net = Net::new(&settings.network(), secrets, &self.host.home.scratch())?;
        request.progress.announce(&format!("Pulling {name}"));

        let guard_for = |allowed_private: &[HostPattern]| {
            if request.principal.owns_host {
                Guard::TRUSTING
            } else {
                Guard::new("allow_private", allowed_private)
            }
        };
        for mirror in settings.mirrors.get(&name.registry).into_iter().flatten() {
            let endpoint = Endpoint::mirror(&mirror.0);
            let mut allowed_private = settings.allow_private.clone();
            let (host, port) = net::endpoint(&mirror.0)?;
            allowed_private.extend(format!("{host}:{port}").parse::<HostPattern>());
            let guard = guard_for(&allowed_private);
            let repository = Repository::new(&net, &guard, endpoint, name, request.host_env);
            match self.pull_from(&repository, name, request, max_bytes).await {
                Ok(image) => return Ok(image),
                // Another source would meet the same limit.
                Err(failure) if failure.reason == Reason::LimitExceeded => {
                    return Err(cannot_pull(name, failure));
                }
                Err(failure) => {
                    let mirror = mirror.0.origin().ascii_serialization();
                    request
                        .progress
                        .announce(&format!("The mirror {mirror} failed: {}", failure.message));
                }
            }
        }

        let guard = guard_for(&settings.allow_private);
        let pull = async {
            let endpoint = Endpoint::registry(&name.registry, &net, &guard).await?;
            let repository = Repository::new(&net, &guard, endpoint, name, request.host_env);
            self.pull_from(&repository, name, request, max_bytes).await
        };
        pull.await.map_err(|mut failure| {
            if failure.reason == Reason::Unavailable && settings.network().upstream_proxy.is_none()
            {
                failure =
                    failure.hint("try again; behind a company proxy, set images.upstream_proxy");
            }
            cannot_pull(name, failure)
        })
    }

    async fn pull_from(
        &self,
        repository: &Repository<'_>,
        name: &ImageName,
        request: &ImageRequest<'_>,
        max_bytes: u64,
    ) -> Result<Image> {
        let (config, blobs) = self.find_manifest(repository, name).await?;
        let (config, diff_ids) =
            parse_config(&repository.document(&config.digest).await?, blobs.len())?;
        if blobs.iter().any(|blob| blob.size > max_bytes) {
            return Err(too_large());
        }

        let label = &name.to_string();
        let done = &AtomicU64::new(0);
        let team = request.principal.own_team();
        let mut total = 0;
        for (blob, diff_id) in blobs.iter().zip(&diff_ids) {
            if !self.has_layer(team, diff_id)? {
                total = blob.size.saturating_add(total);
            }
        }
        let mut sources = Vec::new();
        for (blob, diff_id) in blobs.iter().zip(diff_ids) {
            let content = repository.download(blob).inspect_ok(move |chunk| {
                let length = chunk.len() as u64;
                let received = done.fetch_add(length, Ordering::Relaxed) + length;
                request.progress.bytes(label, received, total);
            });
            sources.push(LayerSource {
                diff_id,
                content: content.boxed(),
            });
        }
        let image = self.add(config, self.fetch_layers(team, sources, max_bytes).await?)?;
        self.claim(team, Some(name), &image)?;
        Ok(image)
    }

    /// Follows a name down to this machine's image. Returns its configuration and its layers.
    async fn find_manifest(
        &self,
        repository: &Repository<'_>,
        name: &ImageName,
    ) -> Result<(Descriptor, Vec<Descriptor>)> {
        let mut version = name.version.clone();
        for _ in 0..=MAX_INDEX_DEPTH {
            let manifest: Manifest = parse("manifest", &repository.manifest(&version).await?)?;
            let Some(entries) = &manifest.manifests else {
                return manifest.into_parts();
            };
            version = Version::Digest(choose_platform(entries, self.host.architecture)?.digest);
        }
        Err(invalid("its indexes are nested too deeply"))
    }
}

fn cannot_pull(name: &ImageName, mut failure: Failure) -> Failure {
    // The network's hints name the keys of a profile, and a pull takes those keys from the `[images]` table.
    if matches!(
        failure.reason,
        Reason::BlockedAddress | Reason::Rejected | Reason::Unauthorized
    ) {
        failure.hint = failure.hint.map(|hint| {
            hint.replace("with network.", "with images.")
                .replace("in the profile", "in the [images] table")
        });
    }
    during(format_args!("cannot pull {name}"), failure)
}
