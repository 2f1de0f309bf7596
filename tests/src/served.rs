//! A controller that `serve --listen` runs.

use std::{fs, process::Child};

use nix::sys::signal::Signal;

use crate::{Ran, Rig, Rpc, eventually, host};

pub struct Served {
    pub rig: Rig,
    pub url: String,
    pub process: Child,
}

impl Served {
    pub fn start(rig: Rig, options: &[&str]) -> Self {
        let (process, url) = serve(&rig, options);
        Self { rig, url, process }
    }

    /// Ends the controller with `signal`, and starts a new one on another port.
    pub fn restart(&mut self, signal: Signal) {
        host::signal(self.process.id() as i32, signal);
        self.process.wait().unwrap();
        (self.process, self.url) = serve(&self.rig, &[]);
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.rig.root.join("serve.log")).unwrap()
    }

    /// Creates a token with these options of `token create`.
    pub fn token(&self, options: &[&str]) -> String {
        self.rig
            .run(&[&["token", "create"], options].concat())
            .ok()
            .trim()
            .into()
    }

    pub fn rpc(&self, token: &str) -> Rpc {
        Rpc::connect(self.url.trim_start_matches("http://"), token)
    }

    /// Runs a command as a user on another machine would.
    pub fn run_as(&self, token: &str, arguments: &[&str]) -> Ran {
        let directory = self
            .rig
            .directory(&[("token", format!("\u{feff}{token}\r\n"))]);
        let mut command = self
            .rig
            .command(&["--url", &self.url, "--token-file", "token"]);
        command
            .args(arguments)
            .current_dir(&directory)
            .env("SANDBOXCTL_HOME", &directory)
            .output()
            .unwrap()
            .into()
    }
}

fn serve(rig: &Rig, options: &[&str]) -> (Child, String) {
    let log = fs::File::create(rig.root.join("serve.log")).unwrap();
    let mut process = rig
        .command(&["serve", "--listen", "127.0.0.1:0"])
        .args(options)
        .stderr(log)
        .spawn()
        .unwrap();
    eventually("it serves", || {
        assert!(
            process.try_wait().unwrap().is_none(),
            "{}",
            fs::read_to_string(rig.root.join("serve.log")).unwrap()
        );
        rig.run(&["status"]).code == 0
    });
    (
        process,
        rig.run(&["status", "--json"]).json()["url"]
            .as_str()
            .unwrap()
            .into(),
    )
}

impl Drop for Served {
    fn drop(&mut self) {
        self.rig.clear();
        let _ = self.process.wait();
    }
}
