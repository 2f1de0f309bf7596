//! Images and videos.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Method, Response, multipart::Form};
use sandboxctl_host::{
    net,
    net::{Encoding, Guard},
    progress::ProgressReporter,
};
use sandboxd_proto::{Reason, Result};
use serde::Deserialize;
use serde_json::Value;

use super::{MAX_ANSWER, Model};

const USUAL_POLL: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Pictures {
    data: Vec<Picture>,
}

#[derive(Deserialize)]
struct Picture {
    b64_json: Option<String>,
    url: Option<String>,
}

impl Model<'_> {
    /// The bytes of each. One that lies at another origin is fetched under `guard`, and none with the key.
    pub async fn draw(&self, fields: Value, guard: &Guard) -> Result<Vec<Vec<u8>>> {
        let (Pictures { data }, mut images) = (
            self.read(self.post(&["images", "generations"], fields).await?)
                .await?,
            Vec::new(),
        );
        for Picture { b64_json, url } in data.into_iter().take(10) {
            images.push(
                match (
                    b64_json.filter(|text| !text.is_empty()),
                    url.and_then(|url| self.endpoint.base_url.0.join(&url).ok()),
                ) {
                    (Some(encoded), _) => BASE64_STANDARD
                        .decode(encoded.trim())
                        .map_err(|_| self.garbled())?,
                    (None, Some(url)) => {
                        net::whole_body(self.download(url, guard).await?, MAX_ANSWER).await?
                    }
                    (None, None) => return Err(self.garbled()),
                },
            );
        }
        if images.is_empty() {
            Err(self.garbled())
        } else {
            Ok(images)
        }
    }

    async fn download(&self, url: url::Url, guard: &Guard) -> Result<Response> {
        let guard = if url.origin() == self.endpoint.base_url.0.origin() {
            &Guard::TRUSTING
        } else {
            guard
        };
        self.send(|| {
            self.net
                .request(Method::GET, url.clone(), guard, Encoding::Decoded)
        })
        .await
    }

    /// Waits until it is made, and returns the answer that holds it.
    pub async fn film(&self, fields: Value, progress: &ProgressReporter) -> Result<Response> {
        let fields = self.with_parameters(fields);
        let form = || {
            fields.iter().fold(Form::new(), |form, (name, value)| {
                form.text(
                    name.clone(),
                    value
                        .as_str()
                        .map_or_else(|| value.to_string(), str::to_owned),
                )
            })
        };
        let mut response = self
            .send(|| Ok(self.request(Method::POST, &["videos"])?.multipart(form())))
            .await?;
        loop {
            let asked = response
                .headers()
                .get("openai-poll-after-ms")
                .and_then(|value| value.to_str().ok()?.parse().ok());
            let job: Value = self.read(response).await?;
            let id = job["id"]
                .as_str()
                .filter(|id| !["", ".", ".."].contains(id))
                .ok_or_else(|| self.garbled())?;
            match job["status"].as_str() {
                Some("completed") => {
                    return self
                        .send(|| self.request(Method::GET, &["videos", id, "content"]))
                        .await;
                }
                Some("queued" | "in_progress") => progress.items(
                    "making the video",
                    job["progress"].as_f64().unwrap_or_default() as u64,
                    100,
                ),
                _ => {
                    let why = self
                        .secrets
                        .redactor()
                        .text(
                            job["error"]["message"]
                                .as_str()
                                .unwrap_or("it gave no reason"),
                        )
                        .into_owned();
                    return Err(Reason::Rejected
                        .because(format!("{} made no video: {why:.500}", self.endpoint.name))
                        .hint("change the prompt"));
                }
            }
            tokio::time::sleep(asked.map_or(USUAL_POLL, |ms: u64| {
                Duration::from_millis(ms.clamp(20, 60_000))
            }))
            .await;
            response = self
                .send(|| self.request(Method::GET, &["videos", id]))
                .await?;
        }
    }
}
