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
const PATIENCE: Duration = Duration::from_secs(40);
const LOG: &str = "/tmp/.sandboxd-desktop.log";

pub(super) fn name() -> String {
    env::var("DISPLAY").unwrap_or_else(|_| ":99".into())
}

pub(super) fn connect() -> Result<Display> {
    if let Some(display) = Display::open() {
        return Ok(display);
    }
    // Two actions at once must not each start one.
    let cannot = |error| Failure::io("start the desktop", error);
    let turn = File::create("/tmp/.sandboxd-desktop.lock").map_err(cannot)?;
    turn.lock().map_err(cannot)?;
    if let Some(display) = Display::open() {
        return Ok(display);
    }
    // An earlier server's lock names a process whose number another may have by now.
    let number = name()
        .trim_start_matches(':')
        .split('.')
        .next()
        .unwrap_or_default()
        .to_owned();
    let _ = (
        fs::remove_file(format!("/tmp/.X{number}-lock")),
        fs::create_dir("/tmp/.X11-unix"),
    );
    let start = |program: &str, words: &[&str]| {
        Command::new(program)
            .args(words)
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
        _ => cannot(error),
    })?;
    let give_up = Instant::now() + PATIENCE;
    while Instant::now() < give_up && server.try_wait().is_ok_and(|ended| ended.is_none()) {
        if let Some(display) = Display::open() {
            // Without a window manager, keys go to the window under the pointer.
            let _ = start("openbox", &[]);
            return Ok(display);
        }
        thread::sleep(Duration::from_millis(10));
    }
    let said = fs::read_to_string(LOG).unwrap_or_default();
    Err(Reason::Setup
        .because(format!(
            "the desktop did not start: {}",
            said[said.ceil_char_boundary(said.len().saturating_sub(400))..].trim()
        ))
        .hint("check DISPLAY, and the image's Xvfb"))
}
