//! Finds a server's program, and checks that it can run.

use std::{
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

use crate::{
    process,
    setup::{DEFAULT_PATH, Surroundings},
};

const TRIAL_MS: u64 = 20_000;

pub(super) struct Found {
    pub program: String,
    /// The folders that were searched, as the server's PATH.
    pub path: String,
}

pub(super) async fn find(server: &LanguageServer, around: &Surroundings) -> Result<Found> {
    let name = server.command.first().ok_or_else(|| Reason::InvalidInput.because("the server has no command"))?;
    let mut folders = Vec::new();
    for folder in env::split_paths(&own_path(server, around).await?).chain(env::split_paths(DEFAULT_PATH)) {
        // A relative one would find a program of the project's.
        if folder.is_absolute() && !folders.contains(&folder) {
            folders.push(folder);
        }
    }
    let path = Vec::from_iter(folders.iter().map(|folder| folder.to_string_lossy())).join(":");
    let missing = |what: String| {
        Reason::Setup
            .because(format!(
                "the {} language server cannot run: {what}. Searched {}",
                server.name,
                path.replace(':', ", ")
            ))
            .hint("install it in the sandbox's image, or take the language out of the profile's `lsp`")
    };
    let candidates = |name: &str| -> Vec<PathBuf> {
        let all = if name.contains('/') {
            vec![around.absolute(name)]
        } else {
            folders.iter().map(|folder| folder.join(name)).collect()
        };
        all.into_iter()
            .filter(|file| file.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0))
            .collect()
    };
    let mut flaw: Option<Failure> = None;
    for file in candidates(name) {
        let found = Found { program: file.to_string_lossy().into_owned(), path: path.clone() };
        let lacking =
            interpreter(&file).into_iter().chain(server.needs.clone()).find(|needed| candidates(needed).is_empty());
        let problem = match lacking {
            Some(needed) => format!("{} needs {needed:?}, which is missing", found.program),
            None if server.trial.is_empty() => return Ok(found),
            None => match trial(found.start(server, &server.trial), around).await? {
                (true, _) => return Ok(found),
                (false, said) => format!("{} fails: {}", found.program, said.lines().next().unwrap_or_default()),
            },
        };
        flaw.get_or_insert(missing(problem));
    }
    Err(flaw.unwrap_or_else(|| missing(format!("there is no {name}"))))
}

impl Found {
    pub(super) fn start(&self, server: &LanguageServer, arguments: &[String]) -> StartRequest {
        let mut env = server.env.clone();
        env.insert("PATH".into(), self.path.clone());
        let argv = [&self.program].into_iter().chain(arguments).map(|word| word.clone().into()).collect();
        StartRequest { argv, env, init: server.init.clone(), ..Default::default() }
    }
}

/// As a command would have it.
async fn own_path(server: &LanguageServer, around: &Surroundings) -> Result<String> {
    if server.init.is_empty() {
        let inherited = || around.env.get(OsStr::new("PATH")).map(|path| path.to_string_lossy().into_owned());
        return Ok(server.env.get("PATH").cloned().or_else(inherited).unwrap_or_default());
    }
    let script = Some(r#"printf '\n%s' "$PATH""#.to_owned());
    let (_, said) = trial(
        StartRequest { script, init: server.init.clone(), env: server.env.clone(), ..Default::default() },
        around,
    )
    .await?;
    Ok(said.lines().last().unwrap_or_default().to_owned())
}

async fn trial(request: StartRequest, around: &Surroundings) -> Result<(bool, String)> {
    output(StartRequest { timeout_ms: TRIAL_MS, ..request }, around).await
}

/// Whether a command succeeds, and the end of what it prints.
pub(super) async fn output(request: StartRequest, around: &Surroundings) -> Result<(bool, String)> {
    let (_, mut events) = process::spawn(&StartRequest { merge_output: true, ..request }, around).await?;
    let mut said = Vec::new();
    while let Some(event) = events.next().await {
        match event {
            Event::Stdout(data) => {
                said.drain(..said.len().saturating_sub(64 << 10));
                said.extend_from_slice(&data);
            }
            Event::Exit(exit) => return Ok((exit.code == Some(0), String::from_utf8_lossy(&said).into_owned())),
            _ => {}
        }
    }
    Ok((false, String::new()))
}

/// The program that a script's first line names, through `env` if it does so.
fn interpreter(file: &Path) -> Option<String> {
    let mut start = Vec::new();
    File::open(file).ok()?.take(256).read_to_end(&mut start).ok()?;
    let line = String::from_utf8_lossy(start.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?);
    let mut words = line.split([' ', '\t']).filter(|word| !word.is_empty());
    let first = words.next()?;
    let through_env = first.ends_with("/env") && Path::new(first).exists();
    Some(words.find(|word| through_env && !word.starts_with('-') && !word.contains('=')).unwrap_or(first).to_owned())
}
