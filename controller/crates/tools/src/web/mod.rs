//! Downloads from the web: [`fetch`] gets the bytes, and [`charset`] decodes them.

pub mod charset;
pub mod fetch;
