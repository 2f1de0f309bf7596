//! Proposes rules that allow a script's commands with other arguments too, such as `bash(cargo test *)`.

use crate::{
    commands::{is_wrapper, significant_words},
    shell::Command,
    words::{Word, base_name},
};

/// Programs whose options can hold a whole program. Their prefix must name a script or a module.
const INTERPRETERS: [&str; 14] = [
    "awk", "bash", "bun", "dash", "deno", "eval", "node", "perl", "php", "python", "ruby", "sh",
    "source", "zsh",
];
/// Subcommands whose first argument says what is run.
const RUNNERS: [&str; 5] = ["-m", "exec", "run", "run-script", "tool"];
/// Programs whose first argument is a subcommand, a target or another program.
const WITH_SUBCOMMANDS: [&str; 31] = [
    "apt", "apt-get", "bazel", "bundle", "cargo", "composer", "conda", "docker", "dotnet", "gem",
    "gh", "git", "go", "gradle", "gradlew", "just", "kubectl", "make", "mix", "mvn", "npm", "npx",
    "pip", "pipx", "pnpm", "poetry", "ruff", "rustup", "uv", "uvx", "yarn",
];

/// Returns a rule for each command, or none if any of the commands has no prefix that is worth offering.
pub(crate) fn rules(tool: &str, commands: &[&Command]) -> Vec<String> {
    let mut rules = Vec::new();
    for command in commands {
        let Some(prefix) = prefix(command) else {
            return Vec::new();
        };
        let rule = format!("{tool}({prefix} *)");
        if !rules.contains(&rule) {
            rules.push(rule);
        }
    }
    rules
}

fn prefix(command: &Command) -> Option<String> {
    let assignments = significant_words(command).count() - command.words.len();
    let words =
        Vec::from_iter(significant_words(command).take(assignments + prefix_length(command)?));
    if !words.iter().all(|word| word.is_literal()) {
        return None;
    }
    Some(Vec::from_iter(words.into_iter().map(Word::quoted)).join(" "))
}

/// How many of the command's words say what it does. `None` if its prefix would allow any other command too.
fn prefix_length(command: &Command) -> Option<usize> {
    if is_wrapper(command) {
        return None;
    }
    let name =
        base_name(command.program()).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    if !name.is_empty() && !INTERPRETERS.contains(&name) && !WITH_SUBCOMMANDS.contains(&name) {
        return Some(1);
    }
    let first = command.words.get(1)?;
    let is_runner = RUNNERS.contains(&first.text.as_str());
    let length = if is_runner { 3 } else { 2 };
    let last = command.words.get(length - 1)?;
    let is_interpreter = INTERPRETERS
        .iter()
        .any(|interpreter| base_name(&last.text).starts_with(interpreter));
    let runs_anything = last.is_option() || name == "eval" || (is_runner && is_interpreter);
    (!runs_anything).then_some(length)
}
