//! Plans a sandbox's jail: the file system, user, limits and environment that `sandboxd jail` sets up.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use sandboxctl_sandbox::{
    MachineSpec,
    backend::{DEFAULT_PIDS, HOME, Owner, RUN, SYSTEM_DIRS, SandboxContext, is_system},
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Bind, Ids, Jail, Node, node::Kind},
};

use crate::{
    cgroup::Cgroup,
    settings::{LocalSettings, Share},
};

pub(crate) const USER: Ids = Ids {
    uid: 1000,
    gid: 1000,
};
/// The values of `user` that mean [`USER`].
pub(crate) const USER_ALIASES: [&str; 4] = ["sandbox", "sandbox:sandbox", "1000", "1000:1000"];
pub(crate) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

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

pub(crate) fn plan(
    sandbox: &SandboxContext,
    settings: &LocalSettings,
    cgroups: &[Cgroup],
) -> Result<Jail> {
    let spec = &sandbox.spec;
    Ok(Jail {
        hostname: sandbox.id.clone(),
        inside: Some(USER),
        outside: Some(ids(settings.host_user)),
        nodes: file_system(sandbox, settings, cgroups)?,
        cgroups: cgroups
            .iter()
            .map(|cgroup| path_string(&cgroup.directory))
            .collect(),
        max_processes: spec.pids.unwrap_or(DEFAULT_PIDS),
        argv: spec.daemon_command(),
        env: environment(spec),
        forbid_setuid_files: spec.mount.is_some(),
        shared_memory: spec.shared_memory(),
    })
}

fn environment(spec: &MachineSpec) -> BTreeMap<String, String> {
    let mut env = spec.env.clone();
    for (name, default) in [("HOME", HOME), ("LANG", "C.UTF-8"), ("PATH", PATH)] {
        env.entry(name.to_owned())
            .or_insert_with(|| default.to_owned());
    }
    env
}

/// Lists the jail's mounts, links and files. A later node lies on top of an earlier one.
fn file_system(
    sandbox: &SandboxContext,
    settings: &LocalSettings,
    cgroups: &[Cgroup],
) -> Result<Vec<Node>> {
    let workspace = &sandbox.spec.workspace;
    let mut nodes = system_nodes();
    for (path, _) in &sandbox.host.private {
        if is_system(path) && path.exists() {
            nodes.push(hide(path));
        }
    }
    nodes.extend(generated_etc_files(&sandbox.id));
    nodes.push(bind_read_only(sandbox.run_dir(), RUN));
    nodes.push(bind_writable(sandbox.directory.join("tmp"), "/tmp"));
    nodes.push(node("/var/tmp", Kind::Link("/tmp".into())));
    nodes.push(bind_writable(sandbox.directory.join("home"), HOME));

    // A shared directory may hold the mounted one, which must then lie on top of it.
    let (outer_shares, other_shares): (Vec<_>, Vec<_>) = settings
        .shares
        .iter()
        .partition(|share| workspace.starts_with(&share.path));
    for share in outer_shares {
        nodes.push(bind_share(share)?);
    }
    nodes.extend(workspace_nodes(sandbox)?);
    for share in other_shares {
        nodes.push(bind_share(share)?);
    }
    for cgroup in cgroups {
        nodes.push(bind_read_only(&cgroup.directory, &cgroup.mount_point));
    }
    Ok(nodes)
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
        file(
            "hosts",
            format!("127.0.0.1 localhost {hostname}\n::1 localhost\n"),
        ),
        file("hostname", format!("{hostname}\n")),
        file(
            "nsswitch.conf",
            "passwd: files\ngroup: files\nhosts: files\n".into(),
        ),
    ]
}

fn workspace_nodes(sandbox: &SandboxContext) -> Result<Vec<Node>> {
    let spec = &sandbox.spec;
    let mut nodes = Vec::new();
    if let Some(mount) = &spec.mount {
        // A sandbox never runs as root, so root's files are ID-mapped.
        let mapped_owner = (mount.owner.uid == 0).then_some(mount.owner);
        nodes.push(bind(
            &mount.path,
            &spec.workspace,
            Access::Writable,
            mapped_owner,
        ));
        if let Some(git_dir) = mount.repository()? {
            nodes.push(bind(
                git_dir,
                spec.workspace.join(".git"),
                Access::ReadOnly,
                mapped_owner,
            ));
        }
    } else {
        nodes.push(bind_writable(
            sandbox.directory.join("workspace"),
            &spec.workspace,
        ));
    }
    if let Some(alias) = &spec.workspace_alias {
        nodes.push(node(alias, Kind::Link(path_string(&spec.workspace))));
    }
    Ok(nodes)
}

fn bind_share(share: &Share) -> Result<Node> {
    // Another sandbox may share a parent directory, and have replaced the source with a link.
    if fs::canonicalize(&share.source).ok().as_ref() != Some(&share.source) {
        return Err(Reason::Setup
            .because(format!(
                "{} has been moved or deleted",
                share.source.display()
            ))
            .hint("put it back"));
    }
    Ok(bind_read_only(&share.source, &share.path))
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

#[derive(PartialEq)]
enum Access {
    ReadOnly,
    Writable,
}

fn bind_read_only(source: impl AsRef<Path>, path: impl AsRef<Path>) -> Node {
    bind(source, path, Access::ReadOnly, None)
}

fn bind_writable(source: impl AsRef<Path>, path: impl AsRef<Path>) -> Node {
    bind(source, path, Access::Writable, None)
}

fn bind(
    source: impl AsRef<Path>,
    path: impl AsRef<Path>,
    access: Access,
    mapped_owner: Option<Owner>,
) -> Node {
    let bind = Bind {
        source: path_string(source.as_ref()),
        writable: access == Access::Writable,
        mapped_owner: mapped_owner.map(ids),
    };
    node(path, Kind::Bind(bind))
}

fn node(path: impl AsRef<Path>, kind: Kind) -> Node {
    Node {
        path: path_string(path.as_ref()),
        kind: Some(kind),
    }
}

fn ids(Owner { uid, gid }: Owner) -> Ids {
    Ids { uid, gid }
}

fn path_string(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
