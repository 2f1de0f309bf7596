//! Finds the user's own Rust, Python and Node, and the parts of them that hold no credentials.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use sandboxd_proto::{Reason, Result};

use super::plan;
use crate::{
    config::Toolchain,
    sandbox::{
        Host, shared,
        spec::{HOME, Share},
    },
};

/// What is shown of an installation. Its `etc`, `share` and top-level files may hold tokens.
const PARTS: [&str; 8] = ["bin", "include", "lib", "lib64", "libexec", "pyvenv.cfg", "ssl/cacert.pem", "ssl/cert.pem"];

type Variables = BTreeMap<String, String>;

#[derive(Default)]
pub(super) struct Found {
    pub shares: Vec<Share>,
    folders: Vec<PathBuf>,
    variables: Variables,
}

impl Found {
    /// `caller` holds the PATH and HOME of whoever asked for the sandbox.
    pub(super) async fn add(&mut self, toolchain: Toolchain, caller: &Variables, host: &Host) -> Result<()> {
        let (name, own_path): (_, &[&str]) = match toolchain {
            Toolchain::Rust => ("rustc", &[]),
            Toolchain::Python => ("python3", &["-I", "-c", "import sys; print(sys.executable)"]),
            Toolchain::Node => ("node", &["-p", "process.execPath"]),
        };
        let folders = caller.get("PATH").into_iter().flat_map(env::split_paths).filter(|folder| folder.is_absolute());
        let mut program = folders.map(|folder| folder.join(name)).find(|file| file.is_file()).ok_or_else(|| {
            Reason::Setup
                .because(format!("{name} is not on your PATH"))
                .hint("install it, or take it out of `toolchains`")
        })?;
        if program.parent().is_some_and(|folder| folder.ends_with("shims")) && !own_path.is_empty() {
            program = behind_shim(&program, own_path, caller).await?;
        }
        let is_new = |folder: &&Path| !env::split_paths(plan::PATH).any(|known| known == *folder);
        self.folders.extend(program.parent().filter(is_new).map(Path::to_owned));
        // A virtual environment or a version manager leads through several installations.
        for step in
            std::iter::successors(Some(program), |link| Some(link.parent()?.join(fs::read_link(link).ok()?))).take(40)
        {
            self.add_installation(step, host)?;
        }
        let rustup = caller
            .get("RUSTUP_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(Path::new(caller.get("HOME")?).join(".rustup")));
        if let Some(rustup) = rustup.filter(|rustup| toolchain == Toolchain::Rust && rustup.exists()) {
            self.variables.insert("RUSTUP_HOME".into(), rustup.to_string_lossy().into_owned());
            self.variables.insert("CARGO_HOME".into(), format!("{HOME}/.cargo"));
            self.share(rustup, host)?;
        }
        Ok(())
    }

    /// Shares the installation that a program belongs to, or only the program if it belongs to none.
    pub(super) fn add_installation(&mut self, program: PathBuf, host: &Host) -> Result<()> {
        match program.parent() {
            Some(bin) if bin.ends_with("bin") && !is_personal(bin, host) => {
                PARTS.iter().try_for_each(|part| self.share(bin.with_file_name(part), host))
            }
            _ => self.share(program, host),
        }
    }

    fn share(&mut self, path: PathBuf, host: &Host) -> Result<()> {
        let shown = plan::is_system(&path) || self.shares.iter().any(|share| path.starts_with(&share.path));
        if !shown && path.exists() {
            self.shares.push(Share { source: shared::shareable(&path, host)?, path });
        }
        Ok(())
    }

    pub(super) fn environment(mut self) -> Variables {
        if !self.folders.is_empty() {
            let folders: Vec<_> = self.folders.iter().map(|folder| folder.to_string_lossy()).collect();
            self.variables.insert("PATH".into(), format!("{}:{}", folders.join(":"), plan::PATH));
        }
        self.variables
    }
}

/// `~/bin` and `~/.local/bin` belong to no installation, and nor does what lies beside them.
fn is_personal(bin: &Path, host: &Host) -> bool {
    let prefix = bin.parent().and_then(|prefix| fs::canonicalize(prefix).ok()).unwrap_or_default();
    prefix.ends_with(".local") || host.private.iter().any(|(private, _)| private.starts_with(&prefix))
}

/// Asks a version manager's shim which program it stands for. It runs in `/`, where no project's files steer it.
async fn behind_shim(shim: &Path, arguments: &[&str], caller: &Variables) -> Result<PathBuf> {
    let mut command = tokio::process::Command::new(shim);
    command.args(arguments).env_clear().envs(caller).current_dir("/").stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(Duration::from_secs(10), command.output()).await.ok().and_then(Result::ok);
    let program = output.map(|output| PathBuf::from(String::from_utf8_lossy(&output.stdout).trim()));
    program.filter(|program| program.is_absolute() && program.is_file()).ok_or_else(|| {
        Reason::Setup
            .because(format!("{} does not lead to a program", shim.display()))
            .hint("choose a global version in its manager")
    })
}
