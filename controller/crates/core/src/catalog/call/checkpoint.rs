//! Saves a sandbox's files before a call changes them.

use sandboxctl_policy::Effect;
use sandboxctl_tools::tool::{Output, Safety, ToolMetadata};

use super::Call;
use crate::controller::run_to_completion;

/// These tools act outside the sandbox, and can also write their result into it.
const WRITING_GENERATORS: [&str; 2] = ["generate_image", "generate_video"];

pub(super) fn may_change_files(tool: ToolMetadata<'_>, effect: Effect) -> bool {
    match effect {
        Effect::Read => false,
        Effect::Edit | Effect::Execute => true,
        Effect::Remote | Effect::Overwrite => {
            tool.safety == Safety::Write || WRITING_GENERATORS.contains(&tool.name)
        }
    }
}

impl Call<'_> {
    /// A failure does not stop the call, which may be the one that frees a full disk.
    pub(super) async fn take_checkpoint(&self, output: &mut Output) {
        let sandbox = self.context.sandbox.clone();
        if sandbox.spec.checkpoints == 0 {
            return;
        }
        let call_id = self.entry.id.clone();
        if let Err(failure) =
            run_to_completion(async move { sandbox.take_checkpoint(call_id).await }).await
        {
            output.note(format!(
                "[This call has no checkpoint: {}]",
                failure.message
            ));
        }
    }
}
