//! The quirks of particular servers. The protocol has no way to say "I have loaded the whole project".

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{
    connection::{ServerState, list},
    project,
};

pub(super) const TSSERVER: &str = "typescript.tsserverRequest";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    /// Reports its status in a notification.
    RustAnalyzer,
    /// Logs a message when it has found the project's files.
    Pyright,
    /// Forwards requests to tsserver, which loads the project before it answers.
    Typescript,
    /// gopls and Deno hold every request until they are ready.
    Blocking,
    Unknown,
}

/// What has been learned from server-specific messages.
#[derive(Default)]
pub(super) struct ServerHints {
    is_pyright: bool,
    has_found_files: bool,
    pub status: Value,
    /// How many times rust-analyzer has said that it is loading the project.
    pub loads: u64,
    /// The last error that the server asked to show to the user.
    pub error: String,
}

impl ServerHints {
    pub(super) fn note(&mut self, method: &str, params: &Value) {
        let message = params["message"].as_str().unwrap_or_default();
        match method {
            "experimental/serverStatus" => {
                self.loads += u64::from(params["quiescent"] != true);
                self.status = params.clone();
            }
            "window/showMessage" if params["type"] == 1 => self.error = message.into(),
            "window/logMessage" => {
                self.is_pyright |= message.to_lowercase().contains("pyright language server");
                self.has_found_files |= message == "No source files found."
                    || (message.starts_with("Found ") && message.contains(" source file"));
            }
            _ => {}
        }
    }
}

impl Dialect {
    /// Identifies the server from its reply to `initialize`, and from what it has logged so far.
    pub(super) fn of(initialize_result: &Value, server_state: &ServerState) -> Self {
        match initialize_result["serverInfo"]["name"].as_str() {
            Some("rust-analyzer") => Self::RustAnalyzer,
            Some("gopls" | "deno-language-server") => Self::Blocking,
            _ if server_state.hints.is_pyright => Self::Pyright,
            _ if list(&initialize_result["capabilities"]["executeCommandProvider"]["commands"])
                .any(|command| command == TSSERVER) =>
            {
                Self::Typescript
            }
            _ => Self::Unknown,
        }
    }

    pub(super) fn is_ready(self, server_state: &ServerState) -> bool {
        match self {
            Self::RustAnalyzer => server_state.hints.status["quiescent"] == true,
            Self::Pyright => server_state.hints.has_found_files,
            Self::Blocking => true,
            Self::Typescript | Self::Unknown => server_state.busy.is_empty(),
        }
    }

    /// What the server says is wrong with the project, or "".
    pub(super) fn complaint(self, server_state: &ServerState) -> &str {
        match self {
            Self::RustAnalyzer if server_state.hints.status["health"] == "ok" => "",
            Self::RustAnalyzer => server_state.hints.status["message"]
                .as_str()
                .unwrap_or_default(),
            _ => &server_state.hints.error,
        }
    }
}

/// Adds the packages of the project's virtual environment to pyright's paths. Naming its interpreter instead would make
/// pyright run it. `import_paths` are the directories that were removed from `PYTHONPATH` for the same reason.
pub(super) fn add_environment(settings: &mut Value, root: &Path, import_paths: &[PathBuf]) {
    let packages = project::library_mtimes(
        &[".venv", "venv"].map(|name| root.join(name).join("lib/*/site-packages")),
    );
    if let Some(analysis) = settings
        .pointer_mut("/python/analysis")
        .and_then(Value::as_object_mut)
    {
        let directories = import_paths
            .iter()
            .map(|directory| root.join(directory))
            .chain(packages.into_keys());
        let directories =
            Vec::from_iter(directories.map(|directory| directory.to_string_lossy().into_owned()));
        analysis.entry("extraPaths").or_insert(json!(directories));
    }
}
