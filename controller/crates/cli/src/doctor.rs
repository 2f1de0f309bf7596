//! The `doctor` command. Each check performs the real operation, and a cause is diagnosed only if that fails.

use sandboxctl_config as config;
use sandboxctl_host::home::Home;
use sandboxctl_sandbox::{
    Backends,
    backend::{HostCheck, Probe},
};
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Reason, Result,
    controller::{CreateRequest, Sandbox},
};
use serde_json::{Value, json};

use super::{args::OutputOptions, display, exec, sandboxes};

/// Needs a shell, and programs on the PATH.
const TRIAL_SCRIPT: &str = "env true";

struct Finding {
    check: &'static str,
    outcome: Result<String>,
}

impl Finding {
    fn to_json(&self) -> Value {
        let check = self.check;
        match &self.outcome {
            Ok(detail) => json!({"check": check, "ok": true, "detail": detail, "fix": null}),
            Err(failure) => {
                json!({"check": check, "ok": false, "detail": failure.message, "fix": failure.hint})
            }
        }
    }

    fn to_text(&self) -> String {
        let check = self.check;
        let failure = match &self.outcome {
            Ok(detail) => return format!("ok    {check:<14}  {detail}"),
            Err(failure) => failure,
        };
        let mut text = format!("no    {check:<14}  {}", failure.message);
        if let Some(fix) = &failure.hint {
            text += &format!("\n      fix: {fix}");
        }
        text
    }
}

/// Exits with 0 if the controller answers, the configuration loads and some backend works.
pub(super) async fn doctor(home: &Home, backends: &Backends, output: OutputOptions) -> u8 {
    let client = Client::connect(home).await;
    let controller = match &client {
        Ok(client) => Ok(format!(
            "process {}, with its state in {}",
            client.status.pid,
            home.state.display()
        )),
        Err(failure) => Err(failure.clone()),
    };
    let configuration = check_configuration(home);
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
    let factories = backends.factories();
    let host_env = backends.host_env();
    if ready && let Ok(client) = &client {
        for factory in factories {
            for probe in factory.probes(home, &host_env) {
                run_probe(client, probe, &mut findings).await;
            }
        }
    }
    for factory in factories {
        for HostCheck { check, outcome } in factory.check_host() {
            findings.push(Finding { check, outcome });
        }
        if let Some(outcome) = factory.probe_service(&host_env).await {
            findings.push(Finding {
                check: factory.name(),
                outcome,
            });
        }
    }
    findings.push(Finding {
        check: "git",
        outcome: sandboxctl_host::git::check_installed().await,
    });
    print(&findings, output);
    let has_passed = |check| {
        findings
            .iter()
            .any(|finding| finding.check == check && finding.outcome.is_ok())
    };
    let some_backend_works = factories.iter().any(|factory| has_passed(factory.name()));
    if ready && some_backend_works { 0 } else { 1 }
}

fn check_configuration(home: &Home) -> Result<String> {
    config::load(&home.config, "default")?;
    let path = home.config.display();
    if home.config.exists() {
        Ok(path.to_string())
    } else {
        Ok(format!("{path} is absent, so the defaults hold"))
    }
}

/// Runs a probe and, if its sandbox starts, its follow-ups.
async fn run_probe(client: &Client, probe: Probe, findings: &mut Vec<Finding>) {
    let Probe {
        check,
        request,
        success,
        diagnose,
        follow_ups,
    } = probe;
    let outcome = match try_sandbox(client, check, request).await {
        Ok(trial) => trial.command.map(|()| success(&trial.sandbox)),
        Err(failure) => {
            let outcome = Err(diagnose(failure));
            findings.push(Finding { check, outcome });
            return;
        }
    };
    findings.push(Finding { check, outcome });
    for follow_up in follow_ups {
        Box::pin(run_probe(client, follow_up, findings)).await;
    }
}

/// A sandbox that has started.
struct Trial {
    sandbox: Sandbox,
    /// The failure of its command, if it ran one.
    command: Result<()>,
}

/// Creates a sandbox and removes it. A backend's own check also runs a command, unless an image brings the programs.
async fn try_sandbox(client: &Client, check: &str, request: CreateRequest) -> Result<Trial> {
    let request = CreateRequest {
        ephemeral: true,
        ..request
    };
    let mut stream = client.sandboxes().create(request).await?.into_inner();
    let (sandbox, _) = sandboxes::wait_until_ready(&mut stream, &|_| {}).await?;
    let command = if check == sandbox.backend && sandbox.image.is_none() {
        try_host_programs(client, &sandbox).await
    } else {
        Ok(())
    };
    sandboxes::remove(client, sandbox.id.clone()).await?;
    Ok(Trial { sandbox, command })
}

async fn try_host_programs(client: &Client, sandbox: &Sandbox) -> Result<()> {
    let outcome = exec::try_script(client, &sandbox.id, TRIAL_SCRIPT).await;
    outcome.map_err(|failure| {
        Reason::Setup
            .because(format!("sandboxes start, but the host's programs do not run in them: {}", failure.message))
            .hint("use --image; or name the directories of the host's programs in a profile's `host_paths` and `env.PATH`")
    })
}

fn print(findings: &[Finding], output: OutputOptions) {
    if output.json {
        display::json(&findings.iter().map(Finding::to_json).collect());
        return;
    }
    for finding in findings {
        display::untrusted(&finding.to_text());
    }
}
