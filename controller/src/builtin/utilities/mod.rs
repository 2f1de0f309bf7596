//! The tools of the `utilities` option.

mod arithmetic;
mod sums;
mod time;

pub(crate) use self::{
    sums::{Calculate, UnitConvert},
    time::{FormatDatetime, GetCurrentTime},
};
