//! The certificate authorities that a Linux system trusts.

const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Returns the system's CA bundle as PEM. It ends in a line break, so that more certificates can be appended.
pub fn system_bundle() -> String {
    BUNDLES
        .into_iter()
        .filter(|path| std::path::Path::new(path).is_file())
        .find_map(|path| std::fs::read_to_string(path).ok())
        .unwrap_or_default()
        + "\n"
}
