//! What `sandboxctl doctor` tries of this backend, and the fixes that it suggests.

use std::{env, fs, path::Path};

use nix::unistd::Uid;
use sandboxctl_config::BUILT_IN;
use sandboxctl_host::home::Home;
use sandboxctl_images::SCRATCH;
use sandboxctl_layers::{NoQuotas, UserMode, check_quotas};
use sandboxctl_sandbox::{
    backend::{HostCheck, Probe},
    systemd,
};
use sandboxd_proto::{
    Detail, Failure, Reason,
    controller::{CreateRequest, Sandbox},
};

use crate::{apparmor, backend::NAME};

const MIN_KERNEL: [u32; 2] = [5, 14];

pub(crate) fn probe(home: &Home) -> Probe {
    let request = CreateRequest {
        profile: Some(BUILT_IN.into()),
        ..Default::default()
    };
    let with_memory = CreateRequest {
        memory: Some(256 << 20),
        ..request.clone()
    };
    let with_cpus = CreateRequest {
        cpus: Some(0.5),
        ..request.clone()
    };
    let with_disk = CreateRequest {
        disk: Some(256 << 20),
        ..request.clone()
    };
    let with_image = CreateRequest {
        backend: Some(NAME.into()),
        image: Some(SCRATCH.into()),
        ..request.clone()
    };
    Probe {
        check: NAME,
        request: request.clone(),
        success: Box::new(|_| "sandboxes start and run commands".into()),
        diagnose: Box::new(diagnose),
        follow_ups: vec![
            image_probe(with_image),
            limit_probe("local --memory", with_memory),
            limit_probe("local --cpus", with_cpus),
            disk_probe(with_disk, home),
            network_probe(request),
        ],
    }
}

fn image_probe(request: CreateRequest) -> Probe {
    Probe {
        check: "local --image",
        request,
        success: Box::new(describe_users),
        diagnose: Box::new(|failure| failure),
        follow_ups: Vec::new(),
    }
}

fn describe_users(sandbox: &Sandbox) -> String {
    let mode = sandbox.user_mode();
    if mode != UserMode::Emulated.name() {
        return format!("images run with all their users (user mode: {mode})");
    }
    format!(
        "images run with root as their only user (user mode: {mode}). For more users, install uidmap, get ranges of 65536 \
         IDs in /etc/subuid and /etc/subgid, remove all images, and restart the controller"
    )
}

fn limit_probe(check: &'static str, request: CreateRequest) -> Probe {
    Probe {
        check,
        request,
        success: Box::new(|_| "a cgroup enforces it".into()),
        diagnose: Box::new(|failure| failure),
        follow_ups: Vec::new(),
    }
}

fn network_probe(request: CreateRequest) -> Probe {
    let describe = |sandbox: &Sandbox| {
        if sandbox.redirected() {
            "any program can reach an allowed host".into()
        } else {
            "programs that ignore the proxy have some limits, because the kernel lacks nf_tables, nft_chain_nat, nft_ct, \
             nft_log, nft_redir or nfnetlink_log"
                .into()
        }
    };
    Probe {
        check: "local network",
        request,
        success: Box::new(describe),
        diagnose: Box::new(|failure| failure),
        follow_ups: Vec::new(),
    }
}

fn disk_probe(request: CreateRequest, home: &Home) -> Probe {
    let state = home.state.clone();
    Probe {
        check: "local --disk",
        request,
        success: Box::new(move |_| describe_disk_limit(&state)),
        diagnose: Box::new(|failure| failure),
        follow_ups: Vec::new(),
    }
}

fn describe_disk_limit(state: &Path) -> String {
    let obstacle = match check_quotas(state) {
        Ok(()) => return "a project quota enforces it, so writes fail at the limit".into(),
        Err(NoQuotas::NotEnforced) => {
            "needs root, and the state on XFS or ext4 mounted with prjquota"
        }
        Err(NoQuotas::NotRoot) => "needs the controller to be the host's root",
        Err(NoQuotas::InProject) => {
            "would take sandboxes out of the project that the state directory is in"
        }
    };
    format!("a watchdog stops a sandbox that exceeds it. A quota {obstacle}")
}

/// Returns `None` where the sandboxes do not depend on a user's service manager.
pub(crate) fn check_lingering() -> Option<HostCheck> {
    if !systemd::is_running() || Uid::effective().is_root() || systemd::is_in_system_service() {
        return None;
    }
    let outcome = if systemd::is_lingering() {
        Ok("sandboxes keep running after you log out".into())
    } else {
        Err(Reason::Setup
            .because(
                "systemd may end your sandboxes' processes when you log out. Their files are kept",
            )
            .hint("loginctl enable-linger"))
    };
    Some(HostCheck {
        check: "lingering",
        outcome,
    })
}

fn diagnose(failure: Failure) -> Failure {
    if failure.detail == Some(Detail::JailFailed) {
        return failure.hint(user_namespace_fix());
    }
    failure
}

fn user_namespace_fix() -> String {
    if sysctl("user/max_user_namespaces") == "0" {
        return "user namespaces are turned off: sudo sysctl user.max_user_namespaces=15000".into();
    }
    if sysctl("kernel/unprivileged_userns_clone") == "0" {
        return "user namespaces are for root only: sudo sysctl kernel.unprivileged_userns_clone=1"
            .into();
    }
    if kernel_version()[..] < MIN_KERNEL[..] {
        return "local sandboxes need Linux 5.14 or later; use --image with --backend docker"
            .into();
    }
    if is_in_container() || !apparmor::restricts_user_namespaces() {
        return container_fix();
    }
    if apparmor::restricts_this_process() {
        let commands = apparmor::install_commands(&env::current_exe().unwrap_or_default());
        return format!(
            "AppArmor keeps programs without a profile from using user namespaces. Give sandboxctl one:\n\
             {commands} && sandboxctl stop"
        );
    }
    "an AppArmor profile applies only to a controller that started after it was loaded: sandboxctl stop".into()
}

fn container_fix() -> String {
    let options = |profile: &str| {
        format!(
            "--security-opt seccomp=unconfined --security-opt apparmor={profile} --security-opt systempaths=unconfined"
        )
    };
    if !apparmor::restricts_user_namespaces() {
        return format!(
            "inside a container, allow namespaces with {}; or use --image with --backend docker",
            options("unconfined")
        );
    }
    // The engine's default profile forbids mounts, and the restriction applies to exactly those who have no profile.
    let program = Path::new(apparmor::PACKAGED_PROGRAM);
    format!(
        "the host's AppArmor keeps unconfined containers from using user namespaces. Start this container with {}, \
         after you have loaded that profile on the host:\n{}",
        options(&apparmor::profile_name(program)),
        apparmor::install_commands(program)
    )
}

/// Looks for the marks that Docker, Podman, systemd's container interface and Kubernetes leave.
fn is_in_container() -> bool {
    let files = [
        "/.dockerenv",
        "/run/.containerenv",
        "/run/systemd/container",
    ];
    let variables = ["container", "KUBERNETES_SERVICE_HOST"];
    files.iter().any(|file| Path::new(file).exists())
        || variables.iter().any(|name| env::var_os(name).is_some())
}

/// The major and the minor version.
fn kernel_version() -> Vec<u32> {
    sysctl("kernel/osrelease")
        .split(['.', '-'])
        .take(2)
        .flat_map(str::parse)
        .collect()
}

fn sysctl(name: &str) -> String {
    let value = fs::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default();
    value.trim().to_owned()
}
