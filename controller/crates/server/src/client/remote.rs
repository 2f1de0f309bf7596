//! Connects to a remote controller over TCP.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use sandboxd_proto::{Failure, Reason, Result, address::read_token, transport::Channel, trust};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::Url;

use super::Client;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Remote {
    pub url: String,
    pub token_file: Option<PathBuf>,
    /// CA certificates to trust instead of the system's.
    pub ca_file: Option<PathBuf>,
}

impl Remote {
    pub(super) async fn connect(&self) -> Result<Client> {
        let url = self.parse_url()?;
        let Some(token_file) = &self.token_file else {
            return Err(Reason::Setup
                .because("--url needs a token")
                .hint("save the output of `sandboxctl token create` to a file, and pass that file with --token-file"));
        };
        let token = read_token(token_file)?;
        let handshake = async {
            let channel = self.open_channel(&url).await?.with_token(&token)?;
            Client::handshake(channel).await
        };
        let failure = match tokio::time::timeout(CONNECT_TIMEOUT, handshake).await {
            Ok(Ok(client)) => return Ok(client),
            Ok(Err(failure)) => failure,
            Err(_) => Reason::Unavailable.because(format!("{} is not responding", self.url)),
        };
        if failure.reason != Reason::Unavailable {
            return Err(failure);
        }
        Err(failure.hint("check that `sandboxctl serve --listen` is running there, and whether it uses http or https"))
    }

    fn parse_url(&self) -> Result<Url> {
        if let Ok(url) = Url::parse(&self.url)
            && matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.path() == "/"
        {
            return Ok(url);
        }
        Err(Reason::Setup
            .because("--url is not a valid controller URL")
            .hint("use https://HOST:PORT, or http://127.0.0.1:PORT"))
    }

    async fn open_channel(&self, url: &Url) -> Result<Channel> {
        let unreachable = |error| {
            Reason::Unavailable
                .because(Failure::io(format_args!("reach {}", self.url), error).message)
        };
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let port = url.port_or_known_default().unwrap_or(443);
        let resolved = tokio::net::lookup_host((host, port)).await;
        let addresses = Vec::from_iter(resolved.map_err(unreachable)?);
        let is_plaintext = url.scheme() == "http";
        if is_plaintext && !addresses.iter().all(|address| address.ip().is_loopback()) {
            return Err(Reason::Setup
                .because(format!(
                    "{host} is not on loopback, so http would send the token unencrypted"
                ))
                .hint("use https"));
        }
        let stream = TcpStream::connect(&addresses[..])
            .await
            .map_err(unreachable)?;
        stream.set_nodelay(true).map_err(unreachable)?;
        if is_plaintext {
            return Channel::open(stream).await;
        }
        let name = ServerName::try_from(host.to_owned())
            .map_err(|error| Reason::Setup.because(format!("{host}: {error}")))?;
        let handshake = self.tls_connector()?.connect(name, stream).await;
        let tls_stream = handshake.map_err(|error| {
            Reason::Setup
                .because(format!("the TLS handshake with {} failed: {error}", self.url))
                .hint("check the host name and that the controller serves TLS; for a private CA, pass --ca-file")
        })?;
        Channel::open(tls_stream).await
    }

    /// Returns the trusted CA certificates, in PEM format.
    fn ca_bundle(&self) -> Result<String> {
        let Some(file) = &self.ca_file else {
            return Ok(trust::system_bundle());
        };
        let bytes = fs::read(file)
            .map_err(|error| Failure::io(format_args!("read {}", file.display()), error))?;
        let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
        Ok(text.into_owned())
    }

    fn tls_connector(&self) -> Result<TlsConnector> {
        let bundle = self.ca_bundle()?;
        let mut roots = RootCertStore::empty();
        roots
            .add_parsable_certificates(CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten());
        #[allow(deprecated, reason = "there is only one provider")]
        let mut config = ClientConfig::builder()
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Arc::new(config).into())
    }
}
