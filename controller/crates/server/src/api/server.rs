//! Takes connections on the private socket, and perhaps on a TCP port, until the controller ends.

use std::{
    env, fs, io,
    net::SocketAddr,
    os::{linux::net::SocketAddrExt, unix::net::UnixDatagram},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use sandboxctl_core::controller::Controller;
use sandboxctl_host::{principal::Principal, store::RETENTION};
use sandboxd_proto::{Failure, Reason, Result, strangers::UnauthenticatedConnections};
use tokio::{
    net::{TcpListener, TcpStream, UnixStream},
    signal::unix::{SignalKind, signal},
    time::{self, Instant},
};
use tokio_rustls::TlsAcceptor;

use super::{
    Api,
    connection::{Door, Site},
};

/// How long a controller that started by itself stays with no sandbox and no client.
const IDLE: Duration = Duration::from_secs(60);
const PRUNE_EVERY: Duration = Duration::from_secs(3600);

/// Where to serve TCP.
pub struct Port {
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
}

impl Port {
    /// `files` are a certificate chain and its key.
    pub async fn new(address: &str, files: Option<(PathBuf, PathBuf)>) -> Result<Self> {
        let found = tokio::net::lookup_host(address)
            .await
            .ok()
            .and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        let address = found.ok_or_else(|| {
            Reason::Setup
                .because(format!("{address:?} is not an address to listen on"))
                .hint("give one such as 127.0.0.1:7443")
        })?;
        if files.is_none() && !address.ip().is_loopback() {
            return Err(Reason::Setup
                .because(format!(
                    "{address} is not on loopback, so tokens would cross the network in the clear"
                ))
                .hint("add --tls-cert and --tls-key, or listen on 127.0.0.1"));
        }
        Ok(Self {
            address,
            tls: files
                .map(|(chain, key)| acceptor(&chain, &key))
                .transpose()?,
        })
    }

    async fn bind(self) -> Result<(String, TcpListener, Option<TlsAcceptor>)> {
        let cannot = |error| {
            Reason::Setup
                .because(Failure::io(format_args!("listen on {}", self.address), error).message)
        };
        let listener = TcpListener::bind(self.address).await.map_err(cannot)?;
        let url = format!(
            "{}://{}",
            if self.tls.is_some() { "https" } else { "http" },
            listener.local_addr().map_err(cannot)?
        );
        Ok((url, listener, self.tls))
    }
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let read = |path: &Path| {
        let bytes = fs::read(path).map_err(|error| {
            Reason::Setup
                .because(Failure::io(format_args!("read {}", path.display()), error).message)
        })?;
        Ok::<_, Failure>(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
    };
    let lacks = |path: &Path, what| {
        Reason::Setup
            .because(format!("{} holds no {what}", path.display()))
            .hint("give it in PEM, with no password")
    };
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(read(chain)?.as_bytes())
        .flatten()
        .collect();
    let certificates = Some(certificates)
        .filter(|all| !all.is_empty())
        .ok_or_else(|| lacks(chain, "certificate"))?;
    let secret = PrivateKeyDer::from_pem_slice(read(key)?.as_bytes())
        .map_err(|_| lacks(key, "private key"))?;
    #[allow(deprecated, reason = "there is only one provider")]
    let mut config = ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(certificates, secret)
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

/// Serves until the controller is stopped or signalled, or with `leave_when_idle` until it has had nothing to do.
pub async fn serve(
    controller: Arc<Controller>,
    port: Option<Port>,
    leave_when_idle: bool,
) -> Result<()> {
    let socket = controller.home.socket();
    let cannot = |error| Failure::io(format_args!("listen on {}", socket.0.display()), error);
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate()).map_err(cannot)?,
        signal(SignalKind::interrupt()).map_err(cannot)?,
    );
    let mut signalled =
        async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let public = match port {
        Some(port) => Some(port.bind().await?),
        None => None,
    };
    let url = public.as_ref().map(|(url, ..)| url.clone());
    let (site, listener) = (
        Site::new(Api {
            controller: controller.clone(),
            url: url.clone(),
        })?,
        socket.listen().map_err(cannot)?,
    );
    tracing::info!(url, "listening on {}", socket.0.display());
    let _ = tell_systemd("READY=1");
    let (mut strangers, mut busy) = (UnauthenticatedConnections::default(), Instant::now());
    let (mut check, mut prune) = (
        time::interval(Duration::from_secs(5)),
        time::interval(PRUNE_EVERY),
    );
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted.map(|(stream, _)| if is_operator(&stream) {
                busy = Instant::now();
                tokio::spawn(site.clone().serve(stream, Door::Own(Principal::owner())));
            }),
            Some((accepted, tls)) = async { let (_, tcp, tls) = public.as_ref()?; Some((tcp.accept().await, tls.clone())) } => {
                accepted.map(|(stream, _)| strangers.admit(|standing| serve_public(site.clone(), stream, tls, Door::Public(standing))))
            }
            _ = check.tick() => {
                if !site.connections.is_empty() || !controller.sandboxes.is_empty() {
                    busy = Instant::now();
                }
                if !socket.0.exists() || (leave_when_idle && busy.elapsed() >= IDLE) {
                    break;
                }
                continue;
            }
            _ = prune.tick() => {
                let controller = controller.clone();
                tokio::spawn(async move { controller.forget(&Principal::controller(), RETENTION).await.map_err(|failure| tracing::error!("{failure}")) });
                continue;
            }
            () = controller.stopping.cancelled() => break,
            () = signalled() => break,
        };
        if accepted.is_err() {
            // Out of descriptors, for now.
            time::sleep(Duration::from_millis(50)).await;
        }
    }
    let _ = (fs::remove_file(&socket.0), tell_systemd("STOPPING=1"));
    drop((listener, public));
    controller.stopping.cancel();
    tracing::info!("stopping");
    let hurry = async {
        signalled().await;
        controller.hurried.cancel();
        std::future::pending().await
    };
    tokio::select! { () = controller.close() => {}, never = hurry => never }
    site.closing.cancel();
    site.connections.close();
    site.connections.wait().await;
    Ok(())
}

async fn serve_public(site: Arc<Site>, stream: TcpStream, tls: Option<TlsAcceptor>, door: Door) {
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else {
        return site.serve(stream, door).await;
    };
    if let Ok(stream) = tls.accept(stream).await {
        site.serve(stream, door).await;
    }
}

fn is_operator(stream: &UnixStream) -> bool {
    stream
        .peer_cred()
        .is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw() || peer.uid() == 0)
}

fn tell_systemd(state: &str) -> io::Result<()> {
    use std::os::unix::net::SocketAddr;
    let Ok(name) = env::var("NOTIFY_SOCKET") else {
        return Ok(());
    };
    let address = name.strip_prefix('@').map_or_else(
        || SocketAddr::from_pathname(&name),
        SocketAddr::from_abstract_name,
    )?;
    UnixDatagram::unbound()?
        .send_to_addr(state.as_bytes(), &address)
        .map(drop)
}
