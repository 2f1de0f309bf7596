//! Both ends of the test that a network policy is enforced.

use std::{
    io::{self, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream},
    time::Duration,
};

use sandboxd_proto::{Failure, PROBE_PORT, Result};

/// A connection within a cluster that is not made by then has been dropped.
const PATIENCE: Duration = Duration::from_millis(500);

pub(super) fn listen() -> Result<()> {
    bind().map(|listener| listener.incoming().for_each(drop)).map_err(|error| Failure::io("listen", error))
}

/// Listens too, and says `y`. Then for each line with an address it says whether that can be reached: `y` or `n`.
pub(super) fn answer() -> Result<()> {
    let say = |is_so: bool| io::stdout().write_all(if is_so { b"y" } else { b"n" }).and_then(|()| io::stdout().flush());
    let answer = || {
        let _listener = bind()
            .map(Some)
            .or_else(|error| if error.kind() == io::ErrorKind::AddrInUse { Ok(None) } else { Err(error) })?;
        say(true)?;
        io::stdin().lines().try_for_each(|line| {
            let address: IpAddr = line?.parse().map_err(io::Error::other)?;
            say(TcpStream::connect_timeout(&(address, PROBE_PORT).into(), PATIENCE).is_ok())
        })
    };
    answer().map_err(|error| Failure::io("probe the network", error))
}

fn bind() -> io::Result<TcpListener> {
    let anywhere = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    TcpListener::bind(&anywhere.map(|address| (address, PROBE_PORT).into())[..] as &[std::net::SocketAddr])
}
