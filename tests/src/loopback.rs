//! Servers of a test's own, on loopback. They end with the test binary.

use std::{
    env,
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::Arc,
    thread,
};

/// Serves each connection on a thread of its own.
pub fn listen(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let serve = Arc::new(serve);
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(stream));
        }
    });
    address
}

/// Proxies the real engine at a TCP address, which hides that the engine is local.
pub fn engine_proxy() -> SocketAddr {
    tapped_engine_proxy(|_| {})
}

/// Like [`engine_proxy`], and passes every byte that goes to the engine to `tap`.
pub fn tapped_engine_proxy(tap: impl Fn(&[u8]) + Send + Sync + 'static) -> SocketAddr {
    listen(move |client| {
        let engine = UnixStream::connect(engine_socket()).unwrap();
        client.set_nodelay(true).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                carry(&client, &engine, &tap, || {
                    engine.shutdown(Shutdown::Write).is_ok()
                })
            });
            carry(
                &engine,
                &client,
                |_| {},
                || client.shutdown(Shutdown::Write).is_ok(),
            );
        });
    })
}

pub(crate) fn engine_socket() -> String {
    let host = env::var("DOCKER_HOST").unwrap_or_else(|_| "unix:///var/run/docker.sock".into());
    host.trim_start_matches("unix://").to_owned()
}

/// Proxies the real engine at the Unix socket `path`, and answers `GET /info` with `info` in its place.
pub fn engine_proxy_with_info(path: &Path, info: String) {
    let listener = UnixListener::bind(path).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let info = info.clone();
            thread::spawn(move || answer_info_or_proxy(&client, &info));
        }
    });
}

fn answer_info_or_proxy(client: &UnixStream, info: &str) {
    let mut reader = BufReader::new(client);
    let start = reader.fill_buf().unwrap_or_default();
    if String::from_utf8_lossy(start).contains("/info HTTP/") {
        let length = info.len();
        let reply = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n{info}");
        let _ = reader.get_mut().write_all(reply.as_bytes());
        return;
    }
    let engine = UnixStream::connect(engine_socket()).unwrap();
    let close = |stream: &UnixStream| stream.shutdown(Shutdown::Write).is_ok();
    thread::scope(|scope| {
        scope.spawn(|| carry(reader, &engine, |_| {}, || close(&engine)));
        carry(&engine, client, |_| {}, || close(client));
    });
}

fn carry(
    mut from: impl Read,
    mut to: impl Write,
    tap: impl Fn(&[u8]),
    close: impl FnOnce() -> bool,
) {
    let mut buffer = vec![0; 256 * 1024];
    while from
        .read(&mut buffer)
        .inspect(|length| tap(&buffer[..*length]))
        .is_ok_and(|length| length > 0 && to.write_all(&buffer[..length]).is_ok())
    {}
    close();
}

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// The headers, one per line.
    pub headers: String,
    pub body: Vec<u8>,
}

impl Request {
    /// Returns a header's first value, or "" if the header is missing.
    pub fn header(&self, name: &str) -> &str {
        let mut headers = self
            .headers
            .lines()
            .filter_map(|line| line.split_once(": "));
        headers
            .find(|(own, _)| own.eq_ignore_ascii_case(name))
            .map_or("", |(_, value)| value)
    }
}

pub struct Response {
    pub status: u16,
    /// The header lines, each ending in CRLF.
    pub headers: String,
    pub body: Vec<u8>,
}

impl Response {
    pub fn new(status: u16, media_type: &str, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            headers: format!("Content-Type: {media_type}\r\n"),
            body: body.into(),
        }
    }

    pub fn with(mut self, header: &str, value: &str) -> Self {
        self.headers += &format!("{header}: {value}\r\n");
        self
    }
}

/// Answers requests whose body, if any, has a stated length.
pub fn http(answer: impl Fn(&Request) -> Response + Send + Sync + 'static) -> SocketAddr {
    listen(move |mut stream| exchange(&mut stream, &answer))
}

pub(crate) fn exchange(stream: &mut (impl Read + Write), answer: impl Fn(&Request) -> Response) {
    let Some(request) = read_request(stream) else {
        return;
    };
    let Response {
        status,
        headers,
        body,
    } = answer(&request);
    let head = format!(
        "HTTP/1.1 {status} -\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let _ = stream.write_all(
        &[
            head.as_bytes(),
            if request.method == "HEAD" { &[] } else { &body },
        ]
        .concat(),
    );
}

pub fn read_request(stream: &mut impl Read) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    // Docker tries TLS first.
    reader
        .fill_buf()
        .ok()?
        .first()
        .filter(|first| first.is_ascii_uppercase())?;
    let lines: Vec<_> = reader
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let [method, path] = [0, 1].map(|index| lines[0].split(' ').nth(index).unwrap().to_owned());
    let mut request = Request {
        method,
        path,
        headers: lines[1..].join("\n"),
        body: Vec::new(),
    };
    reader
        .take(request.header("content-length").parse().unwrap_or(0))
        .read_to_end(&mut request.body)
        .unwrap();
    Some(request)
}

/// Starts an HTTP proxy that resolves every name to loopback. `refuse` sees each request, and may answer it itself.
pub fn proxy(refuse: impl Fn(&Request) -> Option<Response> + Send + Sync + 'static) -> SocketAddr {
    listen(move |mut client| {
        let Some(request) = read_request(&mut client) else {
            return;
        };
        if let Some(Response {
            status,
            headers,
            body,
        }) = refuse(&request)
        {
            let head = format!("HTTP/1.1 {status} -\r\n{headers}Connection: close\r\n\r\n");
            return drop(client.write_all(&[head.into_bytes(), body].concat()));
        }
        let target = request.path.trim_start_matches("http://");
        let (authority, path) = target.split_at(target.find('/').unwrap_or(target.len()));
        let port = authority.rsplit_once(':').unwrap().1.parse().unwrap();
        let mut server = TcpStream::connect(("127.0.0.1", port)).unwrap();
        if request.method == "CONNECT" {
            client.write_all(b"HTTP/1.1 200 -\r\n\r\n").unwrap();
        } else {
            let headers = request
                .headers
                .lines()
                .filter(|line| !line.to_lowercase().starts_with("proxy-"));
            let headers: String = headers.map(|line| format!("{line}\r\n")).collect();
            let head = format!("{} {path} HTTP/1.1\r\n{headers}\r\n", request.method);
            server
                .write_all(&[head.into_bytes(), request.body].concat())
                .unwrap();
        }
        join(&client, &server);
    })
}

/// Passes each connection on to a server of the test's own.
pub fn forward(to: SocketAddr) -> SocketAddr {
    listen(move |client| join(&client, &TcpStream::connect(to).unwrap()))
}

fn join(client: &TcpStream, server: &TcpStream) {
    thread::scope(|scope| {
        scope.spawn(|| {
            carry(
                client,
                server,
                |_| {},
                || server.shutdown(Shutdown::Write).is_ok(),
            )
        });
        carry(
            server,
            client,
            |_| {},
            || client.shutdown(Shutdown::Write).is_ok(),
        );
    });
}

/// A port that no connection may come to.
pub struct Untouched(TcpListener);

impl Default for Untouched {
    fn default() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }
}

impl Untouched {
    pub fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    #[track_caller]
    pub fn check(&self) {
        assert_eq!(self.0.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

/// Makes one request of a server on loopback, and returns the body of its answer.
pub fn request(address: SocketAddr, method: &str, path: &str, headers: &str, body: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    let mut answer = String::new();
    write!(
        stream,
        "{method} {path} HTTP/1.0\r\nHost: {address}\r\n{headers}Content-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer.split_once("\r\n\r\n").unwrap().1.to_owned()
}
