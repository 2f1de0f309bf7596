//! What a `local` sandbox sees.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use sandboxctl_sandbox::backend::{
    DEFAULT_PIDS, HOME, Owner, RUN, SYSTEM_DIRS, SandboxContext, is_system,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Bind, Ids, Jail, Node, node::Kind},
};

use super::cgroup::Cgroup;
use crate::settings::{Local, Share};

pub(super) const USER: Ids = Ids {
    uid: 1000,
    gid: 1000,
};
pub(super) const NAMES_OF_THE_USER: [&str; 4] = ["sandbox", "sandbox:sandbox", "1000", "1000:1000"];
pub(super) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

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
/// Runtimes whose files under `/usr` link to a directory in `/etc` that starts so.
const ETC_FAMILIES: [&str; 3] = ["java", "ld-musl", "python3"];

pub(super) fn jail(sandbox: &SandboxContext, local: &Local, cgroups: &[Cgroup]) -> Result<Jail> {
    let (spec, id) = (&sandbox.spec, &sandbox.id);
    let mut nodes = host_programs();
    let hidden = sandbox
        .host
        .private
        .iter()
        .filter(|(path, _)| is_system(path) && path.exists());
    nodes.extend(hidden.map(|(path, _)| {
        if path.is_dir() {
            node(path, Kind::Cover(true))
        } else {
            bind("/dev/null", path, false, None)
        }
    }));
    nodes.extend(
        [
            ("passwd", format!("sandbox:x:1000:1000:sandbox:{HOME}:/bin/sh\nroot:x:0:0::/:/bin/false\nnobody:x:65534:65534::/:/bin/false\n")),
            ("group", "sandbox:x:1000:\nroot:x:0:\nnogroup:x:65534:\n".to_owned()),
            ("hosts", format!("127.0.0.1 localhost {id}\n::1 localhost\n")),
            ("hostname", format!("{id}\n")),
            ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n".to_owned()),
        ]
        .map(|(name, content)| node(Path::new("/etc").join(name), Kind::File(content))),
    );
    nodes.push(bind(sandbox.run_dir(), RUN, false, None));
    nodes.push(bind(sandbox.directory.join("tmp"), "/tmp", true, None));
    nodes.push(node("/var/tmp", Kind::Link("/tmp".into())));
    nodes.push(bind(sandbox.directory.join("home"), HOME, true, None));
    // A shared directory may hold the mounted one, which must then lie on top of it.
    let (outer_shares, other_shares): (Vec<_>, Vec<_>) = local
        .shares
        .iter()
        .partition(|share| spec.workspace.starts_with(&share.path));
    for share in outer_shares {
        nodes.push(bind_share(share)?);
    }
    match &spec.mount {
        None => nodes.push(bind(
            sandbox.directory.join("workspace"),
            &spec.workspace,
            true,
            None,
        )),
        Some(mount) => {
            let mapped = Some(mount.owner).filter(|owner| owner.uid == 0);
            nodes.push(bind(&mount.path, &spec.workspace, true, mapped));
            nodes.extend(
                mount
                    .repository()?
                    .map(|git| bind(git, spec.workspace.join(".git"), false, mapped)),
            );
        }
    }
    nodes.extend(
        spec.workspace_alias
            .iter()
            .map(|alias| node(alias, Kind::Link(text(&spec.workspace)))),
    );
    for share in other_shares {
        nodes.push(bind_share(share)?);
    }
    nodes.extend(
        cgroups
            .iter()
            .map(|cgroup| bind(&cgroup.directory, &cgroup.shown_at, false, None)),
    );
    let defaults = [("HOME", HOME), ("LANG", "C.UTF-8"), ("PATH", PATH)]
        .map(|(name, value)| (name.to_owned(), value.to_owned()));
    Ok(Jail {
        hostname: id.clone(),
        inside: Some(USER),
        outside: Some(ids(local.host_user)),
        nodes,
        cgroups: cgroups
            .iter()
            .map(|cgroup| text(&cgroup.directory))
            .collect(),
        max_processes: spec.pids.unwrap_or(DEFAULT_PIDS),
        argv: spec.daemon_command(),
        env: defaults
            .into_iter()
            .chain(spec.env.clone())
            .collect::<BTreeMap<_, _>>(),
        forbid_setuid_files: spec.mount.is_some(),
        shared_memory: spec.shared_memory(),
    })
}

fn bind_share(share: &Share) -> Result<Node> {
    // Another sandbox may share a directory above it, and have put a link in its place.
    if fs::canonicalize(&share.source).ok().as_ref() != Some(&share.source) {
        return Err(Reason::Setup
            .because(format!(
                "{} has been moved or deleted",
                share.source.display()
            ))
            .hint("put it back"));
    }
    Ok(bind(&share.source, &share.path, false, None))
}

fn host_programs() -> Vec<Node> {
    let etc = Path::new("/etc");
    let families = fs::read_dir(etc)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name());
    let families = families.filter(|name| {
        ETC_FAMILIES
            .iter()
            .any(|family| name.as_encoded_bytes().starts_with(family.as_bytes()))
    });
    let paths = SYSTEM_DIRS
        .iter()
        .map(PathBuf::from)
        .chain(ETC.iter().map(|name| etc.join(name)))
        .chain(families.map(|name| etc.join(name)));
    let show = |path: PathBuf| match fs::canonicalize(&path).ok()? {
        real if real != path && real.starts_with("/usr") => {
            Some(node(path, Kind::Link(text(&real))))
        }
        real => Some(bind(real, path, false, None)),
    };
    paths.filter_map(show).collect()
}

fn bind(
    source: impl AsRef<Path>,
    path: impl AsRef<Path>,
    writable: bool,
    mapped: Option<Owner>,
) -> Node {
    node(
        path,
        Kind::Bind(Bind {
            source: text(source.as_ref()),
            writable,
            mapped_owner: mapped.map(ids),
        }),
    )
}

fn node(path: impl AsRef<Path>, kind: Kind) -> Node {
    Node {
        path: text(path.as_ref()),
        kind: Some(kind),
    }
}

fn ids(Owner { uid, gid }: Owner) -> Ids {
    Ids { uid, gid }
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
