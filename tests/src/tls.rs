//! A certificate authority of a test's own, and HTTPS servers that it vouches for.

use std::{io::Write, net::SocketAddr, path::PathBuf, sync::Arc};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::{
    RootCertStore, ServerConfig, ServerConnection, StreamOwned, pki_types::PrivatePkcs8KeyDer,
    server::WebPkiClientVerifier,
};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsAcceptor;

use crate::{
    Rig,
    loopback::{self, Request, Response},
};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Default for Authority {
    fn default() -> Self {
        let mut params = CertificateParams::default();
        params
            .distinguished_name
            .push(DnType::CommonName, "Authority of a test");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }
}

impl Authority {
    /// Writes the authority's certificate and key to one file, as an editor on Windows would.
    pub fn file(&self, rig: &Rig) -> PathBuf {
        let text = format!("\u{feff}{}{}", self.0.key().serialize_pem(), self.0.pem())
            .replace('\n', "\r\n");
        rig.directory(&[("ca.pem", text)]).join("ca.pem")
    }

    /// Returns a directory with `chain.pem` and `key.pem` for a server on 127.0.0.1, saved as on Windows.
    pub fn issue(&self, rig: &Rig) -> PathBuf {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
        let files = [
            ("chain.pem", params.signed_by(&key, &self.0).unwrap().pem()),
            ("key.pem", key.serialize_pem()),
        ];
        rig.directory(
            &files.map(|(name, text)| (name, format!("\u{feff}{text}").replace('\n', "\r\n"))),
        )
    }

    /// Proxies the real engine over TLS, for clients of this authority only. Returns the address, and a directory with a
    /// client's `ca.pem`, `cert.pem` and `key.pem`.
    pub fn engine_proxy(&self, rig: &Rig) -> (SocketAddr, PathBuf) {
        // One certificate serves both ends.
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
        let certificate = params.signed_by(&key, &self.0).unwrap();
        let directory = rig.directory(&[
            ("ca.pem", self.0.pem()),
            ("cert.pem", certificate.pem()),
            ("key.pem", key.serialize_pem()),
        ]);
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        #[allow(deprecated, reason = "it is the provider that the controller has")]
        let verifier = WebPkiClientVerifier::builder(roots.into()).build().unwrap();
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        #[allow(deprecated, reason = "it is the provider that the controller has")]
        let config = ServerConfig::builder()
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![certificate.der().clone()], key)
            .unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let address = loopback::listen(move |client| {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let runtime = runtime.enable_io().build().unwrap();
            let _ = runtime.block_on(async {
                client.set_nonblocking(true)?;
                let mut client = acceptor.accept(TcpStream::from_std(client)?).await?;
                let mut engine = UnixStream::connect(loopback::engine_socket()).await?;
                tokio::io::copy_bidirectional(&mut client, &mut engine).await
            });
        });
        (address, directory)
    }

    /// Like [`loopback::http`], for the names below example.com.
    pub fn https(
        &self,
        answer: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> SocketAddr {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new(["*.example.com".into()]).unwrap();
        params.use_authority_key_identifier_extension = true;
        let chain = vec![params.signed_by(&key, &self.0).unwrap().der().clone()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        #[allow(deprecated, reason = "it is the provider that the controller has")]
        let config = Arc::new(
            ServerConfig::builder()
                .with_no_client_auth()
                .with_single_cert(chain, key)
                .unwrap(),
        );
        loopback::listen(move |stream| {
            let mut stream =
                StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
            loopback::exchange(&mut stream, &answer);
            stream.conn.send_close_notify();
            let _ = stream.flush();
        })
    }
}
