//! Loads skills. A skill is a directory with a `SKILL.md`, which has YAML front matter followed by instructions.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use sandboxctl_config::is_valid_tool_name;
use sandboxd_proto::{Failure, Reason, Result};
use serde::Deserialize;

use super::directories::{self, DecodedText, WalkEntry};

const SKILL_FILE: &str = "SKILL.md";
const MAX_SKILL_FILE_BYTES: u64 = 1 << 20;
const MAX_ARCHIVE_BYTES: usize = 64 << 20;
const MAX_DESCRIPTION_CHARS: usize = 1024;

pub struct Skill {
    pub name: String,
    pub description: String,
    pub instructions: String,
    directory: PathBuf,
}

#[derive(Deserialize)]
struct FrontMatter {
    /// Defaults to the name of the directory.
    name: Option<String>,
    description: String,
}

impl Skill {
    /// Loads every skill. Each root is a skill or a directory of skills. A skill whose name is already taken is an error.
    pub fn all(roots: &[PathBuf]) -> Vec<Result<Self>> {
        let mut skills = Vec::new();
        for root in roots {
            for directory in skill_dirs(root) {
                let skill =
                    Self::load(&directory).and_then(|skill| skill.require_unique_name(&skills));
                skills.push(skill);
            }
        }
        skills
    }

    /// Fails unless `roots` hold at least one valid skill. Returns what is wrong with each of the others.
    pub fn check_all(roots: &[PathBuf]) -> Result<Vec<Failure>> {
        let skills = Self::all(roots);
        let has_valid_skill = skills.iter().any(Result::is_ok);
        let failures: Vec<_> = skills.into_iter().filter_map(Result::err).collect();
        if has_valid_skill {
            return Ok(failures);
        }
        Err(failures.into_iter().next().unwrap_or_else(|| {
            Reason::Setup
                .because("the skills' directories hold no SKILL.md")
                .hint("name a skill's directory, or the one above it")
        }))
    }

    fn require_unique_name(self, loaded: &[Result<Self>]) -> Result<Self> {
        let Some(other) = loaded
            .iter()
            .flatten()
            .find(|other| other.name == self.name)
        else {
            return Ok(self);
        };
        let problem = format!("has the name of the one in {}", other.directory.display());
        Err(invalid_skill(&self.directory, problem, "rename one"))
    }

    fn load(directory: &Path) -> Result<Self> {
        let bytes = directories::read_file(&directory.join(SKILL_FILE), MAX_SKILL_FILE_BYTES)
            .map_err(|problem| {
                invalid_skill(directory, problem, "name its real directory in `paths`")
            })?;
        let DecodedText { text, is_malformed } = directories::decode_text(&bytes);
        if is_malformed || text.contains('\0') {
            return Err(invalid_skill(directory, "is not UTF-8", "save it as UTF-8"));
        }
        let (front_matter, instructions) = split_front_matter(directory, &text)?;
        let dir_name = directory.file_name().unwrap_or_default().to_string_lossy();
        let name = front_matter.name.unwrap_or(dir_name.into_owned());
        if !is_valid_tool_name(&name) {
            let hint = "use up to 64 ASCII letters, digits, `_` and `-`";
            return Err(invalid_skill(
                directory,
                format!("has the name {name:?}"),
                hint,
            ));
        }
        let words: Vec<_> = front_matter.description.split_whitespace().collect();
        Ok(Self {
            name,
            description: words
                .join(" ")
                .chars()
                .take(MAX_DESCRIPTION_CHARS)
                .collect(),
            instructions: instructions.trim().into(),
            directory: directory.into(),
        })
    }

    /// Returns a tar archive of the skill's directory, the names of the files in it, and a warning for each file left out.
    pub fn pack(&self) -> Result<(Vec<u8>, Vec<String>, Vec<String>)> {
        let io_error = |error| Failure::io(format_args!("pack the skill {}", self.name), error);
        let mut archive = tar::Builder::new(Vec::new());
        let mut names = Vec::new();
        let mut warnings = Vec::new();
        for WalkEntry { path, metadata } in directories::walk(&self.directory)? {
            let name = path.strip_prefix(&self.directory).unwrap_or(&path);
            let mut bytes = match directories::read_file(&path, MAX_ARCHIVE_BYTES as u64) {
                Ok(bytes) => bytes,
                Err(problem) => {
                    warnings.push(format!("{} is left out: it {problem}", name.display()));
                    continue;
                }
            };
            let mut is_executable = metadata.is_ok_and(|metadata| metadata.mode() & 0o100 != 0);
            if let Some(script) = decode_script(name, &bytes) {
                is_executable = true;
                // Linux cannot run a script that was saved with a byte-order mark or CRLF.
                if first_line(script.as_bytes()) != first_line(&bytes) {
                    bytes = script.into_bytes();
                }
            }
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(if is_executable { 0o755 } else { 0o644 });
            archive
                .append_data(&mut header, name, &*bytes)
                .map_err(io_error)?;
            names.push(name.to_string_lossy().into_owned());
            if archive.get_ref().len() > MAX_ARCHIVE_BYTES {
                return Err(Reason::LimitExceeded
                    .because(format!("the skill {} is larger than 64 MiB", self.name))
                    .hint("put its large files in the image"));
            }
        }
        Ok((archive.into_inner().map_err(io_error)?, names, warnings))
    }
}

/// Returns `root` if it is a skill, and otherwise the skills directly inside it, in order of name.
fn skill_dirs(root: &Path) -> Vec<PathBuf> {
    let is_skill = |directory: &Path| directory.join(SKILL_FILE).symlink_metadata().is_ok();
    if is_skill(root) {
        return vec![root.to_owned()];
    }
    let Ok(entries) = fs::read_dir(root) else {
        return Vec::new();
    };
    let mut directories: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    directories.retain(|directory| is_skill(directory));
    directories.sort();
    directories
}

/// Returns the front matter of a `SKILL.md`, and the text after it.
fn split_front_matter<'a>(directory: &Path, text: &'a str) -> Result<(FrontMatter, &'a str)> {
    const HINT: &str =
        "start it with a line `---`, lines for `name:` and `description:`, and a line `---`";
    let after_opening = text.trim_start().strip_prefix("---");
    let Some((yaml, rest)) = after_opening.and_then(|text| text.split_once("\n---")) else {
        return Err(invalid_skill(directory, "has no front matter", HINT));
    };
    let parsed = serde_saphyr::from_str(yaml).or_else(|error| read_leniently(yaml).ok_or(error));
    let front_matter = parsed.map_err(|error| {
        let message = error.to_string();
        let summary = message.lines().next().unwrap_or_default();
        invalid_skill(
            directory,
            format!("has wrong front matter ({summary})"),
            HINT,
        )
    })?;
    Ok((front_matter, rest))
}

/// Reads front matter that is not valid YAML. Authors often leave a value unquoted that holds `: ` or starts with `[`.
fn read_leniently(yaml: &str) -> Option<FrontMatter> {
    Some(FrontMatter {
        name: read_field(yaml, "name"),
        description: read_field(yaml, "description")?,
    })
}

/// Returns the value of a top-level key: as YAML if that one entry is valid, and otherwise as it is written.
fn read_field(yaml: &str, key: &str) -> Option<String> {
    let mut lines = yaml.lines();
    let first = lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    let mut written = first.trim().to_owned();
    for line in lines.take_while(|line| line.is_empty() || line.starts_with([' ', '\t'])) {
        written += &format!("\n{line}");
    }
    let entry = serde_saphyr::from_str::<BTreeMap<String, String>>(&format!("{key}: {written}"));
    let parsed = entry.ok().and_then(|mut entry| entry.remove(key));
    let value = parsed.unwrap_or(written);
    (!value.trim().is_empty()).then(|| value.trim().to_owned())
}

/// Returns the normalized text of a file, if the file is a script.
fn decode_script(path: &Path, bytes: &[u8]) -> Option<String> {
    let DecodedText { text, is_malformed } = directories::decode_text(bytes);
    let is_script =
        text.starts_with("#!") || path.extension().is_some_and(|extension| extension == "sh");
    (is_script && !is_malformed).then_some(text)
}

fn first_line(bytes: &[u8]) -> &[u8] {
    bytes
        .split(|byte| *byte == b'\n')
        .next()
        .unwrap_or_default()
}

fn invalid_skill(directory: &Path, problem: impl Display, hint: &str) -> Failure {
    Reason::Setup
        .because(format!(
            "{} {problem}",
            directory.join(SKILL_FILE).display()
        ))
        .hint(hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_that_is_not_valid_yaml_is_read_as_written() {
        for (written, description) in [
            ("Use when: a PDF is named", "Use when: a PDF is named"),
            (
                "Reads PDFs.\n  Triggers: pdf, scan",
                "Reads PDFs.\n  Triggers: pdf, scan",
            ),
            ("[Beta] Reads PDFs", "[Beta] Reads PDFs"),
            ("`pdf` files, such as:", "`pdf` files, such as:"),
            ("\"PDF\" files", "\"PDF\" files"),
            ("'It''s quoted'\nargument-hint: [a] [b]", "It's quoted"),
            (">\n  Folded\n  text\nother: a: b", "Folded text"),
        ] {
            let text =
                format!("---\nname: \"pdf\"\ndescription: {written}\nlicense: MIT\n---\nSteps");
            let (front_matter, rest) = split_front_matter(Path::new("pdf"), &text).unwrap();
            assert_eq!(front_matter.name.as_deref(), Some("pdf"));
            assert_eq!(front_matter.description, description);
            assert_eq!(rest, "\nSteps");
        }
    }
}
