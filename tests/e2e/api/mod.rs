//! The public API: who may do what, and what survives retries and restarts.

mod access;
mod audit;
mod logging;
mod narrowing;
mod once;
mod reload;
mod remote;
mod stopping;

use sandboxd_proto::Result;
use sandboxd_tests::Rpc;
use serde_json::Value;

/// Makes a call, and returns its replies as one string.
fn ask(rpc: &Rpc, method: &str, request: &Value) -> Result<String> {
    // `Watch` never ends, and its first message is only a cursor.
    let most = if method == "Watch" { 2 } else { usize::MAX };
    rpc.open(method, request.clone())?
        .take(most)
        .map(|reply| Ok(reply?.to_string()))
        .collect()
}
