//! Finds the X server, or starts Xvfb.

use std::{
    env,
    fs::{self, File},
    io::ErrorKind,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use sandboxd_proto::{Failure, Reason, Result};

use super::Display;

const SCREEN: &str = "1280x800x24";
const START_TIMEOUT: Duration = Duration::from_secs(40);
const LOG: &str = "/tmp/.sandboxd-desktop.log";

pub(super) fn name() -> String {
    env::var("DISPLAY").unwrap_or_else(|_| ":99".into())
}

pub(super) fn connect() -> Result<Display> {
    if let Some(display) = Display::open() {
        return Ok(display);
    }
    // The lock stops two concurrent actions from each starting a server.
    let start_error = |error| Failure::io("start the desktop", error);
    let lock_file = File::create("/tmp/.sandboxd-desktop.lock").map_err(start_error)?;
    lock_file.lock().map_err(start_error)?;
    if let Some(display) = Display::open() {
        return Ok(display);
    }
    let number = name()
        .trim_start_matches(':')
        .split('.')
        .next()
        .unwrap_or_default()
        .to_owned();
    // An earlier server's lock file names a PID that may have been reused.
    let _ = fs::remove_file(format!("/tmp/.X{number}-lock"));
    let _ = fs::create_dir("/tmp/.X11-unix");
    let start = |program: &str, arguments: &[&str]| {
        Command::new(program)
            .args(arguments)
            .env("DISPLAY", name())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::options().create(true).append(true).open(LOG)?)
            .spawn()
    };
    let mut server = start(
        "Xvfb",
        &[
            &format!(":{number}"),
            "-screen",
            "0",
            SCREEN,
            "-nolisten",
            "tcp",
            "-noreset",
        ],
    )
    .map_err(|error| match error.kind() {
        ErrorKind::NotFound => Reason::Setup
            .because("the sandbox has no Xvfb, and so no desktop")
            .hint("use the image of `sandboxctl image build desktop`, or install Xvfb"),
        _ => start_error(error),
    })?;
    let deadline = Instant::now() + START_TIMEOUT;
    while Instant::now() < deadline && server.try_wait().is_ok_and(|ended| ended.is_none()) {
        if let Some(display) = Display::open() {
            // Without a window manager, keys go to the window under the pointer.
            let _ = start("openbox", &[]);
            return Ok(display);
        }
        thread::sleep(Duration::from_millis(10));
    }
    let log = fs::read_to_string(LOG).unwrap_or_default();
    Err(Reason::Setup
        .because(format!(
            "the desktop did not start: {}",
            log[log.ceil_char_boundary(log.len().saturating_sub(400))..].trim()
        ))
        .hint("check DISPLAY, and the image's Xvfb"))
}
