//! `image build`: sends a build to the controller and prints its log, or has the engine build a bundled image.

mod context;

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use sandboxctl_sandbox::{Backends, bundled_images};
use sandboxctl_server::client::{Client, Target, text::sanitize};
use sandboxctl_tools::tool::TerminalText;
use sandboxd_archive::{Packer, channel::Writer};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        BuildOptions, BuildRequest, BuildResponse, build_request::Step, build_response::Event,
    },
    transport::CHUNK,
};
use tokio::{sync::mpsc, task::spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use self::context::Context;
pub(crate) use self::context::open_context;
use crate::{
    args::{Build, LocalBuild},
    bar::Bar,
    copy::Archive,
    display, images,
};

pub(crate) async fn run(target: &Target, backends: &Backends, args: Build) -> Result<()> {
    let Build {
        source,
        file,
        tag,
        backend,
        base,
        build_arg,
        local,
    } = args;
    let is_bundled = file.is_none() && bundled_images::NAMES.contains(&source.as_str());
    let mut arguments = BTreeMap::from_iter(build_arg);
    arguments.extend(base.map(|base| ("BASE".to_owned(), base)));
    let has_engine = backends.has_engine(&backends.host_env());
    let uses_engine = match &backend {
        Some(backend) => is_bundled && backend != "local",
        None => is_bundled && has_engine,
    };
    let tag = tag.or(is_bundled.then(|| format!("sandboxd/{source}")));

    if uses_engine {
        refuse_on_engine(target, &local)?;
        let tag = require_tag(tag)?;
        let builder = images::builder(backends).await?;
        builder
            .build(&source, &tag, arguments.into_iter().collect())
            .await?;
        display::line(&tag);
        return Ok(());
    }

    let LocalBuild {
        target: stage,
        no_cache,
        pull,
        profile,
        allow_host,
        share,
        timeout,
    } = local;
    let (dockerfile, context) = if is_bundled {
        Context::bundled(&source, backends)?
    } else {
        Context::of_directory(source.as_ref(), file, &share)?
    };
    let tag = require_tag(tag)?;
    if backend.is_none() {
        display::notice(if has_engine {
            "The image is built for the local backend, so run it with --backend local"
        } else {
            "No container engine is installed, so the image is built for the local backend"
        });
    }
    let client = target.connect().await?;
    if backend.as_deref() == Some("docker") {
        client.require_current_api("build a directory for Docker")?;
    }
    let options = BuildOptions {
        dockerfile,
        tag: tag.clone(),
        target: stage,
        arguments,
        no_cache,
        pull,
        profile,
        allow_hosts: allow_host,
        default_hosts: Vec::new(),
        backend,
        host_env: if client.is_local {
            backends.host_env()
        } else {
            BTreeMap::new()
        },
        timeout_ms: timeout.map_or(0, |time| time.as_millis().try_into().unwrap_or(u64::MAX)),
    };
    build_in_controller(&client, options, context).await?;
    display::line(&tag);
    Ok(())
}

fn require_tag(tag: Option<String>) -> Result<String> {
    tag.ok_or_else(|| {
        Reason::InvalidInput
            .because("the image needs a tag")
            .hint("add --tag")
    })
}

fn refuse_on_engine(target: &Target, local: &LocalBuild) -> Result<()> {
    let (problem, hint) = if target.remote.is_some() {
        (
            "this command does not work with a remote controller, except for the local backend",
            "add --backend local, or run it on the controller's machine, without --url or SANDBOXCTL_URL",
        )
    } else if *local != LocalBuild::default() {
        (
            "--target, --no-cache, --pull, --profile, --allow-host, --share and --timeout work only with the local backend",
            "add --backend local, or leave them out",
        )
    } else {
        return Ok(());
    };
    Err(Reason::InvalidInput.because(problem).hint(hint))
}

async fn build_in_controller(
    client: &Client,
    options: BuildOptions,
    context: Context,
) -> Result<()> {
    let (sender, requests) = mpsc::channel(8);
    let _ = sender.try_send(BuildRequest {
        step: Some(Step::Options(options)),
    });
    let sending = async {
        // `sender` keeps the stream open, so that a failure here is reported before the controller's about the cut.
        let copy = sender.clone();
        let sent = spawn_blocking(move || send_context(&copy, &context));
        match sent.await.map_err(io::Error::other).flatten() {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Failure::io("read the context", error)
            }
            // If the controller has stopped reading, its response says why.
            _ => std::future::pending().await,
        }
    };
    let building = async {
        let responses = client.builds().build(ReceiverStream::new(requests)).await?;
        print_log(responses.into_inner()).await
    };
    tokio::select! {
        biased;
        failure = sending => Err(failure),
        built = building => built,
    }
}

fn send_context(sender: &mpsc::Sender<BuildRequest>, context: &Context) -> io::Result<()> {
    let data_sender = sender.clone();
    let writer = Writer::new(CHUNK, move |chunk| {
        let step = Some(Step::Context(chunk));
        data_sender.blocking_send(BuildRequest { step }).is_ok()
    });
    let mut archive: Archive = Packer::new(Box::new(writer));
    context.pack(&mut archive)?;
    archive.finish()?;
    let _ = sender.blocking_send(BuildRequest {
        step: Some(Step::End(true)),
    });
    Ok(())
}

/// Returns once the image is tagged.
async fn print_log(mut responses: Streaming<BuildResponse>) -> Result<()> {
    let mut bar = None;
    let mut terminal = TerminalText::default();
    let mut print = |text: &str| {
        let _ = write!(io::stderr(), "{}", sanitize(text));
    };
    let outcome = loop {
        match responses.message().await.map(|response| response?.event) {
            Ok(Some(Event::Progress(progress))) => {
                bar.get_or_insert_with(Bar::default).show(progress)
            }
            Ok(Some(Event::Output(bytes))) => {
                bar = None;
                terminal.push(&bytes, &mut print);
            }
            Ok(Some(Event::Image(_))) => break Ok(()),
            Ok(None) => {
                break Err(Reason::Unavailable
                    .because("the controller ended the build")
                    .hint("try again"));
            }
            Err(status) => break Err(status.into()),
        }
    };
    terminal.finish(&mut print);
    outcome
}
