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
    /// The servers to run. Those that the operator defines come first, so they win when two claim an extension. Unless
    /// `may_run_code`, the servers of the preset languages are configured to run none of the project's code.
    pub fn servers(&self, may_run_code: bool) -> Vec<LanguageServer> {
        let mut names: Vec<_> = self.servers.keys().cloned().collect();
        for language in &self.languages {
            let name = language.to_string();
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
            .into_iter()
            .map(|name| self.server(name, may_run_code))
            .collect()
    }

    /// The preset of that name, if there is one, with the operator's settings laid over it.
    fn server(&self, name: String, may_run_code: bool) -> LanguageServer {
        let overrides = self.servers.get(&name).cloned().unwrap_or_default();
        let mut preset = match parse_choice::<Language>("language", &name) {
            Ok(language) => language.preset(),
            Err(_) => Preset::default(),
        };
        let server = &mut preset.server;
        server.name = name;
        if let Some(command) = overrides.command {
            server.command = match command {
                Command::Words(words) => words,
                Command::Line(line) => words(&line),
            };
            // These checks are about the preset's own command.
            server.needs.clear();
            server.trial.clear();
        }
        if !overrides.extensions.is_empty() {
            server.extensions = extensions(&overrides.extensions.join(" "));
        }
        server
            .root_markers
            .splice(..0, overrides.root_markers.iter().cloned());
        server.project_files.extend(overrides.root_markers);
        server.env.extend(overrides.env);
        merge(&mut preset.options, overrides.initialization_options.into());
        if !may_run_code {
            preset.forbid_project_code();
        }

        let Preset {
            server,
            options,
            mut settings,
            ..
        } = preset;
        // Some servers ask again for their initialization options, under their program's name.
        let program = server.command.first().map_or("", |path| file_name(path));
        merge(&mut settings, json!({program: options}));
        merge(&mut settings, overrides.settings.into());
        LanguageServer {
            initialization_options_json: options.to_string(),
            settings_json: settings.to_string(),
            ..server
        }
    }
}

/// The default configuration of one language's server.
#[derive(Default)]
struct Preset {
    server: LanguageServer,
    options: Value,
    settings: Value,
    /// The options that keep the server from running the project's code.
    safe_options: Value,
    safe_env: &'static [(&'static str, &'static str)],
    /// Variables that must not lead the server to code in the workspace.
    guarded_paths: &'static str,
    /// Project files, each with a pattern for settings that would run code and that no option overrides.
    hazards: &'static [(&'static str, &'static str)],
}

impl Preset {
    fn forbid_project_code(&mut self) {
        let server = &mut self.server;
        let is_deno = server.command.iter().any(|word| file_name(word) == "deno");
        if server.name == "typescript" && is_deno {
            for file in ["deno.json", "deno.jsonc"] {
                server.hazards.insert(file.into(), DENO_HAZARD.into());
            }
        } else if server.name == "typescript" {
            if let Some(path) = self.options["tsserver"]["path"].as_str() {
                server.tsservers.push(path.into());
            }
            server.tsservers.push("tsserver".into());
        }
        server.guarded_paths = words(self.guarded_paths);
        merge(&mut self.options, self.safe_options.take());
        for &(variable, value) in self.safe_env {
            server.env.insert(variable.into(), value.into());
        }
        for &(file, pattern) in self.hazards {
            server.hazards.insert(file.into(), pattern.into());
        }
    }
}

/// Text that is a syntax error in any file. A server that reports no error for it is not checking the file.
const SYNTAX_ERROR: &str = "\n}{ )(\n";
/// Cargo settings that load or run code. An escape sequence matches too, since it could spell any of them.
const CARGO_HAZARD: &str =
    r#"\bPATH\b|\bLD_\w*|\bRUSTUP_\w*|codegen.backend|llvm.plugins|\binclude\b|["']@|\\[uUx]"#;
/// rust-analyzer runs the `rustc` in the sysroot that a project names.
const SYSROOT_HAZARD: &str = r#""sysroot"|\\u"#;
/// asdf and mise run a tool from the directory that follows this.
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
                    canary: SYNTAX_ERROR.into(),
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
                safe_options: json!({"tsserver": {"path": "tsserver"}}),
                guarded_paths: "PATH",
                hazards: &[(".tool-versions", ASDF_HAZARD)],
                ..Default::default()
            },
            Self::Python => Preset {
                server: LanguageServer {
                    needs: words("node"),
                    canary: SYNTAX_ERROR.into(),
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
                    // gopls finds syntax errors even where it cannot load the package, so this is a type error.
                    canary: "\nvar _ int = \"\"\n".into(),
                    ..server(
                        "gopls",
                        "go",
                        "go.work go.mod",
                        "go.work go.mod go.sum",
                        "~/go/pkg/mod/* $GOPATH/pkg/mod/* $GOMODCACHE/*",
                    )
                },
                // With a delay, gopls publishes a quick and partial pass first.
                options: json!({"diagnosticsDelay": "0s", "symbolScope": "workspace"}),
                safe_env: &[("GOTOOLCHAIN", "local")],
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
                    // rust-analyzer's own type check is among these.
                    "diagnostics": {"experimental": {"enable": true}},
                    "workspace": {"symbol": {"search": {"kind": "all_symbols"}}},
                }),
                safe_options: json!({"checkOnSave": false, "cargo": {"buildScripts": {"enable": false}}, "procMacro": {"enable": false}}),
                // These win over a project's .cargo/config.toml.
                safe_env: &[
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

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// Maps each extension to the protocol's ID for its language, which for most is the extension itself.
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

/// Lays `overrides` over `base`, table by table. A `null` overrides nothing.
fn merge(base: &mut Value, overrides: Value) {
    match (base, overrides) {
        (Value::Object(base), Value::Object(overrides)) => {
            for (key, value) in overrides {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (_, Value::Null) => {}
        (base, overrides) => *base = overrides,
    }
}
