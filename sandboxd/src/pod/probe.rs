//! Both ends of the test that a network policy is enforced.

use std::{
    fs,
    io::{self, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    path::Path,
    thread,
    time::Duration,
};

use sandboxd_proto::{Failure, PROBE_PORT, Result};

/// Within a cluster, a connection that takes longer than this has been dropped.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) fn listen() -> Result<()> {
    let listener = bind().map_err(|error| Failure::io("listen", error))?;
    accept_and_close(&listener)
}

/// Listens, and returns once [`answer`] has put a file in `directory`.
pub(super) fn gate(directory: &Path) -> Result<()> {
    // Without a thread that accepts, the backlog would fill, and that would look like an enforced policy.
    let listener = bind().map_err(|error| Failure::io("listen", error))?;
    thread::spawn(move || accept_and_close(&listener));
    while fs::remove_file(directory.join("open")).is_err() {
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

/// Prints `y`, then answers each address on stdin with `y` or `n` for whether it is reachable. The line `open` ends a
/// [`gate`].
pub(super) fn answer(directory: &Path) -> Result<()> {
    let reply = |yes: bool| {
        io::stdout()
            .write_all(if yes { b"y" } else { b"n" })
            .and_then(|()| io::stdout().flush())
    };
    let answer = || -> io::Result<()> {
        reply(true)?;
        for line in io::stdin().lines() {
            let line = line?;
            if line == "open" {
                // Reply first, because this process ends when the gate's does.
                reply(true)?;
                fs::write(directory.join("open"), "")?;
                continue;
            }
            let address: IpAddr = line.parse().map_err(io::Error::other)?;
            reply(
                TcpStream::connect_timeout(&(address, PROBE_PORT).into(), CONNECT_TIMEOUT).is_ok(),
            )?;
        }
        Ok(())
    };
    answer().map_err(|error| Failure::io("probe the network", error))
}

fn bind() -> io::Result<TcpListener> {
    let addresses = [
        SocketAddr::from((Ipv6Addr::UNSPECIFIED, PROBE_PORT)),
        SocketAddr::from((Ipv4Addr::UNSPECIFIED, PROBE_PORT)),
    ];
    TcpListener::bind(&addresses[..])
}

fn accept_and_close(listener: &TcpListener) -> ! {
    loop {
        let _ = listener.accept();
    }
}
