//! Runs `git upload-pack` on the host to pack only the objects that a receiver lacks. Git computes deltas and depth.

use std::process::Stdio;

use bytes::{Buf, Bytes};
use sandboxctl_host::git::GitProcess;
use sandboxd_proto::{Reason, Result, packets};
use tokio::io::AsyncReadExt;

use super::{ObjectId, source::Source};

/// The sideband channel that carries pack data. The others carry progress, or an error after which git exits.
const DATA_CHANNEL: u8 = 1;

#[derive(Default)]
pub(super) struct PackRequest {
    pub wants: Vec<ObjectId>,
    pub haves: Vec<ObjectId>,
    /// The receiver's shallow boundary.
    pub shallow: Vec<ObjectId>,
    pub depth: Option<u32>,
}

impl PackRequest {
    /// Encodes a `fetch` command of git's protocol version 2.
    fn encode(&self) -> Vec<u8> {
        let line = |text: &str| packets::frame(format!("{text}\n").as_bytes());
        let mut command = line("command=fetch");
        command.extend_from_slice(packets::DELIMITER);
        for option in ["thin-pack", "ofs-delta", "include-tag", "no-progress"] {
            command.extend(line(option));
        }
        for object in &self.wants {
            command.extend(line(&format!("want {object}")));
        }
        for object in &self.haves {
            command.extend(line(&format!("have {object}")));
        }
        for object in &self.shallow {
            command.extend(line(&format!("shallow {object}")));
        }
        if let Some(depth) = self.depth {
            command.extend(line(&format!("deepen {depth}")));
        }
        command.extend(line("done"));
        command.extend_from_slice(packets::FLUSH);
        command
    }
}

#[derive(Default)]
pub(super) struct PackStream {
    /// The commits that join the receiver's shallow boundary.
    pub shallow: Vec<String>,
    /// The commits that leave the receiver's shallow boundary.
    pub unshallow: Vec<String>,
    /// `None` once the pack has ended, or if nothing was wanted.
    git: Option<GitProcess>,
}

enum Packet {
    Data(Bytes),
    /// A flush or a delimiter.
    SectionEnd,
}

impl PackStream {
    /// Starts git, and reads its response up to the first byte of the pack.
    pub(super) async fn start(source: &Source, request: &PackRequest) -> Result<Self> {
        if request.wants.is_empty() {
            return Ok(Self::default());
        }
        let mut git = source
            .git()
            .env("GIT_PROTOCOL", "version=2")
            .set("safe.directory", "*")
            .set("uploadpack.allowAnySHA1InWant", "true")
            .args(["upload-pack", "--stateless-rpc", "--strict"])
            .args([&source.git_dir])
            .spawn(Stdio::piped())?;
        git.feed(request.encode());
        let mut pack = Self {
            git: Some(git),
            ..Self::default()
        };
        loop {
            let Packet::Data(line) = pack.next_packet().await? else {
                continue;
            };
            match String::from_utf8_lossy(&line).trim_end().split_once(' ') {
                None if line.starts_with(b"packfile") => return Ok(pack),
                Some(("shallow", commit)) => pack.shallow.push(commit.to_owned()),
                Some(("unshallow", commit)) => pack.unshallow.push(commit.to_owned()),
                _ => {}
            }
        }
    }

    pub(super) async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        while self.git.is_some() {
            match self.next_packet().await? {
                Packet::Data(mut data) => {
                    let channel = data.try_get_u8();
                    if channel == Ok(DATA_CHANNEL) && !data.is_empty() {
                        return Ok(Some(data));
                    }
                }
                Packet::SectionEnd => self.wait_for_exit().await?,
            }
        }
        Ok(None)
    }

    async fn next_packet(&mut self) -> Result<Packet> {
        if let Some(git) = &mut self.git
            && let Some(packet) = read_packet(git).await
        {
            return Ok(packet);
        }
        // If git failed, its own error says more.
        self.wait_for_exit().await?;
        Err(Reason::Internal.because("git ended in the middle of a pack"))
    }

    async fn wait_for_exit(&mut self) -> Result<()> {
        if let Some(git) = self.git.take() {
            git.finish().await?.checked()?;
        }
        Ok(())
    }
}

/// Returns `None` if git's output has ended or is malformed.
async fn read_packet(git: &mut GitProcess) -> Option<Packet> {
    let mut header = [0; 4];
    git.output.read_exact(&mut header).await.ok()?;
    let Some(length) = packets::length(header).ok()? else {
        return Some(Packet::SectionEnd);
    };
    let mut data = vec![0; length];
    git.output.read_exact(&mut data).await.ok()?;
    Some(Packet::Data(data.into()))
}
