//! The tools of the `utilities` option.

mod calculate;
mod error;
mod estimate;
mod expression;
mod number;
mod time;
mod units;

pub(crate) use self::{
    calculate::Calculate,
    time::{FormatDatetime, GetCurrentTime},
    units::UnitConvert,
};
