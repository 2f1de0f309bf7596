//! Folders with a SKILL.md.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use sandboxctl_config::is_name;
use sandboxd_proto::{Failure, Reason, Result};
use serde::Deserialize;

use super::folders;

const MAX_INSTRUCTIONS: u64 = 1 << 20;
const MAX_BYTES: usize = 64 << 20;

pub struct Skill {
    pub name: String,
    pub description: String,
    pub instructions: String,
    folder: PathBuf,
}

#[derive(Deserialize)]
struct Heading {
    name: Option<String>,
    description: String,
}

impl Skill {
    /// Each root is a skill, or a folder of skills. Of two with one name, the second is a failure.
    pub fn all(roots: &[PathBuf]) -> Vec<Result<Self>> {
        let is_skill = |folder: &PathBuf| folder.join("SKILL.md").symlink_metadata().is_ok();
        let mut all: Vec<Result<Self>> = Vec::new();
        for root in roots {
            let mut folders = Vec::from_iter(
                std::fs::read_dir(root)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|entry| entry.path())
                    .filter(is_skill),
            );
            folders.sort();
            for folder in if is_skill(root) {
                vec![root.clone()]
            } else {
                folders
            } {
                let skill = Self::read(&folder).and_then(|skill| {
                    match all.iter().flatten().find(|other| other.name == skill.name) {
                        Some(other) => Err(flaw(
                            &folder,
                            format!("has the name of the one in {}", other.folder.display()),
                            "rename one",
                        )),
                        None => Ok(skill),
                    }
                });
                all.push(skill);
            }
        }
        all
    }

    pub fn check_all(roots: &[PathBuf]) -> Result<()> {
        let none = || {
            Reason::Setup
                .because("the skills' folders hold no SKILL.md")
                .hint("name a skill's folder, or the one above it")
        };
        Self::all(roots)
            .into_iter()
            .collect::<Result<Vec<_>>>()?
            .first()
            .map(drop)
            .ok_or_else(none)
    }

    fn read(folder: &Path) -> Result<Self> {
        let bytes = folders::read(&folder.join("SKILL.md"), MAX_INSTRUCTIONS)
            .map_err(|why| flaw(folder, why, "name its real folder in `paths`"))?;
        let (text, malformed) = folders::text(&bytes);
        if malformed || text.contains('\0') {
            return Err(flaw(folder, "is not UTF-8", "save it as UTF-8"));
        }
        const FORM: &str =
            "start it with a line `---`, lines for `name:` and `description:`, and a line `---`";
        let parts = text
            .trim_start()
            .strip_prefix("---")
            .and_then(|rest| rest.split_once("\n---"));
        let (heading, instructions) =
            parts.ok_or_else(|| flaw(folder, "has no front matter", FORM))?;
        let Heading { name, description } = serde_saphyr::from_str(heading).map_err(|error| {
            let problem = error.to_string();
            flaw(
                folder,
                format!(
                    "has wrong front matter ({})",
                    problem.lines().next().unwrap_or_default()
                ),
                &format!("{FORM}; quote a value that holds `: `"),
            )
        })?;
        let name = name.unwrap_or_else(|| {
            folder
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        });
        if !is_name(&name) {
            return Err(flaw(
                folder,
                format!("has the name {name:?}"),
                "use up to 64 ASCII letters, digits, `_` and `-`",
            ));
        }
        let description = format!(
            "{:.1024}",
            Vec::from_iter(description.split_whitespace()).join(" ")
        );
        Ok(Self {
            name,
            description,
            instructions: instructions.trim().into(),
            folder: folder.into(),
        })
    }

    /// Its files as a tar archive of `.`, their names, and why any is left out.
    pub fn pack(&self) -> Result<(Vec<u8>, Vec<String>, Vec<String>)> {
        let (mut archive, mut names, mut gaps) =
            (tar::Builder::new(Vec::new()), Vec::new(), Vec::new());
        let cannot = |error| Failure::io(format_args!("pack the skill {}", self.name), error);
        for (path, facts) in folders::walk(&self.folder)? {
            let name = path.strip_prefix(&self.folder).unwrap_or(&path);
            let mut bytes = match folders::read(&path, MAX_BYTES as u64) {
                Ok(bytes) => bytes,
                Err(why) => {
                    gaps.push(format!("{} is left out: it {why}", name.display()));
                    continue;
                }
            };
            // Linux cannot run a script that was saved with a byte-order mark or CRLF.
            let (text, malformed) = folders::text(&bytes);
            let is_script = (text.starts_with("#!")
                || name.extension().is_some_and(|end| end == "sh"))
                && !malformed;
            let first = bytes
                .split(|byte| *byte == b'\n')
                .next()
                .unwrap_or_default();
            if is_script && text.lines().next().unwrap_or_default().as_bytes() != first {
                bytes = text.into_bytes();
            }
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(
                if is_script || facts.is_ok_and(|facts| facts.mode() & 0o100 != 0) {
                    0o755
                } else {
                    0o644
                },
            );
            archive
                .append_data(&mut header, name, &*bytes)
                .map_err(cannot)?;
            names.push(name.to_string_lossy().into_owned());
            if archive.get_ref().len() > MAX_BYTES {
                return Err(Reason::LimitExceeded
                    .because(format!("the skill {} is larger than 64 MiB", self.name))
                    .hint("put its large files in the image"));
            }
        }
        Ok((archive.into_inner().map_err(cannot)?, names, gaps))
    }
}

fn flaw(folder: &Path, problem: impl std::fmt::Display, hint: &str) -> Failure {
    Reason::Setup
        .because(format!("{} {problem}", folder.join("SKILL.md").display()))
        .hint(hint)
}
