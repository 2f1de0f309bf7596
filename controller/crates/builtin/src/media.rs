//! `generate_image` and `generate_video`. The API key stays on the host, and each result is stored as an artifact.

use std::{path::Path, time::Duration};

use sandboxctl_config::Endpoint;
use sandboxctl_host::{net, net::Guard, secrets::Secrets};
use sandboxctl_policy::{Decision, Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, plan_is_input,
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

const MAX_PROMPT_CHARS: usize = 32_000;
const MAX_IMAGES: u32 = 4;

/// Identifies an image's format by its magic bytes. The name is both the file extension and the media subtype.
fn image_format(bytes: &[u8]) -> Result<&'static str> {
    if bytes.starts_with(b"\x89PNG") {
        Ok("png")
    } else if bytes.starts_with(b"\xff\xd8\xff") {
        Ok("jpeg")
    } else if bytes.get(8..12) == Some(b"WEBP") {
        Ok("webp")
    } else if bytes.starts_with(b"GIF8") {
        Ok("gif")
    } else {
        Err(Reason::InvalidOutput
            .because("the model returned an image that is not PNG, JPEG, WebP or GIF"))
    }
}

fn require_endpoint(endpoint: &Option<Endpoint>) -> Result<&Endpoint> {
    endpoint
        .as_ref()
        .ok_or_else(|| Reason::Setup.because("the profile names no model for this"))
}

fn check_api_key(endpoint: &Option<Endpoint>, secrets: &Secrets) -> Result<()> {
    if let Some(key) = &require_endpoint(endpoint)?.key {
        secrets.get(&key.secret)?;
    }
    Ok(())
}

fn prompt_intent(prompt: &str) -> Result<Intent> {
    if prompt.trim().is_empty() || prompt.chars().count() > MAX_PROMPT_CHARS {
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
    /// The image's content and style.
    prompt: String,
    /// For example 1024x1024, 1536x1024 or 1024x1536.
    size: Option<String>,
    /// The number of images, up to 4. Defaults to 1.
    #[schemars(range(min = 1, max = 4))]
    n: Option<u32>,
    /// Also write the first image to this new file in the workspace.
    path: Option<String>,
}

impl Tool for GenerateImage {
    type Input = ImageInput;
    type Plan = ImageInput;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Generates an image from a description. This costs money and may take a minute. Returns \
            the image and its artifact ID, for the user to download.";
        ToolMetadata {
            outward: true,
            step_timeout: Duration::from_secs(900),
            ..ToolMetadata::new("generate_image", description, Safety::Change)
        }
    }

    fn check_setup(&self, spec: &Spec, secrets: &Secrets) -> Result<()> {
        check_api_key(&spec.tools.options.image_generation, secrets)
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
        let mut intent = prompt_intent(&input.prompt)?;
        if let Some(path) = &input.path {
            intent.summary = format!("{path}: {}", intent.summary);
        }
        Ok(intent)
    }

    async fn prepare(
        &self,
        mut input: ImageInput,
        _: &mut Intent,
        context: &Context,
    ) -> Result<ImageInput> {
        if let Some(path) = &mut input.path {
            *path = context.authorize_path("write", path).await?;
            check_destination(path, context).await?;
        }
        Ok(input)
    }

    async fn run(
        &self,
        permit: Permit<ImageInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let ImageInput {
            prompt,
            size,
            n,
            path,
        } = permit.into_plan();
        let client = context.model_client()?;
        let guard = Guard::new("network.allow_private", &context.spec.network.allow_private);
        let model = client.model(require_endpoint(
            &context.spec.tools.options.image_generation,
        )?);
        let request = json!({"prompt": prompt, "size": size, "n": n});
        let generated = model.generate_images(request, &guard).await?;

        let mut drafts = Vec::new();
        let mut images = Vec::new();
        for (number, bytes) in (1..).zip(generated) {
            let format = image_format(&bytes)?;
            let name = format!("image-{:.8}-{number}.{format}", context.call_id);
            let mut draft = artifacts::new_draft(&name, context)?;
            draft.push(&bytes)?;
            drafts.push(draft);
            images.push(Image {
                media_type: format!("image/{format}"),
                data: bytes.into(),
            });
        }
        let outcome = artifacts::commit(drafts, context, output).await?;
        if let Some(path) = path
            && let Some(first) = images.first()
        {
            // The artifact is already stored, so a failure to write is only a note.
            match write_image(&path, first, context).await {
                Ok(()) => output.note(format!("Wrote {path}, as {}", first.media_type)),
                Err(Failure { message, .. }) => {
                    output.note(format!("[It is not in the sandbox: {message}]"))
                }
            }
        }
        let images = fit_images(images, output).await;
        Ok(ToolOutcome { images, ..outcome })
    }
}

/// Returns the images in a form that model APIs accept. The originals are already stored, so a failure is only a note.
async fn fit_images(originals: Vec<Image>, output: &mut Output) -> Vec<Image> {
    let mut images = Vec::new();
    for (number, original) in (1..).zip(originals) {
        match sandboxctl_parsers::image::fit(original.data).await {
            Ok(fitted) => {
                if let Some(change) = fitted.change {
                    output.note(format!("[Image {number} is stored in full. {change}]"));
                }
                images.push(fitted.image);
            }
            Err(failure) => output.note(format!(
                "[Image {number} is not shown: {}]",
                failure.message
            )),
        }
    }
    images
}

/// Checks that the resolved `path` is a new file in the workspace, and that the policy does not deny writing it.
async fn check_destination(path: &str, context: &Context) -> Result<()> {
    let denied = |problem: &str| {
        Reason::PermissionDenied
            .because(format!("cannot write {path}: {problem}"))
            .hint("give another path, or none")
    };
    let daemon = context.daemon().await?;
    let sandbox_paths = daemon.sandbox_paths();
    let write = Intent {
        effect: Effect::Edit,
        subject: Subject::Path(path.to_owned(), Some(path.into())),
        summary: String::new(),
    };
    let ruling = context.policy().judge("write", &write, &sandbox_paths);
    if ruling.decision() == Decision::Deny {
        return Err(denied(&ruling.why));
    }
    if !Path::new(path).starts_with(&sandbox_paths.workspace) {
        return Err(denied("it lies outside the workspace"));
    }
    let request = StatRequest {
        path: path.to_owned(),
    };
    let stat = daemon.files().stat(request).await?.into_inner();
    if stat.entry.is_some() {
        return Err(denied("the file already exists"));
    }
    Ok(())
}

async fn write_image(path: &str, image: &Image, context: &Context) -> Result<()> {
    let target = Target {
        path: path.to_owned(),
        resolved: true,
        // An empty hash means that the file must not exist.
        expected_sha256: Some(String::new()),
        ..Default::default()
    };
    let _write_guard = context.sandbox.writing().await;
    let daemon = context.daemon().await?;
    daemon.write_file(target, image.data.clone()).await?;
    Ok(())
}

pub(crate) struct GenerateVideo;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct VideoInput {
    /// The scene, its motion and the camera's movement.
    prompt: String,
    /// The duration. A model may accept only some values, such as 4, 8 or 12.
    seconds: Option<u32>,
    /// For example 1280x720 or 720x1280.
    size: Option<String>,
}

impl Tool for GenerateVideo {
    type Input = VideoInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Generates a short video from a description. This costs money and may take many minutes. \
            Returns its artifact ID, for the user to download.";
        ToolMetadata {
            outward: true,
            step_timeout: Duration::from_secs(3600),
            ..ToolMetadata::new("generate_video", description, Safety::Change)
        }
    }

    fn check_setup(&self, spec: &Spec, secrets: &Secrets) -> Result<()> {
        check_api_key(&spec.tools.options.video_generation, secrets)
    }

    fn intent(&self, input: &VideoInput, _: &Spec) -> Result<Intent> {
        prompt_intent(&input.prompt)
    }

    async fn run(
        &self,
        permit: Permit<VideoInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let VideoInput {
            prompt,
            seconds,
            size,
        } = permit.into_plan();
        let client = context.model_client()?;
        let model = client.model(require_endpoint(
            &context.spec.tools.options.video_generation,
        )?);
        let request = json!({"prompt": prompt, "seconds": seconds, "size": size});
        let mut video = model.generate_video(request, &context.progress).await?;
        let name = format!("video-{:.8}.mp4", context.call_id);
        let mut draft = artifacts::new_draft(&name, context)?;
        while let Some(chunk) = net::next_chunk(&mut video).await? {
            draft.push(&chunk)?;
        }
        artifacts::commit(vec![draft], context, output).await
    }
}
