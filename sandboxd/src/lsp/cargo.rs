//! Runs `cargo check` for the files as they are now, and reads its messages.
//!
//! rust-analyzer can run it too, but publishes the results from a thread pool. They may arrive after it has reported
//! the end of the run, or in another order, and nothing ties them to a run. A process's own output has no such doubt.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use sandboxd_proto::{
    Reason, Result,
    daemon::{StartRequest, start_response::Event},
};
use serde_json::{Value, json};

use super::{connection::list, program, watch::Watch};
use crate::{blocking, lock, process, setup::DaemonContext};

const MAX_LINE: usize = 64 << 20;
const MAX_PROBLEMS: usize = 10_000;
const MAX_STDERR: usize = 64 << 10;

/// One run of `cargo check`, on behalf of one file or directory.
pub(super) struct Check {
    /// How the server was started. Cargo gets the same directory and environment.
    pub server: StartRequest,
    /// rust-analyzer's options, which say how to check.
    pub options: Value,
    /// The file or directory whose problems are wanted.
    pub scope: PathBuf,
    pub watch: Arc<Mutex<Watch>>,
    pub context: Arc<DaemonContext>,
}

#[derive(Default)]
pub(super) struct Report {
    /// The problems in the scope, each as its file and the protocol's diagnostic.
    pub problems: Vec<(PathBuf, Value)>,
    /// The sources of the crates that compiled without an error. Empty unless the scope is a directory.
    pub compiled: BTreeSet<PathBuf>,
    /// The dep-info files of those crates, which list their sources.
    dep_info: Vec<PathBuf>,
    /// A file outside the scope that has an error.
    pub broken_file: Option<PathBuf>,
    /// What cargo said, if it failed.
    pub failure: Option<String>,
    /// The results that cargo took from its cache, for the project's own crates.
    reused: Vec<PathBuf>,
}

impl Check {
    pub(super) async fn run(self) -> Result<Report> {
        let root = self.workspace_root().await?;
        let mut report = self.run_once(&root).await?;
        let watch = self.watch.clone();
        let reused = report.reused.clone();
        if blocking::run(move || discard_outdated(&reused, &watch)).await? {
            report = self.run_once(&root).await?;
        }
        if self.scope.is_dir() {
            let dep_info = std::mem::take(&mut report.dep_info);
            report.compiled = blocking::run(move || Ok(listed_sources(&dep_info, &root))).await?;
        }
        Ok(report)
    }

    /// The directory that the paths in the compiler's messages start from.
    async fn workspace_root(&self) -> Result<PathBuf> {
        let command = words("cargo locate-project --workspace --quiet --message-format=plain");
        let (found, output) = program::output(self.request(command), &self.context).await?;
        let manifest = Path::new(output.lines().last().unwrap_or_default());
        Ok(match manifest.parent() {
            Some(root) if found => root.to_owned(),
            _ => PathBuf::from(&self.server.cwd),
        })
    }

    async fn run_once(&self, root: &Path) -> Result<Report> {
        let (_, mut events) =
            process::spawn(&self.request(command(&self.options)), &self.context).await?;
        let mut report = Report::default();
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        let exit_code = loop {
            match events.next().await {
                Some(Event::Stdout(data)) => stdout.extend_from_slice(&data),
                Some(Event::Stderr(data)) => {
                    stderr.drain(..stderr.len().saturating_sub(MAX_STDERR));
                    stderr.extend_from_slice(&data);
                }
                Some(Event::Exit(exit)) => break exit.code,
                Some(_) => {}
                None => break None,
            }
            while let Some(end) = memchr::memchr(b'\n', &stdout) {
                if let Ok(message) = serde_json::from_slice(&stdout[..end]) {
                    report.add(&message, root, &self.scope);
                }
                stdout.drain(..=end);
            }
            if stdout.len() > MAX_LINE {
                return Err(Reason::LimitExceeded
                    .because("`cargo check` printed a line of more than 64 MiB")
                    .hint("run it through bash"));
            }
        };
        if exit_code != Some(0) {
            let said = String::from_utf8_lossy(&stderr);
            report.failure = Some(said[said.find("error").unwrap_or(0)..].to_owned());
        }
        Ok(report)
    }

    fn request(&self, command: Vec<String>) -> StartRequest {
        let mut request = self.server.clone();
        request.argv = command.into_iter().map(Into::into).collect();
        request.stdin = false;
        for section in ["cargo", "check"] {
            for (name, value) in self.options[section]["extraEnv"]
                .as_object()
                .into_iter()
                .flatten()
            {
                request
                    .env
                    .extend(value.as_str().map(|value| (name.clone(), value.to_owned())));
            }
        }
        request
    }
}

/// The command that rust-analyzer would run with these options.
fn command(options: &Value) -> Vec<String> {
    let custom = strings(&options["check"]["overrideCommand"]);
    if !custom.is_empty() {
        return custom;
    }
    let setting = |name: &str| match &options["check"][name] {
        Value::Null => &options["cargo"][name],
        own => own,
    };
    let mut command = vec![
        "cargo".to_owned(),
        options["check"]["command"]
            .as_str()
            .unwrap_or("check")
            .to_owned(),
    ];
    command.extend(words(
        "--workspace --keep-going --quiet --color=never --message-format=json",
    ));
    if setting("allTargets") != false {
        command.push("--all-targets".into());
    }
    if setting("noDefaultFeatures") == true {
        command.push("--no-default-features".into());
    }
    if setting("features") == "all" {
        command.push("--all-features".into());
    } else {
        command.extend(
            strings(setting("features"))
                .iter()
                .map(|feature| format!("--features={feature}")),
        );
    }
    let mut targets = strings(&options["check"]["targets"]);
    if targets.is_empty() {
        targets = strings(&options["cargo"]["target"]);
    }
    command.extend(targets.iter().map(|target| format!("--target={target}")));
    match &options["cargo"]["targetDir"] {
        Value::Bool(true) => command.push("--target-dir=target/rust-analyzer".into()),
        Value::String(directory) => command.push(format!("--target-dir={directory}")),
        _ => {}
    }
    command.extend(strings(&options["cargo"]["extraArgs"]));
    command.extend(strings(&options["check"]["extraArgs"]));
    command
}

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(str::to_owned).collect()
}

/// Reads a setting that is a string or a list of strings.
fn strings(setting: &Value) -> Vec<String> {
    list(setting)
        .chain([setting])
        .filter_map(Value::as_str)
        .map(str::to_owned)
        .collect()
}

impl Report {
    fn add(&mut self, message: &Value, root: &Path, scope: &Path) {
        match message["reason"].as_str() {
            Some("compiler-message") => self.add_diagnostic(&message["message"], root, scope),
            // A custom command may run the compiler without cargo.
            None => self.add_diagnostic(message, root, scope),
            Some("compiler-artifact") => self.add_artifact(message),
            Some(_) => {}
        }
    }

    fn add_artifact(&mut self, artifact: &Value) {
        let is_local = artifact["package_id"]
            .as_str()
            .is_some_and(|id| id.contains("path+file://"));
        if !is_local {
            return;
        }
        self.dep_info.extend(dep_info_files(artifact));
        if artifact["fresh"] != true {
            return;
        }
        let outputs = strings(&artifact["filenames"])
            .into_iter()
            .map(PathBuf::from);
        if artifact["target"]["kind"][0] != "custom-build" {
            return self.reused.extend(outputs);
        }
        // Cargo names only a second link to a build script, and would restore that from the first one beside it.
        for output in outputs {
            let siblings = fs::read_dir(output.with_file_name(""))
                .into_iter()
                .flatten()
                .flatten();
            let inode = output.metadata().ok().map(|metadata| metadata.ino());
            let links = siblings
                .filter(|entry| entry.metadata().ok().map(|metadata| metadata.ino()) == inode);
            self.reused.extend(links.map(|entry| entry.path()));
        }
    }

    fn add_diagnostic(&mut self, diagnostic: &Value, root: &Path, scope: &Path) {
        let severity = match diagnostic["level"].as_str() {
            Some(level) if level.starts_with("error") => 1,
            Some("warning") => 2,
            _ => return,
        };
        let path_of = |span: &Value| {
            root.join(span["file_name"].as_str().unwrap_or_default())
                .canonicalize()
                .ok()
        };
        for primary in list(&diagnostic["spans"]).filter(|span| span["is_primary"] == true) {
            // An error inside a macro also belongs to each place that calls the macro.
            let spans = Vec::from_iter(std::iter::successors(Some(primary), |span| {
                span["expansion"].get("span")
            }));
            let in_scope = spans.iter().rev().find_map(|span| {
                let file = path_of(span)?;
                file.starts_with(scope).then_some((file, span))
            });
            match in_scope {
                Some((file, span)) => {
                    let problem = json!({
                        "range": {"start": position(span)},
                        "severity": severity,
                        "code": diagnostic["code"]["code"],
                        "message": describe(diagnostic, primary),
                    });
                    let problem = (file, problem);
                    // A file is compiled once for each of its targets.
                    if self.problems.len() < MAX_PROBLEMS && !self.problems.contains(&problem) {
                        self.problems.push(problem);
                    }
                }
                None if severity == 1 && self.broken_file.is_none() => {
                    self.broken_file = spans.last().and_then(|span| path_of(span));
                }
                None => {}
            }
        }
    }
}

/// The files in which the compiler has listed the sources of an artifact.
fn dep_info_files(artifact: &Value) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for output in strings(&artifact["filenames"])
        .into_iter()
        .map(PathBuf::from)
    {
        if artifact["target"]["kind"][0] == "custom-build" {
            // A build script has a directory of its own.
            let siblings = fs::read_dir(output.with_file_name(""))
                .into_iter()
                .flatten()
                .flatten();
            files.extend(
                siblings
                    .map(|entry| entry.path())
                    .filter(|path| path.extension().is_some_and(|extension| extension == "d")),
            );
        } else if let Some(stem) = output.file_stem().and_then(|stem| stem.to_str()) {
            let name = stem.strip_prefix("lib").unwrap_or(stem);
            files.push(output.with_file_name(format!("{name}.d")));
        }
    }
    files
}

/// Reads dep-info files. They are makefiles, with an empty rule for each source.
fn listed_sources(dep_info: &[PathBuf], root: &Path) -> BTreeSet<PathBuf> {
    let mut sources = BTreeSet::new();
    for file in dep_info {
        let content = crate::files::load(file).unwrap_or_default();
        for line in String::from_utf8_lossy(&content).lines() {
            if let Some(source) = line.strip_suffix(':') {
                sources.extend(root.join(source.replace("\\ ", " ")).canonicalize().ok());
            }
        }
    }
    sources
}

/// The compiler counts characters from 1, and the protocol counts UTF-16 units from 0.
fn position(span: &Value) -> Value {
    let from_zero = |field: &str| span[field].as_u64().unwrap_or(1).saturating_sub(1) as usize;
    let column = from_zero("column_start");
    let units = match span["text"][0]["text"].as_str() {
        Some(line) => line.chars().take(column).map(char::len_utf16).sum(),
        None => column,
    };
    json!({"line": from_zero("line_start"), "character": units})
}

/// The message, the label of its place, and the notes that have no place of their own.
fn describe(diagnostic: &Value, span: &Value) -> String {
    let notes =
        list(&diagnostic["children"]).filter(|child| list(&child["spans"]).next().is_none());
    let parts = [&diagnostic["message"], &span["label"]]
        .into_iter()
        .chain(notes.map(|note| &note["message"]));
    Vec::from_iter(parts.filter_map(Value::as_str)).join("\n")
}

/// Deletes the cached results that cargo wrongly takes for current, and returns whether there were any.
///
/// Cargo goes by modification times. So it misses a file that `mv`, `cp -p`, `tar` or an upload put in place after a
/// build, with a time from before that build. The file's change time still shows it.
fn discard_outdated(reused: &[PathBuf], watch: &Mutex<Watch>) -> Result<bool> {
    if reused.is_empty() {
        return Ok(false);
    }
    let mut backdated = Vec::new();
    for path in lock(watch).files() {
        let Ok(own) = path.symlink_metadata() else {
            continue;
        };
        let content = if own.is_symlink() {
            path.metadata().unwrap_or_else(|_| own.clone())
        } else {
            own.clone()
        };
        let modified = (content.mtime(), content.mtime_nsec());
        let changed = (own.ctime(), own.ctime_nsec()).max((content.ctime(), content.ctime_nsec()));
        if modified < changed {
            backdated.push(modified..changed);
        }
    }
    let mut discarded = false;
    for output in reused {
        let Ok(metadata) = output.metadata() else {
            continue;
        };
        let built = (metadata.mtime(), metadata.mtime_nsec());
        if backdated.iter().any(|period| period.contains(&built)) {
            fs::remove_file(output)
                .map_err(crate::files::io_failure("delete the outdated", output))?;
            discarded = true;
        }
    }
    Ok(discarded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_servers_options_shape_the_command() {
        let line = |options: Value| command(&options).join(" ");
        assert!(line(json!({})).ends_with("--message-format=json --all-targets"));
        let options = json!({
            "cargo": {"features": "all", "allTargets": false, "target": "wasm32-wasip1"},
            "check": {"command": "clippy", "features": ["a", "b"], "extraArgs": ["--", "-Dwarnings"]},
        });
        let clippy = line(options);
        assert!(clippy.starts_with("cargo clippy --workspace"));
        assert!(
            clippy.ends_with("json --features=a --features=b --target=wasm32-wasip1 -- -Dwarnings"),
            "{clippy}"
        );
        assert_eq!(
            line(json!({"check": {"overrideCommand": ["./x", "check"]}})),
            "./x check"
        );
    }
}
