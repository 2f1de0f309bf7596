//! A progress bar on standard error, where that is a terminal. It is gone when it is dropped.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sandboxd_proto::controller::Progress;

use super::display;

pub(super) struct Bar(ProgressBar);

impl Default for Bar {
    fn default() -> Self {
        Self(ProgressBar::no_length().with_finish(ProgressFinish::AndClear))
    }
}

impl Bar {
    /// Shows what it is given, until it is dropped.
    pub(super) fn reporter() -> impl Fn(Progress) + Sync {
        let bar = Self::default();
        move |progress| bar.show(progress)
    }

    pub(super) fn show(
        &self,
        Progress {
            action,
            done,
            total,
            in_bytes,
            announcement,
        }: Progress,
    ) {
        if announcement {
            return display::tell(&action);
        }
        let template = match (in_bytes, total) {
            (true, 0) => "{msg} {bytes}",
            (true, _) => "{msg} {wide_bar} {bytes} of {total_bytes}",
            (false, _) => "{msg} {wide_bar} {pos} of {len}",
        };
        self.0.set_style(
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
        );
        self.0.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.0.set_message(display::row(&[action], [0]));
    }
}
