//! Asks the host's `git upload-pack` for just the objects that a receiver lacks. Git works out thin packs and depth.

use std::process::Stdio;

use bytes::{Buf, Bytes};
use sandboxctl_host::git::Running;
use sandboxd_proto::{Reason, Result, packets};
use tokio::io::AsyncReadExt;

use super::{ObjectId, source::Source};

#[derive(Default)]
pub(super) struct Request {
    pub wants: Vec<ObjectId>,
    pub haves: Vec<ObjectId>,
    /// The receiver's shallow boundary.
    pub shallow: Vec<ObjectId>,
    pub depth: Option<u32>,
}

pub(super) struct Pack {
    /// The commits that join the receiver's shallow boundary, and those that leave it.
    pub shallow: Vec<String>,
    pub unshallow: Vec<String>,
    git: Option<Running>,
}

impl Pack {
    pub(super) async fn start(source: &Source, request: &Request) -> Result<Self> {
        let mut pack = Self {
            shallow: Vec::new(),
            unshallow: Vec::new(),
            git: None,
        };
        if request.wants.is_empty() {
            return Ok(pack);
        }
        let line = |text: &str| packets::frame(format!("{text}\n").as_bytes());
        let mut input = [line("command=fetch"), packets::DELIMITER.to_vec()].concat();
        input.extend(
            ["thin-pack", "ofs-delta", "include-tag", "no-progress"]
                .into_iter()
                .flat_map(line),
        );
        for (word, objects) in [
            ("want", &request.wants),
            ("have", &request.haves),
            ("shallow", &request.shallow),
        ] {
            input.extend(
                objects
                    .iter()
                    .flat_map(|object| line(&format!("{word} {object}"))),
            );
        }
        input.extend(
            request
                .depth
                .iter()
                .flat_map(|depth| line(&format!("deepen {depth}"))),
        );
        input.extend([line("done"), packets::FLUSH.to_vec()].concat());
        let git = source
            .git()
            .env("GIT_PROTOCOL", "version=2")
            .set("safe.directory", "*")
            .set("uploadpack.allowAnySHA1InWant", "true");
        pack.git
            .insert(
                git.args(["upload-pack", "--stateless-rpc", "--strict"])
                    .args([&source.folder])
                    .spawn(Stdio::piped())?,
            )
            .feed(input);
        loop {
            let line = pack.packet().await?.unwrap_or_default();
            match String::from_utf8_lossy(&line).trim_end().split_once(' ') {
                None if line.starts_with(b"packfile") => return Ok(pack),
                Some(("shallow", commit)) => pack.shallow.push(commit.to_owned()),
                Some(("unshallow", commit)) => pack.unshallow.push(commit.to_owned()),
                _ => {}
            }
        }
    }

    /// The next piece of the pack.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>> {
        while self.git.is_some() {
            match self.packet().await? {
                // The first byte names the channel: data, progress or an error, after which git ends.
                Some(mut packet) => {
                    if packet.try_get_u8() == Ok(1) && !packet.is_empty() {
                        return Ok(Some(packet));
                    }
                }
                None => self.end().await?,
            }
        }
        Ok(None)
    }

    async fn packet(&mut self) -> Result<Option<Bytes>> {
        let read = async {
            let (output, mut header) = (&mut self.git.as_mut()?.output, [0; 4]);
            output.read_exact(&mut header).await.ok()?;
            let Some(length) = packets::length(header).ok()? else {
                return Some(None);
            };
            let mut data = vec![0; length];
            output
                .read_exact(&mut data)
                .await
                .ok()
                .map(|_| Some(data.into()))
        };
        match read.await {
            Some(packet) => Ok(packet),
            None => self.end().await.and(Err(
                Reason::Internal.because("git ended in the middle of a pack")
            )),
        }
    }

    async fn end(&mut self) -> Result<()> {
        let Some(git) = self.git.take() else {
            return Ok(());
        };
        git.finish().await?.checked().map(drop)
    }
}
