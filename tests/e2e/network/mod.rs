//! A sandbox's egress, with real clients, against servers on the host's loopback.

mod ask;
mod clients;
mod forward;
pub(crate) mod groups;
mod hosts;
mod plain_clients;
mod proxy;
mod routes;
mod tcp;

use std::io;

use sandboxd_tests::{
    Rig, Sandbox, Target,
    loopback::{self, Response},
};
use serde_json::Value;

/// The names that stand for the host's loopback.
const NAMES: &str =
    "hosts = { 'files.example.com' = '127.0.0.1', 'other.example.com' = '127.0.0.1' }";

pub(crate) const NO_PROXY: &str =
    "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY NODE_USE_ENV_PROXY";

/// Starts a web server that greets the host that it is asked for, and returns its port.
fn hello() -> u16 {
    loopback::http(|request| {
        let greeting = format!("hello {}\n", request.header("host"));
        Response::new(200, "text/plain", greeting)
    })
    .port()
}

/// Starts a server that sends back what it gets, and returns its port.
pub(crate) fn echo() -> u16 {
    loopback::listen(|mut stream| {
        let _ = io::copy(&mut stream.try_clone().unwrap(), &mut stream);
    })
    .port()
}

/// Returns a bash command that sends `ping` over plain TCP, and prints the first line of the answer.
pub(crate) fn exchange(host: &str, port: u16) -> String {
    format!("{{ echo ping >&3; head -n 1 <&3; }} 3<>/dev/tcp/{host}/{port}")
}

fn sandbox(target: Target, rig: Rig, network: &str) -> Sandbox {
    rig.configure(&format!("[profile.default.network]\n{NAMES}\n{network}"));
    target.sandbox_in(rig, &["--mode", "allow_all"])
}

/// Returns a command that prints a page, or fails.
fn get(sandbox: &Sandbox, url: &str) -> String {
    format!(
        "{} {url}",
        if sandbox.target == Target::Busybox {
            "wget -q -O -"
        } else {
            "curl --silent --fail"
        }
    )
}

/// Returns the summary and status of each history entry for `tool`, oldest first.
fn recorded(sandbox: &Sandbox, tool: &str) -> Vec<String> {
    let log = sandbox.rig.run(&["log", "--json", &sandbox.id]).json();
    let words = |entry: &Value| {
        ["summary", "status"]
            .map(|field| entry[field].as_str().unwrap())
            .join(" ")
    };
    log.as_array()
        .unwrap()
        .iter()
        .filter(|entry| entry["tool"] == tool)
        .map(words)
        .collect()
}
