//! `doctor`. It tries each thing for real, and looks for a cause only where one fails.

use sandboxctl_config as config;
use sandboxctl_host::home::Home;
use sandboxctl_sandbox::{Backends, backend::Probe};
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, Result,
    controller::{CreateRequest, RemoveRequest},
};
use serde_json::json;

use super::{args::OutputOptions, display};

struct Finding {
    check: &'static str,
    outcome: Result<String>,
}

/// Exits with 0 if the configuration reads and some backend works.
pub(super) async fn doctor(home: &Home, backends: &Backends, listing: OutputOptions) -> u8 {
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
    print(&findings, listing);
    let has_passed = |check| {
        findings
            .iter()
            .any(|finding| finding.check == check && finding.outcome.is_ok())
    };
    let some_backend_works = factories.iter().any(|factory| has_passed(factory.name()));
    if ready && some_backend_works { 0 } else { 1 }
}

async fn run_probe(client: &Client, probe: Probe, findings: &mut Vec<Finding>) {
    let Probe {
        check,
        request,
        success,
        diagnose,
        follow_ups,
    } = probe;
    if let Err(failure) = create_and_remove(client, request).await {
        findings.push(Finding {
            check,
            outcome: Err(diagnose(failure)),
        });
        return;
    }
    findings.push(Finding {
        check,
        outcome: Ok(success),
    });
    for follow_up in follow_ups {
        Box::pin(run_probe(client, follow_up, findings)).await;
    }
}

async fn create_and_remove(client: &Client, request: CreateRequest) -> Result<()> {
    let request = CreateRequest {
        ephemeral: true,
        ..request
    };
    let mut stream = client.sandboxes().create(request).await?.into_inner();
    let (sandbox, _) = super::sandboxes::wait_until_ready(&mut stream, &|_| {}).await?;
    client
        .sandboxes()
        .remove(RemoveRequest {
            sandbox: sandbox.id,
            force: false,
        })
        .await?;
    Ok(())
}

fn print(findings: &[Finding], listing: OutputOptions) {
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
