//! The sandbox's side of its network. The sandbox has no route out: every lookup and connection is announced to the
//! controller over the [`link`], and the controller refuses it or carries it through the [`service`].
//!
//! A program reaches the controller in one of two ways. It can use the proxy or a route, whose addresses are in its
//! [`variables`]. Or it can look a name up in [`dns`], which gives it a made-up address from [`names`]. Connections to such
//! an address are caught by the [`redirect`]. Where that cannot be set up, [`loopback`] listens on each allowed port.

mod dns;
mod link;
mod loopback;
mod names;
mod ports;
pub(crate) mod redirect;
mod service;
mod variables;

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use sandboxd_proto::daemon::{ListenResponse, TcpTarget};

pub(crate) use self::service::Tunnels;
use self::{link::Link, names::Names};
use crate::lock;

/// What the parts of this module share.
#[derive(Default)]
struct Network {
    link: Link,
    names: Mutex<Names>,
    loopback_listeners: Mutex<loopback::Listeners>,
    is_redirected: AtomicBool,
}

impl Network {
    fn is_redirected(&self) -> bool {
        self.is_redirected.load(Ordering::Relaxed)
    }

    /// The start of the made-up addresses. Without the redirect, only loopback addresses can be reached.
    fn first_address(&self) -> Ipv4Addr {
        if self.is_redirected() {
            Ipv4Addr::new(198, 18, 1, 1)
        } else {
            Ipv4Addr::new(127, 128, 1, 1)
        }
    }

    /// The name that a made-up address stands for.
    fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        lock(&self.names).name_of(self.first_address(), address)
    }

    /// Describes a connection to `address` for the controller.
    fn connection_to(&self, address: SocketAddrV4) -> ListenResponse {
        let name = self.name_of(*address.ip());
        let target = TcpTarget {
            host: name.unwrap_or_else(|| address.ip().to_string()),
            port: address.port().into(),
        };
        ListenResponse {
            target: Some(target),
            ..Default::default()
        }
    }
}
