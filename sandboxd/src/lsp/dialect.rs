//! What is known of particular servers. The protocol has no way to say "I know the whole project now".

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{
    connection::{Heard, list},
    project,
};

pub(super) const TSSERVER: &str = "typescript.tsserverRequest";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    /// It reports its status.
    RustAnalyzer,
    /// It logs when it has found the project's files.
    Pyright,
    /// It passes requests on to tsserver, which loads the project before it answers one.
    Typescript,
    /// gopls and Deno hold every request until they are ready.
    Blocking,
    Unknown,
}

/// The messages of theirs that matter.
#[derive(Default)]
pub(super) struct Signs {
    is_pyright: bool,
    has_found_files: bool,
    pub status: Value,
    /// How many times rust-analyzer has said that it is loading the project.
    pub loads: u64,
    /// The last error that it wanted the user to see.
    pub error: String,
}

impl Signs {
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
    /// `greeting` is the result of `initialize`.
    pub(super) fn of(greeting: &Value, heard: &Heard) -> Self {
        match greeting["serverInfo"]["name"].as_str() {
            Some("rust-analyzer") => Self::RustAnalyzer,
            Some("gopls" | "deno-language-server") => Self::Blocking,
            _ if heard.signs.is_pyright => Self::Pyright,
            _ if list(&greeting["capabilities"]["executeCommandProvider"]["commands"])
                .any(|command| command == TSSERVER) =>
            {
                Self::Typescript
            }
            _ => Self::Unknown,
        }
    }

    pub(super) fn is_ready(self, heard: &Heard) -> bool {
        match self {
            Self::RustAnalyzer => heard.signs.status["quiescent"] == true,
            Self::Pyright => heard.signs.has_found_files,
            Self::Blocking => true,
            Self::Typescript | Self::Unknown => heard.busy.is_empty(),
        }
    }

    /// What it says is wrong with the project.
    pub(super) fn complaint(self, heard: &Heard) -> &str {
        match self {
            Self::RustAnalyzer if heard.signs.status["health"] == "ok" => "",
            Self::RustAnalyzer => heard.signs.status["message"].as_str().unwrap_or_default(),
            _ => &heard.signs.error,
        }
    }
}

/// Shows pyright the packages of the project's virtual environment. To name its interpreter would have that run.
/// `import_paths` are the folders that were taken out of `PYTHONPATH` for the same reason.
pub(super) fn add_environment(settings: &mut Value, root: &Path, import_paths: &[PathBuf]) {
    let packages = project::library_stamps(
        &[".venv", "venv"].map(|name| root.join(name).join("lib/*/site-packages")),
    );
    if let Some(analysis) = settings
        .pointer_mut("/python/analysis")
        .and_then(Value::as_object_mut)
    {
        let folders = import_paths
            .iter()
            .map(|folder| root.join(folder))
            .chain(packages.into_keys());
        let folders = Vec::from_iter(folders.map(|folder| folder.to_string_lossy().into_owned()));
        analysis.entry("extraPaths").or_insert(json!(folders));
    }
}
