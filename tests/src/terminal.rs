//! Runs `sandboxctl` on a terminal, as a person would.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::OwnedFd,
    process::{Child, Command},
    sync::mpsc,
    thread,
    time::Duration,
};

use nix::{
    fcntl::OFlag,
    pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt},
};

use crate::Rig;

pub struct Terminal {
    child: Child,
    keyboard: File,
    device: String,
    output: mpsc::Receiver<Vec<u8>>,
    unread: Vec<u8>,
}

impl Terminal {
    pub fn run(rig: &Rig, arguments: &[&str]) -> Self {
        let master: PtyMaster =
            posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let device = ptsname_r(&master).unwrap();
        let open = || {
            nix::fcntl::open(
                device.as_str(),
                OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC,
                nix::sys::stat::Mode::empty(),
            )
            .unwrap()
        };
        let mut command = rig.program("setsid");
        command
            .env("TERM", "xterm")
            .args(["--ctty", "--wait"])
            .arg(&rig.binary)
            .args(arguments)
            .stdin(open())
            .stdout(open())
            .stderr(open());
        let child = command.spawn().unwrap();
        let keyboard = File::from(OwnedFd::from(master));
        let (sender, output) = mpsc::channel();
        let mut screen = keyboard.try_clone().unwrap();
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while screen
                .read(&mut buffer)
                .is_ok_and(|length| length > 0 && sender.send(buffer[..length].to_vec()).is_ok())
            {
            }
        });
        Self {
            child,
            keyboard,
            device,
            output,
            unread: Vec::new(),
        }
    }

    /// Returns all that was shown up to the end of `text`.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        loop {
            if let Some(start) = self
                .unread
                .windows(text.len())
                .position(|window| window == text.as_bytes())
            {
                return String::from_utf8_lossy(self.unread.drain(..start + text.len()).as_slice())
                    .into_owned();
            }
            match self.output.recv_timeout(Duration::from_secs(90)) {
                Ok(piece) => self.unread.extend(piece),
                Err(_) => panic!(
                    "{text:?} never came: {:?}",
                    String::from_utf8_lossy(&self.unread)
                ),
            }
        }
    }

    pub fn send(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        let size = ["rows", &rows.to_string(), "cols", &columns.to_string()];
        assert!(
            Command::new("stty")
                .args(["-F", &self.device])
                .args(size)
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn exit_code(mut self) -> i32 {
        self.child.wait().unwrap().code().unwrap()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
