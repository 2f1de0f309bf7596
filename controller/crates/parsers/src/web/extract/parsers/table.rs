//! Reshapes HTML tables into the only form that Markdown has: one header row, and a full grid below it.

use dom_query::{Document, Selection};

const MAX_SPAN: usize = 100;

pub(super) fn reshape_all(page: &Document) {
    // Tables are visited in reverse, so that a nested table is reshaped before the table around it.
    for table in page.select("table").iter().rev() {
        if is_for_layout(&table) {
            convert_to_blocks(&table);
        } else {
            table.replace_with_html(render_grid(&table));
        }
    }
}

/// Whether a table arranges the page, as opposed to holding data.
fn is_for_layout(table: &Selection<'_>) -> bool {
    table.select("table, pre, h1, h2, h3").exists() || table.select("tr").length() < 2
}

fn convert_to_blocks(table: &Selection<'_>) {
    for element in table.select("tr, td, th, caption").iter() {
        // A nested data table stays a table.
        if !element.is("[data-grid] *") {
            element.rename("div");
        }
    }
    table.rename("div");
}

fn render_grid(table: &Selection<'_>) -> String {
    let mut rows = expand_spans(table);
    let first_row = table.select("tr").first();
    let lacks_header = first_row.select("td").exists() && !first_row.is("thead > tr");
    if lacks_header {
        rows.insert(0, vec![String::new()]);
    }
    let mut body = String::new();
    for (index, cells) in rows.iter().enumerate() {
        let tag = if index == 0 { "th" } else { "td" };
        body += "<tr>";
        for cell in cells {
            body += &format!("<{tag}>{cell}</{tag}>");
        }
        body += "</tr>";
    }
    let caption = table.select("caption").html();
    format!("<table data-grid>{caption}<tbody>{body}</tbody></table>")
}

/// Returns the HTML of each cell by row, with empty cells in the positions that a `colspan` or `rowspan` covers.
fn expand_spans(table: &Selection<'_>) -> Vec<Vec<String>> {
    // For each column, how many more rows a cell above covers.
    let mut covered_rows: Vec<usize> = Vec::new();
    let mut rows = Vec::new();
    for row in table.select("tr").iter() {
        let mut cells = Vec::new();
        for cell in row.select("td, th").iter() {
            while covered_rows
                .get(cells.len())
                .is_some_and(|count| *count > 0)
            {
                cells.push(String::new());
            }
            let start = cells.len();
            let end = start + span(&cell, "colspan");
            cells.push(cell.inner_html().into());
            cells.resize(end, String::new());
            covered_rows.resize(covered_rows.len().max(end), 0);
            covered_rows[start..end].fill(span(&cell, "rowspan"));
        }
        for count in &mut covered_rows {
            *count = count.saturating_sub(1);
        }
        rows.push(cells);
    }
    rows
}

fn span(cell: &Selection<'_>, attribute: &str) -> usize {
    let span = cell.attr(attribute).and_then(|span| span.parse().ok());
    span.unwrap_or(1).clamp(1, MAX_SPAN)
}
