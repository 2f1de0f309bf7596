//! A client for the Git LFS batch API.
//!
//! The forge's responses name the URLs to download from and upload to. Whatever they name, the token is sent only to
//! URLs below the repository's own.

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use reqwest::{
    Method, RequestBuilder, Response, Url,
    header::{self, HeaderMap, HeaderName, HeaderValue},
};
use sandboxctl_host::{
    git::Remote,
    net::{self, Encoding, Guard, sensitive},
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
use tokio_util::io::ReaderStream;

use super::{GitHost, forge_error::check_status, storage_error};

const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";
const BATCH_SIZE: usize = 100;
const MAX_BATCH_RESPONSE_BYTES: usize = 4 << 20;
const MAX_CONCURRENT_TRANSFERS: usize = 4;
const MAX_REDIRECTS: usize = 5;
const UPLOAD_CHUNK_BYTES: usize = 256 << 10;

pub(super) struct LfsClient<'a> {
    pub host: &'a GitHost,
    pub remote: &'a Remote,
}

/// One object in the response to a batch request.
#[derive(Deserialize)]
struct BatchObject {
    oid: String,
    actions: Option<Actions>,
    error: Option<Value>,
}

/// A request that the forge tells the client to make.
#[derive(Clone, Deserialize)]
struct Action {
    href: String,
    header: Option<BTreeMap<String, String>>,
}

/// An object's actions by name: `download`, `upload` or `verify`.
type Actions = BTreeMap<String, Action>;

/// A requested object, and how the forge says to transfer it.
struct ObjectTransfer {
    pointer: Pointer,
    actions: Result<Actions>,
}

impl LfsClient<'_> {
    /// Downloads objects into the LFS store of `git_dir`. Returns the ones that failed.
    pub(super) async fn download(
        &self,
        git_dir: &Path,
        pointers: &[Pointer],
        progress: &ProgressReporter,
    ) -> BTreeMap<Pointer, Failure> {
        let mut failures = BTreeMap::new();
        let mut completed = 0;
        for batch in pointers.chunks(BATCH_SIZE) {
            let transfers = self.plan_transfers("download", batch).await;
            let download = |ObjectTransfer { pointer, actions }| async move {
                let result = self.download_one(git_dir, &pointer, actions).await;
                (pointer, result)
            };
            let mut downloads = stream::iter(transfers)
                .map(download)
                .buffered(MAX_CONCURRENT_TRANSFERS);
            while let Some((pointer, result)) = downloads.next().await {
                completed += 1;
                progress.items("Fetching LFS files", completed, pointers.len() as u64);
                if let Err(failure) = result {
                    failures.insert(pointer, failure);
                }
            }
        }
        failures
    }

    /// Returns the first object that the forge cannot serve, and the reason.
    pub(super) async fn first_missing(&self, pointers: &[Pointer]) -> Option<(Pointer, Failure)> {
        for batch in pointers.chunks(BATCH_SIZE) {
            for transfer in self.plan_transfers("download", batch).await {
                if let Err(failure) = transfer.actions.and_then(download_action) {
                    return Some((transfer.pointer, failure));
                }
            }
        }
        None
    }

    /// Uploads objects from the LFS store of `git_dir`, except those that the forge already has.
    pub(super) async fn upload(
        &self,
        git_dir: &Path,
        pointers: &[Pointer],
        progress: &ProgressReporter,
    ) -> Result<()> {
        let mut completed = 0;
        for batch in pointers.chunks(BATCH_SIZE) {
            let transfers = self.plan_transfers("upload", batch).await;
            let mut uploads = stream::iter(transfers)
                .map(|transfer| self.upload_one(git_dir, transfer))
                .buffered(MAX_CONCURRENT_TRANSFERS);
            while let Some(result) = uploads.next().await {
                result?;
                completed += 1;
                progress.items("Pushing LFS files", completed, pointers.len() as u64);
            }
        }
        Ok(())
    }

    /// Asks the forge how to transfer each object. If the request itself fails, every object gets that failure.
    async fn plan_transfers(&self, operation: &str, batch: &[Pointer]) -> Vec<ObjectTransfer> {
        let response = self.post_batch(operation, batch).await;
        let mut transfers = Vec::new();
        for pointer in batch {
            let actions = match &response {
                Ok(objects) => find_actions(objects, pointer),
                Err(failure) => Err(failure.clone()),
            };
            transfers.push(ObjectTransfer {
                pointer: pointer.clone(),
                actions,
            });
        }
        transfers
    }

    async fn post_batch(&self, operation: &str, batch: &[Pointer]) -> Result<Vec<BatchObject>> {
        let action = Action {
            href: format!("{}/info/lfs/objects/batch", self.remote.url),
            header: None,
        };
        let objects: Vec<_> = batch.iter().map(pointer_json).collect();
        let request = json!({"operation": operation, "transfers": ["basic"], "objects": objects});
        let response = self.post_json(&action, &request).await?;
        let body = net::body(response, MAX_BATCH_RESPONSE_BYTES).await?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        Vec::deserialize(&body["objects"]).map_err(|_| {
            Reason::Unavailable.because("the forge's response is not a valid LFS batch response")
        })
    }

    async fn download_one(
        &self,
        git_dir: &Path,
        pointer: &Pointer,
        actions: Result<Actions>,
    ) -> Result<()> {
        let action = download_action(actions?)?;
        let response = self.get_following_redirects(action).await?;
        let chunks = stream::try_unfold(response, async |mut response| {
            let chunk = net::next_chunk(&mut response).await?;
            Ok(chunk.map(|chunk| (chunk, response)))
        });
        store_verified(git_dir, pointer, chunks).await?;
        Ok(())
    }

    /// Follows redirects by hand, so that [`Self::request`] checks every hop.
    async fn get_following_redirects(&self, mut action: Action) -> Result<Response> {
        for _ in 0..MAX_REDIRECTS {
            let response = net::send(self.request(Method::GET, &action)?).await?;
            let Some(target) = redirect_target(&response) else {
                return check_status(response).await;
            };
            // The action's headers may hold credentials for its own origin.
            if target.origin() != response.url().origin() {
                action.header = None;
            }
            action.href = target.into();
        }
        Err(Reason::Unavailable.because("the forge redirects too many times"))
    }

    async fn upload_one(&self, git_dir: &Path, transfer: ObjectTransfer) -> Result<()> {
        let ObjectTransfer { pointer, actions } = transfer;
        let actions = actions?;
        // The forge omits the action for an object that it already has.
        let Some(upload) = actions.get("upload") else {
            return Ok(());
        };
        let path = object_path(git_dir, &pointer.oid).unwrap_or_default();
        let file = tokio::fs::File::open(path).await.map_err(storage_error)?;
        let chunks = ReaderStream::with_capacity(file, UPLOAD_CHUNK_BYTES);
        let request = self
            .request(Method::PUT, upload)?
            .header(header::CONTENT_LENGTH, pointer.size)
            .body(reqwest::Body::wrap_stream(chunks));
        let response = request.send().await.map_err(net::failure)?;
        check_status(response).await?;
        if let Some(verify) = actions.get("verify") {
            self.post_json(verify, &pointer_json(&pointer)).await?;
        }
        Ok(())
    }

    async fn post_json(&self, action: &Action, body: &Value) -> Result<Response> {
        // `headers` replaces any values that the action set, where `header` would add to them.
        let mut headers = HeaderMap::new();
        headers.insert(header::ACCEPT, HeaderValue::from_static(MEDIA_TYPE));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE));
        let request = self
            .request(Method::POST, action)?
            .headers(headers)
            .body(body.to_string());
        check_status(net::send(request).await?).await
    }

    /// Builds the request for an action, whose URL and headers are untrusted. Every LFS request is built here.
    fn request(&self, method: Method, action: &Action) -> Result<RequestBuilder> {
        let url = parse_url(&action.href)?;
        let repo_url = parse_url(&self.remote.url)?;
        if url.scheme() != "https" && url.scheme() != repo_url.scheme() {
            return Err(Reason::BlockedAddress.because("the forge named an address without HTTPS"));
        }
        let may_receive_token = url.as_str().starts_with(&format!("{repo_url}/"));
        let headers = self.headers(action, may_receive_token)?;
        // The operator chose the forge, so it may be at a private address. The forge chose any other server.
        let guard = if url.origin() == repo_url.origin() {
            &Guard::TRUSTING
        } else {
            &self.host.storage
        };
        let request = self
            .host
            .net
            .request(method, url, guard, Encoding::Decoded)?;
        Ok(request.headers(headers))
    }

    fn headers(&self, action: &Action, may_receive_token: bool) -> Result<HeaderMap> {
        let redactor = self.host.secrets.redactor();
        let mut headers = HeaderMap::new();
        if may_receive_token && let Some(authorization) = &self.remote.authorization {
            let value = sensitive(authorization.expose_secret())?;
            headers.insert(header::AUTHORIZATION, value);
        }
        for (name, value) in action.header.iter().flatten() {
            if name.eq_ignore_ascii_case("transfer-encoding") {
                continue;
            }
            // A forge may echo our `Authorization` header, to be sent to whatever URL it names.
            if !may_receive_token && redactor.finds(value.as_bytes()) {
                continue;
            }
            if let Ok(name) = name.parse::<HeaderName>()
                && let Ok(value) = sensitive(value)
            {
                // The action's own `Authorization` header replaces the token.
                headers.insert(name, value);
            }
        }
        Ok(headers)
    }
}

fn parse_url(url: &str) -> Result<Url> {
    Url::parse(url).map_err(|_| Reason::Unavailable.because("the forge returned an invalid URL"))
}

fn redirect_target(response: &Response) -> Option<Url> {
    if !response.status().is_redirection() {
        return None;
    }
    let location = response.headers().get(header::LOCATION)?.to_str().ok()?;
    response.url().join(location).ok()
}

fn find_actions(objects: &[BatchObject], pointer: &Pointer) -> Result<Actions> {
    let Some(object) = objects.iter().find(|object| object.oid == pointer.oid) else {
        return Err(Reason::Unavailable.because("the forge did not answer for it"));
    };
    if let Some(error) = &object.error {
        let message = error["message"].as_str().unwrap_or("no");
        return Err(Reason::Rejected.because(format!("the forge says: {message}")));
    }
    Ok(object.actions.clone().unwrap_or_default())
}

fn download_action(mut actions: Actions) -> Result<Action> {
    actions
        .remove("download")
        .ok_or_else(|| Reason::NotFound.because("the forge does not offer it"))
}

fn pointer_json(pointer: &Pointer) -> Value {
    json!({"oid": pointer.oid, "size": pointer.size})
}

/// Writes an object to the LFS store of `git_dir`, and returns its path. Fails unless the size and the hash match
/// `pointer`, and stops reading as soon as the size is exceeded.
pub(super) async fn store_verified(
    git_dir: &Path,
    pointer: &Pointer,
    chunks: impl Stream<Item = Result<Bytes>>,
) -> Result<PathBuf> {
    let mismatch = || {
        Reason::InvalidInput.because(format!(
            "the LFS object {} does not match its pointer",
            pointer.oid
        ))
    };
    let path = object_path(git_dir, &pointer.oid).ok_or_else(mismatch)?;
    let parent = path.parent().unwrap_or(git_dir);
    fs::create_dir_all(parent).map_err(storage_error)?;
    let mut temp_file = tempfile::NamedTempFile::new_in(parent).map_err(storage_error)?;
    let mut chunks = std::pin::pin!(chunks);
    let mut hasher = Sha256::new();
    let mut remaining = pointer.size;
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk?;
        remaining = remaining
            .checked_sub(chunk.len() as u64)
            .ok_or_else(mismatch)?;
        hasher.update(&chunk);
        temp_file.write_all(&chunk).map_err(storage_error)?;
    }
    if remaining > 0 || hex::encode(hasher.finalize()) != pointer.oid {
        return Err(mismatch());
    }
    temp_file
        .persist(&path)
        .map_err(|error| storage_error(error.into()))?;
    Ok(path)
}
