//! A real image registry on loopback.

use std::{
    fs::{self, File},
    net::SocketAddr,
    process::{Child, Command},
};

use crate::{Rig, eventually};

pub struct Registry {
    pub address: SocketAddr,
    process: Child,
}

impl Registry {
    /// `settings` are the registry's own variables.
    pub fn start(rig: &Rig, settings: &[(&str, &str)]) -> Self {
        let config = "version: 0.1\nstorage: {filesystem: {rootdirectory: registry}}\nhttp: {addr: '127.0.0.1:0'}\n";
        fs::write(rig.root.join("registry.yml"), config).unwrap();
        let log_path = rig.root.join("registry.log");
        let log = File::create(&log_path).unwrap();
        let process = Command::new("docker-registry")
            .args(["serve", "registry.yml"])
            .envs(settings.iter().copied())
            .current_dir(&rig.root)
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        let mut address = None;
        eventually("the registry listens", || {
            let log = fs::read_to_string(&log_path).unwrap();
            let rest = log.split_once("listening on ").map(|(_, rest)| rest);
            address = rest.and_then(|rest| rest.split(['"', ',']).next()?.parse().ok());
            address.is_some()
        });
        Self {
            address: address.unwrap(),
            process,
        }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
