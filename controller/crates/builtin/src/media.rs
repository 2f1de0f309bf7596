//! `generate_image` and `generate_video`. The key stays on the host, and what is made becomes an artifact.

use std::time::Duration;

use sandboxctl_config::Endpoint;
use sandboxctl_host::{net, net::Guard, secrets::Secrets};
use sandboxctl_policy::{Decision, Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, ProviderContext, Safety, Tool, ToolMetadata, ToolOutcome, plan_is_input,
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::Image,
    daemon::{StatRequest, Target},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::artifacts;

const MAX_PROMPT: usize = 32_000;
const MAX_IMAGES: u32 = 4;
/// A larger image is kept, and not shown to the model.
const MAX_SHOWN: usize = 5 << 20;
/// How each kind starts, after so many bytes.
const KINDS: [(&str, usize, &[u8]); 4] = [
    ("png", 0, b"\x89PNG"),
    ("jpeg", 0, b"\xff\xd8\xff"),
    ("webp", 8, b"WEBP"),
    ("gif", 0, b"GIF8"),
];

fn configured(endpoint: &Option<Endpoint>) -> Result<&Endpoint> {
    endpoint
        .as_ref()
        .ok_or_else(|| Reason::Setup.because("the profile names no model for this"))
}

fn has_key(endpoint: &Option<Endpoint>, secrets: &Secrets) -> Result<()> {
    configured(endpoint)?
        .key
        .iter()
        .try_for_each(|key| secrets.get(&key.secret).map(drop))
}

fn intent(prompt: &str) -> Result<Intent> {
    if prompt.trim().is_empty() || prompt.chars().count() > MAX_PROMPT {
        return Err(Reason::InvalidInput
            .because("the prompt is empty, or longer than 32,000 characters")
            .hint("describe what is to be seen"));
    }
    Ok(Intent::bare(Effect::Remote, prompt))
}

pub(crate) struct GenerateImage;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ImageInput {
    /// What is to be seen, with its style.
    prompt: String,
    /// Such as 1024x1024, 1536x1024 or 1024x1536.
    size: Option<String>,
    /// How many to make, up to 4. By default, one.
    #[schemars(range(min = 1, max = 4))]
    n: Option<u32>,
    /// Also writes the first to this new file in the workspace.
    path: Option<String>,
}

impl Tool for GenerateImage {
    type Input = ImageInput;
    type Plan = ImageInput;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Makes an image from a description, which costs money and may take a minute. Returns the \
            image, and the ID of the artifact that the user can get it as.";
        ToolMetadata {
            outward: true,
            step_timeout: Duration::from_secs(900),
            ..ToolMetadata::new("generate_image", description, Safety::Change)
        }
    }

    fn check_setup(&self, spec: &Spec, services: &ProviderContext) -> Result<()> {
        has_key(&spec.tools.options.image_generation, &services.secrets)
    }

    fn intent(&self, input: &ImageInput, spec: &Spec) -> Result<Intent> {
        if input.n.is_some_and(|n| !(1..=MAX_IMAGES).contains(&n)) {
            return Err(Reason::InvalidInput
                .because("n is out of range")
                .hint("give 1 to 4"));
        }
        if input.path.is_some() && spec.tools.options.no_workspace {
            return Err(Reason::InvalidInput
                .because("there is no sandbox to write to")
                .hint("leave path out"));
        }
        let Intent {
            effect, summary, ..
        } = intent(&input.prompt)?;
        Ok(Intent::bare(
            effect,
            input
                .path
                .as_ref()
                .map(|path| format!("{path}: "))
                .unwrap_or_default()
                + &summary,
        ))
    }

    async fn prepare(
        &self,
        mut input: ImageInput,
        _: &mut Intent,
        context: &Context,
    ) -> Result<ImageInput> {
        if let Some(path) = &mut input.path {
            *path = context.authorize_path("write", path).await?;
            let (daemon, subject) = (
                context.daemon().await?,
                Subject::Path(path.clone(), Some(path.as_str().into())),
            );
            let (places, writing) = (
                daemon.places(),
                Intent {
                    effect: Effect::Edit,
                    subject,
                    summary: String::new(),
                },
            );
            let problem = match context.policy().judge("write", &writing, &places) {
                ruling if ruling.decision() == Decision::Deny => ruling.why,
                _ if !std::path::Path::new(path).starts_with(&places.workspace) => {
                    "it lies outside the workspace".into()
                }
                _ if daemon
                    .files()
                    .stat(StatRequest { path: path.clone() })
                    .await?
                    .into_inner()
                    .entry
                    .is_some() =>
                {
                    "a file is there".into()
                }
                _ => return Ok(input),
            };
            return Err(Reason::PermissionDenied
                .because(format!("cannot write {path}: {problem}"))
                .hint("give another path, or none"));
        }
        Ok(input)
    }

    async fn run(
        &self,
        permit: Permit<ImageInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let (
            ImageInput {
                prompt,
                size,
                n,
                path,
            },
            client,
        ) = (permit.into_plan(), context.model_client()?);
        let guard = Guard::new("network.allow_private", &context.spec.network.allow_private);
        let model = client.model(configured(&context.spec.tools.options.image_generation)?);
        let (mut drafts, mut images) = (Vec::new(), Vec::new());
        for (number, bytes) in (1..).zip(
            model
                .draw(json!({"prompt": prompt, "size": size, "n": n}), &guard)
                .await?,
        ) {
            let kind = KINDS.iter().find(|(_, offset, start)| {
                bytes
                    .get(*offset..)
                    .is_some_and(|rest| rest.starts_with(start))
            });
            let (kind, ..) = kind.ok_or_else(|| {
                Reason::InvalidOutput.because("what the model made is no PNG, JPEG, WebP or GIF")
            })?;
            drafts
                .push_mut(artifacts::draft(
                    &format!("image-{:.8}-{number}.{kind}", context.call_id),
                    context,
                )?)
                .push(&bytes)?;
            images.push(Image {
                media_type: format!("image/{kind}"),
                data: bytes.into(),
            });
        }
        let done = artifacts::keep(drafts, context, output).await?;
        if let Some((path, first)) = path.zip(images.first()) {
            let (target, _writing) = (
                Target {
                    path: path.clone(),
                    resolved: true,
                    expected_sha256: Some(String::new()),
                },
                context.sandbox.writing().await,
            );
            let written = async {
                context
                    .daemon()
                    .await?
                    .write_file(target, first.data.clone())
                    .await
            }
            .await;
            output.note(written.map_or_else(
                |Failure { message, .. }| format!("[It is not in the sandbox: {message}]"),
                |_| format!("Wrote {path}, as {}", first.media_type),
            ));
        }
        images.retain(|image| image.data.len() <= MAX_SHOWN);
        Ok(ToolOutcome { images, ..done })
    }
}

pub(crate) struct GenerateVideo;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct VideoInput {
    /// What is to be seen, and how it and the camera move.
    prompt: String,
    /// How long it is. A model may take only some lengths, such as 4, 8 or 12.
    seconds: Option<u32>,
    /// Such as 1280x720 or 720x1280.
    size: Option<String>,
}

impl Tool for GenerateVideo {
    type Input = VideoInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Makes a short video from a description, which costs money and may take many minutes. Returns \
            the ID of the artifact that the user can get it as.";
        ToolMetadata {
            outward: true,
            step_timeout: Duration::from_secs(3600),
            ..ToolMetadata::new("generate_video", description, Safety::Change)
        }
    }

    fn check_setup(&self, spec: &Spec, services: &ProviderContext) -> Result<()> {
        has_key(&spec.tools.options.video_generation, &services.secrets)
    }

    fn intent(&self, input: &VideoInput, _: &Spec) -> Result<Intent> {
        intent(&input.prompt)
    }

    async fn run(
        &self,
        permit: Permit<VideoInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let (
            VideoInput {
                prompt,
                seconds,
                size,
            },
            client,
        ) = (permit.into_plan(), context.model_client()?);
        let model = client.model(configured(&context.spec.tools.options.video_generation)?);
        let mut video = model
            .film(
                json!({"prompt": prompt, "seconds": seconds, "size": size}),
                &context.progress,
            )
            .await?;
        let mut draft = artifacts::draft(&format!("video-{:.8}.mp4", context.call_id), context)?;
        while let Some(piece) = net::piece(&mut video).await? {
            draft.push(&piece)?;
        }
        artifacts::keep(vec![draft], context, output).await
    }
}
