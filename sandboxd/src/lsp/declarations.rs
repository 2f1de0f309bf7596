//! Finds symbols by their exact name, in the outlines of the files that contain that name.
//!
//! `workspace/symbol` would not do: servers match it fuzzily, cut its results short, and differ in what they leave out.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use sandboxd_proto::{Reason, Result, daemon::Finding};
use serde_json::{Value, json};

use super::{
    connection::list,
    findings::{RawAnswer, RawFinding},
    navigation::{is_function, symbol_kind},
    project,
    session::Session,
    survey::{self, OUT_OF_TIME, SERVER_FAILED, UNREADABLE},
    text::{self, Text},
};
use crate::process::CLOCK;

/// A name such as `parse`, `Type.method` or `module::Type::method`.
pub(super) struct Name<'a> {
    qualifiers: Vec<&'a str>,
    pub own: &'a str,
}

impl<'a> Name<'a> {
    pub(super) fn parse(text: &'a str) -> Self {
        let mut qualifiers = Vec::from_iter(
            text.split(['.', ':'])
                .map(str::trim)
                .filter(|part| !part.is_empty()),
        );
        let own = qualifiers.pop().unwrap_or_default();
        Self { qualifiers, own }
    }

    /// Whether the qualifiers fit a symbol of `file` that is within `containers`. Before those come the file's
    /// directories, and its own name where a file is a module.
    fn fits(&self, file: &Path, containers: &[String]) -> bool {
        [file.with_extension(""), file.with_file_name("")]
            .iter()
            .any(|module| {
                let mut chain = Vec::from_iter(module.iter().filter_map(|part| part.to_str()));
                chain.extend(containers.iter().map(String::as_str));
                chain.ends_with(&self.qualifiers)
            })
    }
}

/// The type in a Go receiver such as `(*List[T])`, or in a Rust header such as `impl<T> Shape for List<T>`.
fn type_name(container: &str) -> String {
    let mut depth = 0_u32;
    let mut outside_brackets = String::new();
    for character in container.replace("->", "").chars() {
        match character {
            '<' | '[' => depth += 1,
            '>' | ']' => depth = depth.saturating_sub(1),
            _ if depth == 0 => outside_brackets.push(character),
            _ => {}
        }
    }
    let mut words =
        outside_brackets.split(|character| !text::in_word(character) && character != '$');
    words
        .rfind(|word| !word.is_empty())
        .unwrap_or_default()
        .into()
}

/// A search of one file's outline.
struct Search<'a> {
    name: &'a Name<'a>,
    file: &'a Path,
    text: &'a Text,
}

impl Search<'_> {
    /// The recursion is bounded by the JSON parser's depth limit.
    fn collect(&self, symbols: &Value, outer: &[String], found: &mut Vec<RawFinding>) {
        for symbol in list(symbols) {
            let mut containers = outer.to_vec();
            if let Some(container) = symbol["containerName"]
                .as_str()
                .filter(|name| !name.is_empty())
            {
                containers.push(type_name(container));
            }
            let mut own = symbol["name"].as_str().unwrap_or_default();
            // gopls lists a method at the top level, with its receiver.
            if let Some((receiver, method)) = own.rsplit_once(").") {
                containers.push(type_name(receiver));
                own = method;
            }
            let kind = symbol_kind(symbol);
            if own == self.name.own && self.name.fits(self.file, &containers) {
                let finding = Finding {
                    kind: kind.into(),
                    text: [containers.as_slice(), &[own.to_owned()]]
                        .concat()
                        .join("."),
                    ..Default::default()
                };
                found.push(self.place(symbol, finding));
            }
            if !is_function(kind) {
                containers.push(type_name(own));
                self.collect(&symbol["children"], &containers, found);
            }
        }
    }

    /// Places the finding on the name itself. Some servers give the start of the whole declaration.
    fn place(&self, symbol: &Value, finding: Finding) -> RawFinding {
        let range = symbol
            .get("selectionRange")
            .unwrap_or(&symbol["location"]["range"]);
        let mut found = RawFinding::new(Ok(self.file.into()), range, finding);
        let start = self.text.offset(found.position.0, found.position.1);
        if let Some(offset) =
            text::occurrences(&self.text.content, self.name.own).find(|offset| *offset >= start)
        {
            found.position = self.text.lsp_position(offset);
        }
        found
    }
}

impl Session {
    pub(super) async fn find_declarations(
        &mut self,
        query: &str,
        files: &[PathBuf],
        deadline: Duration,
    ) -> Result<RawAnswer> {
        let name = Name::parse(query);
        let mut raw = RawAnswer::default();
        for file in files {
            if CLOCK.now() >= deadline {
                raw.skip_files(1, OUT_OF_TIME);
                continue;
            }
            let Ok(text) = survey::read(file).await else {
                raw.skip_files(1, UNREADABLE);
                continue;
            };
            let was_open = self.documents.contains_key(file);
            // gopls reads any file by itself, and would check the whole package for each one that is opened.
            if !project::is_language(file, &self.server, "go") {
                self.sync_document(file, text.clone());
            }
            let search = Search {
                name: &name,
                file,
                text: &text,
            };
            let found = CLOCK
                .timeout_at(deadline, self.search_outline(&search))
                .await;
            if !was_open {
                self.close(file);
            }
            match found {
                None => raw.skip_files(1, OUT_OF_TIME),
                Some(Ok(found)) => {
                    raw.checked_files += 1;
                    raw.findings.extend(found);
                }
                // The server has no outlines at all.
                Some(Err(failure)) if failure.reason == Reason::InvalidInput => {
                    return Err(failure.hint("give the symbol's path and line"));
                }
                Some(Err(_)) => raw.skip_files(1, SERVER_FAILED),
            }
            self.require_running().await?;
        }
        Ok(raw)
    }

    async fn search_outline(&self, search: &Search<'_>) -> Result<Vec<RawFinding>> {
        let document = json!({"uri": text::uri(search.file)});
        let outline = self
            .ask(
                "textDocument/documentSymbol",
                json!({"textDocument": document}),
            )
            .await?;
        let mut found = Vec::new();
        search.collect(&outline, &[], &mut found);
        let is_script = project::is_language(search.file, &self.server, "typescript")
            || project::is_language(search.file, &self.server, "javascript");
        if !is_script {
            return Ok(found);
        }
        // TypeScript's outline also has imports, and each overload of a function.
        let mut declared: Vec<RawFinding> = Vec::new();
        for symbol in found {
            let (line, character) = symbol.position;
            let params = json!({"textDocument": document, "position": {"line": line, "character": character}});
            let definitions = self.ask("textDocument/definition", params).await?;
            let is_here = |location: &Value| {
                let uri = location.get("targetUri").unwrap_or(&location["uri"]);
                text::path_of(uri).as_deref() == Some(search.file)
            };
            let is_import = list(&definitions).next().is_some() && !list(&definitions).any(is_here);
            if !is_import
                && !declared
                    .iter()
                    .any(|earlier| earlier.finding == symbol.finding)
            {
                declared.push(symbol);
            }
        }
        Ok(declared)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_stands_for_its_type() {
        for container in [
            "List",
            "(*List[T]",
            "impl List",
            "impl<F: Fn() -> u8> From<Vec<F>> for crate::List<F>",
        ] {
            assert_eq!(type_name(container), "List");
        }
    }

    #[test]
    fn qualifiers_name_the_nearest_containers_and_modules() {
        let fits =
            |name| Name::parse(name).fits(Path::new("/work/app/shapes.py"), &["Square".into()]);
        for name in [
            "area",
            "Square.area",
            "shapes::Square::area",
            "app.shapes.Square.area",
            "app.Square.area",
        ] {
            assert!(fits(name), "{name}");
        }
        for name in ["Circle.area", "shapes.area", "other.Square.area"] {
            assert!(!fits(name), "{name}");
        }
    }
}
