//! Streams a blob, resumes it where a connection broke, and verifies it.

use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use reqwest::{Response, StatusCode};
use sandboxctl_host::net;
use sandboxd_proto::{Reason, Result};
use sha2::{Digest as _, Sha256};

use super::{
    Repository,
    retry::{Retries, stalled},
};
use crate::manifest::{Descriptor, Digest, invalid};

/// A download has made progress once this much more has arrived. Progress forgives the failures before it.
const PROGRESS_BYTES: u64 = 64 << 10;
/// How long to wait for progress, so that a trickle cannot hold a pull for ever.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(300);

struct Download<'a> {
    repository: &'a Repository<'a>,
    blob: &'a Descriptor,
    response: Option<Response>,
    received: u64,
    /// How much of the response repeats what was received before.
    to_skip: u64,
    hasher: Sha256,
    retries: Retries,
    /// The time spent waiting for the registry since the last progress.
    waited: Duration,
}

impl<'a> Repository<'a> {
    /// The stream ends without an error only if the blob has its size and its digest.
    pub(crate) fn download(&'a self, blob: &'a Descriptor) -> BoxStream<'a, Result<Bytes>> {
        let download = Download {
            repository: self,
            blob,
            response: None,
            received: 0,
            to_skip: 0,
            hasher: Sha256::new(),
            retries: Retries::FOR_LAYER,
            waited: Duration::ZERO,
        };
        let next = |mut download: Download<'a>| async move {
            let chunk = download.next_chunk().await?;
            Ok(chunk.map(|chunk| (chunk, download)))
        };
        stream::try_unfold(download, next).boxed()
    }
}

impl Download<'_> {
    async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        if self.received == self.blob.size {
            self.blob
                .digest
                .verify(&Digest::finish(self.hasher.clone()))?;
            return Ok(None);
        }
        let started = Instant::now();
        let time_left = PROGRESS_TIMEOUT.saturating_sub(self.waited);
        let chunk = tokio::time::timeout(time_left, self.receive())
            .await
            .map_err(|_| stalled())??;
        self.waited += started.elapsed();

        let before = self.received;
        self.received += chunk.len() as u64;
        if self.received > self.blob.size {
            return Err(invalid(
                "the registry sent more than the manifest announced",
            ));
        }
        if self.received / PROGRESS_BYTES > before / PROGRESS_BYTES {
            self.retries = Retries::FOR_LAYER;
            self.waited = Duration::ZERO;
        }
        self.hasher.update(&chunk);
        Ok(Some(chunk))
    }

    /// Returns the bytes that come after those already received.
    async fn receive(&mut self) -> Result<Bytes> {
        loop {
            let Some(response) = &mut self.response else {
                let resource = format!("blobs/{}", self.blob.digest);
                let response = self
                    .repository
                    .get(&resource, self.received, &mut self.retries)
                    .await?;
                // A server may ignore the range.
                let is_resumed = response.status() == StatusCode::PARTIAL_CONTENT;
                self.to_skip = if is_resumed { 0 } else { self.received };
                self.response = Some(response);
                continue;
            };
            let failure = match net::next_chunk(response).await {
                Ok(Some(mut chunk)) => {
                    let skipped = self.to_skip.min(chunk.len() as u64);
                    self.to_skip -= skipped;
                    chunk.advance(skipped as usize);
                    if chunk.is_empty() {
                        continue;
                    }
                    return Ok(chunk);
                }
                Ok(None) => Reason::Unavailable
                    .because("the registry sent less than the manifest announced")
                    .hint("try again"),
                Err(failure) => failure,
            };
            self.response = None;
            self.retries.wait(failure, None).await?;
        }
    }
}
