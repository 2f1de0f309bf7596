//! Generates images and videos.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Method, Response, multipart::Form};
use sandboxctl_host::{
    net::{self, Encoding, Guard},
    progress::ProgressReporter,
};
use sandboxd_proto::{Failure, Reason, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{MAX_RESPONSE_BYTES, Model};

const MAX_IMAGES: usize = 10;
const DEFAULT_POLL_INTERVAL: Duration = Duration::from_secs(1);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct ImagesResponse {
    data: Vec<GeneratedImage>,
}

#[derive(Deserialize)]
struct GeneratedImage {
    b64_json: Option<String>,
    url: Option<String>,
}

impl Model<'_> {
    /// Generates images, and returns the bytes of each. `guard` restricts downloads from other origins than the API's.
    pub async fn generate_images(&self, fields: Value, guard: &Guard) -> Result<Vec<Vec<u8>>> {
        let response = self.post(&["images", "generations"], fields).await?;
        let response: ImagesResponse = self.read_json(response).await?;
        if response.data.is_empty() {
            return Err(self.malformed_response());
        }
        let mut images = Vec::new();
        for image in response.data.into_iter().take(MAX_IMAGES) {
            images.push(self.image_bytes(image, guard).await?);
        }
        Ok(images)
    }

    async fn image_bytes(&self, image: GeneratedImage, guard: &Guard) -> Result<Vec<u8>> {
        if let Some(encoded) = &image.b64_json
            && !encoded.is_empty()
        {
            return BASE64_STANDARD
                .decode(encoded.trim())
                .map_err(|_| self.malformed_response());
        }
        let base_url = &self.endpoint.base_url.0;
        let Some(url) = image.url.and_then(|url| base_url.join(&url).ok()) else {
            return Err(self.malformed_response());
        };
        let guard = if url.origin() == base_url.origin() {
            &Guard::TRUSTING
        } else {
            guard
        };
        // The response chose this URL, so the request does not carry the API key.
        let request = || {
            self.net
                .request(Method::GET, url.clone(), guard, Encoding::Decoded)
        };
        let response = self.send_with_retries(request).await?;
        net::whole_body(response, MAX_RESPONSE_BYTES).await
    }

    /// Starts a video job, and polls until it completes. Returns the response whose body is the video.
    pub async fn generate_video(
        &self,
        fields: Value,
        progress: &ProgressReporter,
    ) -> Result<Response> {
        let fields = self.request_body(fields);
        let create_job = || {
            let request = self.request(Method::POST, &["videos"])?;
            Ok(request.multipart(multipart_form(&fields)))
        };
        let mut response = self.send_with_retries(create_job).await?;
        loop {
            let interval = poll_interval(&response).unwrap_or(DEFAULT_POLL_INTERVAL);
            let job: Value = self.read_json(response).await?;
            // The ID becomes a path segment.
            let id = job["id"].as_str().unwrap_or_default();
            if matches!(id, "" | "." | "..") {
                return Err(self.malformed_response());
            }
            match job["status"].as_str() {
                Some("completed") => return self.get(&["videos", id, "content"]).await,
                Some("queued" | "in_progress") => {
                    let percent = job["progress"].as_f64().unwrap_or_default();
                    progress.items("making the video", percent as u64, 100);
                }
                _ => return Err(self.video_failure(&job)),
            }
            tokio::time::sleep(interval).await;
            response = self.get(&["videos", id]).await?;
        }
    }

    fn video_failure(&self, job: &Value) -> Failure {
        let message = job["error"]["message"]
            .as_str()
            .unwrap_or("it gave no reason");
        let message = self.secrets.redactor().text(message);
        Reason::Rejected
            .because(format!(
                "{} made no video: {message:.500}",
                self.endpoint.name
            ))
            .hint("change the prompt")
    }
}

fn multipart_form(fields: &Map<String, Value>) -> Form {
    let mut form = Form::new();
    for (name, value) in fields {
        let text = match value {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        form = form.text(name.clone(), text);
    }
    form
}

/// Returns the interval that the server asks for, within bounds.
fn poll_interval(response: &Response) -> Option<Duration> {
    let header = response.headers().get("openai-poll-after-ms")?;
    let milliseconds = header.to_str().ok()?.parse().ok()?;
    Some(Duration::from_millis(milliseconds).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL))
}
