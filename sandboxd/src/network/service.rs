//! The calls with which the controller opens the sandbox's network, and carries its connections.

use std::{
    collections::BTreeMap,
    io,
    net::Ipv4Addr,
    pin::Pin,
    sync::{Arc, Mutex, Once},
};

use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{carry_request::Step, tunnel_service_server::TunnelService, *},
    network::MAX_PEER_PORTS,
    pipe::{self, Pipe},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
};
use tokio_stream::{Stream, StreamExt};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming};

use super::{
    Network,
    link::{Subscriber, Verdict},
    ports, redirect,
    variables::{self, Variables},
};
use crate::{blocking, lock, setup::DaemonContext};

/// The name that stands for the proxy among the routes.
const PROXY: &str = "";

pub(crate) struct Tunnels {
    context: Arc<DaemonContext>,
    network: Arc<Network>,
    /// The port of each route, and the task that accepts there. These outlive a controller's connection, so that the
    /// variables of running commands stay valid.
    routes: Mutex<BTreeMap<String, (u16, AbortOnDropHandle<()>)>>,
    start_dns: Once,
}

impl Tunnels {
    pub(crate) fn new(context: Arc<DaemonContext>, redirect: Option<redirect::Sockets>) -> Self {
        let network = Arc::new(Network::default());
        if let Some(sockets) = redirect {
            // This fails only if the descriptors are no sockets. The sandbox then works as if it had none.
            let _ = redirect::serve(&network, sockets);
        }
        Self {
            context,
            network,
            routes: Mutex::default(),
            start_dns: Once::new(),
        }
    }

    /// Listens for a route, unless it has a port already.
    fn port_of(&self, route: &str) -> io::Result<u16> {
        let mut routes = lock(&self.routes);
        if let Some((port, _)) = routes.get(route) {
            return Ok(*port);
        }
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let port = listener.local_addr()?.port();
        let event = ListenResponse {
            route: route.to_owned(),
            ..Default::default()
        };
        let network = self.network.clone();
        let task = tokio::spawn(network.announce_all(TcpListener::from_std(listener)?, event));
        routes.insert(route.to_owned(), (port, AbortOnDropHandle::new(task)));
        Ok(port)
    }

    /// Listens for exactly the proxy and the routes that `request` names, and returns their variables.
    fn open_routes(&self, request: &ListenRequest) -> io::Result<Variables> {
        // Nobody would answer on a port that is no longer wanted, so connections to it must be refused.
        lock(&self.routes).retain(|route, _| match route.as_str() {
            PROXY => request.proxy,
            _ => request.routes.contains(route),
        });
        let mut variables = Variables::new();
        let host = request.direct.first().map_or("127.0.0.1", String::as_str);
        for route in &request.routes {
            let port = self.port_of(route)?;
            variables.insert(route.clone(), format!("http://{host}:{port}"));
        }
        if request.proxy {
            variables.extend(variables::for_proxy(self.port_of(PROXY)?, &request.direct));
        }
        Ok(variables)
    }

    /// If the bundle cannot be written, commands must still run. Their TLS errors will show what is missing.
    async fn trust(&self, certificates: String) -> Result<Variables> {
        if certificates.is_empty() {
            return Ok(Variables::new());
        }
        // What a build's command leaves in /tmp becomes part of the image.
        let directory = if self.context.bare {
            "/dev/shm"
        } else {
            "/tmp"
        };
        blocking::run(move || {
            let write_to = |directory| variables::write_bundle(directory, &certificates);
            // The disk or the sandbox's quota may be full.
            Ok(write_to(directory)
                .or_else(|_| write_to("/dev/shm"))
                .unwrap_or_default())
        })
        .await
    }

    /// Where a socket cannot be bound, lookups fail and the proxy still works.
    fn serve_dns(&self) {
        if !self.network.is_redirected() {
            self.start_dns.call_once(|| {
                let _ = self.network.serve_dns_on_loopback();
                let _ = redirect::wait_for_helper(&self.network);
            });
        }
    }

    async fn take_connection(&self, id: u64) -> Result<TcpStream> {
        let (sender, receiver) = oneshot::channel();
        self.network.link.decide(id, Verdict::Carry(sender));
        receiver.await.map_err(|_| not_waiting())
    }
}

fn not_waiting() -> Failure {
    Reason::NotFound.because("no such request waits")
}

#[tonic::async_trait]
impl TunnelService for Tunnels {
    type CarryStream = Pin<Box<dyn Stream<Item = Result<CarryResponse, Status>> + Send>>;
    type ListenStream = blocking::Stream<ListenResponse>;

    async fn listen(
        &self,
        request: Request<ListenRequest>,
    ) -> Result<Response<Self::ListenStream>, Status> {
        let request = request.into_inner();
        let mut variables = self
            .open_routes(&request)
            .map_err(|error| Failure::io("listen on loopback", error))?;
        variables.extend(self.trust(request.certificates).await?);
        *lock(&self.context.network_env) = variables;
        if request.dns {
            self.serve_dns();
        }

        let (events, stream) = mpsc::channel(4);
        let _ = events.try_send(Ok(ListenResponse {
            redirected: self.network.is_redirected(),
            ..Default::default()
        }));
        self.network.link.subscribe(Subscriber {
            events,
            has_network: request.proxy || !request.routes.is_empty(),
        });
        Ok(Response::new(stream.into()))
    }

    async fn answer(
        &self,
        request: Request<AnswerRequest>,
    ) -> Result<Response<AnswerResponse>, Status> {
        let AnswerRequest {
            id,
            resolved,
            ports,
        } = request.into_inner();
        let verdict = if resolved {
            Verdict::Resolved(ports.into_iter().flat_map(u16::try_from).collect())
        } else {
            Verdict::Refused
        };
        if !self.network.link.decide(id, verdict) {
            return Err(not_waiting().into());
        }
        Ok(Response::new(AnswerResponse {}))
    }

    async fn carry(
        &self,
        request: Request<Streaming<CarryRequest>>,
    ) -> Result<Response<Self::CarryStream>, Status> {
        let mut steps = request.into_inner();
        let stream = match steps.message().await?.and_then(|first| first.step) {
            Some(Step::Connection(id)) => self.take_connection(id).await?,
            Some(Step::Port(port)) => ports::dial_loopback(port).await?,
            Some(Step::PeerPort(port)) => {
                ports::dial_as_peer(port, self.network.is_redirected()).await?
            }
            _ => return Err(not_waiting().into()),
        };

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

    async fn list_ports(
        &self,
        _: Request<ListPortsRequest>,
    ) -> Result<Response<ListPortsResponse>, Status> {
        let ports = blocking::run(|| Ok(ports::open_to_peers())).await?;
        Ok(Response::new(ListPortsResponse {
            ports: ports.into_iter().take(MAX_PEER_PORTS).collect(),
        }))
    }
}
