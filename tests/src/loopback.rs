//! Servers of a test's own, on loopback. They end with the test binary.

use std::{
    env,
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    os::unix::net::UnixStream,
    sync::Arc,
    thread,
};

fn listen(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> SocketAddr {
    let (listener, serve) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(serve));
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(stream));
        }
    });
    address
}

/// The real engine, behind an address that tells nothing of where it runs.
pub fn engine_proxy() -> SocketAddr {
    let host = env::var("DOCKER_HOST").unwrap_or_else(|_| "unix:///var/run/docker.sock".into());
    listen(move |client| {
        let engine = UnixStream::connect(host.trim_start_matches("unix://")).unwrap();
        client.set_nodelay(true).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| carry(&client, &engine, || engine.shutdown(Shutdown::Write).is_ok()));
            carry(&engine, &client, || client.shutdown(Shutdown::Write).is_ok());
        });
    })
}

fn carry(mut from: impl Read, mut to: impl Write, close: impl FnOnce() -> bool) {
    let mut buffer = vec![0; 256 * 1024];
    while from.read(&mut buffer).is_ok_and(|length| length > 0 && to.write_all(&buffer[..length]).is_ok()) {}
    close();
}

pub struct Request {
    pub path: String,
    /// One to a line.
    pub headers: String,
}

pub struct Response {
    pub status: u16,
    /// Each ends in CRLF.
    pub headers: String,
    pub body: Vec<u8>,
}

impl Response {
    pub fn new(status: u16, media_type: &str, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: format!("Content-Type: {media_type}\r\n"), body: body.into() }
    }
}

/// Answers requests that have no body.
pub fn http(answer: impl Fn(&Request) -> Response + Send + Sync + 'static) -> SocketAddr {
    listen(move |mut stream| {
        let mut reader = BufReader::new(&stream);
        // Docker tries TLS first.
        if !reader.fill_buf().is_ok_and(|start| start.first().is_some_and(u8::is_ascii_uppercase)) {
            return;
        }
        let lines: Vec<_> = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let path = lines[0].split(' ').nth(1).unwrap().to_owned();
        let Response { status, headers, body } = answer(&Request { path, headers: lines[1..].join("\n") });
        let head =
            format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
        let _ = stream.write_all(&[head.as_bytes(), if lines[0].starts_with("HEAD") { &[] } else { &body }].concat());
    })
}
