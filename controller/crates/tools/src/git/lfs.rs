//! The LFS batch API. The credential goes only to the repository's own address, whatever addresses the forge answers with.

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use reqwest::{Method, RequestBuilder, Response, Url, header};
use sandboxctl_host::{
    git::Remote,
    net,
    net::{Encoding, Guard, sensitive},
    progress::ProgressReporter,
};
use sandboxd_proto::{
    Failure, Reason, Result,
    lfs::{Pointer, object_path},
};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{GitHost, cannot, pulls::refusal};

const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";
const BATCH: usize = 100;
const AT_ONCE: usize = 4;
const MAX_REDIRECTS: usize = 5;

pub(super) struct Lfs<'a> {
    pub host: &'a GitHost,
    pub remote: &'a Remote,
}

/// What the forge says of one object.
#[derive(Deserialize)]
struct Answer {
    oid: String,
    actions: Option<BTreeMap<String, Action>>,
    error: Option<Value>,
}

#[derive(Clone, Deserialize)]
struct Action {
    href: String,
    header: Option<BTreeMap<String, String>>,
}

type Actions = Result<BTreeMap<String, Action>>;

impl Lfs<'_> {
    /// Brings objects into the store of `git_folder`. Returns those that did not come, and why.
    pub(super) async fn download(
        &self,
        git_folder: &Path,
        wanted: &[Pointer],
        progress: &ProgressReporter,
    ) -> Vec<(Pointer, Failure)> {
        let (mut failures, mut done) = (Vec::new(), 0);
        for batch in wanted.chunks(BATCH) {
            let fetch = |(pointer, actions): (Pointer, Actions)| async move {
                (
                    self.download_one(git_folder, &pointer, actions).await,
                    pointer,
                )
            };
            let mut fetched = futures_util::stream::iter(self.ask("download", batch).await)
                .map(fetch)
                .buffered(AT_ONCE);
            while let Some((outcome, pointer)) = fetched.next().await {
                done += 1;
                progress.items("Fetching LFS files", done, wanted.len() as u64);
                failures.extend(outcome.err().map(|failure| (pointer, failure)));
            }
        }
        failures
    }

    /// The first of these objects that the forge does not have, and what it says of it.
    pub(super) async fn first_missing(&self, wanted: &[Pointer]) -> Option<(Pointer, Failure)> {
        for batch in wanted.chunks(BATCH) {
            let mut answers = self.ask("download", batch).await.into_iter();
            if let Some(missing) = answers
                .find_map(|(pointer, actions)| Some((pointer, action(actions, "download").err()?)))
            {
                return Some(missing);
            }
        }
        None
    }

    /// Sends those of the objects in `git_folder` that the forge asks for.
    pub(super) async fn upload(
        &self,
        git_folder: &Path,
        objects: &[Pointer],
        progress: &ProgressReporter,
    ) -> Result<()> {
        let mut done = 0;
        for batch in objects.chunks(BATCH) {
            let send = |(pointer, actions): (Pointer, Actions)| async move {
                self.upload_one(git_folder, &pointer, actions?).await
            };
            let mut sent = futures_util::stream::iter(self.ask("upload", batch).await)
                .map(send)
                .buffered(AT_ONCE);
            while sent.next().await.transpose()?.is_some() {
                done += 1;
                progress.items("Pushing LFS files", done, objects.len() as u64);
            }
        }
        Ok(())
    }

    async fn ask(&self, operation: &str, batch: &[Pointer]) -> Vec<(Pointer, Actions)> {
        let answers = async {
            let action = Action {
                href: format!("{}/info/lfs/objects/batch", self.remote.url),
                header: None,
            };
            let body = json!({"operation": operation, "transfers": ["basic"], "objects": Vec::from_iter(batch.iter().map(describe))});
            let response =
                checked(net::send(with_json(self.request(Method::POST, &action)?, &body)).await?)
                    .await?;
            let body = serde_json::from_slice::<Value>(&net::body(response, 4 << 20).await?)
                .unwrap_or_default();
            Vec::<Answer>::deserialize(&body["objects"]).map_err(|_| {
                Reason::Unavailable.because("the forge's answer is not one of the LFS API")
            })
        };
        let answers = answers.await;
        let actions = |pointer: &Pointer| match answers
            .as_ref()
            .map_err(Clone::clone)?
            .iter()
            .find(|answer| answer.oid == pointer.oid)
        {
            Some(Answer {
                error: None,
                actions,
                ..
            }) => Ok(actions.clone().unwrap_or_default()),
            Some(Answer {
                error: Some(error), ..
            }) => Err(Reason::Rejected.because(format!(
                "the forge says: {}",
                error["message"].as_str().unwrap_or("no")
            ))),
            None => Err(Reason::Unavailable.because("the forge did not answer for it")),
        };
        batch
            .iter()
            .map(|pointer| (pointer.clone(), actions(pointer)))
            .collect()
    }

    async fn download_one(
        &self,
        git_folder: &Path,
        pointer: &Pointer,
        actions: Actions,
    ) -> Result<()> {
        let mut action = action(actions, "download")?;
        for _ in 0..MAX_REDIRECTS {
            let response = net::send(self.request(Method::GET, &action)?).await?;
            let location = response
                .headers()
                .get(header::LOCATION)
                .and_then(|location| response.url().join(location.to_str().ok()?).ok());
            let Some(next) = location.filter(|_| response.status().is_redirection()) else {
                let pieces = futures_util::stream::try_unfold(
                    checked(response).await?,
                    async |mut response| {
                        Ok(net::piece(&mut response)
                            .await?
                            .map(|piece| (piece, response)))
                    },
                );
                return store(git_folder, pointer, pieces).await.map(drop);
            };
            action = Action {
                header: action
                    .header
                    .filter(|_| next.origin() == response.url().origin()),
                href: next.into(),
            };
        }
        Err(Reason::Unavailable.because("the forge redirects too many times"))
    }

    async fn upload_one(
        &self,
        git_folder: &Path,
        pointer: &Pointer,
        actions: BTreeMap<String, Action>,
    ) -> Result<()> {
        let Some(upload) = actions.get("upload") else {
            return Ok(());
        };
        let file = tokio::fs::File::open(object_path(git_folder, &pointer.oid).unwrap_or_default())
            .await
            .map_err(cannot)?;
        let body = reqwest::Body::wrap_stream(tokio_util::io::ReaderStream::with_capacity(
            file,
            256 << 10,
        ));
        let request = self
            .request(Method::PUT, upload)?
            .header(header::CONTENT_LENGTH, pointer.size)
            .body(body);
        checked(request.send().await.map_err(net::failure)?).await?;
        if let Some(verify) = actions.get("verify") {
            checked(
                net::send(with_json(
                    self.request(Method::POST, verify)?,
                    &describe(pointer),
                ))
                .await?,
            )
            .await?;
        }
        Ok(())
    }

    fn request(&self, method: Method, action: &Action) -> Result<RequestBuilder> {
        let parse = |url: &str| {
            Url::parse(url).map_err(|_| {
                Reason::Unavailable.because("the forge named an address that is not one")
            })
        };
        let (url, own) = (parse(&action.href)?, parse(&self.remote.url)?);
        if url.scheme() != "https" && url.scheme() != own.scheme() {
            return Err(Reason::BlockedAddress.because("the forge named an address without HTTPS"));
        }
        let mut headers = header::HeaderMap::new();
        let (is_own, redactor) = (
            url.as_str().starts_with(&format!("{own}/")),
            self.host.secrets.redactor(),
        );
        if let Some(value) = self.remote.authorization.as_ref().filter(|_| is_own) {
            headers.insert(header::AUTHORIZATION, sensitive(value.expose_secret())?);
        }
        // A forge may hand our own header back, to be sent with whatever address it names.
        let may_go = |(name, value): &(&String, &String)| {
            !name.eq_ignore_ascii_case("transfer-encoding")
                && (is_own || !redactor.finds(value.as_bytes()))
        };
        for (name, value) in action.header.iter().flatten().filter(may_go) {
            headers.extend(
                name.parse::<header::HeaderName>()
                    .ok()
                    .zip(sensitive(value).ok()),
            );
        }
        let guard = if url.origin() == own.origin() {
            Guard::TRUSTING
        } else {
            self.host.storage.clone()
        };
        Ok(self
            .host
            .net
            .request(method, url, &guard, Encoding::Decoded)?
            .headers(headers))
    }
}

fn action(actions: Actions, name: &str) -> Result<Action> {
    actions?
        .remove(name)
        .ok_or_else(|| Reason::NotFound.because("the forge does not offer it"))
}

fn describe(pointer: &Pointer) -> Value {
    json!({"oid": pointer.oid, "size": pointer.size})
}

fn with_json(request: RequestBuilder, body: &Value) -> RequestBuilder {
    let media_type = header::HeaderValue::from_static(MEDIA_TYPE);
    request
        .headers(
            [header::ACCEPT, header::CONTENT_TYPE]
                .into_iter()
                .map(|name| (name, media_type.clone()))
                .collect(),
        )
        .body(body.to_string())
}

async fn checked(response: Response) -> Result<Response> {
    if response.status().is_success() {
        Ok(response)
    } else {
        Err(refusal(response).await)
    }
}

/// Puts an object in the store of `git_folder`, if it is what its pointer says. It reads no more than that.
pub(super) async fn store(
    git_folder: &Path,
    pointer: &Pointer,
    pieces: impl Stream<Item = Result<Bytes>>,
) -> Result<PathBuf> {
    let damaged = || {
        Reason::InvalidInput.because(format!(
            "the LFS object {} does not match its pointer",
            pointer.oid
        ))
    };
    let path = object_path(git_folder, &pointer.oid).ok_or_else(damaged)?;
    let folder = path.parent().unwrap_or(git_folder);
    let mut draft = fs::create_dir_all(folder)
        .and_then(|()| tempfile::NamedTempFile::new_in(folder))
        .map_err(cannot)?;
    let (mut pieces, mut hash, mut left) = (std::pin::pin!(pieces), Sha256::new(), pointer.size);
    while let Some(piece) = pieces.next().await.transpose()? {
        left = left.checked_sub(piece.len() as u64).ok_or_else(damaged)?;
        hash.update(&piece);
        draft.write_all(&piece).map_err(cannot)?;
    }
    if left > 0 || hex::encode(hash.finalize()) != pointer.oid {
        return Err(damaged());
    }
    draft
        .persist(&path)
        .map(|_| path)
        .map_err(|error| cannot(error.into()))
}
