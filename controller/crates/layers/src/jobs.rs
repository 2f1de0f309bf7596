//! Runs jobs on layers in `sandboxd layer`.

use std::sync::Arc;

use prost::Message;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{CopyLayers, LayerJob, LayerReport, layer_job::Work},
};
use tokio::{io::AsyncWriteExt, process::Child};

use crate::{Layers, Owners, Stack, helper};

impl Layers {
    /// Starts a job. If it takes data, write that to the child's standard input. Then call [`Self::finish`].
    pub async fn start(&self, owners: &Owners, work: Work) -> Result<Child> {
        let job = LayerJob {
            store: self.directory.to_string_lossy().into_owned(),
            users: Some(owners.mapping.clone()),
            work: Some(work),
        };
        let mut message = (job.encoded_len() as u32).to_le_bytes().to_vec();
        message.extend(job.encode_to_vec());
        let mut child = helper::spawn(&self.program, "layer").await?;
        if let Some(input) = &mut child.stdin {
            // A helper that has died is reported by `finish`.
            let _ = input.write_all(&message).await;
        }
        Ok(child)
    }

    /// Closes a job's input, and waits for its report.
    pub async fn finish(child: Child) -> Result<LayerReport> {
        let output = child.wait_with_output().await;
        let output = output.map_err(|error| Failure::io("wait for the layer helper", error))?;
        let report = LayerReport::decode(&output.stdout[..]).unwrap_or_default();
        if output.status.success() {
            return Ok(report);
        }
        match Reason::from_name(&report.failure) {
            Some(reason) => Err(Failure::from_printed(
                reason,
                &String::from_utf8_lossy(&output.stderr),
            )),
            // The report of a job that writes data is lost in that data.
            None if output.status.code().is_some() && !output.stderr.is_empty() => Err(
                Failure::from_printed(Reason::Internal, &String::from_utf8_lossy(&output.stderr)),
            ),
            None => Err(Reason::Unavailable
                .because(format!("the layer helper ended with {}", output.status))
                .hint("try again")),
        }
    }

    /// Runs a job that takes no data.
    pub async fn run(&self, owners: &Owners, work: Work) -> Result<LayerReport> {
        Self::finish(self.start(owners, work).await?).await
    }

    /// Copies layers into a new one, and returns that. `request.target` is filled in here.
    pub async fn copy(self: &Arc<Self>, owners: &Owners, mut request: CopyLayers) -> Result<Stack> {
        let target = self.create(owners)?;
        request.target = target.top().into();
        self.run(owners, Work::Copy(request)).await?;
        Ok(target)
    }

    /// The size of a layer that can no longer change. It is measured once.
    pub async fn size(&self, owners: &Owners, layer: &str) -> Result<LayerReport> {
        if let Some(size) = self.store.layer_size(layer)? {
            return Ok(size);
        }
        let size = self.run(owners, Work::Measure(layer.into())).await?;
        // On a full disk it is measured again next time.
        let _ = self.store.set_layer_size(layer, &size);
        Ok(size)
    }
}
