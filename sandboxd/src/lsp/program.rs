//! Finds a server's program, and checks that it can run.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsStr,
    fs::File,
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{LanguageServer, StartRequest, start_response::Event},
};

use super::typescript;
use crate::{
    process,
    setup::{DEFAULT_PATH, DaemonContext, ProgramSource},
};

const TRIAL_TIMEOUT_MS: u64 = 20_000;

#[derive(Default)]
pub(super) struct ServerProgram {
    pub program: String,
    /// The `tsserver.js` that the server must use.
    pub tsserver: Option<PathBuf>,
    /// The project's directories that were taken out of search paths other than PATH.
    pub project_import_paths: Vec<PathBuf>,
    /// PATH, as it was searched, and the server's other guarded paths.
    search_paths: BTreeMap<String, String>,
}

/// The directories of `PATH` in which programs are looked for.
struct SearchPath<'a> {
    context: &'a DaemonContext,
    directories: Vec<PathBuf>,
    /// Directories that were left out because they are in the project.
    skipped: Vec<PathBuf>,
}

impl<'a> SearchPath<'a> {
    async fn new(server: &LanguageServer, context: &'a DaemonContext) -> Result<Self> {
        let is_guarded = server.guarded_paths.iter().any(|name| name == "PATH");
        let path = variable("PATH", server, context).await?;
        let mut directories = Vec::new();
        let mut skipped = Vec::new();
        for directory in env::split_paths(&path).chain(env::split_paths(DEFAULT_PATH)) {
            // A relative directory would find one of the project's programs.
            if !directory.is_absolute() || directories.contains(&directory) {
                continue;
            }
            if is_guarded && is_in_project(&directory, context) {
                skipped.push(directory);
            } else {
                directories.push(directory);
            }
        }
        Ok(Self {
            context,
            directories,
            skipped,
        })
    }

    /// The executable files that `name` may stand for, in order.
    fn executables(&self, name: &str) -> Vec<PathBuf> {
        let mut files = if name.contains('/') {
            vec![self.context.absolute(name)]
        } else {
            self.directories
                .iter()
                .map(|directory| directory.join(name))
                .collect()
        };
        files.retain(|file| {
            file.metadata().is_ok_and(|metadata| {
                metadata.is_file() && metadata.permissions().mode() & 0o111 != 0
            })
        });
        files
    }

    fn find_tsserver(&self, server: &LanguageServer) -> Option<PathBuf> {
        for name in &server.tsservers {
            // A path may name `tsserver.js` itself, which need not be executable.
            let programs = if name.contains('/') {
                vec![self.context.absolute(name)]
            } else {
                self.executables(name)
            };
            for program in programs {
                if let Some(tsserver) = typescript::tsserver_of(&program, &self.context.workspace) {
                    return Some(tsserver);
                }
            }
        }
        None
    }

    fn cannot_run(&self, server: &LanguageServer, problem: &str) -> Failure {
        let list = |directories: &[PathBuf]| join(directories).replace(':', ", ");
        let mut message = format!(
            "the {} language server cannot run: {problem}. Searched {}",
            server.name,
            list(&self.directories)
        );
        if !self.skipped.is_empty() {
            message.push_str(". Only the mode allow_all searches the workspace's ");
            message.push_str(&list(&self.skipped));
        }
        let how_to_add = how_to_add(server, self.context.program_source);
        let hint = format!("{how_to_add}, or take the language out of the profile's `lsp`");
        Reason::Setup.because(message).hint(hint)
    }
}

fn how_to_add(server: &LanguageServer, source: ProgramSource) -> &'static str {
    let program = server.command.first().map_or("", String::as_str);
    match (source, program) {
        (ProgramSource::Host, "gopls") => "put go and gopls on your PATH and add `--toolchain go`",
        (ProgramSource::Host, "rust-analyzer") => {
            "run `rustup component add rust-analyzer` on the host and add `--toolchain rust`"
        }
        (ProgramSource::Host, "pyright-langserver") => {
            "run `npm install --global pyright` on the host and add `--toolchain node`"
        }
        (ProgramSource::Host, "typescript-language-server") => {
            "run `npm install --global typescript typescript-language-server` on the host and add `--toolchain node`"
        }
        _ => source.how_to_add(),
    }
}

/// Returns the first candidate for the server's program that can run, or the problem with the first that cannot.
pub(super) async fn find(
    server: &LanguageServer,
    context: &DaemonContext,
) -> Result<ServerProgram> {
    let Some(name) = server.command.first() else {
        return Err(Reason::InvalidInput.because("the server has no command"));
    };
    let search_path = SearchPath::new(server, context).await?;
    let mut found = ServerProgram::default();
    found
        .search_paths
        .insert("PATH".to_owned(), join(&search_path.directories));
    for guarded in &server.guarded_paths {
        if guarded == "PATH" {
            continue;
        }
        let value = variable(guarded, server, context).await?;
        if value.is_empty() {
            continue;
        }
        let (inside, elsewhere): (Vec<_>, Vec<_>) =
            env::split_paths(&value).partition(|directory| is_in_project(directory, context));
        found.project_import_paths.extend(inside);
        found.search_paths.insert(guarded.clone(), join(&elsewhere));
    }
    found.tsserver = search_path.find_tsserver(server);

    let mut first_problem = None;
    for file in search_path.executables(name) {
        found.program = file.to_string_lossy().into_owned();
        let mut needs = interpreter(&file).into_iter().chain(server.needs.clone());
        if let Some(missing) = needs.find(|needed| search_path.executables(needed).is_empty()) {
            first_problem.get_or_insert(format!(
                "{} needs {missing:?}, which is missing",
                found.program
            ));
            continue;
        }
        if found.tsserver.is_none() && !server.tsservers.is_empty() {
            let problem = "there is no tsserver of a TypeScript package outside the workspace, and only the mode allow_all runs the project's own";
            let place = match context.program_source {
                ProgramSource::Image => "in the image",
                ProgramSource::Host => "on the host and add `--toolchain node`",
                ProgramSource::Machine => "where the daemon runs",
            };
            let hint = format!(
                "run `npm install --global typescript` {place}, or name its lib/tsserver.js as `tsserver.path` in the server's initialization_options"
            );
            return Err(search_path.cannot_run(server, problem).hint(hint));
        }
        if server.trial.is_empty() {
            return Ok(found);
        }
        let (succeeded, printed) =
            trial(found.start_request(server, &server.trial, context), context).await?;
        if succeeded {
            return Ok(found);
        }
        let first_line = printed.lines().next().unwrap_or_default();
        first_problem.get_or_insert(format!("{} fails: {first_line}", found.program));
    }
    let problem = first_problem.unwrap_or_else(|| format!("there is no {name}"));
    Err(search_path.cannot_run(server, &problem))
}

impl ServerProgram {
    pub(super) fn start_request(
        &self,
        server: &LanguageServer,
        arguments: &[String],
        context: &DaemonContext,
    ) -> StartRequest {
        let mut env = server.env.clone();
        env.extend(self.search_paths.clone());
        let mut argv = Vec::new();
        // `init` runs first, and would put the project's directories back.
        if let Some(shell) = &context.shell
            && !server.init.is_empty()
            && !server.guarded_paths.is_empty()
        {
            let shell = shell.to_string_lossy().into_owned();
            let script = r#"while [ "$1" != -- ]; do export "$1"; shift; done; shift; exec "$@""#;
            argv.extend([shell.clone(), "-c".into(), script.into(), shell]);
            argv.extend(
                self.search_paths
                    .iter()
                    .map(|(name, value)| format!("{name}={value}")),
            );
            argv.push("--".into());
        }
        argv.push(self.program.clone());
        argv.extend_from_slice(arguments);
        let argv = argv.into_iter().map(Into::into).collect();
        StartRequest {
            argv,
            env,
            init: server.init.clone(),
            ..Default::default()
        }
    }
}

/// A relative directory starts from the project's root, where the server runs.
fn is_in_project(directory: &Path, context: &DaemonContext) -> bool {
    // The directory may be made later, below a link that is there now.
    let resolved = directory
        .ancestors()
        .find_map(|existing| existing.canonicalize().ok());
    !directory.is_absolute()
        || directory.starts_with(&context.workspace)
        || resolved.is_some_and(|resolved| resolved.starts_with(&context.workspace))
}

fn join(directories: &[PathBuf]) -> String {
    Vec::from_iter(
        directories
            .iter()
            .map(|directory| directory.to_string_lossy()),
    )
    .join(":")
}

/// Returns the value of an environment variable as a command would see it, after `init`.
async fn variable(name: &str, server: &LanguageServer, context: &DaemonContext) -> Result<String> {
    let configured = |name: &str| {
        if let Some(value) = server.env.get(name) {
            return value.clone();
        }
        let inherited = context.env.get(OsStr::new(name));
        inherited
            .map(|value| value.to_string_lossy().into_owned())
            .unwrap_or_default()
    };
    if server.init.is_empty() {
        return Ok(configured(name));
    }
    let mut env = server.env.clone();
    // A command's own PATH may end with directories that any command can write to.
    env.insert("PATH".into(), configured("PATH"));
    let script = Some(format!(r#"printf '\n%s' "${{{name}-}}""#));
    let request = StartRequest {
        script,
        init: server.init.clone(),
        env,
        ..Default::default()
    };
    let (_, printed) = trial(request, context).await?;
    Ok(printed.rsplit('\n').next().unwrap_or_default().to_owned())
}

async fn trial(request: StartRequest, context: &DaemonContext) -> Result<(bool, String)> {
    let request = StartRequest {
        timeout_ms: TRIAL_TIMEOUT_MS,
        ..request
    };
    output(request, context).await
}

/// Runs a command. Returns whether it succeeded, and the end of its output.
pub(super) async fn output(
    request: StartRequest,
    context: &DaemonContext,
) -> Result<(bool, String)> {
    let request = StartRequest {
        merge_output: true,
        ..request
    };
    let (_, mut events) = process::spawn(&request, context).await?;
    let mut printed = Vec::new();
    while let Some(event) = events.next().await {
        match event {
            Event::Stdout(data) => {
                printed.drain(..printed.len().saturating_sub(64 << 10));
                printed.extend_from_slice(&data);
            }
            Event::Exit(exit) => {
                return Ok((
                    exit.code == Some(0),
                    String::from_utf8_lossy(&printed).into_owned(),
                ));
            }
            _ => {}
        }
    }
    Ok((false, String::new()))
}

/// The program that a script's first line names, through `env` if it does so.
fn interpreter(file: &Path) -> Option<String> {
    let mut start = Vec::new();
    File::open(file)
        .ok()?
        .take(256)
        .read_to_end(&mut start)
        .ok()?;
    let line = String::from_utf8_lossy(
        start
            .strip_prefix(b"#!")?
            .split(|byte| *byte == b'\n')
            .next()?,
    );
    let mut words = line.split([' ', '\t']).filter(|word| !word.is_empty());
    let first = words.next()?;
    if first.ends_with("/env")
        && Path::new(first).exists()
        && let Some(program) = words.find(|word| !word.starts_with('-') && !word.contains('='))
    {
        return Some(program.to_owned());
    }
    Some(first.to_owned())
}
