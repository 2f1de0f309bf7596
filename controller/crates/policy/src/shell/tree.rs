//! Builds and walks a script's syntax tree, with bounded work and no recursion.

use std::{iter, ops::ControlFlow};

use tree_sitter::{Node, ParseOptions, ParseState, Parser, Tree};

/// The parser reports progress every hundred steps. This many reports is a few mebibytes of ordinary script.
const MAX_PROGRESS_REPORTS: u32 = 30_000;

/// Limits the parser's work on a script and all the scripts nested in it.
#[derive(Default)]
pub(super) struct ParseBudget {
    progress_reports: u32,
}

impl ParseBudget {
    fn spend(&mut self) -> ControlFlow<()> {
        self.progress_reports += 1;
        if self.progress_reports > MAX_PROGRESS_REPORTS {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}

/// Returns `None` if the budget runs out.
pub(super) fn parse(source: &str, budget: &mut ParseBudget) -> Option<Tree> {
    let mut parser = Parser::new();
    let bash = tree_sitter_bash::LANGUAGE.into();
    parser.set_language(&bash).ok()?;
    let mut on_progress = |_: &ParseState| budget.spend();
    let options = ParseOptions::new().progress_callback(&mut on_progress);
    let mut read_from = |offset: usize, _| source.as_bytes().get(offset..).unwrap_or_default();
    parser.parse_with_options(&mut read_from, None, Some(options))
}

/// Yields nodes in source order. A node's children are visited only if `should_enter` is true of the node.
pub(super) fn walk<'tree>(
    tree: &'tree Tree,
    should_enter: impl Fn(&Node<'tree>) -> bool,
) -> impl Iterator<Item = Node<'tree>> {
    let mut cursor = tree.walk();
    iter::successors(Some(tree.root_node()), move |current| {
        if should_enter(current) && cursor.goto_first_child() {
            return Some(cursor.node());
        }
        while !cursor.goto_next_sibling() {
            if !cursor.goto_parent() {
                return None;
            }
        }
        Some(cursor.node())
    })
}

pub(super) fn text<'a>(node: &Node<'_>, source: &'a str) -> &'a str {
    source.get(node.byte_range()).unwrap_or_default()
}

pub(super) fn is_redirection(node: &Node<'_>) -> bool {
    node.kind().ends_with("redirect")
}
