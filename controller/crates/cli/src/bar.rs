//! A progress bar on standard error, drawn only on a terminal and cleared when dropped.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sandboxd_proto::controller::Progress;

use crate::display;

pub(crate) struct Bar(ProgressBar);

impl Default for Bar {
    fn default() -> Self {
        Self(ProgressBar::no_length().with_finish(ProgressFinish::AndClear))
    }
}

impl Bar {
    /// Returns a progress callback that owns a new bar.
    pub(crate) fn reporter() -> impl Fn(Progress) + Sync {
        let bar = Self::default();
        move |progress| bar.show(progress)
    }

    pub(crate) fn show(&self, progress: Progress) {
        if progress.announcement {
            return display::notice(&progress.action);
        }
        let template = if !progress.in_bytes {
            "{msg} {wide_bar} {pos} of {len}"
        } else if progress.total == 0 {
            "{msg} {bytes}"
        } else {
            "{msg} {wide_bar} {bytes} of {total_bytes}"
        };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        self.0.set_style(style);
        self.0.update(|state| {
            state.set_len(progress.total);
            state.set_pos(progress.done);
        });
        self.0
            .set_message(display::format_row(&[progress.action], [0]));
    }
}
