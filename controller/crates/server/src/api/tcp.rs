//! The TCP port and its TLS.

use std::{
    fmt, fs, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use sandboxd_proto::{Failure, Reason, Result};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// Where to serve TCP.
pub struct Port {
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
}

pub(super) struct BoundPort {
    pub url: String,
    pub listener: TcpListener,
    pub tls: Option<TlsAcceptor>,
}

impl Port {
    /// `tls_files` are a certificate chain and its key. Without them, the address must be on loopback.
    pub async fn new(address: &str, tls_files: Option<(PathBuf, PathBuf)>) -> Result<Self> {
        let address = resolve(address).await.ok_or_else(|| {
            Reason::Setup
                .because(format!("{address:?} is not an address to listen on"))
                .hint("give one such as 127.0.0.1:7443")
        })?;
        let tls = match tls_files {
            Some((chain, key)) => Some(tls_acceptor(&chain, &key)?),
            None if address.ip().is_loopback() => None,
            None => {
                return Err(Reason::Setup
                    .because(format!("{address} is not on loopback, so tokens would cross the network in the clear"))
                    .hint("add --tls-cert and --tls-key, or listen on 127.0.0.1"));
            }
        };
        Ok(Self { address, tls })
    }

    pub(super) async fn bind(self) -> Result<BoundPort> {
        let listen_failure =
            |error| setup_failure(format_args!("listen on {}", self.address), error);
        let listener = TcpListener::bind(self.address)
            .await
            .map_err(listen_failure)?;
        let address = listener.local_addr().map_err(listen_failure)?;
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        Ok(BoundPort {
            url: format!("{scheme}://{address}"),
            listener,
            tls: self.tls,
        })
    }
}

/// Prefers an IPv4 address.
async fn resolve(address: &str) -> Option<SocketAddr> {
    let addresses = tokio::net::lookup_host(address).await.ok()?;
    addresses.min_by_key(SocketAddr::is_ipv6)
}

fn tls_acceptor(chain_path: &Path, key_path: &Path) -> Result<TlsAcceptor> {
    let chain = read_pem(chain_path)?;
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(chain.as_bytes())
        .flatten()
        .collect();
    if certificates.is_empty() {
        return Err(missing_from_pem(chain_path, "certificate"));
    }
    let key = PrivateKeyDer::from_pem_slice(read_pem(key_path)?.as_bytes())
        .map_err(|_| missing_from_pem(key_path, "private key"))?;
    #[allow(deprecated, reason = "there is only one provider")]
    let mut config = ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(certificates, key)
        .map_err(|error| {
            Reason::Setup
                .because(format!(
                    "the certificate and the key cannot be used: {error}"
                ))
                .hint("check that they belong together")
        })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// Reads a file as text, in the encoding of its byte order mark if it has one.
fn read_pem(path: &Path) -> Result<String> {
    let bytes = fs::read(path)
        .map_err(|error| setup_failure(format_args!("read {}", path.display()), error))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.into_owned())
}

fn missing_from_pem(path: &Path, what: &str) -> Failure {
    Reason::Setup
        .because(format!("{} holds no {what}", path.display()))
        .hint("give it in PEM, with no password")
}

fn setup_failure(action: fmt::Arguments<'_>, error: io::Error) -> Failure {
    Reason::Setup.because(Failure::io(action, error).message)
}
