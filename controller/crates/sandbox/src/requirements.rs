//! The programs that a profile's options need in its sandbox.

use std::{sync::Arc, time::Duration};

use sandboxd_proto::{
    Reason, Result,
    daemon::{FindServerRequest, StartRequest},
};

use super::Sandbox;

const TIMEOUT: Duration = Duration::from_secs(60);

impl Sandbox {
    pub(super) async fn check_requirements(self: &Arc<Self>) -> Result<()> {
        let spec = self.current_spec();
        let (options, silent) = (&spec.options, |_| {
            Reason::TimedOut.because("the sandbox's daemon does not answer")
        });
        for server in spec.language_servers(self.policy().may_run_code()) {
            let mut languages = self.daemon().await?.languages();
            tokio::time::timeout(
                TIMEOUT,
                languages.find_server(FindServerRequest {
                    server: Some(server),
                }),
            )
            .await
            .map_err(silent)??;
        }
        let programs = [
            (
                options.documents,
                "markitdown",
                "use the image of `sandboxctl image build documents`, or install markitdown[pdf,docx,xlsx,pptx] with pip and add sandbox.toolchains = [\"python\"]",
            ),
            (
                options.browser,
                "chromium",
                "use the image of `sandboxctl image build desktop`",
            ),
        ];
        for (_, program, hint) in programs.into_iter().filter(|(is_needed, ..)| *is_needed) {
            let init = self.spec.init.clone().unwrap_or_default();
            let (daemon, request) = (
                self.daemon().await?,
                StartRequest {
                    script: Some(format!("command -v {program}")),
                    init,
                    ..Default::default()
                },
            );
            match tokio::time::timeout(TIMEOUT, daemon.run(request, b"", 1 << 20))
                .await
                .map_err(silent)?
            {
                Ok(ran) if ran.exit.code == Some(0) => {}
                Err(failure) if failure.reason != Reason::CommandNotFound => return Err(failure),
                _ => {
                    return Err(Reason::Setup
                        .because(format!("the sandbox has no {program}"))
                        .hint(hint));
                }
            }
        }
        if options.computer {
            self.daemon().await?.start_desktop().await
        } else {
            Ok(())
        }
    }
}
