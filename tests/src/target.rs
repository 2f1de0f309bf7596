//! The places where a sandbox can run.

use crate::{Rig, Sandbox, loopback, shared_images};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The `local` backend, as the user who runs the tests.
    Local,
    /// The `local` backend as an ordinary user, when root runs the tests.
    LocalAsUser,
    /// The Debian image on the `local` backend, with no engine in reach.
    LocalImage(UserMode),
    /// A Debian image whose entrypoint is a shell, with ENV and WORKDIR.
    Debian,
    Busybox,
    NoShell,
    /// Debian, with a USER that has no account, on a read-only root.
    ReadOnly,
    /// Debian, through a TCP proxy to the engine, as with an engine that shares no directory.
    Relay,
    /// Debian, as a restricted pod with no claim.
    Kubernetes,
}

/// Who runs the controller, which decides where the users of an image come from. Each requires that root runs the tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UserMode {
    /// Root.
    Reserved,
    /// An ordinary user with subordinate IDs.
    Subuid,
    /// An ordinary user without them.
    Emulated,
}

impl UserMode {
    pub fn rig(self) -> Rig {
        match self {
            Self::Reserved => Rig::default(),
            Self::Subuid => Rig::with_subuids(),
            Self::Emulated => Rig::ordinary(),
        }
    }
}

/// Returns the full name of an image that `tests/images` builds.
pub fn image(name: &str) -> String {
    format!("sandboxd-test/{name}:2")
}

impl Target {
    pub fn is_local(self) -> bool {
        matches!(self, Self::Local | Self::LocalAsUser | Self::LocalImage(_))
    }

    pub fn has_image(self) -> bool {
        !matches!(self, Self::Local | Self::LocalAsUser)
    }

    pub fn rig(self) -> Rig {
        if let Self::LocalImage(mode) = self {
            return shared_images::rig(mode);
        }
        let mut rig = if self == Self::LocalAsUser {
            Rig::ordinary()
        } else {
            Rig::default()
        };
        if self == Self::Relay {
            rig.env.push((
                "DOCKER_HOST",
                format!("tcp://{}", loopback::engine_proxy()).into(),
            ));
        }
        if self == Self::Kubernetes {
            rig.in_cluster = true;
            rig.configure("");
        }
        rig
    }

    /// Returns the options that make `create` and `run` use this target.
    pub fn options(self) -> Vec<String> {
        match self {
            Self::Local | Self::LocalAsUser => vec![],
            Self::Debian | Self::Relay | Self::Kubernetes => {
                vec!["--image".into(), image("debian")]
            }
            Self::LocalImage(_) => ["--backend", "local", "--image", &image("debian")]
                .map(str::to_owned)
                .into(),
            Self::Busybox => vec!["--image".into(), image("busybox")],
            Self::NoShell => vec!["--image".into(), image("no-shell")],
            Self::ReadOnly => vec![
                "--image".into(),
                image("non-root"),
                "--read-only-root".into(),
            ],
        }
    }

    /// Creates a sandbox in which no call needs approval.
    pub fn sandbox(self) -> Sandbox {
        self.sandbox_in(self.rig(), &["--mode", "allow_all"])
    }

    #[track_caller]
    pub fn sandbox_in(self, rig: Rig, options: &[&str]) -> Sandbox {
        Sandbox {
            id: self.run(&rig, "create", options).ok().trim().to_owned(),
            rig,
            target: self,
        }
    }

    /// Runs `create` or `run` for this target.
    pub fn run(self, rig: &Rig, command: &str, rest: &[&str]) -> crate::Ran {
        rig.command(&[command])
            .args(self.options())
            .args(rest)
            .output()
            .unwrap()
            .into()
    }
}
