//! A real Gitea on loopback. Tests that run at the same time share one, and it ends with the last of them.

use std::{
    fs,
    net::{SocketAddr, TcpListener, TcpStream},
    process::{Child, Stdio},
    sync::{Arc, Mutex, Weak},
};

use serde_json::{Value, json};

use crate::{Ran, Rig, eventually, loopback};

/// The account that owns every repository.
const OWNER: &str = "acme";

pub struct Gitea {
    pub url: String,
    pub token: String,
    address: SocketAddr,
    server: Child,
    _rig: Rig,
}

impl Gitea {
    pub fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<Gitea>> = Mutex::new(Weak::new());
        let mut running = RUNNING.lock().unwrap();
        let gitea = running.upgrade().unwrap_or_else(|| Arc::new(Self::start()));
        *running = Arc::downgrade(&gitea);
        gitea
    }

    fn start() -> Self {
        // Gitea refuses to run as root.
        let rig = Rig::ordinary();
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let settings = format!(
            "RUN_USER = gitea\n[server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {}\nROOT_URL = http://{address}/\nDISABLE_SSH = true\n\
             OFFLINE_MODE = true\nLFS_START_SERVER = true\n[database]\nDB_TYPE = sqlite3\nSQLITE_JOURNAL_MODE = WAL\n\
             SQLITE_TIMEOUT = 60000\n[security]\nINSTALL_LOCK = true\n[cron.update_checker]\nENABLED = false\n\
             [actions]\nENABLED = false\n[log]\nLEVEL = Error\n",
            address.port()
        );
        let directory = rig.directory(&[("custom/conf/app.ini", settings)]);
        // The gitea binary may be in a directory that only root can enter.
        let found = std::env::split_paths(&std::env::var_os("PATH").unwrap())
            .map(|path| path.join("gitea"))
            .find(|file| file.is_file());
        let found = fs::canonicalize(found.expect("gitea is not installed")).unwrap();
        let program = directory.join("gitea");
        if fs::hard_link(&found, &program).is_err() {
            assert!(
                std::process::Command::new("cp")
                    .arg(found)
                    .arg(&program)
                    .status()
                    .unwrap()
                    .success()
            );
        }
        let gitea = |arguments: &str| {
            let mut command = rig.program(&program);
            command
                .env("GITEA_WORK_DIR", &directory)
                .env("USER", "gitea")
                .env("PATH", "/usr/local/bin:/usr/bin:/bin")
                .args(arguments.split(' '));
            command
        };
        let run = |arguments: &str| Ran::from(gitea(arguments).output().unwrap()).ok();
        run("migrate");
        run(&format!(
            "admin user create --username {OWNER} --random-password --email acme@example.com --must-change-password=false"
        ));
        let token = run(&format!(
            "admin user generate-access-token --username {OWNER} --scopes all --raw"
        ));
        let server = gitea("web")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        eventually("Gitea listens", || TcpStream::connect(address).is_ok());
        Self {
            url: format!("http://{address}"),
            token: token.trim().lines().last().unwrap().into(),
            address,
            server,
            _rig: rig,
        }
    }

    pub fn api(&self, method: &str, path: &str, body: &Value) -> Value {
        let headers = format!(
            "Authorization: token {}\r\nContent-Type: application/json\r\n",
            self.token
        );
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        serde_json::from_str(&loopback::request(
            self.address,
            method,
            &format!("/api/v1{path}"),
            &headers,
            &body,
        ))
        .unwrap()
    }

    /// Makes an empty private repository. Returns its name, and an address with the token in it for the test's own git.
    pub fn repository(&self, rig: &Rig, name: &str) -> (String, String) {
        let name = format!("{name}-{}", rig.root.file_name().unwrap().display());
        let made = self.api(
            "POST",
            "/user/repos",
            &json!({"name": name, "private": true, "default_branch": "trunk"}),
        );
        assert_eq!(made["private"], true, "{made}");
        (
            format!("{OWNER}/{name}"),
            format!(
                "http://{OWNER}:{}@{}/{OWNER}/{name}.git",
                self.token, self.address
            ),
        )
    }

    /// Waits until Gitea has noticed a repository's first push. Until then, it refuses pull requests there.
    pub fn await_content(&self, repo: &str) {
        crate::eventually("it is not empty", || {
            self.api("GET", &format!("/repos/{repo}"), &Value::Null)["empty"] == false
        });
    }

    /// Gives a rig the token, and a default profile for this forge.
    pub fn configure(&self, rig: &Rig) {
        rig.run_with_input(&["secret", "set", "TOKEN"], self.token.as_bytes())
            .ok();
        rig.configure(&format!(
            "[profile.default.git]\nforge = 'gitea'\nforge_url = '{}'\ncredential = {{ secret = 'TOKEN' }}\nrepos = ['{OWNER}/*']\n\
             author = 'Test Agent <agent@example.com>'",
            self.url
        ));
    }
}

impl Drop for Gitea {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}
