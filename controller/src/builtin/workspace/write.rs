//! `write`.

use bytes::Bytes;
use sandboxd_proto::{
    Reason, Result,
    daemon::{Excerpt, Hunk, ReadTextRequest, Target, WriteResponse},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{change_of, diff, judged_path, listed, read::read_text};
use crate::{
    builtin::lsp::Baseline,
    policy::{Intent, Permit},
    sandbox::Spec,
    tool::{Context, Done, Output, Safety, Tool, count},
};

/// A larger file is not compared with its new content.
const MAX_COMPARED: usize = 1 << 20;

pub(crate) struct Write;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The file: absolute, or relative to the working directory.
    path: String,
    /// All that the file is to hold. It is written exactly, as UTF-8.
    content: String,
    /// Refuses the write unless the file still has this hash, which read, write and edit return. "" means that there
    /// must be no file yet.
    expected_sha256: Option<String>,
}

pub(crate) struct Plan {
    target: Target,
    content: String,
}

impl Tool for Write {
    const NAME: &str = "write";
    const DESCRIPTION: &str = "Makes a file, with any folders that it needs, or replaces all of one. Use it for new \
        files; to change part of a file, use edit. A file that is replaced keeps its mode and owner. Returns the size \
        and the hash.";
    const SAFETY: Safety = Safety::Write;

    type Input = Input;
    type Plan = Plan;

    fn intent(input: &Input, _: &Spec) -> Result<Intent> {
        change_of(&input.path, input.expected_sha256.as_deref())
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, _: &Context) -> Result<Plan> {
        let target = Target { path: judged_path(intent), resolved: true, expected_sha256: input.expected_sha256 };
        intent.summary = format!("{} ({})", target.path, count(input.content.len() as u64, "byte", "bytes"));
        Ok(Plan { target, content: input.content })
    }

    async fn preview(&self, plan: &mut Plan, context: &Context) -> Result<String> {
        let (path, mut old) = (plan.target.path.clone(), String::new());
        let request =
            ReadTextRequest { path: path.clone(), skip_lines: 0, max_lines: u64::MAX, max_bytes: MAX_COMPARED as u64 };
        let keep = |text: &str| old.push_str(if old.len() < MAX_COMPARED { text } else { "" });
        let (heading, seen) = match read_text(&context.daemon().await?, request, keep).await {
            Err(failure) if failure.reason == Reason::NotFound => {
                (format!("# makes {}\n", listed(&path)), Some(String::new()))
            }
            Err(failure) => return Err(failure),
            Ok(file) if file.binary || old.len() >= MAX_COMPARED => {
                old.clear();
                (
                    format!("# replaces all {} bytes of {}\n", file.size, listed(&path)),
                    Some(file.sha256).filter(|hash| !hash.is_empty()),
                )
            }
            Ok(file) => (String::new(), Some(file.sha256)),
        };
        // The operator approves a change to what is there now, and to nothing else.
        plan.target.expected_sha256 = plan.target.expected_sha256.take().or(seen);
        let [before, after] = [old, plan.content.clone()].map(|text| Some(Excerpt { line: 1, text }));
        Ok(heading + &diff::unified(&path, &[Hunk { before, after }]))
    }

    async fn run(&self, permit: Permit<Plan>, context: &Context, output: &mut Output) -> Result<Done> {
        let Plan { target, content } = permit.into_plan();
        let (path, size, content) = (target.path.clone(), content.len(), Bytes::from(content));
        let baseline = Baseline::take(&path, context).await;
        let WriteResponse { sha256, created } = context.daemon().await?.write_file(target, content).await?;
        let verb = if created { "Created" } else { "Replaced" };
        output.note(format!("{verb} {path}: {}, sha256 {sha256}", count(size as u64, "byte", "bytes")));
        let mut done =
            Done::new(verb.to_lowercase(), json!({"path": path, "sha256": sha256, "created": created, "size": size}));
        if let Some(baseline) = baseline {
            baseline.report(context, output, &mut done).await;
        }
        Ok(done)
    }
}
