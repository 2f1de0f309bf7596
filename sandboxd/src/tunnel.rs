//! The sandbox's side of egress: loopback ports whose connections are handed to the controller.

use std::{
    collections::BTreeMap,
    fs::Permissions,
    io::{self, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::PermissionsExt,
    path::Path,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{carry_request::Step, tunnel_service_server::TunnelService, *},
    pipe::{self, Pipe},
    trust,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, mpsc},
};
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status, Streaming};

use crate::{blocking, lock, setup::DaemonContext};

/// The maximum number of accepted connections that the controller has not taken yet. More wait in the kernel's backlog.
const MAX_WAITING: usize = 64;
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

static NEXT_CONNECTION: AtomicU64 = AtomicU64::new(1);

pub(crate) struct Tunnels {
    context: Arc<DaemonContext>,
    /// One listener for each route, and one under "" for the proxy. Listeners outlive a controller's connection, so
    /// that the variables of running commands stay valid.
    listeners: Mutex<BTreeMap<String, Arc<TcpListener>>>,
    waiting: Arc<Mutex<BTreeMap<u64, (TcpStream, tokio::sync::OwnedSemaphorePermit)>>>,
    slots: Arc<Semaphore>,
}

impl Tunnels {
    pub(crate) fn new(context: Arc<DaemonContext>) -> Self {
        Self {
            context,
            listeners: Mutex::default(),
            waiting: Arc::default(),
            slots: Arc::new(Semaphore::new(MAX_WAITING)),
        }
    }

    async fn listener(&self, route: &str) -> io::Result<Arc<TcpListener>> {
        if let Some(listener) = lock(&self.listeners).get(route) {
            return Ok(listener.clone());
        }
        let listener = Arc::new(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?);
        Ok(lock(&self.listeners)
            .entry(route.to_owned())
            .or_insert(listener)
            .clone())
    }

    /// Reports each new connection on `events`, until the controller closes that stream.
    fn announce(
        &self,
        listener: Arc<TcpListener>,
        route: String,
        events: mpsc::Sender<Result<ListenResponse, Status>>,
    ) {
        let waiting = self.waiting.clone();
        let slots = self.slots.clone();
        tokio::spawn(async move {
            let mut announced = Vec::new();
            let accept = async {
                while let Ok(permit) = slots.clone().acquire_owned().await {
                    let Ok((stream, _)) = listener.accept().await else {
                        // The process is temporarily out of file descriptors.
                        tokio::time::sleep(Duration::from_millis(50)).await;
                        continue;
                    };
                    let connection = NEXT_CONNECTION.fetch_add(1, Ordering::Relaxed);
                    lock(&waiting).insert(connection, (stream, permit));
                    announced.retain(|earlier| lock(&waiting).contains_key(earlier));
                    announced.push(connection);
                    let _ = events
                        .send(Ok(ListenResponse {
                            connection,
                            route: route.clone(),
                        }))
                        .await;
                }
            };
            tokio::select! { () = accept => {}, () = events.closed() => {} }
            lock(&waiting).retain(|connection, _| !announced.contains(connection));
        });
    }
}

#[tonic::async_trait]
impl TunnelService for Tunnels {
    type CarryStream = Pin<Box<dyn Stream<Item = Result<CarryResponse, Status>> + Send>>;
    type ListenStream = blocking::Stream<ListenResponse>;

    async fn listen(
        &self,
        request: Request<ListenRequest>,
    ) -> Result<Response<Self::ListenStream>, Status> {
        let ListenRequest {
            proxy,
            direct,
            mut routes,
            certificates,
        } = request.into_inner();
        let (events, stream) = mpsc::channel(4);
        let _ = events.try_send(Ok(ListenResponse::default()));
        // Nobody would answer on a port that is no longer wanted, so connections to it must be refused.
        lock(&self.listeners).retain(|route, _| {
            if route.is_empty() {
                proxy
            } else {
                routes.contains(route)
            }
        });
        if proxy {
            routes.push(String::new());
        }
        let mut variables = BTreeMap::new();
        let listen_error = |error| Failure::io("listen on loopback", error);
        for route in routes {
            let listener = self.listener(&route).await.map_err(listen_error)?;
            let port = listener.local_addr().map_err(listen_error)?.port();
            if route.is_empty() {
                for name in PROXY_VARIABLES {
                    variables.insert(name.to_owned(), format!("http://127.0.0.1:{port}"));
                }
                for name in ["no_proxy", "NO_PROXY"] {
                    variables.insert(name.to_owned(), direct.join(","));
                }
                // Node ignores the proxy variables without this one.
                variables.insert("NODE_USE_ENV_PROXY".into(), "1".into());
            } else {
                let host = direct.first().map_or("127.0.0.1", String::as_str);
                variables.insert(route.clone(), format!("http://{host}:{port}"));
            }
            self.announce(listener, route, events.clone());
        }
        // What a build's command leaves in /tmp becomes part of the image.
        let directory = if self.context.bare {
            "/dev/shm"
        } else {
            "/tmp"
        };
        // If the bundle cannot be written, commands must still run. Their TLS errors will show what is missing.
        if !certificates.is_empty()
            && blocking::run(move || Ok(write_bundle(directory.as_ref(), &certificates).is_ok()))
                .await?
        {
            let path = format!("{directory}/{BUNDLE_NAME}");
            variables.extend(BUNDLE_VARIABLES.map(|name| (name.to_owned(), path.clone())));
        }
        *lock(&self.context.network_env) = variables;
        Ok(Response::new(stream.into()))
    }

    async fn carry(
        &self,
        request: Request<Streaming<CarryRequest>>,
    ) -> Result<Response<Self::CarryStream>, Status> {
        let mut steps = request.into_inner();
        let stream = match steps.message().await?.and_then(|first| first.step) {
            Some(Step::Connection(connection)) => lock(&self.waiting)
                .remove(&connection)
                .map(|(stream, _)| stream),
            Some(Step::Port(port)) => Some(dial(port).await?),
            _ => None,
        };
        let stream = stream.ok_or_else(|| Reason::NotFound.because("no such connection waits"))?;

        let (sender, outgoing) = pipe::outgoing();
        let incoming = steps.map(|request| match request.ok()?.step {
            Some(Step::Data(data)) => Some(data),
            _ => None,
        });
        tokio::spawn(Pipe::for_server(sender, incoming).join(stream));
        Ok(Response::new(Box::pin(
            outgoing.map(|data| Ok(CarryResponse { data })),
        )))
    }
}

/// Writes the system's CA bundle plus `certificates`, replacing whatever a command has put at that path.
fn write_bundle(directory: &Path, certificates: &str) -> io::Result<()> {
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o644))
        .tempfile_in(directory)?;
    file.write_all((trust::system_bundle() + certificates).as_bytes())?;
    file.persist(directory.join(BUNDLE_NAME))?;
    Ok(())
}

/// Connects to a port on loopback. A server that listens on `localhost` may have bound IPv4 or IPv6.
async fn dial(port: u32) -> Result<TcpStream> {
    let port = u16::try_from(port)
        .map_err(|_| Reason::InvalidInput.because(format!("{port} is not a port")))?;
    let addresses = [
        SocketAddr::from((Ipv4Addr::LOCALHOST, port)),
        SocketAddr::from((Ipv6Addr::LOCALHOST, port)),
    ];
    TcpStream::connect(&addresses[..]).await.map_err(|_| {
        Reason::Unavailable.because(format!("nothing listens on port {port} in the sandbox"))
    })
}
