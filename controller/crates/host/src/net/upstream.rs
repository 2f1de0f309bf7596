//! A company's HTTP proxy. It resolves names itself, so the addresses behind them are its to judge.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Url;
use sandboxctl_config::{HostPattern, NetworkSettings};
use sandboxd_proto::{Failure, Result};
use secrecy::{ExposeSecret, SecretString};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::secrets::Secrets;

const MAX_ANSWER: usize = 16 * 1024;

pub(super) struct Upstream {
    url: Url,
    exceptions: Vec<HostPattern>,
    secret: Option<String>,
    secrets: Arc<Secrets>,
}

impl Upstream {
    pub(super) fn new(settings: &NetworkSettings, secrets: Arc<Secrets>) -> Option<Self> {
        let secret = settings
            .upstream_proxy_auth
            .as_ref()
            .map(|name| name.secret.clone());
        Some(Self {
            url: settings.upstream_proxy.as_ref()?.0.clone(),
            exceptions: settings.no_proxy.clone(),
            secret,
            secrets,
        })
    }

    pub(super) fn serves(&self, host: &str, port: u16) -> bool {
        !self
            .exceptions
            .iter()
            .any(|pattern| pattern.matches(host, port))
    }

    /// With the user and the password in it, which is how HTTP clients take them. It is never shown.
    pub(super) fn url(&self) -> Result<Url> {
        let mut url = self.url.clone();
        if let Some(credential) = self.credential()? {
            let (user, password) = credential
                .expose_secret()
                .split_once(':')
                .unwrap_or((credential.expose_secret(), ""));
            let [user, password] = [user, password]
                .map(|part| utf8_percent_encode(part, NON_ALPHANUMERIC).to_string());
            // These fail only for an address without a host.
            let _ = url
                .set_username(&user)
                .and_then(|()| url.set_password(Some(&password)));
        }
        Ok(url)
    }

    pub(super) async fn tunnel(
        &self,
        mut stream: TcpStream,
        host: &str,
        port: u16,
    ) -> Result<TcpStream> {
        let basic = |credential: SecretString| {
            format!(
                "Proxy-Authorization: Basic {}\r\n",
                BASE64_STANDARD.encode(credential.expose_secret())
            )
        };
        let request = format!(
            "CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n{}\r\n",
            self.credential()?.map(basic).unwrap_or_default()
        );
        let (mut answer, lost) = (Vec::new(), |error| {
            Failure::io("talk to the upstream proxy", error)
        });
        stream.write_all(request.as_bytes()).await.map_err(lost)?;
        // A byte at a time, because what follows the answer is the server's.
        while !answer.ends_with(b"\r\n\r\n") && answer.len() < MAX_ANSWER {
            answer.push(stream.read_u8().await.map_err(lost)?);
        }
        match String::from_utf8_lossy(&answer)
            .split_whitespace()
            .nth(1)
            .and_then(|status| status.parse::<u16>().ok())
        {
            Some(200..300) => Ok(stream),
            status => {
                let failure = super::proxy_refusal(status.unwrap_or(0));
                Err(Failure {
                    message: format!("{host}:{port}: {}", failure.message),
                    ..failure
                })
            }
        }
    }

    fn credential(&self) -> Result<Option<SecretString>> {
        self.secret
            .as_ref()
            .map(|name| self.secrets.get(name))
            .transpose()
    }
}
