//! `load_skill`.

use std::path::PathBuf;

use bytes::Bytes;
use sandboxctl_config as config;
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    corpus::Skill,
    tool::{
        Context, Output, ProviderContext, Safety, Tool, ToolMetadata, ToolOutcome, names,
        plan_is_input,
    },
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Destination, UnpackRequest, unpack_request::Step},
    transport::CHUNK,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

/// How many of its files a result names.
const MAX_NAMED: usize = 50;

pub(crate) struct LoadSkill;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// As this tool's description lists it.
    name: String,
}

fn roots(spec: &Spec) -> &[PathBuf] {
    spec.tools
        .options
        .skills
        .as_ref()
        .map_or(&[], |skills| &skills.paths)
}

impl Tool for LoadSkill {
    type Input = Input;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Loads a skill: instructions for one kind of task, with any scripts and templates that go with \
            them. Use it before you start a task that a skill fits. Returns the instructions, and where in the sandbox its files \
            now are.";
        ToolMetadata {
            max_shown: 100_000,
            ..ToolMetadata::new(names::LOAD_SKILL, description, Safety::Read)
        }
    }

    fn description_suffix(&self, spec: &Spec) -> String {
        let skills = Skill::all(roots(spec))
            .into_iter()
            .flatten()
            .map(|skill| format!("\n- {}: {}", skill.name, skill.description));
        format!("\n\nThe skills are:{}", skills.collect::<String>())
    }

    fn check_setup(&self, spec: &Spec, _: &ProviderContext) -> Result<()> {
        Skill::check_all(roots(spec))
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if !config::is_name(&input.name) {
            return Err(Reason::InvalidInput
                .because("that is not the name of a skill")
                .hint("give a name from the list, and not a path"));
        }
        Ok(Intent::bare(Effect::Read, &input.name))
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let (name, spec) = (permit.into_plan().name, context.spec.clone());
        let load = sandboxctl_host::blocking(move || {
            find(&name, &spec).and_then(|skill| Ok((skill.pack()?, skill)))
        });
        let ((archive, files, gaps), skill) = load.await?;
        let (archive, daemon) = (Bytes::from(archive), context.daemon().await?);
        let folder = format!(
            "{}/.skills/{}",
            daemon.facts.home.trim_end_matches('/'),
            skill.name
        );
        if context.secrets.redactor().finds(&archive) {
            return Err(Reason::SecretFound
                .because(format!(
                    "a file of the skill {} holds one of the operator's secrets",
                    skill.name
                ))
                .hint("the operator must take it out"));
        }
        let data = (0..archive.len())
            .step_by(CHUNK)
            .map(|start| Step::Data(archive.slice(start..archive.len().min(start + CHUNK))));
        let steps = [Step::Destination(Destination {
            path: format!("{folder}/"),
            name: ".".into(),
        })]
        .into_iter()
        .chain(data)
        .chain([Step::Commit(true)]);
        daemon
            .archives()
            .unpack(tokio_stream::iter(Vec::from_iter(
                steps.map(|step| UnpackRequest { step: Some(step) }),
            )))
            .await?;
        output.push(&skill.instructions);
        let more = files
            .len()
            .checked_sub(MAX_NAMED + 1)
            .map(|more| format!(", and {} more", more + 1))
            .unwrap_or_default();
        output.note(format!(
            "[Its files are in {folder}, where the paths above start: {}{more}]",
            files[..files.len().min(MAX_NAMED)].join(", ")
        ));
        gaps.iter()
            .take(MAX_NAMED)
            .for_each(|gap| output.note(format!("[{gap}]")));
        Ok(ToolOutcome::new(
            "loaded",
            json!({"name": skill.name, "path": folder, "files": files}),
        ))
    }
}

fn find(name: &str, spec: &Spec) -> Result<Skill> {
    let (mut skills, mut flaws) = (Vec::new(), Vec::new());
    Skill::all(roots(spec))
        .into_iter()
        .for_each(|skill| skill.map_or_else(|flaw| flaws.push(flaw), |skill| skills.push(skill)));
    let Some(place) = skills.iter().position(|skill| skill.name == name) else {
        let (names, flaw) = (
            Vec::from_iter(skills.iter().map(|skill| skill.name.as_str())),
            flaws.first().map(|flaw| format!(", and {}", flaw.message)),
        );
        return Err(Reason::NotFound
            .because(format!(
                "there is no skill {name}{}",
                flaw.unwrap_or_default()
            ))
            .hint(format!("the skills are: {}", names.join(", "))));
    };
    Ok(skills.swap_remove(place))
}
