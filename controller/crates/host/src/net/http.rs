//! Sends requests and reads response bodies, with a timeout on every wait.

use std::time::Duration;

use bytes::Bytes;
use reqwest::{RequestBuilder, Response};
use sandboxd_proto::{Reason, Result};

use super::failure;

/// How long a server may take to send the response's head, or the next chunk of its body.
const READ_TIMEOUT: Duration = Duration::from_secs(120);

/// Sends a request. The timeout includes the upload, so the request's body must not be large.
pub async fn send(request: RequestBuilder) -> Result<Response> {
    with_read_timeout(request.send()).await
}

/// Reads the next chunk of a body. Returns `None` at its end.
pub async fn next_chunk(response: &mut Response) -> Result<Option<Bytes>> {
    with_read_timeout(response.chunk()).await
}

/// Reads a body until it ends or has at least `limit` bytes. The last chunk is kept whole, so it may exceed the limit.
pub async fn body(mut response: Response, limit: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = next_chunk(&mut response).await? {
        if body.len() >= limit {
            break;
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Reads a whole body, and fails if it is longer than `limit`, which must be a whole number of mebibytes.
pub async fn whole_body(response: Response, limit: usize) -> Result<Vec<u8>> {
    let body = body(response, limit + 1).await?;
    if body.len() > limit {
        return Err(Reason::LimitExceeded
            .because(format!("the answer is larger than {} MiB", limit >> 20))
            .hint("ask for less"));
    }
    Ok(body)
}

async fn with_read_timeout<T>(operation: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
    match tokio::time::timeout(READ_TIMEOUT, operation).await {
        Ok(result) => result.map_err(failure),
        Err(_) => Err(Reason::Unavailable
            .because("the server stopped answering")
            .hint("try again")),
    }
}
