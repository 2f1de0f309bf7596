//! Loads the operator's own certificate authorities, from `network.ca_file`.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use reqwest::Certificate;
use sandboxd_proto::{Failure, Reason, Result, trust};
use tempfile::NamedTempFile;

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

pub(super) struct CustomCertificates {
    /// The operator's certificates.
    pub pem: String,
    /// A file with the system's certificates and the operator's, for git.
    pub bundle: NamedTempFile,
}

impl CustomCertificates {
    /// Reads `ca_file`, and writes the bundle into the directory `scratch`.
    pub(super) fn load(ca_file: &Path, scratch: &Path) -> Result<Self> {
        let pem = read_certificates(ca_file)?;
        let bundle = write_bundle(&pem, scratch)
            .map_err(|error| Failure::io("store the certificates", error))?;
        Ok(Self { pem, bundle })
    }
}

/// Returns only the certificate blocks of a PEM file. The file may also hold a private key, and the result is sent into
/// sandboxes.
fn read_certificates(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|error| {
        let failure = Failure::io(format_args!("read {}", path.display()), error);
        Reason::Setup.because(failure.message)
    })?;
    // `decode` honours a byte order mark, so a file in UTF-16 works too.
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.replace('\r', "");

    let mut pem = String::new();
    for after_begin in text.split(BEGIN).skip(1) {
        if let Some((body, _)) = after_begin.split_once(END) {
            pem.push_str(&format!("{BEGIN}{body}{END}\n"));
        }
    }
    match Certificate::from_pem_bundle(pem.as_bytes()) {
        Ok(certificates) if !certificates.is_empty() => Ok(pem),
        _ => Err(Reason::Setup
            .because(format!("{} holds no certificate in PEM", path.display()))
            .hint("convert it, as with `openssl x509 -inform der`")),
    }
}

fn write_bundle(pem: &str, scratch: &Path) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(scratch)?;
    let bundle = trust::system_bundle() + pem;
    file.write_all(bundle.as_bytes())?;
    Ok(file)
}
