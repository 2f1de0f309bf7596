//! Reshapes HTML tables into the only form that Markdown has: one row of headings, and a full grid below it.

use dom_query::{Document, Selection};

const MAX_SPAN: usize = 100;

pub(super) fn reshape_all(page: &Document) {
    // Inner ones first. One that holds a table, code or a section lays the page out, and becomes plain blocks.
    for table in page.select("table").iter().rev() {
        if table.select("table, pre, h1, h2, h3").exists() || table.select("tr").length() < 2 {
            table
                .select("tr, td, th, caption")
                .iter()
                .filter(|part| !is_in_a_grid(part))
                .for_each(|part| part.rename("div"));
            table.rename("div");
        } else {
            table.replace_with_html(format!("<table data-grid>{}</table>", grid(&table)));
        }
    }
}

fn is_in_a_grid(part: &Selection<'_>) -> bool {
    part.is("[data-grid] *")
}

fn grid(table: &Selection<'_>) -> String {
    let span = |cell: &Selection<'_>, name| {
        cell.attr(name)
            .and_then(|span| span.parse().ok())
            .unwrap_or(1)
            .clamp(1, MAX_SPAN)
    };
    // For each column, how many more rows a cell above covers.
    let (mut covered, mut rows) = (Vec::<usize>::new(), Vec::new());
    for row in table.select("tr").iter() {
        let mut cells = Vec::new();
        for cell in row.select("td, th").iter() {
            while covered.get(cells.len()).is_some_and(|rows| *rows > 0) {
                cells.push(String::new());
            }
            let (start, end) = (cells.len(), cells.len() + span(&cell, "colspan"));
            cells.push(cell.inner_html().into());
            cells.resize(end, String::new());
            covered.resize(covered.len().max(end), 0);
            covered[start..end].fill(span(&cell, "rowspan"));
        }
        covered
            .iter_mut()
            .for_each(|rows| *rows = rows.saturating_sub(1));
        rows.push(cells);
    }
    let first = table.select("tr").first();
    if first.select("td").exists() && !first.is("thead > tr") {
        rows.insert(0, vec![String::new()]);
    }
    let row = |(index, cells): (usize, &Vec<String>)| {
        let tag = if index == 0 { "th" } else { "td" };
        format!(
            "<tr>{}</tr>",
            cells
                .iter()
                .map(|cell| format!("<{tag}>{cell}</{tag}>"))
                .collect::<String>()
        )
    };
    format!(
        "{}<tbody>{}</tbody>",
        table.select("caption").html(),
        rows.iter().enumerate().map(row).collect::<String>()
    )
}
