use proptest::{prelude::*, test_runner::RngSeed};
use url::Url;

use super::{feed, html};
use crate::web::extract::Item;

fn url() -> Url {
    Url::parse("https://example.com/").unwrap()
}

fn markdown(page: &str) -> String {
    html::to_markdown(page, &url()).ok().unwrap().text
}

fn entry(item: &str) -> Item {
    let text = format!("<rss version='2.0'><channel><item>{item}</item></channel></rss>");
    feed::parse(&text, &url()).ok().unwrap().items.remove(0)
}

#[test]
fn streamed_content_replaces_its_fallback() {
    let shell = r#"<main><p>Before</p><!--$?--><template id="B:0"></template><!--$--><p>Loading</p><!--/$-->
        <p>Wait</p><!--/$--><p>After</p></main><div hidden>Never shown</div>"#;
    for rest in [
        r#"<div hidden id="S:0"><p>One</p><p>Two</p></div><script>$RC=function(b,c){};$RC("B:0","S:0")</script>"#,
        r#"<div hidden id="S:3"><p>One</p><p>Two</p></div><script>$RR("B:0","S:3",[["a.css"]])</script>"#,
        r#"<div hidden id="S:0"><p>One</p><p>Two</p></div><template data-rci data-bid="B:0" data-sid="S:0"></template>"#,
        r#"<div hidden id="S:0"><template id="P:1"></template><p>Two</p></div><div hidden id="S:1"><p>One</p></div>
            <script>$RS("S:1","P:1")</script><script>$RC("B:0","S:0")</script>"#,
        r#"<div hidden id="S:0"><p>One</p><!--$?--><template id="B:1"></template>Soon<!--/$--></div>
            <script>$RC("B:0","S:0")</script><div hidden id="S:1"><p>Two</p></div><script>$RC("B:1","S:1")</script>"#,
    ] {
        let text = markdown(&format!("{shell}{rest}"));
        assert_eq!(text, "Before\n\nOne\n\nTwo\n\nAfter", "{rest}");
    }
}

#[test]
fn a_stream_that_is_cut_off_or_circular_keeps_its_fallback() {
    let page = r#"<body><!--$?--><template id="B:0"></template>Loading<!--/$-->
        <div hidden id="S:1"><p><template id="B:1"></template></p></div>
        <script>$RC("B:0","S:0");$RC("B:1","S:1")</script>"#;
    assert_eq!(markdown(page).trim(), "Loading");
}

#[test]
fn a_streamed_title_is_the_title() {
    let page = r#"<body><svg><title>Icon</title></svg>Text<template id="P:0"></template>
        <div hidden id="S:0"><title>Late</title></div><script>$RS("S:0","P:0")</script>"#;
    let page = html::to_markdown(page, &url()).ok().unwrap();
    assert_eq!((&*page.title, page.text.trim()), ("Late", "Text"));
}

#[test]
fn mathml_becomes_tex() {
    for (mathml, tex) in [
        ("<mfrac><mi>s</mi><mi>n</mi></mfrac>", r"\frac{s}{n}"),
        (
            "<mfrac linethickness='0px'><mi>n</mi><mi>k</mi></mfrac>",
            r"{n \atop k}",
        ),
        (
            "<msqrt><msup><mi>x</mi><mn>10</mn></msup><mo>&lt;</mo><msub><mi>y</mi><mi>i</mi></msub></msqrt>",
            r"\sqrt{x^{10}<y_{i}}",
        ),
        ("<mroot><mi>x</mi><mn>3</mn></mroot>", r"\sqrt[3]{x}"),
        (
            "<munderover><mo>∑</mo><mn>0</mn><mi>n</mi></munderover><mi>sin</mi><mo>&#x2061;</mo><mi>x</mi>",
            r"∑_{0}^{n}\operatorname{sin}x",
        ),
        (
            "<mo>{</mo><mtable><mtr><mtd><mn>1</mn></mtd><mtd><mn>2</mn></mtd></mtr><mtr><mtd><mn>3</mn></mtd></mtr></mtable>",
            r"\{\begin{matrix} 1 & 2 \\ 3 \end{matrix}",
        ),
        (
            "<mmultiscripts><mi>C</mi><mprescripts/><mn>6</mn><mn>14</mn></mmultiscripts>",
            "{}_{6}^{14}C",
        ),
    ] {
        let text = markdown(&format!("<p>So <math>{mathml}</math>.</p>"));
        assert_eq!(text, format!("So ${tex}$."));
    }
}

#[test]
fn a_formula_with_its_source_appears_once() {
    for formula in [
        r#"<span class="katex"><span class="katex-mathml"><math><semantics><mi>sn</mi>
            <annotation encoding="application/x-tex">s \over n</annotation></semantics></math></span><span class="katex-html">ns</span></span>"#,
        r#"<span class="mwe-math-element"><span style="display: none"><math alttext="s \over n"><mi>sn</mi></math></span><img src="/a.svg"></span>"#,
        r#"<script type="math/tex">s \over n</script>"#,
    ] {
        assert_eq!(
            markdown(&format!("<p>So {formula}.</p>")),
            r"So $s \over n$."
        );
    }
    assert_eq!(markdown("<math display=block><mi>x</mi></math>"), "$$x$$");
}

#[test]
fn code_with_an_element_for_each_line_keeps_its_lines() {
    for lines in [
        "<div>if a &lt; b:</div><div>  <span>go</span>()</div><div></div><div>end</div>",
        "<div>if a &lt; b:<br></div><div>  go()<br></div><div><br></div><div>end<br></div>",
        "<div>if a &lt; b:\n</div><div>  go()\n</div><div>\n</div><div>end\n</div>",
        "<div>if a &lt; b:</div>\n<div>  go()</div>\n<div></div>\n<div>end</div>\n",
        "<div><div>if a &lt; b:</div></div><div><div>  go()</div></div><div><div>\n</div></div>end",
        "<ol><li>if a &lt; b:</li><li>  go()</li><li></li><li>end</li></ol>",
    ] {
        let code = "if a < b:\n  go()\n\nend";
        let bare = markdown(&format!("<pre>{lines}</pre>"));
        assert_eq!(bare, format!("```\n{code}\n```"), "{lines}");
        let marked = markdown(&format!(
            "<pre><code class='language-py'>{lines}</code></pre>"
        ));
        assert_eq!(marked, format!("```py\n{code}\n```"), "{lines}");
    }
}

#[test]
fn a_feed_with_unescaped_characters_keeps_its_entries() {
    let item = entry(
        "<title>Q&A; R&D & 1 < 2 &amp; &#233;&#0;</title><link>https://example.com/?a=1&b=2</link>
        <description><![CDATA[<b>a</b> &amp; b & c]]></description>",
    );
    assert_eq!(item.title, "Q&A; R&D & 1 < 2 & é\u{fffd}");
    assert_eq!(item.url, "https://example.com/?a=1&b=2");
    assert_eq!(item.summary, "a & b & c");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(64) })]

    #[test]
    fn a_title_with_bare_ampersands_is_read_as_written(title in "[a-cé&#=;]{1,12}") {
        prop_assert_eq!(entry(&format!("<title>{title}</title>")).title, title);
    }
}
