//! Finds the languages of an image, and checks that each language server reports an error.

use sandboxctl_config::BackendName;
use sandboxctl_host::home::Home;
use sandboxctl_sandbox::Backends;
use sandboxctl_server::client::Client;
use sandboxd_proto::{Reason, Result, controller::ToolResult};
use serde_json::json;

use super::{Checker, DIRECTORY, data, report::Row};
use crate::{image_store, images};

/// The label in which an image lists the languages that it has servers for.
const LANGUAGES_LABEL: &str = "sandboxd.languages";

/// For each language, a project whose last file has a type error on its second line.
const PROJECTS: [(&str, &[(&str, &str)]); 4] = [
    (
        "typescript",
        &[
            ("tsconfig.json", "{}"),
            ("main.ts", "export {};\nconst count: number = 'text';\n"),
        ],
    ),
    (
        "python",
        &[
            ("pyproject.toml", ""),
            ("main.py", "import os\ncount: int = os.getcwd()\n"),
        ],
    ),
    (
        "go",
        &[
            ("go.mod", "module check\n"),
            (
                "main.go",
                "package check; import \"os\"\nvar Count int = os.TempDir()\n",
            ),
        ],
    ),
    (
        "rust",
        &[
            (
                "Cargo.toml",
                "[package]\nname = 'check'\nversion = '0.1.0'\nedition = '2021'\n[workspace]\n",
            ),
            (
                "src/lib.rs",
                "pub fn count() -> u32 {\n    String::new()\n}\n",
            ),
        ],
    ),
];

/// The languages whose servers the image's label names. The image is looked for where the sandbox will look for it.
pub(super) async fn languages_of(
    client: &Client,
    backends: &Backends,
    image: &str,
    backend: Option<&str>,
    profile: Option<&str>,
) -> Result<Vec<String>> {
    let profile = sandboxctl_config::load(&Home::from_env()?.config, profile.unwrap_or("default"))?;
    let mut settings = profile.sandbox.unwrap_or_default();
    settings.lacks_engine = !backends.has_engine(&backends.host_env());
    let backend = backend.unwrap_or(settings.backend_for_images().as_str());
    let mut labels = if backend == BackendName::DEFAULT.as_str() {
        image_store::pull(client, backends, image.into(), true)
            .await?
            .labels
    } else {
        images::builder(backends).await?.labels(image).await?
    };
    let languages = labels.remove(LANGUAGES_LABEL).unwrap_or_default();
    let names = languages.split([',', ' ']).filter(|name| !name.is_empty());
    Ok(names.map(str::to_owned).collect())
}

impl Checker<'_> {
    /// Checks that a language server reports the error in a faulty file.
    pub(super) async fn check_language(&mut self, name: &str, extensions: &[String]) {
        let project = project_for(extensions);
        // A language without a project gets a file that is invalid in any language.
        let invalid_file = format!("main.{}", extensions.first().map_or("", String::as_str));
        let fallback = [(invalid_file.as_str(), "\n}{ )( \"\n")];
        let files = project.unwrap_or(&fallback);
        let mut path = String::new();
        for (file, content) in files {
            path = format!("{DIRECTORY}/{name}/{file}");
            let _ = self
                .call("write", &json!({"path": path, "content": content}))
                .await;
        }
        let fix =
            "run the server in `sandboxctl shell`, as the image's USER, and see what it lacks";
        let diagnostics = self
            .call("lsp", &json!({"operation": "diagnostics", "path": path}))
            .await;
        let found = match diagnostics {
            Err(failure) if failure.reason == Reason::Setup => Err(failure),
            Err(failure) => Err(failure.hint(fix)),
            Ok(result) => first_error(&result, project.is_some()).ok_or_else(|| {
                Reason::Setup
                    .because(format!(
                        "for a file with an error, it said: {}",
                        result.text.trim()
                    ))
                    .hint(fix)
            }),
        };
        let check = format!("lsp {name}");
        self.rows.push(match found {
            Ok(detail) => Row::passed(check, detail),
            Err(failure) => Row::failed(check, failure),
        });
    }
}

/// The files of the first of the [`PROJECTS`] whose faulty file has one of these extensions.
fn project_for(extensions: &[String]) -> Option<&'static [(&'static str, &'static str)]> {
    for (_, files) in PROJECTS {
        if let Some((faulty_file, _)) = files.last()
            && let Some((_, extension)) = faulty_file.rsplit_once('.')
            && extensions.iter().any(|known| known == extension)
        {
            return Some(files);
        }
    }
    None
}

/// The first line of the first error in complete diagnostics. In one of the `PROJECTS`, the error must be on line 2.
fn first_error(result: &ToolResult, is_known_project: bool) -> Option<String> {
    let data = data(result);
    if data["complete"] != true {
        return None;
    }
    for finding in data["results"].as_array()? {
        if finding["kind"] == "error" && (!is_known_project || finding["line"] == 2) {
            let text = finding["text"].as_str().unwrap_or_default();
            return Some(text.lines().next().unwrap_or_default().to_owned());
        }
    }
    None
}
