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
const MOMENT: Duration = Duration::from_millis(15);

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

struct Display {
    link: RustConnection,
    screen: Screen,
}

/// Exits with 2 for an action that is wrong, of which nothing is done.
pub(crate) fn main() -> ExitCode {
    let action = serde_json::from_reader(io::stdin())
        .map_err(|error| Reason::InvalidInput.because(format!("that is no action: {error}")));
    let Err(failure) = action.and_then(|action| server::connect()?.act(&action)) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("{failure}");
    ExitCode::from(1 + u8::from(failure.reason == Reason::InvalidInput))
}

impl Display {
    fn act(&self, action: &Action) -> Result<()> {
        let (start, end) = (
            self.point(action.x, action.y)?,
            self.point(action.to_x, action.to_y)?,
        );
        start
            .into_iter()
            .try_for_each(|start| self.send(MOTION_NOTIFY_EVENT, 0, start))?;
        let click = |button, times| {
            (0..times).try_for_each(|before| {
                // Programs take two presses with the same time for one.
                thread::sleep(if before == 0 { Duration::ZERO } else { MOMENT });
                self.send(BUTTON_PRESS_EVENT, button, (0, 0))
                    .and_then(|()| self.send(BUTTON_RELEASE_EVENT, button, (0, 0)))
            })
        };
        match (action.action.as_str(), start.zip(end)) {
            ("start" | "move", _) => Ok(()),
            ("screenshot", _) => screen::capture(self),
            ("click", _) => click(1, 1),
            ("double_click", _) => click(1, 2),
            ("right_click", _) => click(3, 1),
            ("scroll", _) => {
                let way = ["up", "down", "left", "right"]
                    .iter()
                    .position(|way| action.direction.as_deref() == Some(way));
                click(4 + way.unwrap_or(1) as u8, action.amount.unwrap_or(3))
            }
            ("drag", Some((start, end))) => {
                self.send(BUTTON_PRESS_EVENT, 1, start)?;
                for step in 1..=DRAG_STEPS {
                    let between = |from: i16, to: i16| {
                        from + (i32::from(to - from) * step / DRAG_STEPS) as i16
                    };
                    self.send(
                        MOTION_NOTIFY_EVENT,
                        0,
                        (between(start.0, end.0), between(start.1, end.1)),
                    )?;
                    thread::sleep(MOMENT);
                }
                self.send(BUTTON_RELEASE_EVENT, 1, end)
            }
            ("type", _) => Keyboard::read(self)?.write(action.text.as_deref().unwrap_or_default()),
            ("key", _) => Keyboard::read(self)?.press(action.key.as_deref().unwrap_or_default()),
            (other, _) => {
                Err(Reason::InvalidInput.because(format!("there is no action {other:?}")))
            }
        }
    }

    fn point(&self, x: Option<u32>, y: Option<u32>) -> Result<Option<(i16, i16)>> {
        let Screen {
            width_in_pixels: width,
            height_in_pixels: height,
            ..
        } = self.screen;
        match x.zip(y) {
            Some((x, y)) if x >= width.into() || y >= height.into() => Err(Reason::InvalidInput
                .because(format!("({x}, {y}) is off the screen"))
                .hint(format!("it has {width} by {height} pixels, counted from 0"))),
            point => Ok(point.map(|(x, y)| (x as i16, y as i16))),
        }
    }

    /// Returns once the server has taken it.
    fn send(&self, event: u8, detail: u8, (x, y): (i16, i16)) -> Result<()> {
        self.link
            .xtest_fake_input(event, detail, 0, self.screen.root, x, y, 0)
            .map_err(broken)?
            .check()
            .map_err(broken)
    }

    fn open() -> Option<Self> {
        let (link, number) = RustConnection::connect(Some(&server::name())).ok()?;
        Some(Self {
            screen: link.setup().roots.get(number)?.clone(),
            link,
        })
    }
}

fn broken(error: impl std::fmt::Display) -> Failure {
    Reason::Unavailable
        .because(format!("the desktop failed: {error}"))
        .hint("try again")
}
