//! Builds images: those that come with the program, and any other with the daemon added.

use std::{
    collections::{BTreeMap, HashMap},
    io,
};

use bollard::{models::ImageInspect, query_parameters::BuildImageOptions};
use flate2::{Compression, write::GzEncoder};
use futures_util::StreamExt;
use sandboxctl_host::progress::ProgressReporter;
use sandboxctl_sandbox::{
    EmbeddedDaemon,
    backend::{ImageBuilder, architecture, async_trait},
};
use sandboxd_proto::{Failure, Reason, Result};

use super::{
    engine::{self, Engine, Engines},
    image,
};

macro_rules! files {
    ($($name:literal),* $(,)?) => { [$(($name, include_bytes!(concat!("../../../../images/", $name)) as &[u8])),*] };
}

const DEFINITIONS: [(&str, &[u8]); 17] = files![
    "all.Dockerfile",
    "base.Dockerfile",
    "controller.Dockerfile",
    "daemon.Dockerfile",
    "desktop.Dockerfile",
    "documents.Dockerfile",
    "go.Dockerfile",
    "node.Dockerfile",
    "python.Dockerfile",
    "rust.Dockerfile",
    "install/base",
    "install/desktop",
    "install/documents",
    "install/go",
    "install/node",
    "install/python",
    "install/rust",
];

/// Names the languages whose servers an image holds.
const LANGUAGES: &str = "sandboxd.languages";

/// The engine that a caller's variables name, for work on images.
pub(crate) struct Images {
    daemon: EmbeddedDaemon,
    engine: std::sync::Arc<Engine>,
    caller: BTreeMap<String, String>,
    progress: ProgressReporter,
}

impl Images {
    /// Each line of a build is an announcement.
    pub(crate) async fn open(
        daemon: EmbeddedDaemon,
        caller: BTreeMap<String, String>,
        progress: ProgressReporter,
    ) -> Result<Self> {
        let engine = Engines::default().get(&engine::address(&caller)).await;
        Ok(Self {
            engine: engine.map_err(|failure| Failure {
                reason: Reason::Setup,
                ..failure
            })?,
            daemon,
            caller,
            progress,
        })
    }
}

#[async_trait]
impl ImageBuilder for Images {
    async fn build(&self, name: &str, tag: &str, arguments: HashMap<String, String>) -> Result<()> {
        // The engine would pull it without the user's credentials.
        if let Some(base) = arguments.get("BASE") {
            self.obtain(base).await?;
        }
        let program = match name {
            "daemon" => Some(("sandboxd", self.daemon.content()?)),
            "controller" => {
                let own = std::fs::read("/proc/self/exe")
                    .map_err(|error| Failure::io("read this program", error))?;
                Some(("sandboxctl", own.into()))
            }
            _ => None,
        };
        let files = Vec::from_iter(
            DEFINITIONS
                .into_iter()
                .chain(program.iter().map(|(name, content)| (*name, &**content))),
        );
        let built = self
            .run(&format!("{name}.Dockerfile"), &files, tag, arguments)
            .await;
        built.map_err(|failure| {
            failure.hint("the base must be a Debian 13 that can reach its packages")
        })
    }

    async fn add_daemon(&self, name: &str, tag: &str) -> Result<()> {
        if name.trim_end_matches(":latest") == tag.trim_end_matches(":latest") {
            return Err(Reason::InvalidInput
                .because(format!("the new image would take the tag of {name}"))
                .hint("give another --tag"));
        }
        let (image, daemon) = (self.obtain(name).await?, self.daemon.content()?);
        image::check_architecture(&image, name, architecture(&daemon)?)?;
        if image
            .config
            .and_then(|config| config.on_build)
            .is_some_and(|steps| !steps.is_empty())
        {
            return Err(Reason::Setup
                .because(format!("{name} has ONBUILD steps, which would run"))
                .hint("add the daemon to an image that was built from it"));
        }
        let recipe = format!("FROM {name}\nCOPY sandboxd /usr/local/bin/sandboxd\n");
        self.run(
            "Dockerfile",
            &[("Dockerfile", recipe.as_bytes()), ("sandboxd", &daemon)],
            tag,
            HashMap::new(),
        )
        .await
    }

    async fn languages(&self, name: &str) -> Result<Vec<String>> {
        let label = self
            .obtain(name)
            .await?
            .config
            .and_then(|config| config.labels?.remove(LANGUAGES));
        Ok(label
            .unwrap_or_default()
            .split([',', ' '])
            .filter(|name| !name.is_empty())
            .map(str::to_owned)
            .collect())
    }
}

impl Images {
    async fn obtain(&self, name: &str) -> Result<ImageInspect> {
        image::obtain(&self.engine, name, false, &self.caller, &self.progress).await
    }

    async fn run(
        &self,
        dockerfile: &str,
        files: &[(&str, &[u8])],
        tag: &str,
        arguments: HashMap<String, String>,
    ) -> Result<()> {
        let context = bollard::body_full(
            pack(files)
                .map_err(|error| Failure::io("pack the image's files", error))?
                .into(),
        );
        let options = BuildImageOptions {
            dockerfile: dockerfile.into(),
            t: Some(tag.into()),
            buildargs: Some(arguments),
            rm: true,
            forcerm: true,
            ..Default::default()
        };
        let mut events = self.engine.client.build_image(options, None, Some(context));
        while let Some(event) = events.next().await {
            let event =
                event.map_err(|error| self.engine.failure(&format!("build {tag}"), error))?;
            let said = event.stream.or(event.status.filter(|_| {
                event
                    .progress_detail
                    .is_none_or(|detail| detail.current.is_none())
            }));
            said.iter()
                .flat_map(|text| text.lines())
                .filter(|line| !line.trim().is_empty())
                .for_each(|line| self.progress.announce(line));
        }
        Ok(())
    }
}

fn pack(files: &[(&str, &[u8])]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, name, *content)?;
    }
    archive.into_inner()?.finish()
}
