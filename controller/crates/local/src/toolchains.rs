//! Finds the user's own Rust, Python and Node, and the parts of them that hold no credentials.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use sandboxctl_config::Toolchain;
use sandboxctl_sandbox::backend::{
    HOME, Host, MachineRequest, Mount, resolve_shareable, toolchain_program,
};
use sandboxd_proto::{Reason, Result};
use serde::{Deserialize, Serialize};

use super::{plan, venv};
use crate::{
    backend::NAME,
    settings::{Local, Share},
};

/// What is shown of an installation. Its `etc`, `share` and top-level files may hold tokens.
const PARTS: [&str; 8] = [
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

/// The installations that a sandbox is shown. They are stored with it, so that a snapshot can bring the same ones.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Toolchains {
    /// The [`toolchain_program`] of each.
    programs: BTreeSet<String>,
    pub shares: Vec<Share>,
    #[serde(rename = "folders")]
    directories: Vec<PathBuf>,
    variables: Variables,
}

impl Toolchains {
    /// Takes those of the snapshot, if there is one, and finds the profile's others on the caller's PATH. It adds the Python
    /// behind each virtual environment of a mounted directory.
    ///
    /// Their variables are added to `env`, unless the profile or an option has set them.
    pub(super) async fn resolve(
        request: &MachineRequest,
        mount: Option<&Mount>,
        env: &mut Variables,
        host: &Host,
    ) -> Result<Self> {
        let mut toolchains = Self::default();
        if let Some(local) = request.snapshot_settings(NAME)?
            && let Some(saved) = Self::of_snapshot(request, &local)
        {
            // These came with the snapshot's variables, and are worked out afresh below.
            for (name, value) in saved.environment() {
                if env.get(&name) == Some(&value) && !request.settings.env.contains_key(&name) {
                    env.remove(&name);
                }
            }
            if saved.may_be_kept(request, host) {
                toolchains = saved;
            }
        }
        for toolchain in &request.settings.toolchains {
            if toolchains
                .programs
                .insert(toolchain_program(*toolchain).into())
            {
                let added = toolchains.add(*toolchain, &request.host_env, host).await;
                added.map_err(|failure| request.blame("toolchains", failure))?;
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

    fn of_snapshot(request: &MachineRequest, local: &Local) -> Option<Self> {
        let snapshot = request.snapshot.as_ref()?;

        if local.toolchains.is_some() || request.settings.toolchains.is_empty() {
            return local.toolchains.clone();
        }
        // The snapshot does not say which of its shares are toolchains, so they are told by their names.
        let own_dirs = snapshot
            .env
            .get("PATH")
            .and_then(|path| path.strip_suffix(&format!(":{}", plan::PATH)));
        let rust_variables = snapshot
            .env
            .iter()
            .filter(|(name, _)| ["CARGO_HOME", "RUSTUP_HOME"].contains(&name.as_str()));
        Some(Self {
            programs: programs_of_profile(request),
            shares: local
                .shares
                .iter()
                .filter(|share| is_toolchain_part(&share.path))
                .cloned()
                .collect(),
            directories: own_dirs.into_iter().flat_map(env::split_paths).collect(),
            variables: rust_variables
                .map(|(name, value)| (name.clone(), value.clone()))
                .collect(),
        })
    }

    /// A toolchain is part of the host, so only the host's owner keeps one that the profile does not grant.
    fn may_be_kept(&self, request: &MachineRequest, host: &Host) -> bool {
        let is_granted =
            request.principal.owns_host || self.programs.is_subset(&programs_of_profile(request));
        let is_installed = |share: &Share| {
            resolve_shareable(&share.source, host).is_ok_and(|now| now == share.source)
        };
        is_granted && self.shares.iter().all(is_installed)
    }

    /// `caller` holds the PATH and HOME of whoever asked for the sandbox.
    async fn add(&mut self, toolchain: Toolchain, caller: &Variables, host: &Host) -> Result<()> {
        let name = toolchain_program(toolchain);
        let own_path: &[&str] = match toolchain {
            Toolchain::Rust => &[],
            Toolchain::Python => &["-I", "-c", "import sys; print(sys.executable)"],
            Toolchain::Node => &["-p", "process.execPath"],
        };
        let directories = caller
            .get("PATH")
            .into_iter()
            .flat_map(env::split_paths)
            .filter(|directory| directory.is_absolute());
        let mut program = directories
            .map(|directory| directory.join(name))
            .find(|file| file.is_file())
            .ok_or_else(|| {
                Reason::Setup
                    .because(format!("{name} is not on your PATH"))
                    .hint("install it, or take it out of `toolchains`")
            })?;
        if program
            .parent()
            .is_some_and(|directory| directory.ends_with("shims"))
            && !own_path.is_empty()
        {
            program = behind_shim(&program, own_path, caller).await?;
        }
        let is_new =
            |directory: &&Path| !env::split_paths(plan::PATH).any(|known| known == *directory);
        self.directories
            .extend(program.parent().filter(is_new).map(Path::to_owned));
        // A virtual environment or a version manager leads through several installations.
        for step in std::iter::successors(Some(program), |link| {
            Some(link.parent()?.join(fs::read_link(link).ok()?))
        })
        .take(40)
        {
            self.add_installation(step, host)?;
        }
        let rustup = caller
            .get("RUSTUP_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(Path::new(caller.get("HOME")?).join(".rustup")));
        if let Some(rustup) =
            rustup.filter(|rustup| toolchain == Toolchain::Rust && rustup.exists())
        {
            self.variables
                .insert("RUSTUP_HOME".into(), rustup.to_string_lossy().into_owned());
            self.variables
                .insert("CARGO_HOME".into(), format!("{HOME}/.cargo"));
            self.share(rustup, host)?;
        }
        Ok(())
    }

    /// Shares the installation that a program belongs to, or only the program if it belongs to none.
    fn add_installation(&mut self, program: PathBuf, host: &Host) -> Result<()> {
        match program.parent() {
            Some(bin) if bin.ends_with("bin") && !is_personal(bin, host) => PARTS
                .iter()
                .try_for_each(|part| self.share(bin.with_file_name(part), host)),
            _ => self.share(program, host),
        }
    }

    fn share(&mut self, path: PathBuf, host: &Host) -> Result<()> {
        let shown = sandboxctl_sandbox::backend::is_system(&path)
            || self
                .shares
                .iter()
                .any(|share| path.starts_with(&share.path));
        if !shown && path.exists() {
            self.shares.push(Share {
                source: resolve_shareable(&path, host)?,
                path,
            });
        }
        Ok(())
    }

    fn environment(&self) -> Variables {
        let mut variables = self.variables.clone();
        if !self.directories.is_empty() {
            let directories: Vec<_> = self
                .directories
                .iter()
                .map(|directory| directory.to_string_lossy())
                .collect();
            variables.insert(
                "PATH".into(),
                format!("{}:{}", directories.join(":"), plan::PATH),
            );
        }
        variables
    }
}

fn programs_of_profile(request: &MachineRequest) -> BTreeSet<String> {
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
    is_program || name.ends_with("rustup") || PARTS.iter().any(|part| path.ends_with(part))
}

/// `~/bin` and `~/.local/bin` belong to no installation, and nor does what lies beside them.
fn is_personal(bin: &Path, host: &Host) -> bool {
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

/// Asks a version manager's shim which program it stands for. It runs in `/`, where no project's files steer it.
async fn behind_shim(shim: &Path, arguments: &[&str], caller: &Variables) -> Result<PathBuf> {
    let mut command = tokio::process::Command::new(shim);
    command
        .args(arguments)
        .env_clear()
        .envs(caller)
        .current_dir("/")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = tokio::time::timeout(Duration::from_secs(10), command.output())
        .await
        .ok()
        .and_then(Result::ok);
    let program =
        output.map(|output| PathBuf::from(String::from_utf8_lossy(&output.stdout).trim()));
    program
        .filter(|program| program.is_absolute() && program.is_file())
        .ok_or_else(|| {
            Reason::Setup
                .because(format!("{} does not lead to a program", shim.display()))
                .hint("choose a global version in its manager")
        })
}
