//! Tells a model where it works and what it may do there, so that it need not find out by failing.

use std::path::Path;

use sandboxctl_config::{Mode, NetworkSettings};
use sandboxctl_policy::Policy;
use sandboxctl_sandbox::{Sandbox, Spec};

/// How many hosts, routes or rules one sentence names.
const MAX_LISTED: usize = 40;

/// The facts about a sandbox, which need not exist yet.
pub struct Environment<'a> {
    pub spec: &'a Spec,
    pub policy: &'a Policy,
    /// `None` while it depends on an image that has not been read.
    pub working_directory: Option<&'a Path>,
    pub is_mounted: bool,
    pub has_read_only_root: bool,
}

/// Describes an existing sandbox to an agent that has `policy`.
pub fn describe_sandbox(sandbox: &Sandbox, policy: &Policy) -> String {
    let spec = &sandbox.current_spec();
    let environment = Environment {
        spec,
        policy,
        working_directory: Some(&spec.machine.working_directory),
        is_mounted: spec.machine.mount.is_some(),
        has_read_only_root: sandbox.has_read_only_root(),
    };
    environment.describe()
}

impl Environment<'_> {
    /// Returns one line for each topic, or nothing if the model has no workspace.
    pub fn describe(&self) -> String {
        if !self.spec.has_files() || self.spec.tools.options.no_workspace {
            return String::new();
        }
        let mut lines = vec![
            self.workspace(),
            self.permissions(),
            network(&self.spec.restricted_network()),
        ];
        if self.has_read_only_root {
            lines.push("Everything outside the workspace, your home and /tmp is read-only.".into());
        }
        if self.is_mounted {
            lines.push(
                "In the workspace, .git is read-only, so you cannot commit. Editor, shell and agent settings, such as .vscode \
                 and .envrc, change only through write or edit, with approval. Credential files are withheld."
                    .into(),
            );
        }
        lines.join("\n")
    }

    fn workspace(&self) -> String {
        let mut text = match self.working_directory {
            Some(directory) => format!("You work in a sandbox, in {}.", directory.display()),
            None => "You work in a sandbox, in its image's working directory.".into(),
        };
        if self.is_mounted {
            text += " The workspace is the user's own directory, so they see each change at once.";
        }
        text
    }

    fn permissions(&self) -> String {
        let mode = self.policy.mode();
        let meaning = match mode {
            Mode::Default => {
                "reading runs at once, and edits, commands and actions outside the sandbox wait for approval"
            }
            Mode::AcceptEdits => {
                "reading and edits in the workspace run at once, and commands and actions outside the sandbox wait for approval"
            }
            Mode::AllowSandbox => {
                "commands and edits run at once, and actions outside the sandbox wait for approval"
            }
            Mode::ReadOnly => "only reading is allowed",
            Mode::AllowAll => "calls run without approval",
        };
        let mut text = format!("The mode is {mode}: {meaning}.");
        let rules = &self.policy.permissions;
        for (label, rules) in [
            ("Allowed", &rules.allow),
            ("Needs approval", &rules.ask),
            ("Denied", &rules.deny),
        ] {
            if !rules.is_empty() {
                text += &format!(" {label}: {}.", list(rules.clone()));
            }
        }
        text
    }
}

fn network(network: &NetworkSettings) -> String {
    if network.cluster {
        return "Commands can use the cluster's network.".into();
    }
    let hosts = Vec::from_iter(network.listed_hosts().map(ToString::to_string));
    let mut text = if hosts.is_empty() {
        "Commands can reach no host outside the sandbox.".to_owned()
    } else {
        format!("Commands can reach only these hosts: {}.", list(hosts))
    };
    if let Some(only) = &network.only {
        let only = Vec::from_iter(only.iter().map(ToString::to_string));
        text += &format!(" A host must also be among: [{}].", list(only));
    } else if network.ask {
        text += " A connection to another host waits for approval.";
    }
    if !network.routes.is_empty() {
        text += &format!(
            " There are routes to these services: {}.",
            list(network.routes.keys().cloned().collect())
        );
    }
    text
}

fn list(mut items: Vec<String>) -> String {
    if items.len() > MAX_LISTED {
        let more = format!("and {} more", items.len() - MAX_LISTED);
        items.truncate(MAX_LISTED);
        items.push(more);
    }
    items.join(", ")
}
