//! Assembles a page that React streamed.
//!
//! React first sends a fallback such as "Loading". The content follows in a hidden element, along with a script that moves
//! it into place. Scripts do not run here, so this module makes the same moves.

use std::collections::HashMap;

use dom_query::{Document, NodeData, NodeRef};
use regex::Regex;

/// `$RC` and `$RR` take the IDs of a boundary and of its content. `$RS` takes those of some content and of its placeholder.
const INSTRUCTION: &str = r#"\$R([CRS])\("([^"]+)",\s*"([^"]+)""#;

/// An instruction to put the children of one element in place of another. Both are given by ID.
struct Move {
    content: String,
    placeholder: String,
}

pub(super) fn assemble(page: &Document) {
    if !page.select("template[id]").exists() {
        return;
    }
    let mut by_id = HashMap::new();
    for node in page.select("[id]").nodes() {
        by_id.insert(node.attr_or("id", "").to_string(), *node);
    }
    for step in find_moves(page) {
        let Some(content) = by_id.remove(&step.content) else {
            continue;
        };
        let Some(placeholder) = by_id.remove(&step.placeholder) else {
            continue;
        };
        let is_inside_content = placeholder
            .ancestors_it(None)
            .any(|ancestor| ancestor.id == content.id);
        if is_inside_content {
            continue;
        }
        for node in fallback(&placeholder) {
            node.remove_from_parent();
        }
        for child in content.children() {
            placeholder.insert_before(&child);
        }
        placeholder.remove_from_parent();
    }
}

fn find_moves(page: &Document) -> Vec<Move> {
    let Ok(instruction) = Regex::new(INSTRUCTION) else {
        return Vec::new();
    };
    let mut moves = Vec::new();
    for node in page.select("script, template[data-sid]").nodes() {
        // Where inline scripts are forbidden, React writes each instruction as attributes.
        if let Some(content) = node.attr("data-sid")
            && let Some(placeholder) = node.attr("data-bid").or(node.attr("data-pid"))
        {
            moves.push(Move {
                content: content.into(),
                placeholder: placeholder.into(),
            });
        }
        for call in instruction.captures_iter(&node.text()) {
            let (content, placeholder) = if &call[1] == "S" { (2, 3) } else { (3, 2) };
            moves.push(Move {
                content: call[content].into(),
                placeholder: call[placeholder].into(),
            });
        }
    }
    moves
}

/// Returns the fallback of a boundary, which is written as `<!--$?--><template></template>FALLBACK<!--/$-->`.
fn fallback<'a>(placeholder: &NodeRef<'a>) -> Vec<NodeRef<'a>> {
    let opening = placeholder.prev_sibling().and_then(|node| comment(&node));
    if opening.as_deref() != Some("$?") || !placeholder.attr_or("id", "").contains("B:") {
        return Vec::new();
    }
    let mut nodes = Vec::new();
    let mut depth = 0;
    for node in std::iter::successors(placeholder.next_sibling(), NodeRef::next_sibling) {
        match comment(&node).as_deref() {
            Some("/$") if depth == 0 => return nodes,
            Some("/$") => depth -= 1,
            Some(marker) if marker.starts_with('$') => depth += 1,
            _ => {}
        }
        nodes.push(node);
    }
    Vec::new()
}

fn comment(node: &NodeRef<'_>) -> Option<String> {
    node.query_or(None, |node| match &node.data {
        NodeData::Comment { contents } => Some(contents.to_string()),
        _ => None,
    })
}
