//! A profile's `lsp` option, and the servers that it stands for.

use std::{collections::BTreeMap, fmt};

use sandboxd_proto::daemon::LanguageServer;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::parse_choice;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct LspSettings {
    pub languages: Vec<Language>,
    pub servers: BTreeMap<String, ServerSettings>,
    pub timeout_ms: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Typescript,
    Python,
    Go,
    Rust,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerSettings {
    command: Option<Command>,
    extensions: Vec<String>,
    env: BTreeMap<String, String>,
    initialization_options: Map<String, Value>,
    settings: Map<String, Value>,
    root_markers: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(untagged, expecting = "a command is a list of words")]
enum Command {
    Words(Vec<String>),
    Line(String),
}

impl fmt::Display for Language {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

impl LspSettings {
    /// The operator's own come first, and so win an extension. Unless `may_run_code`, those of the four languages are
    /// told to run none of the project's.
    pub fn servers(&self, may_run_code: bool) -> Vec<LanguageServer> {
        let mut names: Vec<_> = self.servers.keys().cloned().collect();
        for language in self.languages.iter().map(ToString::to_string) {
            names.extend(Some(language).filter(|language| !names.contains(language)));
        }
        names
            .into_iter()
            .map(|name| self.server(name, may_run_code))
            .collect()
    }

    fn server(&self, name: String, may_run_code: bool) -> LanguageServer {
        let own = self.servers.get(&name).cloned().unwrap_or_default();
        let Preset {
            mut server,
            mut options,
            mut settings,
            careful_options,
            careful_env,
            guarded_paths,
            hazards,
        } = parse_choice("language", &name)
            .map(Language::preset)
            .unwrap_or_default();
        if let Some(command) = own.command {
            server.command = match command {
                Command::Words(words) => words,
                Command::Line(line) => words(&line),
            };
            (server.needs, server.trial) = Default::default();
        }
        if !own.extensions.is_empty() {
            server.extensions = extensions(&own.extensions.join(" "));
        }
        server
            .root_markers
            .splice(..0, own.root_markers.iter().cloned());
        server.project_files.extend(own.root_markers);
        server.env.extend(own.env);
        merge(&mut options, own.initialization_options.into());
        if !may_run_code {
            let is_deno = server
                .command
                .iter()
                .any(|word| word.rsplit('/').next() == Some("deno"));
            if name == "typescript" && is_deno {
                for file in ["deno.json", "deno.jsonc"] {
                    server.hazards.insert(file.into(), DENO_HAZARD.into());
                }
            } else if name == "typescript" {
                server
                    .tsservers
                    .extend(options["tsserver"]["path"].as_str().map(str::to_owned));
                server.tsservers.push("tsserver".into());
            }
            server.guarded_paths = words(guarded_paths);
            merge(&mut options, careful_options);
            let owned = |(name, value): &(&str, &str)| ((*name).to_owned(), (*value).to_owned());
            server.env.extend(careful_env.iter().map(owned));
            server.hazards.extend(hazards.iter().map(owned));
        }
        // Some servers ask again for what they were given at the start, under their program's name.
        let program = server
            .command
            .first()
            .and_then(|program| program.rsplit('/').next())
            .unwrap_or_default();
        merge(&mut settings, json!({program: options}));
        merge(&mut settings, own.settings.into());
        LanguageServer {
            name,
            initialization_options_json: options.to_string(),
            settings_json: settings.to_string(),
            ..server
        }
    }
}

#[derive(Default)]
struct Preset {
    server: LanguageServer,
    options: Value,
    settings: Value,
    /// What keeps it from running the project's code.
    careful_options: Value,
    careful_env: &'static [(&'static str, &'static str)],
    /// Variables that must not lead it to code in the workspace.
    guarded_paths: &'static str,
    /// Settings in a project's files that nothing overrides.
    hazards: &'static [(&'static str, &'static str)],
}

const NONSENSE: &str = "\n}{ )(\n";
/// A backslash could spell any of the others.
const CARGO_HAZARD: &str =
    r#"\bPATH\b|\bLD_\w*|\bRUSTUP_\w*|codegen.backend|llvm.plugins|\binclude\b|["']@|\\[uUx]"#;
/// rust-analyzer runs the `rustc` in the sysroot that a project names.
const SYSROOT_HAZARD: &str = r#""sysroot"|\\u"#;
/// asdf and mise run a tool from the folder that follows this.
const ASDF_HAZARD: &str = r"\bpath:";
/// Deno loads the lint plugins that a project names.
const DENO_HAZARD: &str = r"\bplugins\b|\\[ux]";
/// Python imports these modules as it starts, and an editable install puts the project on its path.
const ANY_CODE: &str = r"(?-u:\w)+";
const TOOLCHAIN_HAZARD: &str = r#"\bpath\b|(?m:^)\s*/|["']/|\\"#;

impl Language {
    fn preset(self) -> Preset {
        let server =
            |command, own_extensions, root_markers, project_files, libraries| LanguageServer {
                command: words(command),
                extensions: extensions(own_extensions),
                root_markers: words(root_markers),
                project_files: words(project_files),
                libraries: words(libraries),
                ..Default::default()
            };
        match self {
            Self::Typescript => Preset {
                server: LanguageServer {
                    canary: NONSENSE.into(),
                    ..server(
                        "typescript-language-server --stdio",
                        "ts tsx mts cts js jsx mjs cjs",
                        "tsconfig.json jsconfig.json deno.json package.json",
                        "tsconfig.json tsconfig.base.json jsconfig.json deno.json package.json",
                        "node_modules node_modules/@types",
                    )
                },
                // The syntax server would answer before the project is loaded, from the one file.
                options: json!({"disableAutomaticTypingAcquisition": true, "tsserver": {"useSyntaxServer": "never"}}),
                // The daemon replaces this with the path of a TypeScript from outside the workspace.
                careful_options: json!({"tsserver": {"path": "tsserver"}}),
                guarded_paths: "PATH",
                hazards: &[(".tool-versions", ASDF_HAZARD)],
                ..Default::default()
            },
            Self::Python => Preset {
                server: LanguageServer {
                    needs: words("node"),
                    canary: NONSENSE.into(),
                    env: [("PYRIGHT_PYTHON_IGNORE_WARNINGS".into(), "1".into())].into(),
                    ..server(
                        "pyright-langserver --stdio",
                        "py pyi",
                        "pyrightconfig.json pyproject.toml setup.py setup.cfg",
                        "pyrightconfig.json pyproject.toml",
                        ".venv/lib/*/site-packages venv/lib/*/site-packages ~/.local/lib/*/site-packages",
                    )
                },
                settings: json!({"python": {"analysis": {"autoSearchPaths": true}}}),
                // The server runs `python` to learn where the packages are.
                guarded_paths: "PATH PYTHONPATH",
                hazards: &[
                    (".tool-versions", ASDF_HAZARD),
                    ("sitecustomize.py", ANY_CODE),
                    ("usercustomize.py", ANY_CODE),
                    ("sitecustomize/__init__.py", ANY_CODE),
                    ("usercustomize/__init__.py", ANY_CODE),
                ],
                ..Default::default()
            },
            Self::Go => Preset {
                server: LanguageServer {
                    needs: words("go"),
                    // It finds errors of syntax even where it cannot load the package.
                    canary: "\nvar _ int = \"\"\n".into(),
                    ..server(
                        "gopls",
                        "go",
                        "go.work go.mod",
                        "go.work go.mod go.sum",
                        "~/go/pkg/mod/* $GOPATH/pkg/mod/* $GOMODCACHE/*",
                    )
                },
                // With a delay, it publishes a quick and partial pass first.
                options: json!({"diagnosticsDelay": "0s", "symbolScope": "workspace"}),
                careful_env: &[("GOTOOLCHAIN", "local")],
                guarded_paths: "PATH",
                hazards: &[(".tool-versions", ASDF_HAZARD)],
                ..Default::default()
            },
            Self::Rust => Preset {
                server: LanguageServer {
                    needs: words("cargo rustc"),
                    // rustup leaves a program of this name even where the server is not installed.
                    trial: words("--version"),
                    // Without a network, cargo would go on trying for half a minute.
                    env: [("CARGO_NET_OFFLINE".into(), "true".into())].into(),
                    ..server(
                        "rust-analyzer",
                        "rs",
                        "Cargo.lock Cargo.toml",
                        "Cargo.toml build.rs .cargo/config.toml rust-toolchain.toml",
                        "~/.cargo/registry/cache/* ~/.cargo/git/db $CARGO_HOME/registry/cache/* $CARGO_HOME/git/db",
                    )
                },
                options: json!({
                    "checkOnSave": false,
                    "cachePriming": {"enable": false},
                    // Otherwise the standard library resolves only if its own dependencies have been fetched.
                    "cargo": {"sysrootQueryMetadata": "none"},
                    // Its own check of types is among these.
                    "diagnostics": {"experimental": {"enable": true}},
                    "workspace": {"symbol": {"search": {"kind": "all_symbols"}}},
                }),
                careful_options: json!({"checkOnSave": false, "cargo": {"buildScripts": {"enable": false}}, "procMacro": {"enable": false}}),
                // These win over a project's .cargo/config.toml.
                careful_env: &[
                    ("RUSTC", "rustc"),
                    ("RUSTC_WRAPPER", ""),
                    ("RUSTC_WORKSPACE_WRAPPER", ""),
                ],
                guarded_paths: "PATH",
                hazards: &[
                    (".tool-versions", ASDF_HAZARD),
                    ("rust-project.json", SYSROOT_HAZARD),
                    (".rust-project.json", SYSROOT_HAZARD),
                    (".cargo/config", CARGO_HAZARD),
                    (".cargo/config.toml", CARGO_HAZARD),
                    ("rust-toolchain", TOOLCHAIN_HAZARD),
                    ("rust-toolchain.toml", TOOLCHAIN_HAZARD),
                ],
                ..Default::default()
            },
        }
    }
}

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(str::to_owned).collect()
}

/// Each with the protocol's name for its language, which for most is the extension itself.
fn extensions(list: &str) -> BTreeMap<String, String> {
    let entry = |given: &str| {
        let extension = given.trim_start_matches(['*', '.']).to_lowercase();
        let language = match extension.as_str() {
            "ts" | "mts" | "cts" => "typescript",
            "js" | "mjs" | "cjs" => "javascript",
            "tsx" => "typescriptreact",
            "jsx" => "javascriptreact",
            "py" | "pyi" => "python",
            "rs" => "rust",
            "rb" => "ruby",
            "h" => "c",
            "cc" | "cxx" | "hpp" => "cpp",
            "cs" => "csharp",
            "kt" => "kotlin",
            "md" => "markdown",
            "sh" | "bash" => "shellscript",
            "yml" => "yaml",
            same => same,
        };
        (extension.clone(), language.to_owned())
    };
    list.split_whitespace().map(entry).collect()
}

fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => over
            .into_iter()
            .for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value)),
        (_, Value::Null) => {}
        (base, over) => *base = over,
    }
}
