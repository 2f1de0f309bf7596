//! The host's web tools, against servers on loopback. Names are resolved by the profile's `network.hosts`.

mod feeds;
mod fetch;
mod guard;
mod search;

use sandboxd_tests::{
    Rig, Sandbox, Target,
    loopback::{self, Request, Response},
};
use serde_json::json;

const NAMES: &str =
    "hosts = { 'docs.example.com' = '127.0.0.1', 'other.example.com' = '127.0.0.1' }";

/// A site, and a profile with no sandbox that may read it.
struct Site {
    agent: Sandbox,
    url: String,
}

impl Site {
    fn new(answer: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        Self::at(loopback::http(answer).port())
    }

    fn at(port: u16) -> Self {
        let web =
            format!("fetch = true, feeds = true, allow_private = ['docs.example.com:{port}']");
        Self {
            agent: agent(Rig::default(), &web, NAMES),
            url: format!("http://docs.example.com:{port}"),
        }
    }

    #[track_caller]
    fn fetch(&self, path: &str) -> String {
        self.agent
            .text("web_fetch", json!({"url": format!("{}{path}", self.url)}))
    }

    /// Returns the text of a page, without its wrapper and its heading.
    #[track_caller]
    fn content(&self, path: &str) -> String {
        unwrapped(&self.fetch(path))
            .split_once("\n\n")
            .unwrap()
            .1
            .to_owned()
    }

    #[track_caller]
    fn failure(&self, path: &str, reason: &str) -> String {
        self.agent.failure(
            "web_fetch",
            json!({"url": format!("{}{path}", self.url)}),
            reason,
        )
    }
}

fn agent(rig: Rig, web: &str, network: &str) -> Sandbox {
    rig.configure(&format!(
        "[profile.default]\nsandbox = false\nweb = {{ {web} }}\nnetwork = {{ {network} }}"
    ));
    Target::Local.sandbox_in(rig, &["--mode", "allow_all"])
}

/// Returns the content of the wrapper. `text` must start with the wrapper, and only the controller's notes may follow it.
#[track_caller]
fn unwrapped(text: &str) -> &str {
    let (warning, rest) = text.split_once("\n<").unwrap_or_else(|| panic!("{text}"));
    let (tag, rest) = rest.split_once(">\n").unwrap();
    let (inside, after) = rest
        .split_once(&format!("\n</{tag}>\n"))
        .unwrap_or_else(|| panic!("{text}"));
    assert!(
        warning.contains("untrusted") && !warning.contains('\n') && tag.starts_with("untrusted-"),
        "{text}"
    );
    assert!(
        after.lines().all(|line| line.starts_with('[')) && !inside.contains(tag),
        "{text}"
    );
    inside
}

fn html(body: impl Into<Vec<u8>>) -> Response {
    Response::new(200, "text/html", body)
}

fn redirect(status: u16, location: &str) -> Response {
    Response::new(status, "text/plain", "").with("Location", location)
}
