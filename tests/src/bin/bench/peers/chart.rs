//! The medians as bars, in SVG. Each kind of work has a scale of its own, which starts at zero.

use super::NAMES;
use crate::figures::Times;

const COLOURS: [&str; 5] = ["#b5b5b5", "#1f6fd0", "#7fb0ea", "#7a7a7a", "#7a7a7a"];
const PANEL: (usize, usize) = (420, 135);
const LONGEST: f64 = 210.0;

pub(super) fn draw(rows: &[(&str, Vec<Times>)]) -> String {
    let width = 2 * PANEL.0;
    let height = rows.len().div_ceil(2) * PANEL.1 + 34;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">
<rect width="{width}" height="{height}" fill="#fff"/>
<text x="12" y="20" fill="#555">Median time in milliseconds. Shorter is better.</text>
"##
    );
    for (index, (what, times)) in rows.iter().enumerate() {
        let left = index % 2 * PANEL.0 + 12;
        let top = index / 2 * PANEL.1 + 48;
        let most = times.iter().map(|times| times.p50).fold(0.0, f64::max);
        svg += &format!(
            "<text x=\"{left}\" y=\"{top}\" font-weight=\"bold\">{}</text>\n",
            what.replace('`', "")
        );
        for (who, times) in times.iter().enumerate() {
            let x = left + 122;
            let y = top + 8 + 20 * who;
            let length = (times.p50 / most * LONGEST).max(1.0);
            let figure = times.to_string();
            svg += &format!(
                r#"<text x="{left}" y="{0}">{1}</text><rect x="{x}" y="{y}" width="{length:.0}" height="15" fill="{2}"/><text x="{3:.0}" y="{0}">{4}</text>
"#,
                y + 12,
                NAMES[who],
                COLOURS[who],
                x as f64 + length + 6.0,
                figure.split(' ').next().unwrap(),
            );
        }
    }
    svg + "</svg>\n"
}
