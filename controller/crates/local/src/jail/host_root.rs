//! The file system and the variables of a sandbox without an image, which sees the host's programs.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use sandboxctl_sandbox::backend::{HOME, SYSTEM_DIRS, SandboxContext, is_system, resolver_file};
use sandboxd_proto::daemon::{Node, node::Kind};

use super::{
    PATH, Parts,
    nodes::{bind_read_only, bind_writable, node, path_string},
    sysfs,
};
use crate::nixos;

/// What programs need of `/etc`, besides [`CERTIFICATE_DIRS`]. None of it holds a key or names a person.
const ETC: &[&str] = &[
    "alternatives",
    "ca-certificates",
    "chromium.d/default-flags",
    "chromium.d/dev-shm",
    "crypto-policies",
    "fonts",
    "groff",
    "inputrc",
    "ld.so.cache",
    "localtime",
    "manpath.config",
    "maven/logging",
    "maven/m2.conf",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/java/cacerts",
    "pki/tls/cert.pem",
    "pki/tls/ct_log_list.cnf",
    "pki/tls/fips_local.cnf",
    "pki/tls/openssl.cnf",
    "pki/tls/openssl.d",
    "protocols",
    "services",
    "ssl/ca-bundle.pem",
    "ssl/cert.pem",
    "ssl/ct_log_list.cnf",
    "ssl/openssl.cnf",
    "zoneinfo",
];
/// Name prefixes of the directories in `/etc` that some runtimes' files under `/usr` link to.
const ETC_PREFIXES: [&str; 3] = ["java", "ld-musl", "python3"];
/// The directories of trusted certificates. Administrators also keep servers' keys in them.
const CERTIFICATE_DIRS: [&str; 2] = ["/etc/pki/tls/certs", "/etc/ssl/certs"];

/// npm's lowest level of settings. A variable for the prefix would override `npm config set`, and nvm refuses to run with one.
const NPMRC: &str = "/etc/npmrc";

/// The PATH of a sandbox that has no toolchains, and whose profile sets none.
pub(crate) fn default_path() -> String {
    let mut path = PATH.to_owned();
    if nixos::is_host() {
        for profile in nixos::PROFILES {
            path += &format!(":{profile}/bin");
        }
    }
    path
}

/// The variables that the sandbox's own are laid over. The root is read-only, so they send installers to the home directory.
pub(super) fn default_environment(parts: &Parts<'_>) -> BTreeMap<String, String> {
    let home = parts.sandbox.spec.configured_home(&[]);
    let home = home.as_deref().unwrap_or(HOME);
    let variables = [
        ("GEM_HOME", format!("{home}/.gem")),
        ("HOME", home.into()),
        ("LANG", "C.UTF-8".into()),
        ("NPM_CONFIG_GLOBALCONFIG", NPMRC.into()),
        ("PATH", default_path()),
        // Otherwise pip refuses even `--user`, to protect system packages that no command here can change.
        ("PIP_BREAK_SYSTEM_PACKAGES", "1".into()),
    ];
    variables
        .map(|(name, value)| (name.to_owned(), value))
        .into()
}

/// All that lies below the workspace and the shares.
pub(super) fn nodes(parts: &Parts<'_>) -> Vec<Node> {
    let mut nodes = parts.system_nodes.to_vec();
    // A shared directory cannot be mounted on a link.
    for share in &parts.settings.shares {
        nodes.retain(|node| {
            Path::new(&node.path) != share.path || !matches!(node.kind, Some(Kind::Link(_)))
        });
    }
    for (path, _) in &parts.sandbox.host.private {
        if (is_system(path) || nixos::is_visible(path)) && path.exists() {
            nodes.push(hide(path));
        }
    }
    nodes.extend(generated_etc_files(parts.sandbox));
    nodes.extend(sysfs::nodes());
    nodes.push(own_directory(parts, "tmp", "/tmp"));
    nodes.push(link("/var/tmp", "/tmp"));
    nodes.push(link("/var/run", "/run"));
    // Distributions compile this directory into PostgreSQL and its clients, for the socket.
    nodes.push(link("/run/postgresql", "/tmp"));
    nodes.push(own_directory(parts, "home", HOME));
    nodes
}

/// Mounts one of the directories in the sandbox's layers.
pub(super) fn own_directory(parts: &Parts<'_>, name: &str, path: impl AsRef<Path>) -> Node {
    if parts.has_overlay() {
        return node(path, Kind::OverlayDirectory(name.into()));
    }
    let files = parts.sandbox.host.layers.files(parts.stack.top());
    bind_writable(files.join(name), path)
}

fn link(path: impl AsRef<Path>, target: impl AsRef<Path>) -> Node {
    node(path, Kind::Link(path_string(target.as_ref())))
}

fn hide(path: &Path) -> Node {
    if path.is_dir() {
        node(path, Kind::Cover(true))
    } else {
        bind_read_only("/dev/null", path)
    }
}

fn generated_etc_files(sandbox: &SandboxContext) -> [Node; 7] {
    let file =
        |name: &str, content: String| node(Path::new("/etc").join(name), Kind::File(content));
    let passwd = format!(
        "sandbox:x:1000:1000:sandbox:{HOME}:/bin/sh\n\
         root:x:0:0::/:/bin/false\n\
         nobody:x:65534:65534::/:/bin/false\n"
    );
    [
        file("passwd", passwd),
        file(
            "group",
            "sandbox:x:1000:\nroot:x:0:\nnogroup:x:65534:\n".into(),
        ),
        file("hosts", sandbox.hosts_file()),
        file("resolv.conf", resolver_file()),
        file("hostname", format!("{}\n", sandbox.hostname())),
        file(
            "nsswitch.conf",
            "passwd: files\ngroup: files\nhosts: files dns\n".into(),
        ),
        node(NPMRC, Kind::File("prefix=${HOME}/.local\n".into())),
    ]
}

/// The host's programs and libraries, with the parts of `/etc` that they need.
pub(crate) fn system_nodes() -> Vec<Node> {
    let mut paths: Vec<_> = SYSTEM_DIRS.iter().map(PathBuf::from).collect();
    paths.extend(etc_paths());
    let mut nodes = Vec::new();
    if nixos::is_host() {
        paths.push(nixos::STORE.into());
        for (path, target) in nixos::links() {
            nodes.push(link(path, target));
        }
    }
    for path in &paths {
        let Ok(real) = fs::canonicalize(path) else {
            continue;
        };
        // A link stays one if its target is in view, so that relative links in the target still resolve.
        if real != *path && paths.iter().any(|visible| real.starts_with(visible)) {
            nodes.push(link(path, real));
            continue;
        }
        nodes.push(bind_read_only(real, path));
        if CERTIFICATE_DIRS.map(Path::new).contains(&path.as_path()) {
            for key in private_keys(path) {
                nodes.push(hide(&key));
            }
        }
    }
    nodes
}

fn etc_paths() -> Vec<PathBuf> {
    let etc = Path::new("/etc");
    let mut paths: Vec<_> = ETC.iter().map(|name| etc.join(name)).collect();
    paths.extend(CERTIFICATE_DIRS.map(PathBuf::from));
    for entry in fs::read_dir(etc).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if ETC_PREFIXES
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        {
            paths.push(etc.join(name));
        }
    }
    paths
}

/// The files below `directory` that hold a private key in PEM format. Links are skipped, since they resolve in the sandbox.
fn private_keys(directory: &Path) -> Vec<PathBuf> {
    let mut keys = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let Ok(kind) = entry.file_type() else {
            continue;
        };
        if kind.is_dir() {
            keys.extend(private_keys(&entry.path()));
        } else if kind.is_file()
            && let Ok(content) = fs::read(entry.path())
            && memchr::memmem::find(&content, b"PRIVATE KEY-----").is_some()
        {
            keys.push(entry.path());
        }
    }
    keys
}
