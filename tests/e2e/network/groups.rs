//! Sandboxes that reach each other by host name.

use sandboxd_tests::{Ran, Rig, Served, Target, eventually};
use serde_json::json;

use super::{NO_PROXY, loopback};

/// Serves the sandbox's host name on port 8000 of all addresses, and on port 8001 of localhost.
pub(crate) const SERVE: &str = "mkdir -p /tmp/site && cd /tmp/site && uname -n >name
    python3 -m http.server 8000 >../log 2>&1 &
    python3 -m http.server --bind 127.0.0.1 8001 >/dev/null 2>&1 &
    for port in 8000 8001; do until curl -so /dev/null localhost:$port; do sleep 0.05; done; done";

fn create(rig: &Rig, target: Target, options: &[&str]) -> String {
    target.run(rig, "create", options).ok().trim().to_owned()
}

pub(crate) fn bash(rig: &Rig, sandbox: &str, script: &str) -> Ran {
    rig.run(&["exec", sandbox, "--", "bash", "-c", script])
}

/// Checks that `client` reaches the server that [`SERVE`] has started in `server`, in each way, and nothing else there.
pub(crate) fn check_reaches(rig: &Rig, client: &str, server: &str) {
    let url = format!("http://{server}:8000/name");
    let script = format!("curl -sS {url}; curl -sSp {url}; {NO_PROXY}; curl -sS {url}");
    assert_eq!(
        bash(rig, client, &script).ok(),
        format!("{server}\n").repeat(3)
    );

    let own_ports = bash(rig, server, "echo ${http_proxy##*:} 8001 8002").ok();
    for port in own_ports.split_whitespace() {
        let ran = bash(rig, client, &format!("curl -fsp {server}:{port}"));
        assert!(
            ran.stderr
                .contains(&format!("nothing listens on port {port} of {server}")),
            "{}",
            ran.stderr
        );
        assert_ne!(
            bash(rig, client, &format!(": </dev/tcp/{server}/{port}")).code,
            0
        );
    }
}

#[test]
fn members_reach_each_other_on_the_same_port_and_no_other_sandbox_does() {
    let rig = Rig::default();
    for name in ["app", "db"] {
        create(&rig, Target::Local, &["--group", "task", "--name", name]);
        bash(&rig, name, SERVE).ok();
    }
    check_reaches(&rig, "app", "db");
    check_reaches(&rig, "db", "app");
    let clients = bash(
        &rig,
        "db",
        "grep /name /tmp/log | cut -d ' ' -f 1 | sort -u",
    )
    .ok();
    assert_eq!(clients, "198.18.0.1\n");

    for options in [
        &[][..],
        &["--group", "other"],
        &["--group", "task", "--team", "red"],
    ] {
        let command = ["--", "bash", "-c", ": </dev/tcp/db/8000"];
        let ran = rig.run(&[&["run"], options, &command].concat());
        ran.refused(1, &["db is not an allowed host"]);
    }
    let log = rig.run(&["log", "--json", "app"]).json();
    let is_to_db = |entry: &&serde_json::Value| entry["summary"] == "db:8000";
    let entry = log.as_array().unwrap().iter().find(is_to_db).unwrap();
    assert_eq!(entry["rule"], "group task");
}

#[test]
#[ignore = "run by tests/run"]
fn members_on_local_and_on_docker_reach_each_other() {
    let rig = Rig::default();
    for (name, target) in [("app", Target::Local), ("my_db", Target::Debian)] {
        create(&rig, target, &["--group", "task", "--name", name]);
        bash(&rig, name, SERVE).ok();
    }
    check_reaches(&rig, "app", "my_db");
    check_reaches(&rig, "my_db", "app");
}

#[test]
#[ignore = "run by tests/run"]
fn a_member_behind_the_docker_relay_reaches_a_server_that_starts_later_and_is_reached() {
    let rig = Target::Relay.rig();
    create(&rig, Target::Local, &["--group", "task", "--name", "db"]);
    for name in ["app", "web"] {
        create(&rig, Target::Relay, &["--group", "task", "--name", name]);
    }
    assert_ne!(bash(&rig, "app", ": </dev/tcp/db/8000").code, 0);
    for name in ["db", "web"] {
        bash(&rig, name, SERVE).ok();
    }
    check_reaches(&rig, "app", "db");
    check_reaches(&rig, "db", "web");
}

#[test]
fn a_route_of_one_member_is_closed_to_the_others() {
    let rig = Rig::default();
    let service = loopback::Untouched::default();
    rig.configure(&format!(
        "profile.keyed.network.routes.model.url = 'http://127.0.0.1:{}'",
        service.port()
    ));
    create(
        &rig,
        Target::Local,
        &["--group", "task", "--name", "keyed", "--profile", "keyed"],
    );
    create(&rig, Target::Local, &["--group", "task", "--name", "app"]);
    let ports = bash(&rig, "keyed", "sed 1d /proc/net/tcp | cut -c 16-19").ok();

    assert_eq!(
        ports.lines().count(),
        3,
        "the redirect, the proxy and the route"
    );
    for port in ports.lines().chain(["35"]) {
        let ran = bash(&rig, "app", &format!(": </dev/tcp/keyed/$((0x{port}))"));
        ran.refused(1, &["Connection refused"]);
    }
    service.check();
}

#[test]
fn a_group_outlasts_its_controller_and_ends_a_connection_to_a_removed_member() {
    let rig = Rig::default();
    for name in ["app", "db"] {
        create(&rig, Target::Local, &["--group", "task", "--name", name]);
    }
    bash(&rig, "db", SERVE).ok();
    rig.run(&["stop"]).ok();

    bash(
        &rig,
        "app",
        "exec 3<>/dev/tcp/db/8000; (cat <&3; echo ended) >state 2>/dev/null &",
    )
    .ok();
    rig.run(&["rm", "db"]).ok();

    eventually("the connection ends", || {
        bash(&rig, "app", "cat state").ok() == "ended\n"
    });
    bash(&rig, "app", ": </dev/tcp/db/8000").refused(1, &["no sandbox in the group task"]);
}

#[test]
fn a_fork_joins_the_group_under_a_host_name_of_its_own() {
    let rig = Rig::default();
    let original = create(
        &rig,
        Target::Local,
        &["--group", "task", "--hostname", "db"],
    );
    bash(&rig, &original, SERVE).ok();

    let fork = rig.run(&["fork", &original]).ok();
    let fork = fork.trim();
    let snapshot = rig.run(&["snapshot", "create", &original]).ok();
    let restored = create(&rig, Target::Local, &["--from", snapshot.trim()]);

    let names = "uname -n; curl -s db:8000/name";
    assert_eq!(
        bash(&rig, fork, names).ok(),
        format!("sandbox-{fork}\ndb\n")
    );
    assert_eq!(
        bash(&rig, &restored, "uname -n; ! getent hosts db").ok(),
        format!("{restored}\n")
    );
    rig.run(&["rollback", &original, snapshot.trim()]).ok();
    let facts = rig.run(&["inspect", "--json", &original]).json();
    assert_eq!([&facts["group"], &facts["hostname"]], ["task", "db"]);
    assert_eq!(bash(&rig, &original, "uname -n").ok(), "db\n");
    for refused in [
        &["fork", &original, "--name", "db"][..],
        &["create", "--group", "task", "--hostname", "db"],
    ] {
        let ran = rig.run(refused);
        assert!(
            ran.code != 0 && ran.stderr.contains("has the host name db"),
            "{}",
            ran.stderr
        );
    }
}

#[test]
fn a_host_name_does_not_change_what_a_diff_starts_from() {
    let rig = Rig::default();
    let project = crate::copy::repository(&rig, &[("file", "old\n")]);
    let options = ["--hostname", "app", "--copy", project.to_str().unwrap()];
    let original = create(&rig, Target::Local, &options);
    bash(&rig, &original, "echo new >file").ok();

    let fork = rig.run(&["fork", &original]).ok();

    for sandbox in [&original, fork.trim()] {
        assert!(rig.run(&["diff", sandbox]).ok().contains("-old\n+new"));
    }
}

#[test]
fn a_host_name_never_shadows_an_allowed_host() {
    let rig = Rig::default();
    let port = super::echo();
    let profile = "[profile.mirrored.network]\nhosts.mirror = '127.0.0.1'\n";
    rig.configure(&format!("{profile}allow_private = ['mirror:{port}']"));
    create(
        &rig,
        Target::Local,
        &["--group", "task", "--name", "app", "--profile", "mirrored"],
    );
    create(&rig, Target::Local, &["--group", "task", "--name", "db"]);

    let both = ["cannot be both"];
    rig.run(&["create", "--group", "task", "--hostname", "mirror"])
        .refused(2, &both);
    rig.run(&["create", "--group", "task", "--allow-host", "db"])
        .refused(2, &both);
    rig.run(&["create", "--profile", "mirrored", "--hostname", "mirror"])
        .refused(2, &both);
    rig.run(&["update", "app", "--allow-private", "db:5432"])
        .refused(2, &both);
    rig.run(&["create", "--hostname", "files.example.com"])
        .refused(2, &["with no dot"]);

    rig.configure(&format!(
        "{profile}hosts.db = '127.0.0.1'\nallow_private = ['db:{port}']"
    ));
    rig.run(&["update", "app", "--reload"]).ok();
    assert_eq!(
        bash(&rig, "app", &super::exchange("db", port)).ok(),
        "ping\n"
    );
}

#[test]
fn an_orchestrator_needs_the_profiles_consent_and_a_caller_cannot_join() {
    let rig = Rig::default();
    rig.configure("profile.grouped.groups = true\nprofile.default = {}");
    let served = Served::start(rig, &[]);
    let orchestrator = served.token(&["--role", "orchestrator"]);
    let join = |token: &str, profile| {
        served.run_as(token, &["create", "--group", "task", "--profile", profile])
    };
    let by_operator = served.rig.run(&["create", "--group", "task"]).ok();

    let member = join(&orchestrator, "grouped").ok();
    served.run_as(&orchestrator, &["fork", member.trim()]).ok();

    for ran in [
        join(&orchestrator, "default"),
        served.run_as(&orchestrator, &["fork", by_operator.trim()]),
    ] {
        assert!(
            ran.code != 0 && ran.stderr.contains("`groups = true`"),
            "{}",
            ran.stderr
        );
    }
    let caller = served.token(&["--role", "caller", "--sandbox", member.trim()]);
    assert_ne!(join(&caller, "grouped").code, 0);
    assert_ne!(served.run_as(&caller, &["fork", member.trim()]).code, 0);
    let listed = served.rig.run(&["ls", "--json"]).json();
    let groups: Vec<_> = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|sandbox| &sandbox["group"])
        .collect();
    assert_eq!(json!(groups), json!(["task", "task", "task"]));
}
