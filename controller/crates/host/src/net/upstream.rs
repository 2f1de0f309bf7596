//! An upstream HTTP proxy, such as a company's. The proxy resolves names itself, so the guard cannot check their
//! addresses and the proxy must.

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

const MAX_RESPONSE_HEAD_BYTES: usize = 16 * 1024;

pub(super) struct UpstreamProxy {
    url: Url,
    no_proxy: Vec<HostPattern>,
    /// The name of the secret that holds `USER:PASSWORD`.
    secret_name: Option<String>,
    secrets: Arc<Secrets>,
}

impl UpstreamProxy {
    /// Returns `None` if the settings name no proxy.
    pub(super) fn new(settings: &NetworkSettings, secrets: Arc<Secrets>) -> Option<Self> {
        let url = settings.upstream_proxy.as_ref()?.0.clone();
        let auth = settings.upstream_proxy_auth.as_ref();
        Some(Self {
            url,
            no_proxy: settings.no_proxy.clone(),
            secret_name: auth.map(|auth| auth.secret.clone()),
            secrets,
        })
    }

    pub(super) fn applies_to(&self, host: &str, port: u16) -> bool {
        !self
            .no_proxy
            .iter()
            .any(|pattern| pattern.matches(host, port))
    }

    /// The proxy's URL with the user and the password in it, which is how HTTP clients take them. Never show it.
    pub(super) fn url_with_credentials(&self) -> Result<Url> {
        let mut url = self.url.clone();
        let Some(credential) = self.credential()? else {
            return Ok(url);
        };
        let credential = credential.expose_secret();
        let (user, password) = credential.split_once(':').unwrap_or((credential, ""));
        let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        // These fail only for a URL without a host.
        let _ = url.set_username(&encode(user));
        let _ = url.set_password(Some(&encode(password)));
        Ok(url)
    }

    /// Turns `stream`, a connection to the proxy, into a tunnel to `host`.
    pub(super) async fn tunnel(
        &self,
        mut stream: TcpStream,
        host: &str,
        port: u16,
    ) -> Result<TcpStream> {
        let mut request = format!("CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n");
        if let Some(credential) = self.credential()? {
            let encoded = BASE64_STANDARD.encode(credential.expose_secret());
            request.push_str(&format!("Proxy-Authorization: Basic {encoded}\r\n"));
        }
        request.push_str("\r\n");

        let status = send_connect(&mut stream, &request)
            .await
            .map_err(|error| Failure::io("talk to the upstream proxy", error))?;
        if let Some(200..300) = status {
            return Ok(stream);
        }
        let mut failure = super::proxy_refusal(status.unwrap_or(0));
        failure.message = format!("{host}:{port}: {}", failure.message);
        Err(failure)
    }

    fn credential(&self) -> Result<Option<SecretString>> {
        match &self.secret_name {
            Some(name) => Ok(Some(self.secrets.get(name)?)),
            None => Ok(None),
        }
    }
}

/// Sends a `CONNECT` request and reads the head of the response. Returns its status code, if it has one.
async fn send_connect(stream: &mut TcpStream, request: &str) -> std::io::Result<Option<u16>> {
    stream.write_all(request.as_bytes()).await?;
    let mut head = Vec::new();
    // One byte at a time, because whatever follows the head belongs to the tunnel.
    while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_RESPONSE_HEAD_BYTES {
        head.push(stream.read_u8().await?);
    }
    let head = String::from_utf8_lossy(&head);
    let status = head.split_whitespace().nth(1);
    Ok(status.and_then(|status| status.parse().ok()))
}
