//! Finds a toolchain's programs through the variables of whoever asked for the sandbox.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    time::Duration,
};

use sandboxctl_config::Toolchain;
use sandboxctl_sandbox::backend::{HostEnv, toolchain_program};
use sandboxd_proto::{Reason, Result};

const SHIM_TIMEOUT: Duration = Duration::from_secs(10);

/// Finds a toolchain's main program, and looks through a version manager's shim.
pub(crate) async fn find_program(toolchain: Toolchain, host_env: &HostEnv) -> Result<PathBuf> {
    // Maven and Gradle prefer this variable to the PATH too.
    if toolchain == Toolchain::Java
        && let Some(home) = host_env.get("JAVA_HOME")
    {
        let program = Path::new(home).join("bin/java");
        if program.is_absolute() && program.is_file() {
            return Ok(program);
        }
    }
    let name = toolchain_program(toolchain);
    let Some(program) = on_path(name, host_env).into_iter().next() else {
        return Err(Reason::Setup
            .because(format!("{name} is not on your PATH"))
            .hint("install it, or take it out of `toolchains` and --toolchain"));
    };
    if !is_shim(&program) {
        return Ok(program);
    }
    let print_location: &[&str] = match toolchain {
        Toolchain::Rust => return Ok(program),
        Toolchain::Python => &["-I", "-c", "import sys; print(sys.executable)"],
        Toolchain::Node => &["-p", "process.execPath"],
        Toolchain::Go => &["env", "GOROOT"],
        Toolchain::Java => &["-XshowSettings:properties", "-version"],
    };
    let output = run_shim(&program, print_location, host_env).await;
    match output.and_then(|output| printed_program(toolchain, &output)) {
        Some(real) if real.is_absolute() && real.is_file() => Ok(real),
        _ => Err(Reason::Setup
            .because(format!("{} does not lead to a program", program.display()))
            .hint("choose a global version in its manager")),
    }
}

/// Every file of this name on the caller's PATH, in order.
pub(crate) fn on_path(name: &str, host_env: &HostEnv) -> Vec<PathBuf> {
    let path = host_env.get("PATH").map_or("", String::as_str);
    env::split_paths(path)
        .map(|directory| directory.join(name))
        .filter(|candidate| candidate.is_absolute() && candidate.is_file())
        .collect()
}

pub(crate) fn is_shim(program: &Path) -> bool {
    program
        .parent()
        .is_some_and(|directory| directory.ends_with("shims"))
}

/// The shim runs in `/`, where no project's files steer it.
async fn run_shim(shim: &Path, arguments: &[&str], host_env: &HostEnv) -> Option<Output> {
    let mut command = tokio::process::Command::new(shim);
    command
        .args(arguments)
        .env_clear()
        .envs(host_env)
        .current_dir("/")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let finished = tokio::time::timeout(SHIM_TIMEOUT, command.output()).await;
    finished.ok()?.ok()
}

/// The program that a shim's output points to.
fn printed_program(toolchain: Toolchain, output: &Output) -> Option<PathBuf> {
    let printed = PathBuf::from(String::from_utf8_lossy(&output.stdout).trim());
    match toolchain {
        Toolchain::Rust | Toolchain::Python | Toolchain::Node => Some(printed),
        Toolchain::Go => Some(printed.join("bin/go")),
        Toolchain::Java => {
            let settings = String::from_utf8_lossy(&output.stderr);
            let home = settings
                .lines()
                .find_map(|line| line.trim().strip_prefix("java.home = "))?;
            Some(Path::new(home).join("bin/java"))
        }
    }
}
