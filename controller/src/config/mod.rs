//! Profiles, from the operator's `config.toml` and from nowhere else.

mod git;
mod kubernetes;
mod lsp;
mod network;
mod values;

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use sandboxd_proto::{Failure, Reason, Result};
use serde::{Deserialize, Serialize};
use toml::de::DeTable;

pub(crate) use self::values::{
    Approver, BackendName, ImagePattern, Mode, Size, Span, Toolchain, is_repository_pattern, parse_choice,
};
pub(crate) use self::{
    git::{Author, ForgeKind, GitSettings, RepositoryPattern, SecretName, ServiceUrl},
    kubernetes::KubernetesSettings,
    lsp::LspSettings,
    network::{Engine, HeaderSetting, HostPattern, NetworkSettings, Route, SearchSettings, WebSettings},
};

/// Names the defaults themselves, whatever the file makes of `default`.
pub(crate) const BUILT_IN: &str = "(built in)";
const MAX_SANDBOXES: usize = 1000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    max_sandboxes: Option<usize>,
    profile: BTreeMap<String, Profile>,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Profile {
    /// Absent after `sandbox = false`.
    #[serde(deserialize_with = "values::table_or_switch")]
    pub sandbox: Option<SandboxSettings>,
    #[serde(deserialize_with = "values::table_or_switch")]
    pub git: Option<GitSettings>,
    #[serde(deserialize_with = "values::table_or_switch")]
    pub web: Option<WebSettings>,
    #[serde(deserialize_with = "network::table_or_cluster")]
    pub network: Option<NetworkSettings>,
    #[serde(deserialize_with = "values::table_or_switch")]
    pub lsp: Option<LspSettings>,
    pub permissions: Permissions,
    /// Those that may use it. None for all.
    pub teams: Option<Vec<String>>,
    /// The file's, for all profiles together.
    #[serde(skip)]
    pub max_sandboxes: usize,
    #[serde(skip)]
    pub origins: Origins,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            sandbox: Some(SandboxSettings::default()),
            git: None,
            web: None,
            network: None,
            lsp: None,
            permissions: Permissions::default(),
            teams: None,
            max_sandboxes: MAX_SANDBOXES,
            origins: Origins::default(),
        }
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SandboxSettings {
    pub backend: Option<BackendName>,
    pub image: Option<String>,
    pub runtime: Option<String>,
    pub read_only_root: bool,
    pub working_directory: Option<String>,
    pub user: Option<String>,
    pub shell: Option<String>,
    pub init: Option<String>,
    pub env: BTreeMap<String, String>,
    pub memory: Option<Size>,
    pub cpus: Option<f64>,
    pub pids: Option<u64>,
    pub host_paths: Vec<PathBuf>,
    pub toolchains: Vec<Toolchain>,
    /// What an orchestrator may pick.
    pub images: Vec<ImagePattern>,
    pub ttl: Option<Span>,
    pub idle: Option<Span>,
    pub pool: u16,
    pub kubernetes: Option<KubernetesSettings>,
}

impl SandboxSettings {
    pub(crate) fn backend_for_images(&self) -> &'static str {
        if self.backend == Some(BackendName::Kubernetes) { "kubernetes" } else { "docker" }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Permissions {
    pub mode: Mode,
    pub allow: Vec<String>,
    pub ask: Vec<String>,
    pub deny: Vec<String>,
    /// Who answers when an MCP client makes the call. By default that depends on who started the server.
    pub approver: Option<Approver>,
}

/// The file and line of each option of a profile, each key in those, and as `OPTION.KEY.INDEX` each item of a list.
#[derive(Clone, Default)]
pub(crate) struct Origins(BTreeMap<String, String>);

impl Origins {
    /// Makes a failure a setup error that points at `key`, if the profile set it.
    pub(crate) fn blame(&self, key: &str, failure: Failure) -> Failure {
        let place = self.0.get(key).map(|place| format!("\n  at {place}")).unwrap_or_default();
        Failure { reason: Reason::Setup, message: failure.message + &place, hint: failure.hint }
    }

    /// An option has taken the place of the profile's value.
    pub(crate) fn forget(&mut self, key: &str) {
        self.0.remove(key);
    }
}

/// Reads the file afresh. Without a file, or without a profile of that name in it, `default` is a `local` sandbox.
pub(crate) fn load(path: &Path, name: &str) -> Result<Profile> {
    let (mut file, text) = read(path)?;
    let max_sandboxes = file.max_sandboxes.unwrap_or(MAX_SANDBOXES);
    let Some(profile) = file.profile.remove(name) else {
        if name == "default" || name == BUILT_IN {
            // An operator who has written profiles has not offered teams one more.
            let teams = (!file.profile.is_empty()).then(Vec::new);
            return Ok(Profile { max_sandboxes, teams, ..Profile::default() });
        }
        file.profile.entry("default".into()).or_default();
        let known: Vec<_> = file.profile.into_keys().collect();
        return Err(Reason::Setup
            .because(format!("there is no profile {name:?} in {}", path.display()))
            .hint(format!("add a [profile.{name}] table, or use one of: {}", known.join(", "))));
    };
    let origins = key_offsets(&text, name).into_iter().map(|(key, offset)| (key, place(path, &text, offset)));
    Ok(Profile { max_sandboxes, origins: Origins(origins.collect()), ..profile })
}

/// The names of the profiles whose sandbox `is_picked`.
pub(crate) fn names(path: &Path, is_picked: fn(&SandboxSettings) -> bool) -> Result<Vec<String>> {
    let all = read(path)?.0.profile.into_iter();
    Ok(all.filter(|(_, profile)| profile.sandbox.as_ref().is_some_and(is_picked)).map(|(name, _)| name).collect())
}

fn place(path: &Path, text: &str, offset: usize) -> String {
    format!("{}:{}", path.display(), 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count())
}

fn read(path: &Path) -> Result<(File, String)> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        bytes => bytes.map_err(|error| {
            Reason::Setup.because(Failure::io(format_args!("read {}", path.display()), error).message)
        })?,
    };
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let place = |offset| place(path, &text, offset);
    if let Some(offset) = text.find(['\u{fffd}', '\0']).filter(|_| malformed || text.contains('\0')) {
        return Err(Reason::Setup
            .because(format!("the configuration is not UTF-8\n  at {}", place(offset)))
            .hint("save it as UTF-8"));
    }
    let file = toml::from_str(&text).map_err(|error| {
        let (problem, hint) = explain(error.message().trim());
        Reason::Setup.because(format!("{problem}\n  at {}", place(error.span().unwrap_or_default().start))).hint(hint)
    })?;
    Ok((file, text.into_owned()))
}

/// Splits serde's complaint into the problem and its fix.
fn explain(complaint: &str) -> (String, String) {
    let Some((problem, expected)) = complaint.split_once(", expected ").filter(|_| complaint.starts_with("unknown "))
    else {
        let fix =
            if complaint.ends_with("expected a string") { "put the value in quotes" } else { "correct that line" };
        return (complaint.to_owned(), fix.to_owned());
    };
    let wrong = problem.split('`').nth(1).unwrap_or_default();
    let fix = match closest(wrong, expected.split('`').skip(1).step_by(2)) {
        Some(near) => format!("write `{near}`"),
        None => format!("remove it, or write {expected}"),
    };
    (problem.replace("unknown field", "unknown key").replace("unknown variant", "unknown value"), fix)
}

/// The choice that `wrong` is most likely a slip for.
pub(crate) fn closest<'a>(wrong: &str, choices: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let wrong = wrong.get(..wrong.floor_char_boundary(100))?.to_lowercase();
    let scored = choices.map(|choice| (strsim::jaro_winkler(&wrong, choice), choice));
    scored.filter(|(score, _)| *score > 0.85).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice)
}

fn key_offsets(text: &str, profile: &str) -> Vec<(String, usize)> {
    let find = || {
        let root = DeTable::parse(text).ok()?.into_inner();
        let mut offsets = Vec::new();
        for (option, settings) in root.get("profile")?.get_ref().get(profile)?.get_ref().as_table()? {
            offsets.push((option.get_ref().to_string(), settings.span().start));
            for (key, value) in settings.get_ref().as_table().into_iter().flatten() {
                offsets.push((key.get_ref().to_string(), key.span().start));
                let items = value.get_ref().as_array().into_iter().flatten().enumerate();
                offsets.extend(items.map(|(index, item)| {
                    (format!("{}.{}.{index}", option.get_ref(), key.get_ref()), item.span().start)
                }));
            }
        }
        Some(offsets)
    };
    find().unwrap_or_default()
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
            ("[profile.a]\n\nsandbox = { memry = '1GiB' }", "unknown key `memry`", 3, "write `memory`"),
            ("[profile.a.permissions]\nmode = 'yolo'", "unknown value `yolo`", 2, "`accept_edits`"),
            ("[profile.a.sandbox]\nmemory = 'lots'", "\"lots\" is not a size", 2, "correct"),
            ("[profile.a]\nsandbox = 3", "expected a table, or false", 2, "correct"),
            ("[profiles.a]", "unknown key `profiles`", 1, "write `profile`"),
        ] {
            let failure = load_bytes(content.as_bytes(), "a").err().unwrap();
            assert!(failure.message.contains(problem) && failure.message.ends_with(&format!(":{line}")), "{failure}");
            assert!(failure.hint.unwrap().contains(fix), "{content}");
        }
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "\u{feff}[profile.a.sandbox]\r\nenv = { WHO = 'Zoë' }\r\n";
        for content in [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
            assert_eq!(load_bytes(&content, "a").unwrap().sandbox.unwrap().env["WHO"], "Zoë");
        }
        let latin1 = load_bytes(b"[profile.a.sandbox]\nenv = { WHO = 'Zo\xeb' }", "a").err().unwrap();
        assert!(latin1.message.contains("not UTF-8") && latin1.message.ends_with(":2"), "{latin1}");
    }
}
