//! The tools of the `selection` option.

mod call;
mod history;
mod search;

pub(crate) use self::{call::CallTool, history::ToolHistory, search::SearchTools};
