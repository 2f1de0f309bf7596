//! A parsed notebook, whose cells are slices of its original text.

use std::{fmt, ops::Range, path::Path};

use sandboxd_proto::{Failure, Reason, Result, daemon};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::non_finite;

pub(super) struct Document<'a> {
    pub text: &'a str,
    /// The list of cells, with its brackets.
    pub list: &'a str,
    pub cells: Vec<Object<'a>>,
    /// Whether the notebook's format version gives cells an ID.
    pub has_ids: bool,
}

/// A JSON object whose values are unparsed slices of the file.
#[derive(Default)]
pub(super) struct Object<'a> {
    pub text: &'a str,
    pub members: Vec<(String, &'a str)>,
}

impl<'a> Document<'a> {
    pub(super) fn parse(text: &'a str, path: &Path) -> Result<Self> {
        let invalid_because = |problem: &dyn fmt::Display| invalid(path, problem);
        let top = Object::parse(text).map_err(|error| invalid_because(&error))?;
        match top.value::<u64>("nbformat") {
            Some(4) => {}
            Some(other) => {
                return Err(invalid_because(&format_args!("its format is {other}"))
                    .hint("convert it with `jupyter nbconvert --to notebook`"));
            }
            None => return Err(invalid_because(&"it has no nbformat")),
        }
        let list = top
            .get("cells")
            .ok_or_else(|| invalid_because(&"it has no cells"))?;
        let cells = parse_objects(list)
            .ok_or_else(|| invalid_because(&"its cells are not a list of objects"))?;
        Ok(Self {
            text,
            list,
            cells,
            has_ids: top.value::<u64>("nbformat_minor") >= Some(5),
        })
    }

    /// Returns the position of `slice`, which must be a slice of the text.
    pub(super) fn range(&self, slice: &str) -> Range<usize> {
        let start = slice.as_ptr().addr() - self.text.as_ptr().addr();
        start..start + slice.len()
    }

    pub(super) fn cell_range(&self, index: usize) -> Range<usize> {
        self.range(self.cells[index].text)
    }

    pub(super) fn describe(&self, index: usize) -> daemon::Cell {
        let cell = &self.cells[index];
        daemon::Cell {
            index: index as u64,
            id: format!("{:.100}", cell.text_of("id")),
            cell_type: format!("{:.100}", cell.text_of("cell_type")),
        }
    }
}

pub(super) fn invalid(path: &Path, problem: &dyn fmt::Display) -> Failure {
    Reason::InvalidInput
        .because(format!(
            "{} is not a notebook of format 4: {problem}",
            path.display()
        ))
        .hint("fix it with edit, or replace it with write")
}

pub(super) fn parse_objects(list: &str) -> Option<Vec<Object<'_>>> {
    parse_list(list)?
        .into_iter()
        .map(|item| Object::parse(item).ok())
        .collect()
}

/// Splits a JSON list into the text of its items.
pub(super) fn parse_list(list: &str) -> Option<Vec<&str>> {
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(list) {
        return Some(items.into_iter().map(RawValue::get).collect());
    }
    let masked = non_finite::mask(list)?;
    let items = serde_json::from_str::<Vec<&RawValue>>(&masked).ok()?;
    let unmask = |item: &RawValue| non_finite::unmask(item.get(), &masked, list);
    Some(items.into_iter().map(unmask).collect())
}

impl<'a> Object<'a> {
    pub(super) fn parse(text: &'a str) -> serde_json::Result<Self> {
        let error = match serde_json::from_str(text) {
            Ok(object) => return Ok(Self { text, ..object }),
            Err(error) => error,
        };
        let masked = non_finite::mask(text).ok_or(error)?;
        let object: Object<'_> = serde_json::from_str(&masked)?;
        let members = object
            .members
            .into_iter()
            .map(|(name, value)| (name, non_finite::unmask(value, &masked, text)))
            .collect();
        Ok(Self { text, members })
    }

    /// Returns a member that is an object.
    pub(super) fn object(&self, key: &str) -> Option<Self> {
        Self::parse(self.get(key)?).ok()
    }

    /// Of two members with one name, the last counts, as it does for Jupyter.
    pub(super) fn get(&self, key: &str) -> Option<&'a str> {
        self.members
            .iter()
            .rfind(|(name, _)| name == key)
            .map(|(_, value)| *value)
    }

    pub(super) fn value<T: Deserialize<'a>>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.get(key)?).ok()
    }

    /// Returns a member that is a string or a list of strings, as one string. Empty if it is neither.
    pub(super) fn text_of(&self, key: &str) -> String {
        if let Some(value) = self.get(key)
            && value.starts_with('"')
        {
            return lossy_string(value);
        }
        let lines = self.value::<Vec<&RawValue>>(key).unwrap_or_default();
        lines
            .into_iter()
            .map(|line| lossy_string(line.get()))
            .collect()
    }
}

/// Parses a JSON string that may hold a lone surrogate. Python writes one if a program printed it.
fn lossy_string(json: &str) -> String {
    struct Lossy;
    impl Visitor<'_> for Lossy {
        type Value = String;

        fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
            out.write_str("a string")
        }

        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
            Ok(String::from_utf8_lossy(bytes).into_owned())
        }
    }
    serde_json::Deserializer::from_str(json)
        .deserialize_bytes(Lossy)
        .unwrap_or_default()
}

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'a> Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = members.next_entry::<String, &RawValue>()? {
            self.members.push((name, value.get()));
        }
        Ok(self)
    }
}
