//! The programs that a profile's tools need in its sandbox.

use std::{sync::Arc, time::Duration};

use sandboxctl_sandbox::{Sandbox, SetupError, with_daemon_timeout};
use sandboxd_proto::{
    Reason,
    daemon::{FindServerRequest, StartRequest},
};

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: usize = 1 << 20;

struct RequiredProgram {
    name: &'static str,
    /// The profile key that needs the program.
    key: &'static str,
    hint: &'static str,
}

const MARKITDOWN: RequiredProgram = RequiredProgram {
    name: "markitdown",
    key: "documents",
    hint: "use the image of `sandboxctl image build documents`, or install markitdown[pdf,docx,xlsx,pptx] with pip and add --toolchain python, or sandbox.toolchains = [\"python\"] to the profile",
};
const CHROMIUM: RequiredProgram = RequiredProgram {
    name: "chromium",
    key: "tools",
    hint: "use the image of `sandboxctl image build desktop`",
};

/// Checks that the sandbox has each language server and program, and that its desktop starts.
pub(super) async fn check(sandbox: &Arc<Sandbox>) -> Result<(), SetupError> {
    let spec = sandbox.current_spec();
    for server in spec.language_servers(sandbox.policy().may_run_code()) {
        let mut languages = sandbox.daemon().await?.languages();
        let request = FindServerRequest {
            server: Some(server),
        };
        let found = with_daemon_timeout(TIMEOUT, languages.find_server(request)).await?;
        found.map_err(|status| SetupError::caused_by("lsp", status.into()))?;
    }
    let options = &spec.tools.options;
    if options.documents {
        check_program(sandbox, &MARKITDOWN).await?;
    }
    if options.browser {
        check_program(sandbox, &CHROMIUM).await?;
    }
    if options.computer {
        let started = sandbox.daemon().await?.start_desktop().await;
        started.map_err(|failure| SetupError::caused_by("computer", failure))?;
    }
    Ok(())
}

async fn check_program(
    sandbox: &Arc<Sandbox>,
    program: &RequiredProgram,
) -> Result<(), SetupError> {
    let daemon = sandbox.daemon().await?;
    let request = StartRequest {
        script: Some(format!("command -v {}", program.name)),
        init: sandbox.spec.machine.init.clone().unwrap_or_default(),
        ..Default::default()
    };
    match with_daemon_timeout(TIMEOUT, daemon.run(request, b"", MAX_OUTPUT_BYTES)).await? {
        Ok(output) if output.exit.code == Some(0) => Ok(()),
        Err(failure) if failure.reason != Reason::CommandNotFound => Err(failure.into()),
        _ => {
            let missing = Reason::Setup
                .because(format!("the sandbox has no {}", program.name))
                .hint(program.hint);
            Err(SetupError::caused_by(program.key, missing))
        }
    }
}
