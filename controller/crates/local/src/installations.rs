//! The layouts of Go, a JDK and the tools that go with them, and the parts of each that hold no credentials.

use std::{
    fs,
    path::{Path, PathBuf},
};

use sandboxctl_config::Toolchain;
use sandboxctl_host::git::without_credentials;
use sandboxctl_sandbox::backend::HostEnv;

use crate::search::{is_shim, on_path};

struct Layout {
    /// A path that tells this layout from any other directory with a `bin`.
    marker: &'static str,
    parts: &'static [&'static str],
}

/// The rest of `pkg` is left out, because a module cache may lie there.
const GO: Layout = Layout {
    marker: "pkg/tool",
    parts: &[
        "VERSION",
        "api",
        "bin",
        "lib",
        "misc",
        "pkg/include",
        "pkg/tool",
        "src",
    ],
};
const JDK: Layout = Layout {
    marker: "release",
    parts: &[
        "bin", "conf", "include", "jmods", "jre/bin", "jre/lib", "lib", "release",
    ],
};
/// `conf/settings.xml` is left out, because it holds the passwords of repositories.
const MAVEN: Layout = Layout {
    marker: "bin/m2.conf",
    parts: &["bin", "boot", "conf/logging", "lib"],
};
/// So are `gradle.properties` and `init.d`.
const GRADLE: Layout = Layout {
    marker: "lib/plugins",
    parts: &["bin", "lib"],
};

/// Where a JDK keeps the passwords of JMX and of proxies. These are in `conf`, or in `lib` up to Java 8.
const JAVA_SECRETS: [&str; 2] = ["management", "net.properties"];

pub(crate) struct Installation {
    /// The program as it was found, which may be a link to the installation.
    pub found_at: PathBuf,
    pub root: PathBuf,
    /// The directory of its programs.
    pub bin: PathBuf,
    /// The paths to share. Some may not exist.
    pub parts: Vec<PathBuf>,
}

impl Installation {
    /// The installation behind a toolchain's main program, if that has a layout of its own.
    pub(crate) fn of(toolchain: Toolchain, program: &Path) -> Option<Self> {
        match toolchain {
            Toolchain::Rust | Toolchain::Python | Toolchain::Node => None,
            Toolchain::Go => Self::go(program),
            Toolchain::Java => Self::jdk(program),
        }
    }

    fn go(program: &Path) -> Option<Self> {
        let mut go = Self::with_layout(program, prefix(program)?, &GO)?;
        // This file has the default module proxy, whose URL an administrator may have given a password.
        let defaults = go.root.join("go.env");
        if fs::read_to_string(&defaults).is_ok_and(|text| !has_credentials(&text)) {
            go.parts.push(defaults);
        }
        Some(go)
    }

    fn jdk(program: &Path) -> Option<Self> {
        let mut root = prefix(program)?;
        // Up to Java 8, `java` belongs to a runtime inside the JDK.
        if root.ends_with("jre") && root.with_file_name(JDK.marker).exists() {
            root.pop();
        }
        let mut jdk = Self::with_layout(program, root, &JDK)?;
        jdk.parts = jdk
            .parts
            .into_iter()
            .flat_map(without_java_secrets)
            .collect();
        Some(jdk)
    }

    fn with_layout(program: &Path, root: PathBuf, layout: &Layout) -> Option<Self> {
        if !root.join(layout.marker).exists() {
            return None;
        }
        Some(Self {
            found_at: program.to_owned(),
            bin: root.join("bin"),
            parts: layout.parts.iter().map(|part| root.join(part)).collect(),
            root,
        })
    }

    /// A program that needs no other file. A link to a file of another name could lead to anything, and is not followed.
    fn single_file(program: &Path) -> Option<Self> {
        let real = fs::canonicalize(program).ok()?;
        if real.file_name() != program.file_name() {
            return None;
        }
        let bin = real.parent()?.to_owned();
        Some(Self {
            found_at: program.to_owned(),
            root: bin.clone(),
            bin,
            parts: vec![real],
        })
    }
}

/// The tools on the caller's PATH that come along with a toolchain.
pub(crate) fn companions(toolchain: Toolchain, host_env: &HostEnv) -> Vec<Installation> {
    let find = |name: &str, layout: Option<&Layout>| {
        let mut programs = on_path(name, host_env);
        programs.retain(|program| !is_shim(program));
        programs.iter().find_map(|program| match layout {
            Some(layout) => Installation::with_layout(program, prefix(program)?, layout),
            None => Installation::single_file(program),
        })
    };
    let found = match toolchain {
        Toolchain::Rust | Toolchain::Python | Toolchain::Node => Vec::new(),
        Toolchain::Go => vec![find("gopls", None)],
        Toolchain::Java => vec![find("mvn", Some(&MAVEN)), find("gradle", Some(&GRADLE))],
    };
    found.into_iter().flatten().collect()
}

/// The directory above the `bin` that really holds a program.
fn prefix(program: &Path) -> Option<PathBuf> {
    let real = fs::canonicalize(program).ok()?;
    let bin = real.parent().filter(|bin| bin.ends_with("bin"))?;
    Some(bin.parent()?.to_owned())
}

fn has_credentials(settings: &str) -> bool {
    let mut lines = settings.lines().filter(|line| !line.starts_with('#'));
    lines.any(|line| without_credentials(line.as_bytes()) != line.as_bytes())
}

/// Returns `part` itself, or its other entries if it holds one of [`JAVA_SECRETS`].
fn without_java_secrets(part: PathBuf) -> Vec<PathBuf> {
    if !JAVA_SECRETS.iter().any(|name| part.join(name).exists()) {
        return vec![part];
    }
    let entries = fs::read_dir(&part).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.retain(|path| !JAVA_SECRETS.iter().any(|name| path.ends_with(name)));
    paths.sort();
    paths
}
