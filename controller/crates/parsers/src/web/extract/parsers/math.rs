//! Rewrites formulas as TeX. The bare text of MathML loses its structure, so that `s` over `n` would read as `sn`.

use dom_query::{Document, NodeRef, Selection};

use crate::web::collapse_whitespace;

/// KaTeX, MediaWiki and MathJax put a second rendering beside the MathML, inside one of these.
const WRAPPERS: &str = ".katex, .mwe-math-element, mjx-container";

pub(super) fn rewrite_all(page: &Document) {
    for math in page.select("math:not(math math)").nodes() {
        let wrapper = math.ancestors_it(Some(3)).find(|node| node.is(WRAPPERS));
        let is_block = math.attr("display").as_deref() == Some("block");
        let tex = source(math).unwrap_or_else(|| to_tex(math));
        replace(&wrapper.unwrap_or(*math), &tex, is_block);
    }
    for script in page.select("script[type^='math/tex']").nodes() {
        let is_block = script.attr_or("type", "").contains("display");
        replace(script, &script.text(), is_block);
    }
}

/// The Markdown converter writes a `span` with these classes between dollar signs, and escapes nothing in it.
fn replace(node: &NodeRef<'_>, tex: &str, is_block: bool) {
    let class = if is_block {
        "math math-display"
    } else {
        "math math-inline"
    };
    let span = node.tree.new_element("span");
    span.set_attr("class", class);
    span.set_text(tex.trim());
    node.replace_with(&span);
}

/// Returns the TeX that the formula was made from, if the page has kept it.
fn source(math: &NodeRef<'_>) -> Option<String> {
    let annotation = Selection::from(*math).select("annotation[encoding$='tex' i]");
    let tex = if annotation.exists() {
        annotation.first().text()
    } else {
        math.attr("alttext")?
    };
    (!tex.trim().is_empty()).then(|| tex.into())
}

fn to_tex(node: &NodeRef<'_>) -> String {
    let children = node.element_children();
    let parts: Vec<String> = children.iter().map(to_tex).collect();
    let name = node.node_name().unwrap_or_default();
    match (&*name, parts.as_slice()) {
        ("annotation" | "annotation-xml" | "mphantom", _) => String::new(),
        ("mspace", _) => " ".into(),
        ("mtext" | "ms", _) => format!(r"\text{{{}}}", escape(&node.text())),
        (_, []) => token(node),
        ("mfrac", [top, bottom]) if has_no_line(node) => format!(r"{{{top} \atop {bottom}}}"),
        ("mfrac", [top, bottom]) => format!(r"\frac{{{top}}}{{{bottom}}}"),
        ("msqrt", _) => format!(r"\sqrt{{{}}}", parts.concat()),
        ("mroot", [base, index]) => format!(r"\sqrt[{index}]{{{base}}}"),
        ("msup", [base, upper]) => format!("{}^{{{upper}}}", group(base)),
        ("msub" | "munder", [base, lower]) => format!("{}_{{{lower}}}", group(base)),
        ("mover", [base, upper]) => format!(r"\overset{{{upper}}}{{{base}}}"),
        ("msubsup" | "munderover", [base, lower, upper]) => {
            format!("{}_{{{lower}}}^{{{upper}}}", group(base))
        }
        ("mmultiscripts", _) => multiscripts(&children, &parts),
        ("mfenced", _) => {
            let open = escape(&node.attr_or("open", "("));
            let close = escape(&node.attr_or("close", ")"));
            format!("{open}{}{close}", parts.join(","))
        }
        ("mtable", _) => format!(r"\begin{{matrix}} {} \end{{matrix}}", parts.join(r" \\ ")),
        ("mtr" | "mlabeledtr", _) => parts.join(" & "),
        _ => parts.concat(),
    }
}

/// Whether a fraction is only a stack, as in a binomial coefficient.
fn has_no_line(fraction: &NodeRef<'_>) -> bool {
    let thickness = fraction.attr_or("linethickness", "1");
    thickness.trim_end_matches(char::is_alphabetic).parse() == Ok(0.0)
}

/// Converts an identifier, a number or an operator.
fn token(node: &NodeRef<'_>) -> String {
    // These are the invisible operators, such as the one for function application.
    let text = node
        .text()
        .replace(['\u{2061}', '\u{2062}', '\u{2063}', '\u{2064}'], "");
    let text = escape(&collapse_whitespace(&text));
    if text.len() > 1 && text.bytes().all(|byte| byte.is_ascii_alphabetic()) {
        return format!(r"\operatorname{{{text}}}");
    }
    text
}

/// The base is followed by pairs of a subscript and a superscript. The pairs after `mprescripts` go before the base.
fn multiscripts(children: &[NodeRef<'_>], parts: &[String]) -> String {
    let scripts = |parts: &[String]| {
        let mut tex = String::new();
        for (mark, script) in ['_', '^'].iter().cycle().zip(parts) {
            if !script.is_empty() {
                tex += &format!("{mark}{{{script}}}");
            }
        }
        tex
    };
    let Some((base, rest)) = parts.split_first() else {
        return String::new();
    };
    let is_divider = |child: &NodeRef<'_>| child.has_name("mprescripts");
    match children.iter().skip(1).position(is_divider) {
        Some(divider) => {
            let before = scripts(&rest[divider + 1..]);
            format!("{{}}{before}{}{}", group(base), scripts(&rest[..divider]))
        }
        None => format!("{}{}", group(base), scripts(rest)),
    }
}

fn group(tex: &str) -> String {
    if tex.chars().count() == 1 {
        tex.to_owned()
    } else {
        format!("{{{tex}}}")
    }
}

fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '\\' => escaped += r"\backslash ",
            '{' | '}' | '$' | '%' | '&' | '#' | '_' => escaped.extend(['\\', character]),
            _ => escaped.push(character),
        }
    }
    escaped
}
