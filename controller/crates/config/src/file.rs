//! Reads `config.toml`, and explains a mistake in it with its line and a fix.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
};

use sandboxd_proto::{Failure, Reason, Result};
use serde::Deserialize;

use super::{
    Auth, DeclaredTool, ImageStoreSettings, Origins, PROVIDER_SEPARATOR, Profile, SandboxSettings,
    ToolSummary, closest, matches_wildcard, origins::LineIndex, profile::DEFAULT_MAX_SANDBOXES,
};

/// The name of the built-in default profile, which a `[profile.default]` table does not replace.
pub const BUILT_IN: &str = "(built in)";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    max_sandboxes: Option<usize>,
    images: ImageStoreSettings,
    profile: BTreeMap<String, Profile>,
    tool: BTreeMap<String, DeclaredTool>,
    connection: BTreeMap<String, Auth>,
}

/// The tools that a file declares.
#[derive(Default)]
pub struct Declarations {
    pub tools: BTreeMap<String, DeclaredTool>,
    pub connections: BTreeMap<String, Auth>,
    pub origins: Origins,
}

impl Declarations {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &read_text(path)?)
    }

    /// Parses `text`. `path` appears in messages, and relative directories start from its parent.
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let file = parse(path, text)?;
        Ok(Self {
            tools: file.tool,
            connections: file.connection,
            origins: Origins::of_tools(path, text),
        })
    }
}

/// Reads the file afresh, and returns one profile. If the file does not define `default`, that is a `local` sandbox.
pub fn load(path: &Path, name: &str) -> Result<Profile> {
    let text = read_text(path)?;
    let mut file = parse(path, &text)?;
    let max_sandboxes = file.max_sandboxes.unwrap_or(DEFAULT_MAX_SANDBOXES);
    let mut descriptions = BTreeMap::new();
    for (name, profile) in &file.profile {
        descriptions.insert(name.clone(), profile.description.clone());
    }

    let Some(profile) = file.profile.remove(name) else {
        if name != "default" && name != BUILT_IN {
            return Err(unknown_profile(path, name, &file));
        }
        // Once an operator has written any profile, teams get only those that are written.
        let teams = if file.profile.is_empty() {
            None
        } else {
            Some(Vec::new())
        };
        return Ok(Profile {
            max_sandboxes,
            teams,
            ..Profile::plain()
        });
    };

    let origins = Origins::of_profile(path, &text, name);
    let tools = expand_tool_patterns(&profile.tools, &file.tool)
        .map_err(|failure| origins.locate_error("tools", failure))?;
    let mut declared = BTreeMap::new();
    for (name, tool) in file.tool {
        let outline = ToolSummary {
            is_named: profile.tools.contains(&name),
            ..tool.outline()
        };
        declared.insert(name, outline);
    }
    Ok(Profile {
        max_sandboxes,
        origins,
        tools,
        declared,
        descriptions,
        ..profile
    })
}

/// Reads the file afresh, and returns its `[images]` table.
pub fn load_image_settings(path: &Path) -> Result<ImageStoreSettings> {
    Ok(parse(path, &read_text(path)?)?.images)
}

fn unknown_profile(path: &Path, name: &str, file: &File) -> Failure {
    let mut known: BTreeSet<&str> = file.profile.keys().map(String::as_str).collect();
    known.insert("default");
    Reason::Setup
        .because(format!(
            "there is no profile {name:?} in {}",
            path.display()
        ))
        .hint(format!(
            "add a [profile.{name}] table, or use one of: {}",
            Vec::from_iter(known).join(", ")
        ))
}

/// The declared tools that the patterns match, each once, in the order of the patterns.
fn expand_tool_patterns(
    patterns: &[String],
    declared: &BTreeMap<String, DeclaredTool>,
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let mut seen = BTreeSet::new();
    for pattern in patterns {
        let matches: Vec<_> = declared
            .keys()
            .filter(|name| matches_wildcard(pattern.split('*'), name))
            .collect();
        if matches.is_empty() {
            return Err(undeclared_tool(pattern, declared));
        }
        for name in matches {
            if seen.insert(name) {
                names.push(name.clone());
            }
        }
    }
    Ok(names)
}

fn undeclared_tool(pattern: &str, declared: &BTreeMap<String, DeclaredTool>) -> Failure {
    let hint = if let Some((provider, _)) = pattern.split_once(PROVIDER_SEPARATOR) {
        format!("name {provider:?} here, and pick among its tools with its own `include`")
    } else if let Some(name) = closest(pattern, declared.keys().map(String::as_str)) {
        format!("write {name:?}")
    } else {
        "add a [tool.NAME] table for it; a built-in tool is turned on by its own option".into()
    };
    Reason::Setup
        .because(format!("no tool {pattern:?} is declared"))
        .hint(hint)
}

/// The names of the profiles whose sandbox settings satisfy `predicate`.
pub fn profile_names(path: &Path, predicate: fn(&SandboxSettings) -> bool) -> Result<Vec<String>> {
    let file = parse(path, &read_text(path)?)?;
    let mut names = Vec::new();
    for (name, profile) in file.profile {
        if profile.sandbox.as_ref().is_some_and(predicate) {
            names.push(name);
        }
    }
    Ok(names)
}

/// Reads UTF-8, or UTF-16 with a byte-order mark. A missing file is empty.
fn read_text(path: &Path) -> Result<String> {
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        Err(error) => {
            let failure = Failure::io(format_args!("read {}", path.display()), error);
            return Err(Reason::Setup.because(failure.message));
        }
    };
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    // UTF-16 without a mark decodes without an error, but is full of NULs.
    if (is_malformed || text.contains('\0'))
        && let Some(offset) = text.find(['\u{fffd}', '\0'])
    {
        let location = LineIndex::new(path, &text).locate(offset);
        return Err(Reason::Setup
            .because(format!("the configuration is not UTF-8\n  at {location}"))
            .hint("save it as UTF-8"));
    }
    Ok(text.into_owned())
}

fn parse(path: &Path, text: &str) -> Result<File> {
    let mut file: File = toml::from_str(text).map_err(|error| {
        let (problem, hint) = explain(error.message().trim());
        let offset = error.span().unwrap_or_default().start;
        let location = LineIndex::new(path, text).locate(offset);
        Reason::Setup
            .because(format!("{problem}\n  at {location}"))
            .hint(hint)
    })?;
    for profile in file.profile.values_mut() {
        if let Some(knowledge) = &mut profile.knowledge {
            make_absolute(&mut knowledge.paths, path);
        }
        if let Some(skills) = &mut profile.skills {
            make_absolute(&mut skills.paths, path);
        }
    }
    for tool in file.tool.values_mut() {
        make_absolute(&mut tool.paths, path);
    }
    Ok(file)
}

/// Resolves `~` to the home directory, and a relative path from the directory of `config_file`.
fn make_absolute(paths: &mut [PathBuf], config_file: &Path) {
    for path in paths {
        let (base, rest) = match path.strip_prefix("~") {
            Ok(rest) => (std::env::home_dir(), rest),
            Err(_) => (config_file.parent().map(Path::to_owned), path.as_path()),
        };
        let base = base
            .and_then(|base| fs::canonicalize(base).ok())
            .unwrap_or_default();
        // Collecting the components removes each `.` and any trailing slash.
        *path = base.join(rest).components().collect();
    }
}

/// Rewrites serde's message as a problem and a hint.
fn explain(message: &str) -> (String, String) {
    if message.starts_with("unknown ")
        && let Some((problem, expected)) = message.split_once(", expected ")
    {
        // Serde puts each name in backticks.
        let unknown = problem.split('`').nth(1).unwrap_or_default();
        let choices = expected.split('`').skip(1).step_by(2);
        let hint = match closest(unknown, choices) {
            Some(choice) => format!("write `{choice}`"),
            None => format!("remove it, or write {expected}"),
        };
        let problem = problem
            .replace("unknown field", "unknown key")
            .replace("unknown variant", "unknown value");
        return (problem, hint);
    }
    let hint = if message.ends_with("expected a string") && !message.contains(": map") {
        "put the value in quotes"
    } else {
        "correct that line"
    };
    let problem = message.replace("expected u8", "expected a small whole number");
    (problem, hint.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load_bytes(content: &[u8], name: &str) -> Result<Profile> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, content).unwrap();
        load(file.path(), name)
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_its_fix() {
        for (content, problem, line, fix) in [
            (
                "[profile.a]\n\nsandbox = { memry = '1GiB' }",
                "unknown key `memry`",
                3,
                "write `memory`",
            ),
            (
                "[profile.a.permissions]\nmode = 'yolo'",
                "unknown value `yolo`",
                2,
                "`accept_edits`",
            ),
            (
                "[profile.a.sandbox]\nmemory = 'lots'",
                "\"lots\" is not a size",
                2,
                "correct",
            ),
            (
                "[profile.a]\nsandbox = 3",
                "expected a table, or false",
                2,
                "correct",
            ),
            (
                "[profiles.a]",
                "unknown key `profiles`",
                1,
                "write `profile`",
            ),
        ] {
            let failure = load_bytes(content.as_bytes(), "a").err().unwrap();
            assert!(
                failure.message.contains(problem) && failure.message.ends_with(&format!(":{line}")),
                "{failure}"
            );
            assert!(failure.hint.unwrap().contains(fix), "{content}");
        }
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "\u{feff}[profile.a.sandbox]\r\nenv = { WHO = 'Zoë' }\r\n";
        for content in [
            text.as_bytes().to_vec(),
            text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ] {
            assert_eq!(
                load_bytes(&content, "a").unwrap().sandbox.unwrap().env["WHO"],
                "Zoë"
            );
        }
        let latin1 = load_bytes(b"[profile.a.sandbox]\nenv = { WHO = 'Zo\xeb' }", "a")
            .err()
            .unwrap();
        assert!(
            latin1.message.contains("not UTF-8") && latin1.message.ends_with(":2"),
            "{latin1}"
        );
    }
}
