//! `load_skill`: copies a skill's files into the sandbox, and returns its instructions.

use std::path::PathBuf;

use bytes::Bytes;
use sandboxctl_config as config;
use sandboxctl_host::secrets::Secrets;
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    corpus::Skill,
    tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, names, plan_is_input},
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Destination, UnpackRequest, unpack_request::Step},
    transport::CHUNK,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

/// The maximum number of files, of warnings and of invalid skills that are listed.
const MAX_LISTED: usize = 50;

pub(crate) struct LoadSkill;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// A skill listed in this tool's description.
    name: String,
}

fn skill_paths(spec: &Spec) -> &[PathBuf] {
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
        let description = "Loads a skill: instructions for one kind of task, with any scripts and templates. Use it \
            before starting a task that matches a skill. Returns the instructions and the location of the skill's \
            files in the sandbox.";
        ToolMetadata {
            max_shown: 100_000,
            ..ToolMetadata::new(names::LOAD_SKILL, description, Safety::Read)
        }
    }

    fn description_suffix(&self, spec: &Spec) -> String {
        let mut text = "\n\nThe skills are:".to_owned();
        let mut failures = Vec::new();
        for skill in Skill::all(skill_paths(spec)) {
            match skill {
                Ok(skill) => text += &format!("\n- {}: {}", skill.name, skill.description),
                Err(failure) => failures.push(failure),
            }
        }
        if !failures.is_empty() {
            text += "\n\nThese cannot be loaded until the operator fixes them:";
        }
        for failure in failures.iter().take(MAX_LISTED) {
            text += &format!("\n- {:.500}", failure.message);
        }
        text
    }

    fn check_setup(&self, spec: &Spec, _: &Secrets) -> Result<()> {
        Skill::check_all(skill_paths(spec))?;
        Ok(())
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if !config::is_valid_tool_name(&input.name) {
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
        let name = permit.into_plan().name;
        let spec = context.spec.clone();
        let (skill, packed) = sandboxctl_host::blocking(move || {
            let skill = find_skill(&name, &spec)?;
            let packed = skill.pack()?;
            Ok((skill, packed))
        })
        .await?;
        let (archive, files, warnings) = packed;
        let daemon = context.daemon().await?;
        let directory = format!(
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
        let requests = unpack_requests(archive.into(), &directory);
        daemon
            .archives()
            .unpack(tokio_stream::iter(requests))
            .await?;

        output.push(&skill.instructions);
        let mut listed = files[..files.len().min(MAX_LISTED)].join(", ");
        if files.len() > MAX_LISTED {
            listed += &format!(", and {} more", files.len() - MAX_LISTED);
        }
        output.note(format!(
            "[Its files are in {directory}, where the paths above start: {listed}]"
        ));
        for warning in warnings.iter().take(MAX_LISTED) {
            output.note(format!("[{warning}]"));
        }
        Ok(ToolOutcome::new(
            "loaded",
            json!({"name": skill.name, "path": directory, "files": files}),
        ))
    }
}

/// The messages that make the daemon unpack `archive` into `directory`.
fn unpack_requests(mut archive: Bytes, directory: &str) -> Vec<UnpackRequest> {
    let request = |step| UnpackRequest { step: Some(step) };
    let destination = Destination {
        path: format!("{directory}/"),
        name: ".".into(),
        ..Default::default()
    };
    let mut requests = vec![request(Step::Destination(destination))];
    while !archive.is_empty() {
        let chunk = archive.split_to(archive.len().min(CHUNK));
        requests.push(request(Step::Data(chunk)));
    }
    requests.push(request(Step::Commit(true)));
    requests
}

fn find_skill(name: &str, spec: &Spec) -> Result<Skill> {
    let mut other_names = Vec::new();
    let mut load_errors = Vec::new();
    for skill in Skill::all(skill_paths(spec)) {
        match skill {
            Ok(skill) if skill.name == name => return Ok(skill),
            Ok(skill) => other_names.push(skill.name),
            Err(error) => load_errors.push(error),
        }
    }
    let mut message = format!("there is no skill {name}");
    // The requested skill may be one that failed to load.
    for error in load_errors.iter().take(MAX_LISTED) {
        message += &format!(", and {:.500}", error.message);
    }
    Err(Reason::NotFound
        .because(message)
        .hint(format!("the skills are: {}", other_names.join(", "))))
}
