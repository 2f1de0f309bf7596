//! An HTTP server on loopback that records its requests.

use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::loopback::{self, Request, Response};

pub struct Service {
    /// The base URL, without a path.
    pub url: String,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl Service {
    /// Starts a server. `answer` takes a request and the number of earlier requests.
    pub fn new(answer: impl Fn(&Request, usize) -> Response + Send + Sync + 'static) -> Self {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        let address = loopback::http(move |request| {
            let mut log = log.lock().unwrap();
            log.push(request.clone());
            let number = log.len() - 1;
            drop(log);
            answer(request, number)
        });
        Self {
            url: format!("http://{address}"),
            seen,
        }
    }

    /// Answers each request with itself, headers and all.
    pub fn echo() -> Self {
        Self::new(
            |Request {
                 method,
                 path,
                 headers,
                 body,
             },
             _| {
                Response::json(
                    200,
                    &serde_json::json!({"method": method, "path": path, "headers": headers, "body": String::from_utf8_lossy(body)}),
                )
            },
        )
    }

    /// A stand-in for an embeddings API, with one dimension for each group of words.
    pub fn embeddings(groups: &'static [&'static str]) -> Self {
        Self::new(move |request, _| {
            let embed = |text: &str| {
                Vec::from_iter(groups.iter().map(|group| {
                    group.split(' ').filter(|word| text.contains(word)).count() as f32 + 0.01
                }))
            };
            let body = request.json();
            let mut data = Vec::new();
            for (index, text) in body["input"].as_array().unwrap().iter().enumerate().rev() {
                data.push(
                    serde_json::json!({"index": index, "embedding": embed(text.as_str().unwrap())}),
                );
            }
            Response::json(200, &serde_json::json!({"data": data}))
        })
    }

    pub fn seen(&self) -> Vec<Request> {
        self.seen.lock().unwrap().clone()
    }

    pub fn last(&self) -> Request {
        self.seen().pop().unwrap()
    }
}

impl Request {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

impl Response {
    pub fn json(status: u16, body: &Value) -> Self {
        Self::new(status, "application/json", body.to_string())
    }
}
