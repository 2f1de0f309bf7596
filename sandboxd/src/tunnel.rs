//! The sandbox's side of its one way out: ports on loopback whose connections the controller takes over.

use std::{
    collections::BTreeMap,
    fs::Permissions,
    io::{self, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::PermissionsExt,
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

/// How many connections may be accepted and not yet taken. More wait in the kernel.
const MAX_WAITING: usize = 64;
const BUNDLE: &str = "/tmp/.sandboxd-certificates.pem";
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
    /// By route. They outlast a controller, so that the variables of running commands stay true.
    listeners: Mutex<BTreeMap<String, Arc<TcpListener>>>,
    waiting: Arc<Mutex<BTreeMap<u64, (TcpStream, tokio::sync::OwnedSemaphorePermit)>>>,
    room: Arc<Semaphore>,
}

impl Tunnels {
    pub(crate) fn new(context: Arc<DaemonContext>) -> Self {
        Self {
            context,
            listeners: Mutex::default(),
            waiting: Arc::default(),
            room: Arc::new(Semaphore::new(MAX_WAITING)),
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

    /// Tells the controller of each connection, for as long as it listens.
    fn announce(
        &self,
        listener: Arc<TcpListener>,
        route: String,
        events: mpsc::Sender<Result<ListenResponse, Status>>,
    ) {
        let (waiting, room) = (self.waiting.clone(), self.room.clone());
        tokio::spawn(async move {
            let mut announced = Vec::new();
            let accept = async {
                while let Ok(place) = room.clone().acquire_owned().await {
                    let Ok((stream, _)) = listener.accept().await else {
                        // Out of descriptors, for now.
                        tokio::time::sleep(Duration::from_millis(50)).await;
                        continue;
                    };
                    let connection = NEXT_CONNECTION.fetch_add(1, Ordering::Relaxed);
                    lock(&waiting).insert(connection, (stream, place));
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
        let (
            ListenRequest {
                proxy,
                direct,
                routes,
                certificates,
            },
            (events, stream),
        ) = (request.into_inner(), mpsc::channel(4));
        let _ = events.try_send(Ok(ListenResponse::default()));
        // Nobody would answer on a port that is no longer wanted, so connections to it must be refused.
        lock(&self.listeners).retain(|route, _| {
            if route.is_empty() {
                proxy
            } else {
                routes.contains(route)
            }
        });
        let (mut variables, cannot) = (BTreeMap::new(), |error| {
            Failure::io("listen on loopback", error)
        });
        for route in routes.into_iter().chain(proxy.then(String::new)) {
            let listener = self.listener(&route).await.map_err(cannot)?;
            let url = |host: &str| {
                listener
                    .local_addr()
                    .map(|address| format!("http://{host}:{}", address.port()))
                    .map_err(cannot)
            };
            if route.is_empty() {
                let url = url("127.0.0.1")?;
                variables.extend(PROXY_VARIABLES.map(|name| (name.to_owned(), url.clone())));
                variables.extend(
                    ["no_proxy", "NO_PROXY"].map(|name| (name.to_owned(), direct.join(","))),
                );
                // Node obeys those only if it is told to.
                variables.insert("NODE_USE_ENV_PROXY".into(), "1".into());
            } else {
                variables.insert(
                    route.clone(),
                    url(direct.first().map_or("127.0.0.1", String::as_str))?,
                );
            }
            self.announce(listener, route, events.clone());
        }
        // Where it cannot be written, commands must still run, and TLS says what it lacks.
        if !certificates.is_empty()
            && blocking::run(move || Ok(write_bundle(&certificates).is_ok())).await?
        {
            variables.extend(BUNDLE_VARIABLES.map(|name| (name.to_owned(), BUNDLE.to_owned())));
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
        let incoming = steps.map(|request| {
            if let Some(Step::Data(data)) = request.ok()?.step {
                Some(data)
            } else {
                None
            }
        });
        tokio::spawn(Pipe::of_server(sender, incoming).join(stream));
        Ok(Response::new(Box::pin(
            outgoing.map(|data| Ok(CarryResponse { data })),
        )))
    }
}

/// It replaces whatever a command has put there.
fn write_bundle(certificates: &str) -> io::Result<()> {
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o644))
        .tempfile_in("/tmp")?;
    file.write_all((trust::system_bundle() + certificates).as_bytes())?;
    Ok(file.persist(BUNDLE).map(drop)?)
}

/// A server that listens on `localhost` may have either address.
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
