//! Programs that know nothing of the proxy: their lookups, their connections, and the notes about those that are refused.

use std::{fs, io, net::TcpListener};

use sandboxd_tests::{
    Rig, Sandbox, Target, eventually, host,
    loopback::{self, Untouched},
};
use serde_json::json;

use super::{NO_PROXY, echo, exchange, get, hello, recorded, sandbox};

on_targets!(an_allowed_host_is_reached_without_the_proxy_and_any_other_gets_a_note);
on_local_and_docker!(
    a_connection_succeeds_only_if_its_server_has_accepted,
    a_server_in_the_sandbox_can_take_the_port_of_an_allowed_host,
    an_allowed_address_needs_no_lookup
);

fn an_allowed_host_is_reached_without_the_proxy_and_any_other_gets_a_note(target: Target) {
    let port = hello();
    let network = format!("allow_private = ['files.example.com:{port}']");
    let sandbox = sandbox(target, target.rig(), &network);
    let fetch = |host: &str| {
        let command = get(&sandbox, &format!("http://{host}:{port}/"));
        sandbox.bash(&format!("{NO_PROXY}; {command}"))
    };

    assert_eq!(
        fetch("files.example.com"),
        format!("hello files.example.com:{port}\n")
    );
    let text = fetch("other.example.com");

    let fix = format!(
        "`sandboxctl update {} --allow-host other.example.com`",
        sandbox.id
    );
    assert!(text.contains(&fix), "{text}");
    assert_eq!(recorded(&sandbox, "lookup")[0], "other.example.com denied");
    eventually("the connection is on record", || {
        recorded(&sandbox, "connect") == [format!("files.example.com:{port} ok")]
    });
    let capabilities = sandbox.sh("grep CapBnd /proc/1/status");
    let capabilities = u64::from_str_radix(capabilities[7..].trim(), 16).unwrap();
    let net_admin_and_raw = 1 << 12 | 1 << 13;
    assert_eq!(capabilities & net_admin_and_raw, 0);
}

fn a_connection_succeeds_only_if_its_server_has_accepted(target: Target) {
    let open = echo();
    let blocked = Untouched::default();
    let unlisted = blocked.port();
    // Nothing listens on this port of 127.0.0.1, and no other test can take it.
    let reserved = TcpListener::bind("127.0.0.2:0").unwrap();
    let closed = reserved.local_addr().unwrap().port();
    let network =
        format!("allow_private = ['files.example.com:{open}', 'files.example.com:{closed}']");
    let sandbox = sandbox(target, target.rig(), &network);
    let probe = |host: &str, port: u16| {
        sandbox.bash(&format!(": </dev/tcp/{host}/{port} && echo connected"))
    };

    assert_eq!(probe("files.example.com", open), "connected\n");
    for (host, port, note) in [
        (
            "files.example.com",
            closed,
            "[Network: cannot reach files.example.com".into(),
        ),
        (
            "files.example.com",
            unlisted,
            format!("--allow-host files.example.com:{unlisted}`"),
        ),
        ("192.0.2.7", 22, "--allow-private 192.0.2.7:22`".into()),
    ] {
        let text = probe(host, port);
        assert!(
            text.contains("Connection refused") && text.contains(&note),
            "{text}"
        );
    }
    blocked.check();
}

fn own_server(port: u16) -> String {
    format!("import socket; server = socket.socket(); server.bind(('', {port})); server.listen()\n")
}

fn a_server_in_the_sandbox_can_take_the_port_of_an_allowed_host(target: Target) {
    let port = echo();
    let network = format!("allow_private = ['files.example.com:{port}']");
    let sandbox = sandbox(target, target.rig(), &network);
    let script = format!(
        "import socket
before = socket.create_connection(('files.example.com', {port}))
{}after = socket.create_connection(('files.example.com', {port}))
for outside in before, after:
    outside.sendall(b'out')
    print(outside.recv(9).decode())
socket.create_connection(('127.0.0.1', {port})).sendall(b'own')
print(server.accept()[0].recv(9).decode())",
        own_server(port)
    );

    assert_eq!(
        sandbox.exec(&[], &["python3", "-c", &script]).ok(),
        "out\nout\nown\n"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn behind_the_docker_relay_a_lookup_fails_rather_than_lead_to_the_sandboxs_own_server() {
    let port = echo();
    let network = format!("allow_private = ['files.example.com:{port}']");
    let sandbox = sandbox(Target::Relay, Target::Relay.rig(), &network);
    let script = own_server(port) + "socket.gethostbyname('files.example.com')";

    let ran = sandbox.exec(&[], &["python3", "-c", &script]);

    ran.refused(1, &[&format!("listens on port {port} on all addresses")]);
}

fn an_allowed_address_needs_no_lookup(target: Target) {
    // The upstream proxy leads every address to loopback.
    let port = echo();
    let proxy = loopback::proxy(|_| None);
    let network =
        format!("allow_private = ['192.0.2.7:{port}']\nupstream_proxy = 'http://{proxy}'");
    let sandbox = sandbox(target, target.rig(), &network);

    assert_eq!(sandbox.bash(&exchange("192.0.2.7", port)), "ping\n");
}

#[test]
fn a_sandbox_with_no_network_is_told_how_to_get_one_and_about_the_git_tools() {
    let rig = Rig::default();
    rig.configure(
        "profile.default.git = { repos = ['acme/*'], forge_url = 'https://git.example.com' }",
    );
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);

    let lookup = sandbox.bash("getent hosts Docs.Example.com");
    let of_ipv6 = sandbox
        .bash("python3 -c 'import socket as s; s.getaddrinfo(\"six.example.com\", 1, s.AF_INET6)'");
    assert!(
        of_ipv6.contains("--allow-host six.example.com`"),
        "{of_ipv6}"
    );
    let push = sandbox.bash("git ls-remote https://git.example.com/acme/app");

    let fix = format!(
        "`sandboxctl update {} --allow-host docs.example.com`",
        sandbox.id
    );
    assert!(
        lookup.contains(&fix) && !lookup.contains("git_push"),
        "{lookup}"
    );
    assert!(
        push.contains("--allow-host git.example.com`") && push.contains("git_push"),
        "{push}"
    );
}

#[test]
fn a_name_that_is_no_host_name_never_reaches_a_note() {
    let sandbox = Target::Local.sandbox();
    let script = r#"
import socket
client = socket.socket(type=socket.SOCK_DGRAM)
client.sendto(b'\0\1\1\0\0\1\0\0\0\0\0\0\x08a;`id`\x1b[\0\0\1\0\1', ('127.0.0.11', 53))
print(client.recv(512)[3] & 15)"#;
    sandbox.put(&[("query.py", script)]);

    assert_eq!(sandbox.bash("python3 query.py"), "3\n");
}

#[test]
fn lookups_work_beside_a_dns_server_in_the_sandbox_and_in_reverse() {
    let sandbox = sandbox(Target::Local, Rig::default(), "allow = ['*.example.com']");
    let script = "
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(('', 53))
found = socket.getaddrinfo('a.example.com', 80, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
print(socket.gethostbyaddr(found[0][4][0])[0], socket.gethostbyname('app.localhost'))";

    assert_eq!(
        sandbox.exec(&[], &["python3", "-c", script]).ok(),
        "a.example.com 127.0.0.1\n"
    );
}

#[test]
fn the_sandboxs_own_server_answers_at_each_of_its_names_while_the_proxy_is_set() {
    let sandbox = sandbox(
        Target::Local,
        Rig::default(),
        "allow = ['files.example.com']",
    );
    let script = "python3 -m http.server 8000 >/dev/null 2>&1 &
        until curl -so /dev/null localhost:8000; do sleep 0.05; done
        for name in 0.0.0.0 $(uname -n) 198.18.0.1; do curl -so /dev/null -w '%{http_code} ' $name:8000; done";

    assert_eq!(sandbox.sh(script), "200 200 200 ");
}

#[test]
fn many_connections_at_once_each_carry_their_own_bytes() {
    let ports = [(); 2].map(|()| {
        loopback::listen(|mut stream| {
            let port = stream.local_addr().unwrap().port();
            io::Write::write_all(&mut stream, &port.to_be_bytes()).unwrap();
            io::copy(&mut stream.try_clone().unwrap(), &mut stream).unwrap();
        })
        .port()
    });
    let [first, second] = ports;
    let network =
        format!("allow_private = ['files.example.com:{first}', 'other.example.com:{second}']");
    let sandbox = sandbox(Target::Local, Rig::default(), &network);
    let script = format!(
        "import concurrent.futures, random, socket
def echoes(size):
    host, port = [('files.example.com', {first}), ('other.example.com', {second})][size % 2]
    data = random.Random(size).randbytes(size)
    with socket.create_connection((host, port)) as stream:
        stream.sendall(data)
        stream.shutdown(socket.SHUT_WR)
        return stream.makefile('rb').read() == port.to_bytes(2, 'big') + data
print(sum(concurrent.futures.ThreadPoolExecutor(300).map(echoes, range(0, 300 * 101, 101))))"
    );

    assert_eq!(sandbox.exec(&[], &["python3", "-c", &script]).ok(), "300\n");
}

#[test]
fn a_connection_waits_for_the_next_controller() {
    let port = echo();
    let network = format!("allow_private = ['files.example.com:{port}']");
    let sandbox = sandbox(Target::Local, Rig::default(), &network);
    let address = sandbox.sh("getent hosts files.example.com | cut -d ' ' -f 1");
    let command = format!(
        "until [ -e go ]; do sleep 0.01; done; {} >answer",
        exchange(address.trim(), port)
    );
    sandbox.call("bash", json!({"command": command, "background": true}));
    let daemon = host::daemon_pid(&sandbox);
    let layer = sandbox
        .rig
        .home()
        .join("state/layers")
        .join(&sandbox.rig.layers()[0]);

    host::kill(sandbox.rig.controller_pid());
    fs::write(layer.join("diff/workspace/go"), "").unwrap();
    eventually("its SYN is waiting", || {
        let table = fs::read_to_string(format!("/proc/{daemon}/net/tcp")).unwrap();
        table.contains(&format!(":{port:04X} 02 "))
    });

    eventually("it has connected", || {
        sandbox.sh("cat answer || true") == "ping\n"
    });
}

#[test]
fn a_flood_of_lookups_and_connections_is_bounded_and_spares_other_sandboxes() {
    let port = echo();
    let network = format!("allow_private = ['files.example.com:{port}']");
    let flooder = sandbox(Target::Local, Rig::default(), &network);
    let rig = &flooder.rig;
    let neighbour = rig.run(&["create"]).ok();
    let flood = r"
import itertools, socket
resolver = socket.socket(type=socket.SOCK_DGRAM)
for number in itertools.count():
    resolver.sendto(b'\0\1\1\0\0\1\0\0\0\0\0\0\x0an%09d\0\0\1\0\1' % number, ('127.0.0.11', 53))
    with socket.socket() as client:
        client.setblocking(False)
        client.connect_ex(('192.0.2.7', 1 + number % 65000))";
    flooder.put(&[("flood.py", flood)]);
    let started = flooder.data(
        "bash",
        json!({"command": "python3 flood.py", "background": true}),
    );

    let is_counting = |sandbox: &Sandbox| {
        json!(sandbox.log())
            .to_string()
            .contains("were not recorded")
    };
    eventually("refusals are only counted", || is_counting(&flooder));
    let exchange = exchange("files.example.com", port);
    let answer = rig.run(&["exec", neighbour.trim(), "--", "bash", "-c", &exchange]);

    assert_eq!(answer.ok(), "ping\n");
    assert!(flooder.log().len() < 1000);
    assert!(host::memory_kib(host::daemon_pid(&flooder), "VmHWM") < 32 * 1024);
    assert!(host::peak_data_kib(rig.controller_pid()) < 64 * 1024);
    flooder.call(
        "process",
        json!({"action": "kill", "process_id": started["process_id"]}),
    );
    assert_eq!(flooder.sh(&format!("bash -c '{exchange}'")), "ping\n");
}
