//! `notebook_edit`, and `read` of a notebook.

use sandboxd_tests::{Ran, Rig, Sandbox, Target, host};
use serde_json::{Value, json};

everywhere!(
    one_cell_changes_and_no_byte_outside_it,
    no_placeholder_replaces_a_cells_data
);

const NOTEBOOK: &str = r##"{
 "cells": [
  {
   "attachments": {"a.png": {"image/png": "AA=="}},
   "cell_type": "markdown",
   "id": "title",
   "metadata": {"unknown": [1.50, 1e3, "\u00e9"]},
   "source": "# Café"
  },
  {
   "cell_type": "code",
   "execution_count": 3,
   "id": "sum",
   "metadata": {"tags": ["keep"]},
   "outputs": [
    {"name": "stdout", "output_type": "stream", "text": ["\u001b[1m2\u001b[0m \ud83d\n"]},
    {"data": {"image/png": "AAAA", "text/plain": "<Figure>"}, "metadata": {}, "output_type": "display_data"},
    {"ename": "ValueError", "evalue": "no", "output_type": "error", "traceback": []}
   ],
   "source": [
    "a = 1\n",
    "print(a + 1)"
   ]
  }
 ],
 "metadata": {"zebra": 1.0, "apple": "日本"},
 "nbformat": 4,
 "nbformat_minor": 5
}
"##;

fn edit(sandbox: &Sandbox, mut input: Value) -> Value {
    input["path"] = "a.ipynb".into();
    sandbox.call("notebook_edit", input)
}

fn one_cell_changes_and_no_byte_outside_it(target: Target) {
    let sandbox = target.sandbox();
    let start = NOTEBOOK.find("\"outputs\"").unwrap();
    let end = NOTEBOOK.find("\"source\": [").unwrap();
    let expected = NOTEBOOK
        .replace(&NOTEBOOK[start..end], "\"outputs\": [],\n   ")
        .replace(": 3,", ": null,")
        .replace("a + 1", "\\\"é\\\"");
    let forms: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| {
            format!("\u{feff}{text}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        },
    ];
    for form in forms {
        sandbox.put(&[("a.ipynb", form(NOTEBOOK))]);
        assert_eq!(
            sandbox.text("read", json!({"path": "a.ipynb"})),
            "[cell 0 (markdown, id title)]\n# Café\n[cell 1 (code, id sum)]\na = 1\nprint(a + 1)\n[output: stdout]\n2 \u{fffd}\u{fffd}\u{fffd}\n\
             [output: image/png, text/plain]\n<Figure>\n[output: error]\nValueError: no\n"
        );
        let result = edit(
            &sandbox,
            json!({"cell_id": "sum", "new_source": "a = 1\nprint(\"é\")"}),
        );
        assert!(
            result["text"].as_str().unwrap().contains(
                "+print(\"é\")\n[Replaced cell 1 (code, id sum), and removed its 3 outputs"
            ),
            "{result}"
        );
        assert!(sandbox.get("a.ipynb") == form(&expected));
        edit(
            &sandbox,
            json!({"cell_index": 0, "new_source": "# Tea\nnow"}),
        );
        assert!(sandbox.get("a.ipynb") == form(&expected.replace("# Café", "# Tea\\nnow")));
    }
}

#[test]
fn a_new_cell_goes_where_it_was_asked_for_and_a_wrong_call_changes_nothing() {
    let sandbox = Target::Local.sandbox();
    sandbox.put(&[("a.ipynb", NOTEBOOK)]);
    for (mut place, index) in [
        (json!({"cell_id": "title"}), 1),
        (json!({}), 2),
        (json!({"cell_index": 0}), 0),
        (json!({"cell_index": 2}), 2),
    ] {
        (place["mode"], place["new_source"]) = ("insert".into(), "new".into());
        let data = edit(&sandbox, place)["data"].take();
        let cell = serde_json::from_str::<Value>(
            &String::from_utf8(sandbox.get("a.ipynb"))
                .unwrap()
                .replace("\\ud83d", ""),
        )
        .unwrap()["cells"][index]
            .take();
        assert_eq!(
            [&data["cell_index"], &data["cell_id"], &cell["source"]],
            [&json!(index), &cell["id"], &json!("new")]
        );
        edit(
            &sandbox,
            json!({"mode": "delete", "cell_id": data["cell_id"]}),
        );
        assert_eq!(sandbox.get("a.ipynb"), NOTEBOOK.as_bytes());
    }
    for (input, reason, words) in [
        (
            json!({"mode": "insert", "cell_id": "absent", "new_source": ""}),
            "not_found",
            "title, sum",
        ),
        (
            json!({"cell_index": 2, "new_source": ""}),
            "not_found",
            "count from 0",
        ),
        (
            json!({"new_source": ""}),
            "invalid_input",
            "no cell is named",
        ),
        (
            json!({"cell_index": 0}),
            "invalid_input",
            "new_source is missing",
        ),
        (
            json!({"cell_index": 0, "cell_id": "sum", "mode": "delete"}),
            "invalid_input",
            "both",
        ),
    ] {
        let result = edit(&sandbox, input);
        assert!(
            result["error"]["reason"] == reason && result["text"].as_str().unwrap().contains(words),
            "{result}"
        );
    }
    assert_eq!(sandbox.get("a.ipynb"), NOTEBOOK.as_bytes());
    for (content, words) in [
        (&NOTEBOOK[..300], "at line 15"),
        (r#"{"nbformat": 3, "worksheets": []}"#, "its format is 3"),
    ] {
        sandbox.put(&[("a.ipynb", content)]);
        let result = edit(&sandbox, json!({"mode": "insert", "new_source": ""}));
        let shown = sandbox.text("read", json!({"path": "a.ipynb"}));
        assert!(
            result["text"].as_str().unwrap().contains(words)
                && shown.starts_with("     1\t{")
                && shown.contains(words),
            "{result}"
        );
    }
}

#[test]
fn a_long_notebook_is_read_in_pages_with_its_outputs_cut_short() {
    let sandbox = Target::Local.sandbox();
    let output = json!({"output_type": "stream", "name": "stdout", "text": format!("start{}end", "é".repeat(50_000))});
    let cells = vec![json!({"cell_type": "code", "source": "a\nb", "outputs": [output]}); 100];
    sandbox.put(&[(
        "a.ipynb",
        json!({"cells": cells, "nbformat": 4, "nbformat_minor": 4}).to_string(),
    )]);
    let mut whole = String::new();
    let mut offset = json!(1);
    while !offset.is_null() {
        let mut page = sandbox.call("read", json!({"path": "a.ipynb", "offset": offset}));
        whole += page["text"].as_str().unwrap();
        offset = page["data"]["next_offset"].take();
    }
    assert!(
        whole.len() < 100_000
            && [
                "(code)]\n",
                "\nb\n",
                "start",
                "éend\n",
                "bytes are left out"
            ]
            .iter()
            .all(|part| whole.matches(part).count() >= 99)
    );
    assert!((0..100).all(|index| whole.matches(&format!("[cell {index} ")).count() == 1));
}

#[test]
fn an_approval_shows_the_cell_and_holds_only_for_the_notebook_as_it_was() {
    let rig = Rig::default();
    rig.configure("profile.default.permissions.deny = ['edit(frozen/**)']");
    let sandbox = Target::Local.sandbox_in(rig, &[]);
    sandbox.put(&[("a.ipynb", NOTEBOOK), ("frozen/a.ipynb", NOTEBOOK)]);
    let call = |path| {
        sandbox
            .rig
            .run(&[
                "call",
                "--json",
                "--no-wait",
                &sandbox.id,
                "notebook_edit",
                path,
                "mode=delete",
                "cell_index=0",
            ])
            .json()
    };
    assert_eq!(call("path=frozen/a.ipynb")["status"], "denied");
    let id = call("path=a.ipynb")["call_id"].as_str().unwrap().to_owned();
    let shown = sandbox.rig.run(&["approvals", &id]).ok();
    assert!(
        shown.contains("deletes cell 0 (markdown, id title)") && shown.contains("-# Café"),
        "{shown}"
    );
    sandbox.put(&[("a.ipynb", NOTEBOOK.replace("Café", "Other"))]);
    sandbox.rig.run(&["approve", &id]).ok();
    assert_eq!(
        sandbox.rig.run(&["result", "--json", &id]).json()["error"]["reason"],
        "stale_file"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn conda_nbformat_finds_each_minor_version_valid_and_written_as_it_would_write_it() {
    let sandbox = Target::Local.sandbox();
    let python = |script: &str, directory: &std::path::Path| {
        let mut python = sandbox
            .rig
            .program(host::prefix_of("jupyter-trust").join("bin/python3"));
        Ran::from(
            python
                .args(["-W", "error", "-c", script])
                .current_dir(directory)
                .output()
                .unwrap(),
        )
        .ok()
    };
    let directory = sandbox.rig.directory::<&str>(&[]);
    let make = r#"
import nbformat, nbformat.v4 as v4
for minor in range(6):
    cells = [v4.new_code_cell("a\nb", execution_count=1, outputs=[v4.new_output("stream", text="é")]), v4.new_markdown_cell("c"), v4.new_raw_cell("d")]
    if minor > 0: cells[1].attachments = {"a.png": {"image/png": "AA=="}}
    if minor < 5: [cell.pop("id") for cell in cells]
    notebook = v4.new_notebook(nbformat_minor=minor, cells=cells)
    nbformat.write(notebook, f"{minor}.ipynb")"#;
    python(make, &directory);
    sandbox.put_dir(&directory);
    for minor in 0..6 {
        for mut input in [
            json!({"cell_index": 0, "cell_type": "markdown"}),
            json!({"cell_index": 1, "cell_type": "code", "new_source": "one\r\ntwo\u{2028}three\u{c}\n"}),
            json!({"cell_index": 2, "mode": "delete"}),
            json!({"mode": "insert", "new_source": ""}),
            json!({"mode": "insert", "cell_index": 0, "cell_type": "raw", "new_source": "日本\n"}),
        ] {
            input["path"] = format!("{minor}.ipynb").into();
            sandbox.text("notebook_edit", input);
        }
    }
    let check = r#"
import json, nbformat, pathlib
for minor in range(6):
    text = pathlib.Path(f"{minor}.ipynb").read_bytes().decode()
    notebook = json.loads(text)
    nbformat.validate(notebook)
    assert nbformat.writes(nbformat.reads(text, 4)) + "\n" == text, text
    print(notebook["nbformat_minor"], len({cell.get("id") for cell in notebook["cells"]} - {None}), *[cell["cell_type"] for cell in notebook["cells"]])"#;
    let expected: String = (0..6)
        .map(|minor| {
            format!(
                "{minor} {} raw markdown code code\n",
                if minor == 5 { 4 } else { 0 }
            )
        })
        .collect();
    assert_eq!(python(check, &sandbox.fetch(".")), expected);
}

fn no_placeholder_replaces_a_cells_data(target: Target) {
    let sandbox = target.sandbox();
    sandbox.rig.set_secret("KEY", "made-up-secret");
    let sources = [
        "key = 'made-up-secret'",
        "half = 'SURROGATE'",
        "print('[redacted]')",
    ];
    let cells = sources.map(|source| json!({"cell_type": "code", "source": source}));
    let notebook = json!({"cells": cells, "nbformat": 4, "nbformat_minor": 4}).to_string();
    let notebook = notebook.replace("SURROGATE", r"\ud83d");
    sandbox.put(&[("a.ipynb", &notebook)]);

    for input in [
        json!({"cell_index": 0, "new_source": "token = '[redacted]'"}),
        json!({"mode": "insert", "new_source": "key = '[redacted]'"}),
        json!({"cell_index": 1, "new_source": "part = '\u{fffd}'"}),
    ] {
        let result = edit(&sandbox, input);
        assert!(
            result["text"].as_str().unwrap().contains("hint: use edit"),
            "{result}"
        );
    }
    let outline = sandbox.text("read", json!({"path": "a.ipynb"}));
    let refusal = sandbox.failure(
        "write",
        json!({"path": "a.ipynb", "content": outline}),
        "invalid_input",
    );
    assert!(refusal.contains("notebook_edit"), "{refusal}");
    assert_eq!(sandbox.get("a.ipynb"), notebook.as_bytes());

    assert_eq!(
        edit(
            &sandbox,
            json!({"cell_index": 2, "new_source": "log('[redacted]')"})
        )["status"],
        "ok"
    );
}
