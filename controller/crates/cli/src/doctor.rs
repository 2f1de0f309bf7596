//! `doctor`. It tries each thing for real, and looks for a cause only where one fails.

use std::{env, fs};

use sandboxctl_config as config;
use sandboxctl_config::{BackendName, SandboxSettings};
use sandboxctl_host::home::Home;
use sandboxctl_sandbox as sandbox;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, Result,
    controller::{CreateRequest, RemoveRequest},
};
use serde_json::json;

use super::{args::Listing, display};

struct Finding {
    check: &'static str,
    outcome: Result<String>,
}

/// Exits with 0 if the configuration reads and some backend works.
pub(super) async fn doctor(home: &Home, listing: Listing) -> u8 {
    let client = Client::connect(home).await;
    let controller = client.clone().map(|client| {
        format!(
            "process {}, with its state in {}",
            client.status.pid,
            home.state.display()
        )
    });
    let configuration = config::load(&home.config, "default").map(|_| {
        format!(
            "{}{}",
            home.config.display(),
            if home.config.exists() {
                ""
            } else {
                " is absent, so the defaults hold"
            }
        )
    });
    let mut findings = vec![
        Finding {
            check: "controller",
            outcome: controller,
        },
        Finding {
            check: "configuration",
            outcome: configuration,
        },
    ];
    let ready = findings.iter().all(|finding| finding.outcome.is_ok());
    if let Some(client) = client.ok().filter(|_| ready) {
        let local = try_profile(&client, config::BUILT_IN, CreateRequest::default())
            .await
            .map_err(mend_namespaces);
        let works = local.is_ok();
        findings.push(Finding {
            check: "local",
            outcome: local.map(|()| "sandboxes start".into()),
        });
        let limits = [
            (
                "local --memory",
                CreateRequest {
                    memory: Some(256 << 20),
                    ..Default::default()
                },
            ),
            (
                "local --cpus",
                CreateRequest {
                    cpus: Some(0.5),
                    ..Default::default()
                },
            ),
        ];
        for (check, request) in limits.into_iter().filter(|_| works) {
            findings.push(Finding {
                check,
                outcome: try_profile(&client, config::BUILT_IN, request)
                    .await
                    .map(|()| "a cgroup enforces it".into()),
            });
        }
        let has_pods = |sandbox: &SandboxSettings| {
            sandbox.backend == Some(BackendName::Kubernetes) && sandbox.image.is_some()
        };
        for profile in config::names(&home.config, has_pods).unwrap_or_default() {
            let outcome = try_profile(
                &client,
                &profile,
                CreateRequest {
                    host_env: sandbox::host_env(),
                    ..Default::default()
                },
            )
            .await;
            let outcome = outcome.map_err(|failure| Failure {
                message: format!("profile {profile}: {}", failure.message),
                ..failure
            });
            findings.push(Finding {
                check: "kubernetes",
                outcome: outcome.map(|()| format!("pods of the profile {profile} start")),
            });
        }
    }
    findings.push(Finding {
        check: "docker",
        outcome: sandbox::probe_docker(&sandboxctl_sandbox::host_env()).await,
    });
    findings.push(Finding {
        check: "git",
        outcome: sandboxctl_host::git::check_installed().await,
    });
    print(&findings, listing);
    u8::from(
        !(ready
            && findings.iter().any(|finding| {
                ["local", "docker", "kubernetes"].contains(&finding.check)
                    && finding.outcome.is_ok()
            })),
    )
}

async fn try_profile(client: &Client, profile: &str, request: CreateRequest) -> Result<()> {
    let request = CreateRequest {
        profile: Some(profile.into()),
        ephemeral: true,
        ..request
    };
    let mut stream = client.sandboxes().create(request).await?.into_inner();
    let (sandbox, _) = super::sandboxes::ready(&mut stream, &|_| {}).await?;
    client
        .sandboxes()
        .remove(RemoveRequest {
            sandbox: sandbox.id,
            force: false,
        })
        .await?;
    Ok(())
}

fn mend_namespaces(failure: Failure) -> Failure {
    let setting = |name: &str| {
        fs::read_to_string(format!("/proc/sys/{name}"))
            .unwrap_or_default()
            .trim()
            .to_owned()
    };
    let release: Vec<u32> = setting("kernel/osrelease")
        .split(['.', '-'])
        .take(2)
        .flat_map(str::parse)
        .collect();
    let fix = if !failure.message.contains("local sandbox") {
        return failure;
    } else if sandbox::restricted_by_apparmor() {
        let advice = sandbox::apparmor_advice(&env::current_exe().unwrap_or_default());
        format!(
            "AppArmor keeps programs without a profile from using user namespaces. Give sandboxctl one:\n{advice}"
        )
    } else if setting("user/max_user_namespaces") == "0" {
        "user namespaces are turned off: sudo sysctl user.max_user_namespaces=15000".to_owned()
    } else if setting("kernel/unprivileged_userns_clone") == "0" {
        "user namespaces are for root only: sudo sysctl kernel.unprivileged_userns_clone=1"
            .to_owned()
    } else if release < vec![5, 14] {
        "local sandboxes need Linux 5.14 or later; use --image".to_owned()
    } else {
        "inside a container, allow namespaces with --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
         --security-opt systempaths=unconfined; or use --image"
            .to_owned()
    };
    failure.hint(fix)
}

fn print(findings: &[Finding], listing: Listing) {
    if listing.json {
        let object = |Finding { check, outcome }: &Finding| match outcome {
            Ok(detail) => json!({"check": check, "ok": true, "detail": detail, "fix": null}),
            Err(failure) => {
                json!({"check": check, "ok": false, "detail": failure.message, "fix": failure.hint})
            }
        };
        return display::json(&findings.iter().map(object).collect());
    }
    for Finding { check, outcome } in findings {
        display::untrusted(&match outcome {
            Ok(detail) => format!("ok    {check:<14}  {detail}"),
            Err(Failure {
                message,
                hint: None,
                ..
            }) => format!("no    {check:<14}  {message}"),
            Err(Failure {
                message,
                hint: Some(fix),
                ..
            }) => format!("no    {check:<14}  {message}\n      fix: {fix}"),
        });
    }
}
