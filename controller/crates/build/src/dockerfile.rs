//! Reads a Dockerfile into stages, and works out which of them and which images a target needs.

use std::collections::{BTreeMap, BTreeSet};

use parse_dockerfile::{Flag, FromInstruction, Instruction};
use sandboxd_proto::{Reason, Result};

use crate::{
    expand::{Budget, Expander, Variables, split_words},
    invalid,
    lines::{self, Line},
    unsupported,
};

pub const MAX_DOCKERFILE_BYTES: usize = 1 << 20;
const MAX_INSTRUCTIONS: usize = 1000;

pub struct Dockerfile {
    pub(crate) escape: char,
    pub(crate) architecture: String,
    /// The values that the caller gives for `ARG`.
    pub(crate) arguments: Variables,
    /// The variables that `FROM` sees.
    pub(crate) globals: Variables,
    /// The stages that the target needs, by their position in the file. The target is the last.
    pub(crate) stages: BTreeMap<usize, Stage>,
    /// The name of every stage, in lower case.
    stage_names: Vec<Option<String>>,
    images: BTreeSet<String>,
    declared_arguments: BTreeSet<String>,
    pub(crate) budget: Budget,
}

pub(crate) struct Stage {
    pub from: Line,
    pub base: Reference,
    pub lines: Vec<Line>,
}

/// What `FROM` or `COPY --from` names.
#[derive(Clone)]
pub(crate) enum Reference {
    Stage(usize),
    Image(String),
}

impl Dockerfile {
    /// `architecture` is that of the image to build, as OCI names it.
    pub fn parse(
        text: &str,
        target: Option<&str>,
        arguments: Variables,
        architecture: &str,
    ) -> Result<Self> {
        if text.len() > MAX_DOCKERFILE_BYTES {
            return Err(Reason::LimitExceeded
                .because("the Dockerfile is larger than 1 MiB")
                .hint("move its data into files, and COPY those"));
        }
        let text = text.trim_start_matches('\u{feff}');
        let mut file = Self {
            escape: read_directives(text)?,
            architecture: architecture.into(),
            globals: platform_variables(architecture),
            arguments,
            stages: BTreeMap::new(),
            stage_names: Vec::new(),
            images: BTreeSet::new(),
            declared_arguments: BTreeSet::new(),
            budget: Budget::default(),
        };
        let mut stages = file.read_stages(text)?;
        let target = file.find_target(target)?;

        // A stage refers only to earlier ones, so one pass from the end finds all that are needed.
        let mut needed = BTreeSet::from([target]);
        while let Some((from, lines)) = stages.pop() {
            let index = stages.len();
            if !needed.contains(&index) {
                continue;
            }
            let base = file.read_base(&from, index)?;
            let mut references = file.read_copy_sources(&lines, index)?;
            references.push(base.clone());
            for reference in references {
                match reference {
                    Reference::Stage(other) => needed.insert(other),
                    Reference::Image(name) => file.images.insert(name),
                };
            }
            file.stages.insert(index, Stage { from, base, lines });
        }
        Ok(file)
    }

    /// The images that the build starts from or copies from.
    pub fn images(&self) -> impl Iterator<Item = &str> {
        self.images.iter().map(String::as_str)
    }

    /// The caller's arguments that no `ARG` declares.
    pub fn unused_arguments(&self) -> impl Iterator<Item = &str> {
        let names = self.arguments.keys().map(String::as_str);
        names.filter(|name| !self.declared_arguments.contains(*name))
    }

    /// Returns each `FROM` with the instructions that follow it.
    fn read_stages(&mut self, text: &str) -> Result<Vec<(Line, Vec<Line>)>> {
        let mut stages: Vec<(Line, Vec<Line>)> = Vec::new();
        for line in lines::split(text, self.escape, MAX_INSTRUCTIONS)? {
            let is_global = stages.is_empty();
            match line.parse()? {
                Instruction::From(from) => self
                    .name_stage(&from)
                    .map_err(|failure| line.blame(failure))?,
                Instruction::Arg(arg) => self
                    .declare(&arg.arguments.value, is_global)
                    .map_err(|failure| line.blame(failure))?,
                _ if is_global => {
                    return Err(line.blame(invalid("only ARG may come before the first FROM")));
                }
                _ => {}
            }
            if self.stage_names.len() > stages.len() {
                stages.push((line, Vec::new()));
            } else if let Some((_, lines)) = stages.last_mut() {
                lines.push(line);
            }
        }
        Ok(stages)
    }

    fn name_stage(&mut self, from: &FromInstruction<'_>) -> Result<()> {
        let name = from.as_.as_ref().map(|(_, name)| name.value.to_lowercase());
        if name.is_some() && self.stage_names.contains(&name) {
            return Err(invalid("an earlier stage has the same name"));
        }
        self.stage_names.push(name);
        Ok(())
    }

    fn declare(&mut self, text: &str, is_global: bool) -> Result<()> {
        for word in split_words(text, self.escape) {
            let name = word.split('=').next().unwrap_or(word);
            self.declared_arguments.insert(name.into());
            if is_global && let Some((name, value)) = self.argument(word, &self.globals)? {
                self.globals.insert(name, value);
            }
        }
        Ok(())
    }

    /// The variable that `NAME` or `NAME=DEFAULT` in an `ARG` sets, if it has a value.
    pub(crate) fn argument(
        &self,
        word: &str,
        variables: &Variables,
    ) -> Result<Option<(String, String)>> {
        let (name, default) = match word.split_once('=') {
            Some((name, default)) => (name, Some(default)),
            None => (word, None),
        };
        if name.is_empty() {
            return Err(invalid("a name is empty"));
        }
        let value = match (self.arguments.get(name), default) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(default)) => Some(self.expander(variables).word(default)?),
            (None, None) => self.globals.get(name).cloned(),
        };
        Ok(value.map(|value| (name.into(), value)))
    }

    pub(crate) fn expander<'a>(&'a self, variables: &'a Variables) -> Expander<'a> {
        Expander::new(variables, self.escape, &self.budget)
    }

    fn find_target(&self, target: Option<&str>) -> Result<usize> {
        let Some(name) = target else {
            return self
                .stage_names
                .len()
                .checked_sub(1)
                .ok_or_else(|| invalid("the Dockerfile has no FROM"));
        };
        self.find_stage(name).ok_or_else(|| {
            invalid(format!("the Dockerfile has no stage {name:?}"))
                .hint("name one with `FROM IMAGE AS NAME`")
        })
    }

    fn find_stage(&self, name: &str) -> Option<usize> {
        let name = Some(name.to_lowercase());
        self.stage_names.iter().position(|other| *other == name)
    }

    fn read_base(&self, line: &Line, stage: usize) -> Result<Reference> {
        let Instruction::From(from) = line.parse()? else {
            return Err(line.blame(invalid("expected FROM")));
        };
        self.base(&from, stage)
            .map_err(|failure| line.blame(failure))
    }

    fn base(&self, from: &FromInstruction<'_>, stage: usize) -> Result<Reference> {
        let expander = self.expander(&self.globals);
        for flag in &from.options {
            if flag.name.value != "platform" {
                return Err(unsupported(format_args!("FROM --{}", flag.name.value)));
            }
            let platform = expander.word(flag_value(flag)?)?;
            let mut parts = platform.trim_start_matches("linux/").split('/');
            let architecture = match parts.next().unwrap_or_default() {
                "x86_64" | "x86-64" => "amd64",
                "aarch64" => "arm64",
                other => other,
            };
            if architecture != self.architecture {
                return Err(unsupported(format_args!("the platform {platform:.100}")));
            }
        }
        let name = expander.word(&from.image.value)?;
        match self.find_stage(&name) {
            Some(earlier) if earlier < stage => Ok(Reference::Stage(earlier)),
            _ if name.is_empty() => Err(invalid("the image's name is empty")
                .hint("declare its variable with ARG before the first FROM")),
            _ => Ok(Reference::Image(name)),
        }
    }

    fn read_copy_sources(&self, lines: &[Line], stage: usize) -> Result<Vec<Reference>> {
        let mut references = Vec::new();
        for line in lines {
            let Instruction::Copy(copy) = line.parse()? else {
                continue;
            };
            for flag in copy.options.iter().filter(|flag| flag.name.value == "from") {
                references.push(
                    self.copy_source(flag, stage)
                        .map_err(|failure| line.blame(failure))?,
                );
            }
        }
        Ok(references)
    }

    /// Reads `--from` in the stage with this position.
    pub(crate) fn copy_source(&self, flag: &Flag<'_>, stage: usize) -> Result<Reference> {
        let name = self.expander(&self.globals).word(flag_value(flag)?)?;
        match self.find_stage(&name).or(name.parse().ok()) {
            Some(earlier) if earlier < stage => Ok(Reference::Stage(earlier)),
            Some(_) => {
                Err(invalid("--from can name only an earlier stage").hint("reorder the stages"))
            }
            None if name.is_empty() => Err(invalid("--from is empty")
                .hint("declare its variable with ARG before the first FROM")),
            None => Ok(Reference::Image(name)),
        }
    }
}

pub(crate) fn flag_value<'a>(flag: &'a Flag<'_>) -> Result<&'a str> {
    match &flag.value {
        Some(value) => Ok(&value.value),
        None => Err(invalid(format!("--{} needs a value", flag.name.value))),
    }
}

/// Returns the escape character.
fn read_directives(text: &str) -> Result<char> {
    let comments: Vec<_> = text
        .lines()
        .take_while(|line| line.starts_with('#'))
        .collect();
    let header = format!("{}\nFROM scratch\n", comments.join("\n"));
    let parsed = parse_dockerfile::parse(&header).map_err(|error| invalid(error.to_string()))?;
    let directives = parsed.parser_directives;
    if let Some(syntax) = directives.syntax {
        let frontend = syntax.value.value;
        let repository = frontend.split([':', '@']).next().unwrap_or(frontend);
        if !repository.ends_with("docker/dockerfile") {
            return Err(unsupported(format_args!("`# syntax={frontend:.100}`")));
        }
    }
    Ok(directives.escape.map_or('\\', |escape| escape.value.value))
}

fn platform_variables(architecture: &str) -> Variables {
    let mut variables = Variables::new();
    for prefix in ["BUILD", "TARGET"] {
        variables.insert(format!("{prefix}PLATFORM"), format!("linux/{architecture}"));
        variables.insert(format!("{prefix}OS"), "linux".into());
        variables.insert(format!("{prefix}ARCH"), architecture.into());
        variables.insert(format!("{prefix}VARIANT"), String::new());
    }
    variables
}
