//! A profile's `permissions` table.

use serde::{Deserialize, Serialize};

use super::{Approver, Mode};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Permissions {
    pub mode: Mode,
    pub allow: Vec<String>,
    pub ask: Vec<String>,
    pub deny: Vec<String>,
    /// Who answers when an MCP client makes the call. By default that depends on who started the server.
    pub approver: Option<Approver>,
}
