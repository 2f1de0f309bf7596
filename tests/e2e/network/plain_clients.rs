//! Unmodified clients with no proxy setting, against servers on the host's loopback and in their group.

use std::{
    fs,
    net::TcpListener,
    os::fd::OwnedFd,
    process::{Child, Command},
};

use sandboxd_tests::{
    Ran, Rig, Sandbox, Target, eventually, image,
    loopback::{self, Response},
};

use super::{NO_PROXY, groups::bash, hello, sandbox};

const POSTGRES_PATH: &str = "PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1):$PATH";

fn allowing(port: u16) -> Sandbox {
    let network = format!("allow_private = ['files.example.com:{port}']");
    sandbox(Target::Local, Rig::default(), &network)
}

#[test]
#[ignore = "run by tests/run"]
fn programs_from_the_host_such_as_node_and_java_need_no_setting() {
    let port = hello();
    let sandbox = allowing(port);
    let url = format!("http://files.example.com:{port}/");
    let node = format!(
        "fetch('{url}').then(page => page.text()).then(text => process.stdout.write(text))"
    );
    let java = format!(
        "class Get {{ public static void main(String[] arguments) throws Exception {{
            new java.net.URL(\"{url}\").openStream().transferTo(System.out);
        }} }}"
    );
    sandbox.put(&[("get.js", node), ("Get.java", java)]);

    let printed = sandbox.sh(&format!("{NO_PROXY}; node get.js && java Get.java"));

    assert_eq!(
        printed,
        format!("hello files.example.com:{port}\n").repeat(2)
    );
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_maven_downloads_from_an_allowed_repository() {
    let parent = "<groupId>test</groupId><artifactId>parent</artifactId><version>1</version>";
    let pom =
        |content: &str| format!("<project><modelVersion>4.0.0</modelVersion>{content}</project>");
    let parent_pom = pom(&format!("{parent}<packaging>pom</packaging>"));
    let port = loopback::http(move |request| match request.path.as_str() {
        "/test/parent/1/parent-1.pom" => Response::new(200, "text/xml", parent_pom.clone()),
        _ => Response::new(404, "text/plain", ""),
    })
    .port();
    let sandbox = allowing(port);
    let url = format!("http://files.example.com:{port}");
    let settings = format!(
        "<settings><mirrors><mirror><id>own</id><mirrorOf>*</mirrorOf><url>{url}</url></mirror></mirrors></settings>"
    );
    let child_pom = pom(&format!(
        "<parent>{parent}<relativePath/></parent><artifactId>child</artifactId>"
    ));
    sandbox.put(&[("pom.xml", child_pom), ("settings.xml", settings)]);

    let printed = sandbox.sh(&format!(
        "{NO_PROXY}; mvn --batch-mode --settings settings.xml validate"
    ));

    assert!(
        printed.contains(&format!("Downloaded from own: {url}/test/parent")),
        "{printed}"
    );
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_ssh_runs_a_command_on_an_allowed_server_as_root() {
    let rig = Rig::default();
    let key = rig.root.join("key");
    let keygen = rig
        .program("ssh-keygen")
        .args(["-q", "-N", "", "-f"])
        .arg(&key)
        .output();
    Ran::from(keygen.unwrap()).ok();
    let key_path = key.display();
    let config = rig.root.join("sshd_config");
    let settings = format!(
        "HostKey {key_path}\nAuthorizedKeysFile {key_path}.pub\nStrictModes no\nForceCommand /bin/cat\n"
    );
    fs::write(&config, settings).unwrap();
    fs::create_dir_all("/run/sshd").unwrap();
    let port = loopback::listen(move |stream| {
        let mut sshd = Command::new("/usr/sbin/sshd");
        sshd.args(["-i", "-f"]).arg(&config);
        sshd.stdin(OwnedFd::from(stream.try_clone().unwrap()));
        sshd.stdout(OwnedFd::from(stream)).status().unwrap();
    })
    .port();
    let sandbox = allowing(port);
    sandbox.put(&[("key", fs::read(key).unwrap())]);

    let printed = sandbox.sh(&format!(
        "{NO_PROXY}; chmod 600 key; echo ping | ssh -T -i key -o StrictHostKeyChecking=no -p {port} root@files.example.com"
    ));

    assert_eq!(printed, "ping\n");
}

struct StopOnDrop(Child);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_psql_queries_an_allowed_server_that_the_subuid_account_runs() {
    // PostgreSQL refuses to run as root, or as a user with no account.
    let server_rig = Rig::with_subuids();
    let data = server_rig.directory::<&str>(&[]);
    let reserved = TcpListener::bind("127.0.0.2:0").unwrap();
    let port = reserved.local_addr().unwrap().port();
    let serve = format!(
        "{POSTGRES_PATH}; initdb --no-sync --username app data >/dev/null &&
         exec postgres -D data -h 127.0.0.1 -p {port} -k '' 2>log"
    );
    let mut server = server_rig.program("sh");
    let _server = StopOnDrop(
        server
            .args(["-c", &serve])
            .current_dir(data)
            .spawn()
            .unwrap(),
    );
    let sandbox = allowing(port);
    let target = format!("--host files.example.com --port {port} --username app");

    eventually("the server is ready", || {
        sandbox
            .exec(&[], &["sh", "-c", &format!("pg_isready {target}")])
            .code
            == 0
    });
    let printed = sandbox.sh(&format!(
        "{NO_PROXY}; psql {target} -Atc 'select 6 * 7' postgres"
    ));

    assert_eq!(printed, "42\n");
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_an_app_reaches_postgresql_in_its_group_and_a_third_sandbox_reaches_neither_docker_as_root()
{
    let rig = Rig::default();
    rig.import_image("postgres");
    let create = |options: &[&str]| {
        let image = [
            "create",
            "--backend",
            "local",
            "--image",
            &image("postgres"),
        ];
        rig.run(&[&image, options].concat()).ok()
    };
    create(&["--group", "shop", "--name", "db", "--user", "postgres"]);
    create(&["--group", "shop", "--name", "app"]);
    create(&["--name", "third"]);
    // As in PostgreSQL's own image, only clients on 127.0.0.1 are trusted.
    let serve = format!(
        "set -e; {POSTGRES_PATH}; cd; initdb --no-sync --pwfile <(echo made-up) data
         echo 'host all all all scram-sha-256' >>data/pg_hba.conf
         pg_ctl start --pgdata data --log log --options \"-h '*' -k /tmp\""
    );
    bash(&rig, "db", &serve).ok();
    let app = "import psycopg2
cursor = psycopg2.connect(host='db', user='postgres', password='made-up').cursor()
cursor.execute('select 6 * 7')
print(cursor.fetchone()[0])";
    let run_app = |sandbox| rig.run(&["exec", sandbox, "--", "python3", "-c", app]);

    assert_eq!(run_app("app").ok(), "42\n");
    bash(
        &rig,
        "app",
        "psql --no-password --host db --username postgres",
    )
    .refused(2, &["no password supplied"]);

    run_app("third").refused(1, &["db is not an allowed host"]);
    bash(&rig, "third", ": </dev/tcp/app/80").refused(1, &["app is not an allowed host"]);
    let address = bash(&rig, "app", "getent hosts db | cut -d ' ' -f 1").ok();
    bash(
        &rig,
        "third",
        &format!(": </dev/tcp/{}/5432", address.trim()),
    )
    .refused(1, &["Connection refused"]);
}
