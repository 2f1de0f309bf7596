//! The file system of a sandbox without an image, which sees the host's programs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use sandboxctl_sandbox::backend::{HOME, SYSTEM_DIRS, is_system};
use sandboxd_proto::daemon::{Node, node::Kind};

use super::{
    Parts, hosts_file,
    nodes::{bind_read_only, bind_writable, node, path_string},
};

/// What programs need of `/etc`. None of it holds a key or names a person.
const ETC: &[&str] = &[
    "alternatives",
    "ca-certificates",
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
    "pki/tls/certs",
    "protocols",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
];
/// Name prefixes of the directories in `/etc` that some runtimes' files under `/usr` link to.
const ETC_PREFIXES: [&str; 3] = ["java", "ld-musl", "python3"];

/// All that lies below the workspace and the shares.
pub(super) fn nodes(parts: &Parts<'_>) -> Vec<Node> {
    let mut nodes = system_nodes();
    for (path, _) in &parts.sandbox.host.private {
        if is_system(path) && path.exists() {
            nodes.push(hide(path));
        }
    }
    nodes.extend(generated_etc_files(&parts.sandbox.id));
    nodes.push(own_directory(parts, "tmp", "/tmp"));
    nodes.push(node("/var/tmp", Kind::Link("/tmp".into())));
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

fn hide(path: &Path) -> Node {
    if path.is_dir() {
        node(path, Kind::Cover(true))
    } else {
        bind_read_only("/dev/null", path)
    }
}

fn generated_etc_files(hostname: &str) -> [Node; 5] {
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
        file("hosts", hosts_file(hostname)),
        file("hostname", format!("{hostname}\n")),
        file(
            "nsswitch.conf",
            "passwd: files\ngroup: files\nhosts: files\n".into(),
        ),
    ]
}

/// The host's programs and libraries, with the parts of `/etc` that they need.
fn system_nodes() -> Vec<Node> {
    let etc = Path::new("/etc");
    let mut paths: Vec<_> = SYSTEM_DIRS.iter().map(PathBuf::from).collect();
    paths.extend(ETC.iter().map(|name| etc.join(name)));
    if let Ok(entries) = fs::read_dir(etc) {
        for entry in entries.flatten() {
            let name = entry.file_name();
            if ETC_PREFIXES
                .iter()
                .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
            {
                paths.push(etc.join(name));
            }
        }
    }

    let mut nodes = Vec::new();
    for path in paths {
        let Ok(real) = fs::canonicalize(&path) else {
            continue;
        };
        if real != path && real.starts_with("/usr") {
            nodes.push(node(path, Kind::Link(path_string(&real))));
        } else {
            nodes.push(bind_read_only(real, path));
        }
    }
    nodes
}
