//! Reads the file, and says where in it a mistake is.

use std::{collections::BTreeMap, fs, io, path::Path};

use sandboxd_proto::{Failure, Reason, Result};
use serde::Deserialize;
use toml::de::DeTable;

use super::{
    Auth, Declared, JOINT, Outline, Profile, SandboxSettings, profile::MAX_SANDBOXES, wildcard,
};

/// Names the defaults themselves, whatever the file makes of `default`.
pub const BUILT_IN: &str = "(built in)";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    max_sandboxes: Option<usize>,
    profile: BTreeMap<String, Profile>,
    tool: BTreeMap<String, Declared>,
    connection: BTreeMap<String, Auth>,
}

/// The tools that a file declares.
#[derive(Default)]
pub struct Declarations {
    pub tools: BTreeMap<String, Declared>,
    pub connections: BTreeMap<String, Auth>,
    pub origins: Origins,
}

impl Declarations {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &text_of(path)?)
    }

    /// `path` is only for messages.
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let File {
            tool: tools,
            connection: connections,
            ..
        } = parse(path, text)?;
        Ok(Self {
            tools,
            connections,
            origins: Origins::of(path, text, None),
        })
    }
}

/// The file and line of each option of a profile, each key in those, and as `OPTION.KEY.INDEX` each item of a list.
/// A declared tool is `tool.NAME`, and each of its keys `tool.NAME.KEY`.
#[derive(Clone, Default)]
pub struct Origins(BTreeMap<String, String>);

impl Origins {
    fn of(path: &Path, text: &str, profile: Option<&str>) -> Self {
        let starts = Vec::from_iter(text.match_indices('\n').map(|(offset, _)| offset));
        let place = |offset| {
            format!(
                "{}:{}",
                path.display(),
                1 + starts.partition_point(|start| *start < offset)
            )
        };
        Self(
            key_offsets(text, profile)
                .into_iter()
                .map(|(key, offset)| (key, place(offset)))
                .collect(),
        )
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// Makes a failure a setup error that points at `key`, if the profile set it.
    pub fn blame(&self, key: &str, failure: Failure) -> Failure {
        let place = self
            .0
            .get(key)
            .map(|place| format!("\n  at {place}"))
            .unwrap_or_default();
        Failure {
            reason: Reason::Setup,
            message: failure.message + &place,
            hint: failure.hint,
        }
    }

    /// An option has taken the place of the profile's value.
    pub fn forget(&mut self, key: &str) {
        self.0.remove(key);
    }
}

/// Reads the file afresh. Without a file, or without a profile of that name in it, `default` is a `local` sandbox.
pub fn load(path: &Path, name: &str) -> Result<Profile> {
    let text = text_of(path)?;
    let mut file = parse(path, &text)?;
    let max_sandboxes = file.max_sandboxes.unwrap_or(MAX_SANDBOXES);
    let descriptions = file
        .profile
        .iter()
        .map(|(name, profile)| (name.clone(), profile.description.clone()))
        .collect();
    let Some(profile) = file.profile.remove(name) else {
        if name == "default" || name == BUILT_IN {
            // An operator who has written profiles has not offered teams one more.
            let teams = (!file.profile.is_empty()).then(Vec::new);
            return Ok(Profile {
                max_sandboxes,
                teams,
                ..Profile::plain()
            });
        }
        file.profile.entry("default".into()).or_default();
        let known: Vec<_> = file.profile.into_keys().collect();
        return Err(Reason::Setup
            .because(format!(
                "there is no profile {name:?} in {}",
                path.display()
            ))
            .hint(format!(
                "add a [profile.{name}] table, or use one of: {}",
                known.join(", ")
            )));
    };
    let origins = Origins::of(path, &text, Some(name));
    let tools = switched_on(&profile.tools, &file.tool)
        .map_err(|failure| origins.blame("tools", failure))?;
    let outline = |(name, tool): (String, Declared)| {
        (
            name.clone(),
            Outline {
                is_named: profile.tools.contains(&name),
                ..tool.outline()
            },
        )
    };
    let declared = file.tool.into_iter().map(outline).collect();
    Ok(Profile {
        max_sandboxes,
        origins,
        tools,
        declared,
        descriptions,
        ..profile
    })
}

/// Each once, in the order of the patterns.
fn switched_on(patterns: &[String], declared: &BTreeMap<String, Declared>) -> Result<Vec<String>> {
    let (mut names, mut seen) = (Vec::new(), std::collections::BTreeSet::new());
    for pattern in patterns {
        let found = Vec::from_iter(
            declared
                .keys()
                .filter(|name| wildcard(pattern.split('*'), name)),
        );
        if found.is_empty() {
            let near = closest(pattern, declared.keys().map(String::as_str))
                .map(|near| format!("write {near:?}"));
            let hint = match pattern.split_once(JOINT) {
                Some((provider, _)) => {
                    format!(
                        "name {provider:?} here, and pick among its tools with its own `include`"
                    )
                }
                None => {
                    "add a [tool.NAME] table for it; a built-in tool is turned on by its own option"
                        .into()
                }
            };
            return Err(Reason::Setup
                .because(format!("no tool {pattern:?} is declared"))
                .hint(near.filter(|_| !pattern.contains(JOINT)).unwrap_or(hint)));
        }
        names.extend(found.into_iter().filter(|name| seen.insert(*name)).cloned());
    }
    Ok(names)
}

/// The names of the profiles whose sandbox `is_picked`.
pub fn names(path: &Path, is_picked: fn(&SandboxSettings) -> bool) -> Result<Vec<String>> {
    let all = parse(path, &text_of(path)?)?.profile.into_iter();
    Ok(all
        .filter(|(_, profile)| profile.sandbox.as_ref().is_some_and(is_picked))
        .map(|(name, _)| name)
        .collect())
}

fn place(path: &Path, text: &str, offset: usize) -> String {
    format!(
        "{}:{}",
        path.display(),
        1 + text
            .bytes()
            .take(offset)
            .filter(|byte| *byte == b'\n')
            .count()
    )
}

fn text_of(path: &Path) -> Result<String> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        bytes => bytes.map_err(|error| {
            Reason::Setup
                .because(Failure::io(format_args!("read {}", path.display()), error).message)
        })?,
    };
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if let Some(offset) = text
        .find(['\u{fffd}', '\0'])
        .filter(|_| malformed || text.contains('\0'))
    {
        return Err(Reason::Setup
            .because(format!(
                "the configuration is not UTF-8\n  at {}",
                place(path, &text, offset)
            ))
            .hint("save it as UTF-8"));
    }
    Ok(text.into_owned())
}

fn parse(path: &Path, text: &str) -> Result<File> {
    let mut file: File = toml::from_str(text).map_err(|error| {
        let (problem, hint) = explain(error.message().trim());
        let place = place(path, text, error.span().unwrap_or_default().start);
        Reason::Setup
            .because(format!("{problem}\n  at {place}"))
            .hint(hint)
    })?;
    let of_profiles = file
        .profile
        .values_mut()
        .flat_map(|profile| profile.knowledge.iter_mut().chain(&mut profile.skills));
    for given in of_profiles
        .map(|folders| &mut folders.paths)
        .chain(file.tool.values_mut().map(|tool| &mut tool.paths))
        .flatten()
    {
        let (start, rest) = match given.strip_prefix("~") {
            Ok(rest) => (std::env::home_dir(), rest),
            Err(_) => (path.parent().map(Path::to_owned), given.as_path()),
        };
        *given = start
            .and_then(|start| fs::canonicalize(start).ok())
            .unwrap_or_default()
            .join(rest)
            .components()
            .collect();
    }
    Ok(file)
}

/// Splits serde's complaint into the problem and its fix.
fn explain(complaint: &str) -> (String, String) {
    let Some((problem, expected)) = complaint
        .split_once(", expected ")
        .filter(|_| complaint.starts_with("unknown "))
    else {
        let fix = if complaint.ends_with("expected a string") && !complaint.contains(": map") {
            "put the value in quotes"
        } else {
            "correct that line"
        };
        return (
            complaint.replace("expected u8", "expected a small whole number"),
            fix.to_owned(),
        );
    };
    let wrong = problem.split('`').nth(1).unwrap_or_default();
    let fix = match closest(wrong, expected.split('`').skip(1).step_by(2)) {
        Some(near) => format!("write `{near}`"),
        None => format!("remove it, or write {expected}"),
    };
    (
        problem
            .replace("unknown field", "unknown key")
            .replace("unknown variant", "unknown value"),
        fix,
    )
}

/// The choice that `wrong` is most likely a slip for.
pub fn closest<'a>(wrong: &str, choices: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let wrong = wrong.get(..wrong.floor_char_boundary(100))?.to_lowercase();
    let scored = choices.map(|choice| (strsim::jaro_winkler(&wrong, choice), choice));
    scored
        .filter(|(score, _)| *score > 0.85)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, choice)| choice)
}

fn key_offsets(text: &str, profile: Option<&str>) -> Vec<(String, usize)> {
    let (root, mut offsets) = (
        DeTable::parse(text)
            .map(|root| root.into_inner())
            .unwrap_or_default(),
        Vec::new(),
    );
    for (name, tool) in root
        .get("tool")
        .and_then(|tools| tools.get_ref().as_table())
        .into_iter()
        .flatten()
    {
        let keys = tool
            .get_ref()
            .as_table()
            .into_iter()
            .flatten()
            .filter(|_| profile.is_none());
        offsets.extend(keys.map(|(key, _)| {
            (
                format!("tool.{}.{}", name.get_ref(), key.get_ref()),
                key.span().start,
            )
        }));
        offsets.push((format!("tool.{}", name.get_ref()), name.span().start));
    }
    let options = profile.and_then(|name| {
        root.get("profile")?
            .get_ref()
            .get(name)?
            .get_ref()
            .as_table()
    });
    for (option, settings) in options.into_iter().flatten() {
        offsets.push((option.get_ref().to_string(), settings.span().start));
        for (key, value) in settings.get_ref().as_table().into_iter().flatten() {
            offsets.push((key.get_ref().to_string(), key.span().start));
            let items = value.get_ref().as_array().into_iter().flatten().enumerate();
            offsets.extend(items.map(|(index, item)| {
                (
                    format!("{}.{}.{index}", option.get_ref(), key.get_ref()),
                    item.span().start,
                )
            }));
        }
    }
    offsets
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
