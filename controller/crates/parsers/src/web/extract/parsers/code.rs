//! Flattens code blocks that have an element for each line. Markdown would put a blank line around each such element.

use dom_query::{Document, NodeRef};

const LINE_ELEMENTS: [&str; 4] = ["div", "p", "li", "tr"];

pub(super) fn flatten_all(page: &Document) {
    for block in page.select("pre:not(pre pre)").nodes() {
        if !block.descendants_it().any(|node| is_line(&node)) {
            continue;
        }
        let mut text = String::new();
        write_children(block, &mut text);
        let text = text.trim_matches('\n');
        // The class of a `code` element names the language, so the element stays.
        let code = block.descendants_it().find(|node| node.has_name("code"));
        match code {
            Some(code) => {
                code.remove_from_parent();
                code.set_text(text);
                block.remove_children();
                block.append_child(&code);
            }
            None => block.set_text(text),
        }
    }
}

fn is_line(node: &NodeRef<'_>) -> bool {
    LINE_ELEMENTS.iter().any(|name| node.has_name(name))
}

fn write_children(parent: &NodeRef<'_>, text: &mut String) {
    for node in parent.children() {
        if node.is_text() {
            if !is_between_lines(&node) {
                text.push_str(&node.text());
            }
        } else if node.has_name("br") {
            text.push('\n');
        } else if is_line(&node) {
            write_line(&node, text);
        } else {
            write_children(&node, text);
        }
    }
}

fn write_line(line: &NodeRef<'_>, text: &mut String) {
    if !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    let start = text.len();
    write_children(line, text);
    if !text[start..].ends_with('\n') {
        text.push('\n');
    }
}

/// Whether a text node is only the line break that the page's source has next to a line's element.
fn is_between_lines(node: &NodeRef<'_>) -> bool {
    let text = node.text();
    let neighbours = [node.prev_sibling(), node.next_sibling()];
    text.contains('\n') && text.trim().is_empty() && neighbours.iter().flatten().any(is_line)
}
