//! `sandboxd desktop`: carries out one action on the X display, given as JSON on standard input. It starts a display if
//! none answers.

mod keyboard;
mod screen;
mod server;

use std::{io, process::ExitCode, thread, time::Duration};

use sandboxd_proto::{Failure, Reason, Result};
use serde::Deserialize;
use x11rb::{
    connection::Connection,
    protocol::{
        xproto::{BUTTON_PRESS_EVENT, BUTTON_RELEASE_EVENT, MOTION_NOTIFY_EVENT, Screen},
        xtest::ConnectionExt,
    },
    rust_connection::RustConnection,
};

use self::keyboard::Keyboard;

/// Programs tell a drag from a click by the moves between its ends.
const DRAG_STEPS: i32 = 10;
const EVENT_DELAY: Duration = Duration::from_millis(15);

const LEFT_BUTTON: u8 = 1;
const RIGHT_BUTTON: u8 = 3;
const SCROLL_UP: u8 = 4;
const SCROLL_DOWN: u8 = 5;
const SCROLL_LEFT: u8 = 6;
const SCROLL_RIGHT: u8 = 7;

#[derive(Deserialize)]
struct Action {
    action: String,
    x: Option<u32>,
    y: Option<u32>,
    to_x: Option<u32>,
    to_y: Option<u32>,
    direction: Option<String>,
    amount: Option<u32>,
    text: Option<String>,
    key: Option<String>,
}

#[derive(Clone, Copy, Default)]
struct Point {
    x: i16,
    y: i16,
}

struct Display {
    connection: RustConnection,
    screen: Screen,
}

/// Exits with 2 if the action is invalid, in which case none of it was performed.
pub(crate) fn main() -> ExitCode {
    let Err(failure) = run() else {
        return ExitCode::SUCCESS;
    };
    eprintln!("{failure}");
    match failure.reason {
        Reason::InvalidInput => ExitCode::from(2),
        _ => ExitCode::FAILURE,
    }
}

fn run() -> Result<()> {
    let action = serde_json::from_reader(io::stdin())
        .map_err(|error| Reason::InvalidInput.because(format!("invalid action: {error}")))?;
    server::connect()?.perform(&action)
}

impl Display {
    fn perform(&self, action: &Action) -> Result<()> {
        let start = self.point(action.x, action.y)?;
        let end = self.point(action.to_x, action.to_y)?;
        if let Some(start) = start {
            self.send(MOTION_NOTIFY_EVENT, 0, start)?;
        }
        match (action.action.as_str(), start.zip(end)) {
            ("start" | "move", _) => Ok(()),
            ("screenshot", _) => screen::capture(self),
            ("click", _) => self.click(LEFT_BUTTON, 1),
            ("double_click", _) => self.click(LEFT_BUTTON, 2),
            ("right_click", _) => self.click(RIGHT_BUTTON, 1),
            ("scroll", _) => {
                let button = match action.direction.as_deref() {
                    Some("up") => SCROLL_UP,
                    Some("left") => SCROLL_LEFT,
                    Some("right") => SCROLL_RIGHT,
                    _ => SCROLL_DOWN,
                };
                self.click(button, action.amount.unwrap_or(3))
            }
            ("drag", Some((start, end))) => self.drag(start, end),
            ("type", _) => Keyboard::read(self)?.write(action.text.as_deref().unwrap_or_default()),
            ("key", _) => Keyboard::read(self)?.press(action.key.as_deref().unwrap_or_default()),
            (other, _) => {
                Err(Reason::InvalidInput.because(format!("there is no action {other:?}")))
            }
        }
    }

    fn click(&self, button: u8, times: u32) -> Result<()> {
        for index in 0..times {
            // Programs treat two presses with the same timestamp as one.
            if index > 0 {
                thread::sleep(EVENT_DELAY);
            }
            self.send(BUTTON_PRESS_EVENT, button, Point::default())?;
            self.send(BUTTON_RELEASE_EVENT, button, Point::default())?;
        }
        Ok(())
    }

    fn drag(&self, start: Point, end: Point) -> Result<()> {
        self.send(BUTTON_PRESS_EVENT, LEFT_BUTTON, start)?;
        for step in 1..=DRAG_STEPS {
            let between =
                |from: i16, to: i16| from + (i32::from(to - from) * step / DRAG_STEPS) as i16;
            let point = Point {
                x: between(start.x, end.x),
                y: between(start.y, end.y),
            };
            self.send(MOTION_NOTIFY_EVENT, 0, point)?;
            thread::sleep(EVENT_DELAY);
        }
        self.send(BUTTON_RELEASE_EVENT, LEFT_BUTTON, end)
    }

    fn point(&self, x: Option<u32>, y: Option<u32>) -> Result<Option<Point>> {
        let Screen {
            width_in_pixels: width,
            height_in_pixels: height,
            ..
        } = self.screen;
        let (Some(x), Some(y)) = (x, y) else {
            return Ok(None);
        };
        if x >= width.into() || y >= height.into() {
            return Err(Reason::InvalidInput
                .because(format!("({x}, {y}) is off the screen"))
                .hint(format!("it has {width} by {height} pixels, counted from 0")));
        }
        Ok(Some(Point {
            x: x as i16,
            y: y as i16,
        }))
    }

    /// Sends an input event, and waits until the X server has processed it.
    fn send(&self, event: u8, detail: u8, point: Point) -> Result<()> {
        self.connection
            .xtest_fake_input(event, detail, 0, self.screen.root, point.x, point.y, 0)
            .map_err(desktop_error)?
            .check()
            .map_err(desktop_error)
    }

    fn open() -> Option<Self> {
        let (connection, number) = RustConnection::connect(Some(&server::name())).ok()?;
        Some(Self {
            screen: connection.setup().roots.get(number)?.clone(),
            connection,
        })
    }
}

fn desktop_error(error: impl std::fmt::Display) -> Failure {
    Reason::Unavailable
        .because(format!("the desktop failed: {error}"))
        .hint("try again")
}
