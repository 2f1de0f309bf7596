//! The instructions that change an image's files. With its parent's layers and the files that it reads, an action is its own
//! cache key, so it must hold all else that its result depends on.

use std::collections::BTreeMap;

use parse_dockerfile::{Command, Flag, RunInstruction, Source, UnescapedString};
use sandboxctl_images::RunConfig;
use sandboxd_proto::Result;
use serde::Serialize;

use crate::{
    dockerfile::{Dockerfile, Reference, flag_value},
    expand::{Expander, Variables, split_words},
    lines::Line,
    metadata, unsupported,
};

/// A place for a script that is outside the image's files.
const SCRIPT_PATH: &str = "/dev/shm/.script";

#[derive(Serialize)]
pub(crate) enum Action {
    Run(RunCommand),
    Copy(CopyStep),
}

/// The command of a `RUN`.
#[derive(Clone, Serialize)]
pub struct RunCommand {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Empty for root.
    pub user: String,
    pub workdir: String,
    /// False with `--network=none`.
    pub has_network: bool,
}

/// A `COPY`, an `ADD` or a `WORKDIR`. The daemon's `CopyFiles` explains the fields.
#[derive(Default, Serialize)]
pub(crate) struct CopyStep {
    /// `None` for the context.
    #[serde(skip)]
    pub from: Option<Reference>,
    pub patterns: Vec<String>,
    pub heredocs: BTreeMap<String, String>,
    pub destination: String,
    pub owner: String,
    pub mode: Option<u32>,
    pub extract_archives: bool,
}

pub(crate) fn workdir(config: &RunConfig) -> String {
    absolute("/", config.working_dir.as_deref().unwrap_or_default())
}

/// Joins `path` to `directory` unless it is absolute, and removes each `.`, `..` and extra slash.
pub(crate) fn absolute(directory: &str, path: &str) -> String {
    let directory = if path.starts_with('/') { "" } else { directory };
    let mut parts = Vec::new();
    for part in directory.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}

impl RunCommand {
    pub(crate) fn new(
        run: &RunInstruction<'_>,
        line: &Line,
        config: &RunConfig,
        env: Variables,
    ) -> Result<Self> {
        let mut has_network = true;
        let mut start = run.run.span.end;
        for flag in &run.options {
            start = flag.span().end;
            match (&*flag.name.value, flag_value(flag).unwrap_or_default()) {
                ("network", "default") | ("security", "sandbox") => {}
                ("network", "none") => has_network = false,
                (name @ ("network" | "security"), value) => {
                    return Err(unsupported(format_args!("RUN --{name}={value:.100}")));
                }
                (name, _) => return Err(unsupported(format_args!("RUN --{name:.100}"))),
            }
        }
        let argv = match &run.arguments {
            Command::Shell(_) => script_argv(line.text_from(start), line, config),
            command => metadata::argv(config, command)?,
        };
        Ok(Self {
            argv,
            env,
            user: config.user.clone().unwrap_or_default(),
            workdir: workdir(config),
            has_network,
        })
    }
}

/// A here-document on its own is the script. Any others are left for the shell to read.
fn script_argv(command: &str, line: &Line, config: &RunConfig) -> Vec<String> {
    if let [heredoc] = &line.heredocs[..]
        && matches!(split_words(command, '\\')[..], [_] | ["<<" | "<<-", _])
    {
        let first_line = heredoc.content.lines().next().unwrap_or_default();
        let Some(shebang) = first_line.strip_prefix("#!") else {
            return metadata::in_shell(config, &heredoc.content);
        };
        // As in the kernel, all that follows the interpreter is one argument.
        let interpreter = shebang.trim().splitn(2, [' ', '\t']).map(str::trim);
        let interpreter = Vec::from_iter(interpreter.map(quote)).join(" ");
        let content = quote(&heredoc.content);
        let script =
            format!("printf %s {content} >{SCRIPT_PATH} && exec {interpreter} {SCRIPT_PATH}");
        return metadata::in_shell(config, &script);
    }
    let mut script = command.to_owned();
    for heredoc in &line.heredocs {
        script += &format!("\n{}{}", heredoc.content, heredoc.name);
    }
    metadata::in_shell(config, &script)
}

/// Makes `text` one word of a shell command.
fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// The parts of a `COPY` or an `ADD`.
pub(crate) struct CopyArguments<'a> {
    pub is_add: bool,
    pub flags: &'a [Flag<'a>],
    pub sources: &'a [Source<'a>],
    pub destination: &'a UnescapedString<'a>,
    pub line: &'a Line,
}

impl CopyArguments<'_> {
    /// `stage` is the position of the instruction's stage.
    pub(crate) fn step(
        &self,
        file: &Dockerfile,
        stage: usize,
        config: &RunConfig,
        expander: Expander<'_>,
    ) -> Result<CopyStep> {
        let mut step = CopyStep {
            extract_archives: self.is_add,
            ..Default::default()
        };
        let keyword = if self.is_add { "ADD" } else { "COPY" };
        for flag in self.flags {
            match &*flag.name.value {
                "from" if !self.is_add => step.from = Some(file.copy_source(flag, stage)?),
                "chown" => step.owner = expander.word(flag_value(flag)?)?,
                "chmod" => step.mode = Some(parse_mode(&expander.word(flag_value(flag)?)?)?),
                // This only lets Docker reuse the layer on another base.
                "link" => {}
                name => return Err(unsupported(format_args!("{keyword} --{name:.100}"))),
            }
        }
        for source in self.sources {
            let Source::Path(path) = source else {
                continue;
            };
            let path = expander.word(&path.value)?;
            if path.contains("://") || path.starts_with("git@") {
                return Err(
                    unsupported(format_args!("{keyword} of a URL or a git repository"))
                        .hint("download it with RUN"),
                );
            }
            step.patterns.push(absolute("/", &path));
        }
        for heredoc in &self.line.heredocs {
            let content = if heredoc.expands {
                expander.heredoc(&heredoc.content)?
            } else {
                heredoc.content.clone()
            };
            step.heredocs.insert(heredoc.name.clone(), content);
        }
        let destination = expander.word(&self.destination.value)?;
        step.destination = absolute(&workdir(config), &destination);
        if matches!(destination.rsplit('/').next(), Some("" | ".")) && step.destination != "/" {
            step.destination.push('/');
        }
        Ok(step)
    }
}

fn parse_mode(text: &str) -> Result<u32> {
    match u32::from_str_radix(text, 8) {
        Ok(mode) if mode <= 0o7777 => Ok(mode),
        _ => Err(unsupported(format_args!("--chmod={text:.100}"))
            .hint("give an octal mode, such as 755")),
    }
}
