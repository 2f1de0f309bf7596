//! Both ends of the test that a network policy is enforced.

use std::{
    fs,
    io::{self, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream},
    path::Path,
    thread,
    time::Duration,
};

use sandboxd_proto::{Failure, PROBE_PORT, Result};

/// A connection within a cluster that is not made by then has been dropped.
const PATIENCE: Duration = Duration::from_millis(500);

pub(super) fn listen() -> Result<()> {
    bind()
        .map(|listener| listener.incoming().for_each(drop))
        .map_err(|error| Failure::io("listen", error))
}

/// Listens, and returns once [`answer`] has put a file in `folder`.
pub(super) fn gate(folder: &Path) -> Result<()> {
    // On a thread of its own, or its queue would fill and look like a fence.
    let listener = bind().map_err(|error| Failure::io("listen", error))?;
    thread::spawn(move || listener.incoming().for_each(drop));
    while fs::remove_file(folder.join("open")).is_err() {
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

/// Says `y`. Then for each line with an address it says whether that can be reached: `y` or `n`. The line `open` ends a [`gate`].
pub(super) fn answer(folder: &Path) -> Result<()> {
    let say = |is_so: bool| {
        io::stdout()
            .write_all(if is_so { b"y" } else { b"n" })
            .and_then(|()| io::stdout().flush())
    };
    let answer = || {
        say(true)?;
        io::stdin().lines().try_for_each(|line| {
            let line = line?;
            if line == "open" {
                // This process ends with the gate's.
                return say(true).and_then(|()| fs::write(folder.join("open"), ""));
            }
            let address: IpAddr = line.parse().map_err(io::Error::other)?;
            say(TcpStream::connect_timeout(&(address, PROBE_PORT).into(), PATIENCE).is_ok())
        })
    };
    answer().map_err(|error| Failure::io("probe the network", error))
}

fn bind() -> io::Result<TcpListener> {
    let anywhere = [
        IpAddr::from(Ipv6Addr::UNSPECIFIED),
        Ipv4Addr::UNSPECIFIED.into(),
    ];
    TcpListener::bind(
        &anywhere.map(|address| (address, PROBE_PORT).into())[..] as &[std::net::SocketAddr],
    )
}
