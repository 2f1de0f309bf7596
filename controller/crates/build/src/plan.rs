//! Evaluates a Dockerfile's instructions. No variable depends on what a command does, so this needs nothing to run.

use std::collections::BTreeMap;

use parse_dockerfile::{Instruction, JsonOrStringArray};
use sandboxctl_images::{Image, ImageConfig, RunConfig};
use sandboxd_proto::{Reason, Result};
use serde_json::Value;

use crate::{
    Dockerfile, RunCommand,
    dockerfile::{Reference, Stage},
    expand::{Variables, split_words},
    lines::Line,
    metadata,
    steps::{self, Action, CopyArguments, CopyStep},
    unsupported,
};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The steps of a build, and the configuration that results.
pub struct Plan {
    /// Each of [`Dockerfile::images`], by that name.
    pub(crate) images: BTreeMap<String, Image>,
    /// By their position in the file. The target is the last.
    pub(crate) stages: BTreeMap<usize, StagePlan>,
}

pub(crate) struct StagePlan {
    pub from: Line,
    pub base: Reference,
    /// Each instruction, and what it does to the files.
    pub steps: Vec<(Line, Option<Action>)>,
    state: State,
}

/// What the instructions so far have set. A stage that starts from another inherits it.
#[derive(Clone)]
struct State {
    /// All of the configuration but `run`.
    image: ImageConfig,
    run: RunConfig,
    arguments: Variables,
    /// This stage has had a `CMD`, which an `ENTRYPOINT` therefore keeps.
    has_own_command: bool,
}

impl Plan {
    /// `images` must have each of [`Dockerfile::images`].
    pub fn new(mut file: Dockerfile, images: BTreeMap<String, Image>) -> Result<Self> {
        let mut plan = Self {
            images,
            stages: BTreeMap::new(),
        };
        for (index, Stage { from, base, lines }) in std::mem::take(&mut file.stages) {
            let mut state = plan
                .initial_state(&file, &base)
                .map_err(|failure| from.blame(failure))?;
            let mut steps = Vec::new();
            for line in lines {
                let instruction = line.parse()?;
                let action = state
                    .apply(&file, index, &line, &instruction)
                    .map_err(|failure| line.blame(failure))?;
                drop(instruction);
                steps.push((line, action));
            }
            plan.stages.insert(
                index,
                StagePlan {
                    from,
                    base,
                    steps,
                    state,
                },
            );
        }
        Ok(plan)
    }

    fn initial_state(&self, file: &Dockerfile, base: &Reference) -> Result<State> {
        let missing = || Reason::Internal.because("the base has not been found");
        let mut state = match base {
            Reference::Stage(index) => self.stages.get(index).ok_or_else(missing)?.state.clone(),
            Reference::Image(name) => State::of_image(
                self.images.get(name).ok_or_else(missing)?,
                &file.architecture,
            )?,
        };
        state.has_own_command = false;
        file.budget
            .spend(serde_json::to_vec(&state.run).map_or(0, |json| json.len()))?;
        Ok(state)
    }
}

impl StagePlan {
    pub(crate) fn config(&self) -> ImageConfig {
        ImageConfig {
            config: Some(self.state.run.clone()),
            ..self.state.image.clone()
        }
    }
}

impl State {
    fn of_image(base: &Image, architecture: &str) -> Result<Self> {
        let mut image = base.config.clone();
        let mut run = image.config.take().unwrap_or_default();
        if run
            .other
            .get("OnBuild")
            .and_then(Value::as_array)
            .is_some_and(|triggers| !triggers.is_empty())
        {
            return Err(unsupported("a base image with ONBUILD"));
        }
        // The rest describes how the base was made. With no time in it, a build from the cache gives the same ID.
        image
            .other
            .retain(|key, _| ["author", "variant"].contains(&key.as_str()));
        image.os = "linux".into();
        image.architecture = architecture.into();
        if !metadata::env(&run).contains_key("PATH") {
            metadata::set_env(&mut run, "PATH", DEFAULT_PATH)?;
        }
        Ok(Self {
            image,
            run,
            arguments: Variables::new(),
            has_own_command: false,
        })
    }

    /// `ENV` overrides `ARG`, whichever comes first.
    fn variables(&self) -> Variables {
        let mut variables = self.arguments.clone();
        variables.extend(metadata::env(&self.run));
        variables
    }

    fn apply(
        &mut self,
        file: &Dockerfile,
        stage: usize,
        line: &Line,
        instruction: &Instruction<'_>,
    ) -> Result<Option<Action>> {
        let variables = self.variables();
        file.budget.spend_on(&variables)?;
        let expander = file.expander(&variables);
        let copy = match instruction {
            Instruction::Run(run) => {
                let command = RunCommand::new(run, line, &self.run, variables)?;
                return Ok(Some(Action::Run(command)));
            }
            Instruction::Copy(copy) => {
                let arguments = CopyArguments {
                    is_add: false,
                    flags: &copy.options,
                    sources: &copy.src,
                    destination: &copy.dest,
                    line,
                };
                arguments.step(file, stage, &self.run, expander)?
            }
            Instruction::Add(add) => {
                let arguments = CopyArguments {
                    is_add: true,
                    flags: &add.options,
                    sources: &add.src,
                    destination: &add.dest,
                    line,
                };
                arguments.step(file, stage, &self.run, expander)?
            }
            Instruction::Workdir(workdir) => {
                let path = steps::absolute(
                    &steps::workdir(&self.run),
                    &expander.word(&workdir.arguments.value)?,
                );
                self.run.working_dir = Some(path.clone());
                CopyStep {
                    destination: format!("{}/", path.trim_end_matches('/')),
                    owner: self.run.user.clone().unwrap_or_default(),
                    ..Default::default()
                }
            }
            _ => return self.configure(file, &variables, instruction).map(|()| None),
        };
        Ok(Some(Action::Copy(copy)))
    }

    /// Applies an instruction that changes no file.
    fn configure(
        &mut self,
        file: &Dockerfile,
        variables: &Variables,
        instruction: &Instruction<'_>,
    ) -> Result<()> {
        let expander = file.expander(variables);
        match instruction {
            Instruction::Arg(arg) => {
                for word in split_words(&arg.arguments.value, file.escape) {
                    let variables = self.variables();
                    file.budget.spend_on(&variables)?;
                    self.arguments.extend(file.argument(word, &variables)?);
                }
            }
            Instruction::Env(env) => {
                for (name, value) in expander.pairs(&env.arguments.value)? {
                    // Each is compared with all the others.
                    file.budget
                        .spend(self.run.env.as_ref().map_or(0, Vec::len))?;
                    metadata::set_env(&mut self.run, &name, &value)?;
                }
            }
            Instruction::Label(label) => {
                let labels = expander.pairs(&label.arguments.value)?;
                self.run.labels.get_or_insert_default().extend(labels);
            }
            Instruction::User(user) => self.run.user = Some(expander.word(&user.arguments.value)?),
            Instruction::Cmd(cmd) => {
                self.set("Cmd", metadata::argv(&self.run, &cmd.arguments)?);
                self.has_own_command = true;
            }
            Instruction::Entrypoint(entrypoint) => {
                self.set(
                    "Entrypoint",
                    metadata::argv(&self.run, &entrypoint.arguments)?,
                );
                if !self.has_own_command {
                    self.run.other.remove("Cmd");
                }
            }
            Instruction::Shell(shell) => self.set("Shell", metadata::strings(&shell.arguments)),
            Instruction::Stopsignal(signal) => {
                self.set("StopSignal", expander.word(&signal.arguments.value)?)
            }
            Instruction::Healthcheck(check) => {
                self.set("Healthcheck", metadata::healthcheck(check)?)
            }
            Instruction::Maintainer(maintainer) => {
                self.image
                    .other
                    .insert("author".into(), maintainer.name.value.as_ref().into());
            }
            Instruction::Expose(expose) => {
                for word in &expose.arguments {
                    for spec in expander.word(&word.value)?.split_whitespace() {
                        for port in metadata::ports(spec)? {
                            file.budget.spend(128)?;
                            metadata::add_to_set(&mut self.run, "ExposedPorts", port);
                        }
                    }
                }
            }
            Instruction::Volume(volume) => {
                let paths = match &volume.arguments {
                    JsonOrStringArray::Json(paths) => &paths.value,
                    JsonOrStringArray::String(paths) => paths,
                };
                for path in paths {
                    metadata::add_to_set(&mut self.run, "Volumes", expander.word(&path.value)?);
                }
            }
            Instruction::Onbuild(_) => return Err(unsupported("ONBUILD")),
            _ => return Err(unsupported("this instruction")),
        }
        Ok(())
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.run.other.insert(key.into(), value.into());
    }
}
