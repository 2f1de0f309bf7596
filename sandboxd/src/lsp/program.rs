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
    setup::{DEFAULT_PATH, DaemonContext},
};

const TRIAL_MS: u64 = 20_000;

#[derive(Default)]
pub(super) struct Found {
    pub program: String,
    /// The `tsserver.js` that the server must use.
    pub tsserver: Option<PathBuf>,
    /// The project's folders that were taken out of search paths other than PATH.
    pub project_import_paths: Vec<PathBuf>,
    /// PATH, as it was searched, and the server's other guarded paths.
    search_paths: BTreeMap<String, String>,
}

pub(super) async fn find(server: &LanguageServer, context: &DaemonContext) -> Result<Found> {
    let name = server
        .command
        .first()
        .ok_or_else(|| Reason::InvalidInput.because("the server has no command"))?;
    let guards_path = server
        .guarded_paths
        .iter()
        .any(|variable| variable == "PATH");
    let mut folders = Vec::new();
    let mut skipped = Vec::new();
    for folder in env::split_paths(&variable("PATH", server, context).await?)
        .chain(env::split_paths(DEFAULT_PATH))
    {
        // A relative one would find a program of the project's.
        if !folder.is_absolute() || folders.contains(&folder) {
            continue;
        }
        if guards_path && is_in_project(&folder, context) {
            skipped.push(folder)
        } else {
            folders.push(folder)
        }
    }
    let path = join(&folders);
    let mut found = Found {
        search_paths: [("PATH".to_owned(), path.clone())].into(),
        ..Default::default()
    };
    for guarded in server
        .guarded_paths
        .iter()
        .filter(|variable| *variable != "PATH")
    {
        let value = variable(guarded, server, context).await?;
        if !value.is_empty() {
            let (inside, outside): (Vec<_>, Vec<_>) =
                env::split_paths(&value).partition(|folder| is_in_project(folder, context));
            found.project_import_paths.extend(inside);
            found.search_paths.insert(guarded.clone(), join(&outside));
        }
    }
    let not_searched = if skipped.is_empty() {
        String::new()
    } else {
        format!(
            ". Only the mode allow_all searches the workspace's {}",
            join(&skipped).replace(':', ", ")
        )
    };
    let missing = |what: String| {
        Reason::Setup
            .because(format!(
                "the {} language server cannot run: {what}. Searched {}{not_searched}",
                server.name,
                path.replace(':', ", ")
            ))
            .hint("install it in the sandbox's image, or take the language out of the profile's `lsp`")
    };
    let candidates = |name: &str| -> Vec<PathBuf> {
        let all = if name.contains('/') {
            vec![context.absolute(name)]
        } else {
            folders.iter().map(|folder| folder.join(name)).collect()
        };
        all.into_iter()
            .filter(|file| {
                file.metadata()
                    .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
            })
            .collect()
    };
    let mut tsservers = server.tsservers.iter().flat_map(|name| {
        if name.contains('/') {
            vec![context.absolute(name)]
        } else {
            candidates(name)
        }
    });
    found.tsserver =
        tsservers.find_map(|program| typescript::tsserver_of(&program, &context.workspace));
    let mut flaw: Option<Failure> = None;
    for file in candidates(name) {
        found.program = file.to_string_lossy().into_owned();
        let lacking = interpreter(&file)
            .into_iter()
            .chain(server.needs.clone())
            .find(|needed| candidates(needed).is_empty());
        let problem = match lacking {
            Some(needed) => format!("{} needs {needed:?}, which is missing", found.program),
            None if found.tsserver.is_none() && !server.tsservers.is_empty() => {
                return Err(missing("there is no tsserver of a TypeScript package outside the workspace, and only the mode allow_all runs the project's own".into())
                    .hint("run `npm install --global typescript` in the image, or name its lib/tsserver.js as `tsserver.path` in the server's initialization_options"));
            }
            None if server.trial.is_empty() => return Ok(found),
            None => match trial(found.start(server, &server.trial, context), context).await? {
                (true, _) => return Ok(found),
                (false, said) => format!(
                    "{} fails: {}",
                    found.program,
                    said.lines().next().unwrap_or_default()
                ),
            },
        };
        flaw.get_or_insert(missing(problem));
    }
    Err(flaw.unwrap_or_else(|| missing(format!("there is no {name}"))))
}

impl Found {
    pub(super) fn start(
        &self,
        server: &LanguageServer,
        arguments: &[String],
        context: &DaemonContext,
    ) -> StartRequest {
        let mut env = server.env.clone();
        env.extend(self.search_paths.clone());
        let mut argv = Vec::new();
        // `init` runs first, and would put the project's folders back.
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

/// A relative folder starts from the project's root, where the server runs.
fn is_in_project(folder: &Path, context: &DaemonContext) -> bool {
    // The folder may be made later, below a link that is there now.
    let resolved = folder
        .ancestors()
        .find_map(|existing| existing.canonicalize().ok());
    !folder.is_absolute()
        || folder.starts_with(&context.workspace)
        || resolved.is_some_and(|resolved| resolved.starts_with(&context.workspace))
}

fn join(folders: &[PathBuf]) -> String {
    Vec::from_iter(folders.iter().map(|folder| folder.to_string_lossy())).join(":")
}

/// The value that a command would see.
async fn variable(name: &str, server: &LanguageServer, context: &DaemonContext) -> Result<String> {
    if server.init.is_empty() {
        let inherited = || {
            context
                .env
                .get(OsStr::new(name))
                .map(|value| value.to_string_lossy().into_owned())
        };
        return Ok(server
            .env
            .get(name)
            .cloned()
            .or_else(inherited)
            .unwrap_or_default());
    }
    let script = Some(format!(r#"printf '\n%s' "${{{name}-}}""#));
    let (_, said) = trial(
        StartRequest {
            script,
            init: server.init.clone(),
            env: server.env.clone(),
            ..Default::default()
        },
        context,
    )
    .await?;
    Ok(said.rsplit('\n').next().unwrap_or_default().to_owned())
}

async fn trial(request: StartRequest, context: &DaemonContext) -> Result<(bool, String)> {
    output(
        StartRequest {
            timeout_ms: TRIAL_MS,
            ..request
        },
        context,
    )
    .await
}

/// Whether a command succeeds, and the end of what it prints.
pub(super) async fn output(
    request: StartRequest,
    context: &DaemonContext,
) -> Result<(bool, String)> {
    let (_, mut events) = process::spawn(
        &StartRequest {
            merge_output: true,
            ..request
        },
        context,
    )
    .await?;
    let mut said = Vec::new();
    while let Some(event) = events.next().await {
        match event {
            Event::Stdout(data) => {
                said.drain(..said.len().saturating_sub(64 << 10));
                said.extend_from_slice(&data);
            }
            Event::Exit(exit) => {
                return Ok((
                    exit.code == Some(0),
                    String::from_utf8_lossy(&said).into_owned(),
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
    let through_env = first.ends_with("/env") && Path::new(first).exists();
    Some(
        words
            .find(|word| through_env && !word.starts_with('-') && !word.contains('='))
            .unwrap_or(first)
            .to_owned(),
    )
}
