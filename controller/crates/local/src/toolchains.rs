//! Finds the user's own Rust, Python, Node, Go and Java, and the parts of them that hold no credentials.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
};

use sandboxctl_config::Toolchain;
use sandboxctl_sandbox::backend::{
    HOME, Host, MachineRequest, Mount, is_system, resolve_shareable, toolchain_program,
};
use sandboxd_proto::Result;
use serde::{Deserialize, Serialize};

use crate::{
    backend::NAME,
    installations::{self, Installation},
    jail, nixos,
    search::find_program,
    settings::{LocalSettings, Share},
    symlinks, venv,
};

/// The parts of an installation that are shared. The others are not, because `etc`, `share` and top-level files may hold tokens.
const SHARED_PARTS: [&str; 8] = [
    "bin",
    "include",
    "lib",
    "lib64",
    "libexec",
    "pyvenv.cfg",
    "ssl/cacert.pem",
    "ssl/cert.pem",
];

type Variables = BTreeMap<String, String>;

/// The installations that a sandbox can see. They are stored with it, so that a snapshot can bring the same ones.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Toolchains {
    /// The [`toolchain_program`] of each.
    programs: BTreeSet<String>,
    pub shares: Vec<Share>,
    /// The directories to put at the front of PATH.
    #[serde(rename = "folders")]
    directories: Vec<PathBuf>,
    variables: Variables,
}

impl Toolchains {
    /// Collects the snapshot's toolchains, the profile's others from the caller's PATH, and the Python behind each virtual
    /// environment of a mounted directory.
    ///
    /// Their variables are added to `env`, unless the profile or an option has set them.
    pub(crate) async fn resolve(
        request: &MachineRequest,
        mount: Option<&Mount>,
        env: &mut Variables,
        host: &Host,
    ) -> Result<Self> {
        let mut toolchains = Self::default();
        if let Some(settings) = request.snapshot_settings(NAME)?
            && let Some(saved) = Self::from_snapshot(request, &settings)
        {
            // The snapshot's variables include those of its toolchains, which are computed again below.
            for (name, value) in saved.environment() {
                if env.get(&name) == Some(&value) && !request.settings.env.contains_key(&name) {
                    env.remove(&name);
                }
            }
            if saved.is_reusable(request, host) {
                toolchains = saved;
            }
        }
        for &toolchain in &request.settings.toolchains {
            let is_new = toolchains
                .programs
                .insert(toolchain_program(toolchain).into());
            if is_new {
                toolchains
                    .add(toolchain, &request.host_env, host)
                    .await
                    .map_err(|failure| request.blame("toolchains", failure))?;
            }
        }
        if let Some(mount) = mount {
            for interpreter in venv::interpreter_paths(&mount.path) {
                toolchains.add_installation(interpreter, host)?;
            }
            // A toolchain inside the project, such as its active virtual environment, is in view already and stays writable.
            toolchains
                .shares
                .retain(|share| !share.path.starts_with(&mount.path));
        }
        for (name, value) in toolchains.environment() {
            env.entry(name).or_insert(value);
        }
        Ok(toolchains)
    }

    fn from_snapshot(request: &MachineRequest, settings: &LocalSettings) -> Option<Self> {
        let snapshot = request.snapshot.as_ref()?;
        if settings.toolchains.is_some() || request.settings.toolchains.is_empty() {
            return settings.toolchains.clone();
        }
        // The snapshot does not say which of its shares are toolchains, so they are inferred from their names.
        let mut inferred = Self {
            programs: profile_programs(request),
            ..Self::default()
        };
        for share in &settings.shares {
            if is_toolchain_part(&share.path) {
                inferred.shares.push(share.clone());
            }
        }
        if let Some(path) = snapshot.env.get("PATH")
            && let Some(prepended) = path.strip_suffix(&format!(":{}", jail::PATH))
        {
            inferred.directories = env::split_paths(prepended).collect();
        }
        for name in ["CARGO_HOME", "RUSTUP_HOME"] {
            if let Some(value) = snapshot.env.get(name) {
                inferred.variables.insert(name.into(), value.clone());
            }
        }
        Some(inferred)
    }

    /// Whether a snapshot's toolchains are still installed and allowed. A toolchain is part of the host, so only the host's
    /// owner keeps one that the profile does not grant.
    fn is_reusable(&self, request: &MachineRequest, host: &Host) -> bool {
        let is_granted =
            request.principal.owns_host || self.programs.is_subset(&profile_programs(request));
        let is_installed = |share: &Share| {
            resolve_shareable(&share.source, host).is_ok_and(|resolved| resolved == share.source)
        };
        is_granted && self.shares.iter().all(is_installed)
    }

    /// Finds `toolchain` through the PATH and HOME of whoever asked for the sandbox, and shares it.
    async fn add(&mut self, toolchain: Toolchain, host_env: &Variables, host: &Host) -> Result<()> {
        let program = find_program(toolchain, host_env).await?;
        if let Some(installation) = Installation::of(toolchain, &program) {
            if toolchain == Toolchain::Java {
                let home = installation.root.to_string_lossy().into_owned();
                self.variables.insert("JAVA_HOME".into(), home);
            }
            self.add_parts(installation, host)?;
        } else {
            if let Some(directory) = program.parent() {
                self.add_to_path(directory);
            }
            // A virtual environment or a version manager leads through several installations.
            for path in symlinks::chain(program) {
                self.add_installation(path, host)?;
            }
        }
        for companion in installations::companions(toolchain, host_env) {
            self.add_parts(companion, host)?;
        }
        if toolchain == Toolchain::Rust
            && let Some(rustup) = rustup_home(host_env)
            && rustup.exists()
        {
            self.variables
                .insert("RUSTUP_HOME".into(), rustup.to_string_lossy().into_owned());
            self.variables
                .insert("CARGO_HOME".into(), format!("{HOME}/.cargo"));
            self.share(rustup, host)?;
        }
        Ok(())
    }

    fn add_parts(&mut self, installation: Installation, host: &Host) -> Result<()> {
        // The sandbox finds a system package through the same links as the host does.
        let is_packaged = is_system(&installation.bin)
            && installation
                .found_at
                .parent()
                .is_some_and(is_on_default_path);
        if !is_packaged {
            self.add_to_path(&installation.bin);
        }
        for part in installation.parts {
            self.share_part(&installation.root, part, host)?;
        }
        Ok(())
    }

    fn add_to_path(&mut self, directory: &Path) {
        let is_added = self.directories.iter().any(|added| added == directory);
        if !is_added && !is_on_default_path(directory) {
            self.directories.push(directory.to_owned());
        }
    }

    /// Shares the installation that a program belongs to, or only the program if it belongs to none.
    fn add_installation(&mut self, program: PathBuf, host: &Host) -> Result<()> {
        if let Some(bin) = program.parent()
            && bin.ends_with("bin")
            && !is_personal_bin(bin, host)
        {
            for part in SHARED_PARTS {
                self.share_part(&bin.with_file_name(""), bin.with_file_name(part), host)?;
            }
            return Ok(());
        }
        self.share(program, host)
    }

    /// Skips a part that is a link out of its installation. A sandbox may have written the installation, as it can a
    /// project's virtual environment, and the link could then lead to any directory of the user's.
    fn share_part(&mut self, root: &Path, part: PathBuf, host: &Host) -> Result<()> {
        let (Ok(root), Ok(real)) = (fs::canonicalize(root), fs::canonicalize(&part)) else {
            return Ok(());
        };
        if real.starts_with(root) || is_system(&real) || nixos::is_visible(&real) {
            self.share(part, host)?;
        }
        Ok(())
    }

    fn share(&mut self, path: PathBuf, host: &Host) -> Result<()> {
        let is_visible = is_system(&path)
            || nixos::is_visible(&path)
            || self
                .shares
                .iter()
                .any(|share| path.starts_with(&share.path));
        if !is_visible && path.exists() {
            self.shares.push(Share {
                source: resolve_shareable(&path, host)?,
                path,
            });
        }
        Ok(())
    }

    fn environment(&self) -> Variables {
        let mut variables = self.variables.clone();
        if let Some(path) = self.path() {
            variables.insert("PATH".into(), path);
        }
        variables
    }

    /// The sandbox's PATH, if the toolchains add to the default one.
    pub(crate) fn path(&self) -> Option<String> {
        if self.directories.is_empty() {
            return None;
        }
        let directories: Vec<_> = self
            .directories
            .iter()
            .map(|directory| directory.to_string_lossy())
            .collect();
        Some(format!(
            "{}:{}",
            directories.join(":"),
            jail::default_path()
        ))
    }
}

fn is_on_default_path(directory: &Path) -> bool {
    env::split_paths(&jail::default_path()).any(|default| default == directory)
}

fn profile_programs(request: &MachineRequest) -> BTreeSet<String> {
    request
        .settings
        .toolchains
        .iter()
        .map(|toolchain| toolchain_program(*toolchain).to_owned())
        .collect()
}

/// Whether a shared path has a name that a toolchain's would have.
pub(crate) fn is_toolchain_part(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_program = ["rustc", "python3", "node"]
        .iter()
        .any(|program| name.starts_with(program))
        && path.is_file();
    is_program || name.ends_with("rustup") || SHARED_PARTS.iter().any(|part| path.ends_with(part))
}

/// `~/bin` and `~/.local/bin` belong to no installation, and nor does what lies beside them.
fn is_personal_bin(bin: &Path, host: &Host) -> bool {
    let prefix = bin
        .parent()
        .and_then(|prefix| fs::canonicalize(prefix).ok())
        .unwrap_or_default();
    prefix.ends_with(".local")
        || host
            .private
            .iter()
            .any(|(private, _)| private.starts_with(&prefix))
}

fn rustup_home(host_env: &Variables) -> Option<PathBuf> {
    if let Some(directory) = host_env.get("RUSTUP_HOME") {
        return Some(directory.into());
    }
    let home = host_env.get("HOME")?;
    Some(Path::new(home).join(".rustup"))
}
