//! The environment variables that lead programs to the proxy, and to the certificates that they should trust.

use std::{
    collections::BTreeMap,
    fs::Permissions,
    io::{self, Write},
    os::unix::fs::PermissionsExt,
};

use sandboxd_proto::trust;

const BUNDLE_NAME: &str = ".sandboxd-certificates.pem";
const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
const BUNDLE_VARIABLES: [&str; 7] = [
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

pub(super) type Variables = BTreeMap<String, String>;

/// `direct` lists the hosts that programs should reach without the proxy.
pub(super) fn for_proxy(port: u16, direct: &[String]) -> Variables {
    let mut variables = Variables::new();
    for name in PROXY_VARIABLES {
        variables.insert(name.to_owned(), format!("http://127.0.0.1:{port}"));
    }
    for name in ["no_proxy", "NO_PROXY"] {
        variables.insert(name.to_owned(), direct.join(","));
    }
    // Node ignores the proxy variables without this one.
    variables.insert("NODE_USE_ENV_PROXY".into(), "1".into());
    variables
}

/// Writes the system's CA bundle plus `certificates` to `directory`, replacing whatever a command has put at that path.
pub(super) fn write_bundle(directory: &str, certificates: &str) -> io::Result<Variables> {
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o644))
        .tempfile_in(directory)?;
    file.write_all((trust::system_bundle() + certificates).as_bytes())?;
    let path = format!("{directory}/{BUNDLE_NAME}");
    file.persist(&path)?;
    Ok(BUNDLE_VARIABLES
        .map(|name| (name.to_owned(), path.clone()))
        .into())
}
