//! Reaches a controller over TCP.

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

const ANSWER: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Remote {
    pub url: String,
    pub token_file: Option<PathBuf>,
    /// In place of the system's authorities.
    pub ca_file: Option<PathBuf>,
}

impl Remote {
    pub(super) async fn connect(&self) -> Result<Client> {
        let is_plain = |url: &Url| {
            ["http", "https"].contains(&url.scheme())
                && url.username().is_empty()
                && url.path() == "/"
        };
        let url = Url::parse(&self.url).ok().filter(is_plain).ok_or_else(|| {
            Reason::Setup
                .because("--url is not a controller's address")
                .hint("give https://HOST:PORT, or http://127.0.0.1:PORT")
        })?;
        let token = read_token(self.token_file.as_ref().ok_or_else(|| {
            Reason::Setup
                .because("--url needs a token")
                .hint("put one from `sandboxctl token create` in a file, and give --token-file")
        })?)?;
        let greet = async { Client::greet(self.dial(&url).await?.with_token(&token)?).await };
        let silent = || Reason::Unavailable.because(format!("{} does not answer", self.url));
        tokio::time::timeout(ANSWER, greet).await.unwrap_or_else(|_| Err(silent())).map_err(|failure| {
            match failure.reason {
                Reason::Unavailable => failure
                    .hint("check that `sandboxctl serve --listen` runs there, and whether it takes http or https"),
                _ => failure,
            }
        })
    }

    async fn dial(&self, url: &Url) -> Result<Channel> {
        let cannot = |error| {
            Reason::Unavailable
                .because(Failure::io(format_args!("reach {}", self.url), error).message)
        };
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let found =
            tokio::net::lookup_host((host, url.port_or_known_default().unwrap_or(443))).await;
        let addresses = Vec::from_iter(found.map_err(cannot)?);
        if url.scheme() == "http" && !addresses.iter().all(|address| address.ip().is_loopback()) {
            return Err(Reason::Setup
                .because(format!(
                    "{host} is not on loopback, so the token would travel in the clear"
                ))
                .hint("use https"));
        }
        let stream = TcpStream::connect(&addresses[..]).await.map_err(cannot)?;
        stream.set_nodelay(true).map_err(cannot)?;
        if url.scheme() == "http" {
            return Channel::open(stream).await;
        }
        let name = ServerName::try_from(host.to_owned())
            .map_err(|error| Reason::Setup.because(format!("{host}: {error}")))?;
        let secured = self.connector()?.connect(name, stream).await.map_err(|error| {
            Reason::Setup
                .because(format!("no TLS connection to {} can be made: {error}", self.url))
                .hint("check the name and that it serves TLS, and give a private authority with --ca-file")
        })?;
        Channel::open(secured).await
    }

    fn connector(&self) -> Result<TlsConnector> {
        let own = self.ca_file.as_ref().map(|file| {
            fs::read(file)
                .map_err(|error| Failure::io(format_args!("read {}", file.display()), error))
        });
        let bundle = own.transpose()?.map_or_else(trust::system_bundle, |bytes| {
            encoding_rs::UTF_8.decode(&bytes).0.into_owned()
        });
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
