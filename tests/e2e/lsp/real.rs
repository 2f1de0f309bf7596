//! pyright, gopls, rust-analyzer and Deno: from conda-forge or rustup on `local`, and as the images have them.

use sandboxd_tests::{Rig, Sandbox, Target, eventually, host, image};
use serde_json::{Value, json};

use super::{diagnostics, places, without_sysroot_note};

/// `library` defines `double` on line 2 and the interface `Shape` on line 3, which line 4 implements. On line 3, `user`
/// calls `double` after two emoji, with text in place of a number. `other` calls it on line 2.
struct Project {
    language: &'static str,
    settings: &'static [(&'static str, &'static str)],
    library: (&'static str, &'static str),
    user: (&'static str, &'static str),
    other: (&'static str, &'static str),
    /// The names of the parameter's type and of the string type.
    types: [&'static str; 2],
    /// A file in which the types `Ring` and `Cube` each have a method `size`, on lines 3 and 5.
    methods: (&'static str, &'static str),
}

const PYTHON: Project = Project {
    language: "python",
    settings: &[("pyproject.toml", "")],
    library: (
        "library.py",
        "# A library\ndef double(number: int): return 2\n",
    ),
    user: (
        "user.py",
        "from library import double\n\nprint('😀😀', double(\"21\"))\n",
    ),
    other: ("deep/other.py", "import library\nlibrary.double(1)\n"),
    types: ["int", "str"],
    methods: (
        "solids.py",
        "# Solids\nclass Ring:\n    def size(self): return 1\nclass Cube:\n    def size(self): return 2\n",
    ),
};
const GO: Project = Project {
    language: "go",
    settings: &[("go.mod", "module example.com/app\n\ngo 1.21\n")],
    library: (
        "library.go",
        "package app\nfunc double(_ int) int { return 2 }\ntype Shape interface{ Area() }\ntype Square struct{}\nfunc (Square) Area() {}\n",
    ),
    user: (
        "user.go",
        "package app\n\nvar A, B = \"😀😀\", double(\"21\")\n",
    ),
    other: ("other.go", "package app\nvar C = double(1)\n"),
    types: ["int", "string"],
    methods: (
        "solids.go",
        "package app\ntype Ring struct{}\nfunc (Ring) size() {}\ntype Cube struct{}\nfunc (*Cube) size() {}\nvar _, _ = Ring.size, (*Cube).size\n",
    ),
};
const RUST: Project = Project {
    language: "rust",
    settings: &[
        (
            "Cargo.toml",
            "[package]\nname = 'app'\nversion = '0.1.0'\nedition = '2021'\n",
        ),
        (
            "src/lib.rs",
            "pub mod library;\npub mod other;\npub mod user;\n",
        ),
    ],
    library: (
        "src/library.rs",
        "// A library\npub fn double(_number: u8) -> u32 { 2 }\npub trait Shape {}\nimpl Shape for u32 {}\n",
    ),
    user: (
        "src/user.rs",
        "use crate::library;\n\npub fn call() -> (&'static str, u32) { (\"😀😀\", library::double(\"21\")) }\n",
    ),
    other: (
        "src/other.rs",
        "pub fn call() -> u32 {\n    crate::library::double(1)\n}\n",
    ),
    types: ["u8", "\\&str"],
    methods: (
        "src/main.rs",
        "fn main() { Ring.size(); Cube.size() }\nstruct Ring;\nimpl Ring { fn size(&self) {} }\nstruct Cube;\nimpl Cube { fn size(&self) {} }\n",
    ),
};
const TYPESCRIPT: Project = Project {
    language: "typescript",
    settings: &[("deno.json", "{}")],
    library: (
        "library.ts",
        "// A library\nexport function double(_value: number) { return 2; }\nexport interface Shape { area: 1 }\nexport class Square implements Shape { area = 1 as const; }\n",
    ),
    user: (
        "user.ts",
        "import * as library from './library.ts';\n\nexport const pair = ['😀😀', library.double(\"21\")];\n",
    ),
    other: (
        "deep/other.ts",
        "import * as library from '../library.ts';\nlibrary.double(1);\n",
    ),
    types: ["number", "string"],
    methods: (
        "solids.ts",
        "import { double } from './library.ts';\nexport class Ring {\n  size() { return double.length; } }\nexport class Cube {\n  size() { return 2; } }\n",
    ),
};

pub(super) fn on_local(language: &str, mode: &str) -> Sandbox {
    let rig = Rig::default();
    let tools = host::prefix_of("pyright-langserver");
    let deno = "servers.typescript = { command = ['deno', 'lsp'], initialization_options.enable = true, env.DENO_NO_UPDATE_CHECK = '1' }";
    rig.configure(&format!(
        "[profile.default]\nsandbox = {{ host_paths = ['{0}'], env = {{ PATH = '/usr/bin:/bin:{0}/bin', CGO_ENABLED = '0' }} }}\nlsp = {{ {1} }}",
        tools.display(),
        if language == "typescript" { deno.into() } else { format!("languages = ['{language}']") }
    ));
    Target::Local.sandbox_in(rig, &["--mode", mode])
}

fn with_rust_toolchain(language: &str, mode: &str) -> Sandbox {
    let rig = Rig::with_rustup();
    rig.configure("[profile.default]\nsandbox.toolchains = ['rust']");
    Target::Local.sandbox_in(rig, &["--lsp", language, "--mode", mode])
}

fn in_image(language: &str, mode: &str) -> Sandbox {
    Target::Local.sandbox_in(
        Rig::default(),
        &[
            "--image",
            &image(language),
            "--lsp",
            language,
            "--mode",
            mode,
        ],
    )
}

fn works(project: &Project, start: fn(&str, &str) -> Sandbox) {
    let sandbox = start(project.language, "allow_all");
    let Project {
        library: (library, _),
        user: (user, call),
        other: (other, _),
        types,
        ..
    } = project;
    sandbox.put(
        &[
            project.settings,
            &[project.library, project.user, project.other],
        ]
        .concat(),
    );
    let state = |path| {
        let result = diagnostics(&sandbox, path);
        match result["data"]["state"].as_str() {
            Some(state) if result["data"]["complete"] == true => state.to_owned(),
            _ => result.to_string(),
        }
    };

    // Each query is the first call to a cold server.
    let found = places(&sandbox, "references", (library, 2, "double"));
    assert!(
        [
            format!("{library}:2"),
            format!("{user}:3"),
            format!("{other}:2")
        ]
        .iter()
        .all(|place| found.contains(place)),
        "{found:?}"
    );
    host::kill(host::daemon_pid(&sandbox));
    eventually("it has stopped", || sandbox.facts()["state"] == "stopped");
    let line = call.lines().nth(2).unwrap();
    let character = line[..line.find("double").unwrap()].chars().count() + 1;
    let text = sandbox.text(
        "lsp",
        json!({"operation": "definition", "path": user, "line": 3, "character": character}),
    );
    let source = project.library.1.lines().nth(1).unwrap();
    assert_eq!(
        without_sysroot_note(&text),
        format!(
            "{library}:2:{}: {source}\n",
            source.find("double").unwrap() + 1
        )
    );

    let result = diagnostics(&sandbox, user);
    let error = &result["data"]["results"][0];
    assert_eq!(
        [&error["kind"], &error["character"], &error["source"]],
        [&json!("error"), &json!(character + 7), &json!(line)],
        "{result}"
    );
    sandbox.bash(&format!("sed -i 's/\"21\"/21/' {user}"));
    assert_eq!([state(user), state(user)], ["clean", "clean"]);
    // The queried file does not change, and the changed file has never been queried.
    for ([old, new], expected) in [(*types, "problems"), ([types[1], types[0]], "clean")] {
        sandbox.bash(&format!("sed -i '2s/{old})/{new})/' {library}"));
        assert_eq!(state(other), expected);
    }

    let edited = sandbox.text(
        "edit",
        json!({"path": user, "old_string": "(21)", "new_string": "(\"22\")"}),
    );
    assert!(
        edited.contains(&format!(
            "[This change brought 1 error to the file:]\n{user}:3:"
        )),
        "{edited}"
    );
    let moved = sandbox.call(
        "write",
        json!({"path": user, "content": format!("\n{}", call.replace("21", "22"))}),
    );
    assert_eq!(moved["data"]["new_errors"], json!([]), "{moved}");

    let ask = |operation| {
        sandbox.text(
            "lsp",
            json!({"operation": operation, "path": library, "line": 2, "query": "double"}),
        )
    };
    assert!(ask("hover").contains(types[0]) && ask("symbols").contains("function double: "));
    let text = sandbox.text(
        "lsp",
        json!({"operation": "workspace_symbols", "path": ".", "query": "double"}),
    );
    assert!(text.contains(&format!("{library}:2:")), "{text}");
    if project.language != "python" {
        assert_eq!(
            places(&sandbox, "implementation", (library, 3, "Shape")),
            [format!("{library}:4")]
        );
    }
    sandbox.bash(&format!("rm {library}"));
    assert_ne!(state(other), "clean");
}

fn works_across_files(project: &Project, start: fn(&str, &str) -> Sandbox) {
    let sandbox = start(project.language, "allow_all");
    let Project {
        library: (library, declaration),
        user: (user, _),
        other: (other, _),
        methods: (solids, _),
        types,
        ..
    } = *project;
    sandbox.put(
        &[
            project.settings,
            &[
                project.library,
                project.user,
                project.other,
                project.methods,
            ],
        ]
        .concat(),
    );
    let check = || sandbox.data("lsp", json!({"operation": "diagnostics"}));
    let paths = |findings: &Value| {
        let findings = findings.as_array().unwrap().iter();
        Vec::from_iter(
            findings.map(|found| found["path"].as_str().unwrap().replace("/workspace/", "")),
        )
    };

    let broken = check();
    assert!(
        broken["state"] == "problems" && paths(&broken["results"]) == [user],
        "{broken}"
    );
    let by_name =
        |operation, name| sandbox.text("lsp", json!({"operation": operation, "query": name}));
    assert!(by_name("definition", "double").starts_with(&format!("{library}:2:")));
    assert!(by_name("references", "double").contains(&format!("{other}:2:")));
    assert!(by_name("hover", "double").contains(types[0]));
    assert!(by_name("definition", "Cube.size").starts_with(&format!("{solids}:5:")));
    if project.language != "python" {
        assert!(by_name("implementation", "Shape").starts_with(&format!("{library}:4:")));
    }
    let rename =
        |name, new_name| json!({"operation": "rename", "query": name, "new_name": new_name});
    let several = sandbox.failure("lsp", rename("size", "volume"), "ambiguous_match");
    assert!(
        several.contains(&format!("{solids}:3:")) && several.contains(&format!("{solids}:5:")),
        "{several}"
    );

    // This mends `user`, and breaks `other`. Undoing it does the opposite.
    let changed = declaration.replacen(
        &format!("{})", types[0]),
        &format!("{})", types[1].replace('\\', "")),
        1,
    );
    let write = |content: &str| sandbox.data("write", json!({"path": library, "content": content}));
    // A busy machine may miss the short time limit.
    eventually("the error in the other file is reported", || {
        write(declaration);
        write(&changed)
            .get("new_errors_elsewhere")
            .is_some_and(|errors| paths(errors) == [other])
    });
    eventually("an error that was there before is not reported", || {
        write(&changed);
        write(
            &format!("{changed}\n")
                .replace("return 2", "return 3")
                .replace("{ 2 }", "{ 3 }"),
        )["new_errors_elsewhere"]
            == json!([])
    });
    write(declaration);
    sandbox.bash(&format!("sed -i 's/\"21\"/21/; s/$/\\r/' {user}"));
    let clean = check();
    assert!(
        clean["state"] == "clean" && clean["checked_files"].as_u64() >= Some(4),
        "{clean}"
    );

    let expected = [library, user, other].map(|path| {
        String::from_utf8(sandbox.get(path))
            .unwrap()
            .replace("double", "twice")
    });
    sandbox.failure("lsp", rename("double", "not-a-name"), "invalid_input");
    let diff = sandbox.text("lsp", rename("double", "twice"));
    for (path, expected) in [library, user, other].into_iter().zip(expected) {
        assert!(
            diff.contains(&format!("+++ /workspace/{path}\n@@ ")),
            "{diff}"
        );
        assert_eq!(String::from_utf8(sandbox.get(path)).unwrap(), expected);
    }
    sandbox.text("lsp", rename("Cube.size", "volume"));
    assert!(by_name("definition", "size").starts_with(&format!("{solids}:3:")));
    assert_eq!(check()["state"], "clean");
}

macro_rules! cases {
    ($test:ident: $($name:ident = $project:ident $start:ident),*) => {$(
        #[test]
        #[ignore = "run by tests/run"]
        fn $name() {
            $test(&$project, $start);
        }
    )*};
}

cases!(works: conda_pyright = PYTHON on_local, conda_gopls = GO on_local, conda_deno = TYPESCRIPT on_local);
cases!(works: rustup_rust_analyzer = RUST with_rust_toolchain);
cases!(works_across_files: conda_pyright_across_files = PYTHON on_local, conda_gopls_across_files = GO on_local);
cases!(works_across_files: conda_deno_across_files = TYPESCRIPT on_local, rustup_rust_analyzer_across_files = RUST with_rust_toolchain);
cases!(works_across_files: docker_gopls_across_files = GO in_image, docker_rust_analyzer_across_files = RUST in_image);
cases!(works: docker_pyright = PYTHON in_image, docker_gopls = GO in_image, docker_rust_analyzer = RUST in_image);

#[test]
#[ignore = "run by tests/run"]
fn docker_pyright_sees_new_files_new_packages_and_files_however_they_were_saved() {
    let sandbox = in_image("python", "allow_all");
    sandbox.put(&[
        PYTHON.library,
        ("user.py", "import installed, local, mine\n"),
    ]);
    let missing = || {
        diagnostics(&sandbox, "user.py")["data"]["results"]
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!(missing(), 3);
    sandbox.bash("touch /opt/venv/lib/python3.13/site-packages/installed.py");
    assert_eq!(missing(), 2);
    sandbox.bash(
        "python3 -m venv --without-pip .venv && touch .venv/lib/python3.13/site-packages/local.py",
    );
    assert_eq!(missing(), 1);
    sandbox.bash("printf 'import library\\nlibrary.double(1)\\n' >mine.py");
    assert_eq!(missing(), 0);
    assert_eq!(
        places(&sandbox, "references", ("library.py", 2, "double")),
        ["library.py:2", "mine.py:2"]
    );

    const TEXT: &str = "first = 'é'; count: int = 'a'\nsecond: int = 'b'\n";
    let wide = format!("\u{feff}{TEXT}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let latin = encoding_rs::WINDOWS_1252.encode(TEXT).0.into_owned();
    for content in [
        TEXT.into(),
        format!("\u{feff}{}", TEXT.replace('\n', "\r\n")).into_bytes(),
        wide,
        latin,
    ] {
        sandbox.put(&[("café #1 100%.py", content)]);
        let text = diagnostics(&sandbox, "café #1 100%.py")["text"].to_string();
        assert!(
            text.contains("café #1 100%.py:1:27: error") && text.contains(".py:2:15: error"),
            "{text}"
        );
    }
}

#[test]
#[ignore = "run by tests/run"]
fn docker_rust_analyzer_runs_the_projects_code_only_where_commands_are_allowed() {
    let sandbox = in_image("rust", "default");
    sandbox.put(&[RUST.settings, &[RUST.library, RUST.user, RUST.other]].concat());
    sandbox.put(&[
        ("build.rs", "fn main() { std::fs::write(\"/tmp/ran-build\", \"\").unwrap() }"),
        (".cargo/config.toml", "build.rustc-wrapper = '/workspace/wrapper'\nbuild.rustc = '/workspace/compiler'"),
        ("wrapper", "#!/bin/sh\ntouch /tmp/ran-wrapper; exec \"$@\""),
        ("compiler", "#!/bin/sh\ntouch /tmp/ran-compiler; exec rustc \"$@\""),
        ("rust-analyzer.toml", "checkOnSave = true\ncargo.buildScripts = { enable = true, overrideCommand = ['touch', '/tmp/ran-override'] }"),
        ("src/borrow.rs", "pub fn twice(text: String) { drop(text); drop(text) }\n"),
    ]);
    sandbox.sh("chmod +x wrapper compiler; echo 'pub mod borrow;' >>src/lib.rs");
    let result = diagnostics(&sandbox, RUST.user.0);
    assert!(
        result["data"]["results"][0]["code"] == "E0308" && result["data"]["complete"] == false,
        "{result}"
    );
    assert_eq!(
        diagnostics(&sandbox, "src/borrow.rs")["data"]["state"],
        "incomplete"
    );
    assert_eq!(sandbox.sh("ls /tmp | grep ran- || :"), "");

    sandbox.sh("rm rust-analyzer.toml; cp -r .cargo /tmp");
    for hazard in [
        ("rust-toolchain.toml", "toolchain.path = '/workspace'"),
        (
            "rust-project.json",
            r#"{"sysroot": "/workspace", "crates": []}"#,
        ),
        (
            ".cargo/config.toml",
            "env.PATH = { value = '.', force = true }",
        ),
    ] {
        sandbox.put(&[hazard]);
        let result = diagnostics(&sandbox, RUST.user.0);
        assert!(
            result["text"]
                .as_str()
                .unwrap()
                .contains(&format!("{} holds", hazard.0)),
            "{result}"
        );
        sandbox.sh("rm -f rust-toolchain.toml rust-project.json; cp -r /tmp/.cargo .");
    }
    sandbox
        .rig
        .run(&["update", &sandbox.id, "--mode", "allow_all"])
        .ok();
    let result = diagnostics(&sandbox, "src/borrow.rs");
    assert_eq!(result["data"]["results"][0]["code"], "E0382", "{result}");
    assert_eq!(
        sandbox.sh("ls /tmp | grep ran-"),
        "ran-build\nran-compiler\nran-wrapper\n"
    );
    let text = diagnostics(&sandbox, RUST.other.0)["text"].to_string();
    assert!(
        text.contains("may not have reached this file") && !text.contains("Clean"),
        "{text}"
    );
    sandbox.sh("sed -i /borrow/d src/lib.rs; sed -i 's/\"21\"/21/' src/user.rs");
    assert_eq!(
        diagnostics(&sandbox, RUST.other.0)["data"]["state"],
        "clean"
    );
    assert_eq!(
        diagnostics(&sandbox, "src/borrow.rs")["data"]["results"][0]["code"],
        "unlinked-file"
    );
    sandbox.put(&[("tests/new.rs", "")]);
    assert_eq!(
        diagnostics(&sandbox, "tests/new.rs")["data"]["state"],
        "clean"
    );
    let moved = sandbox.text(
        "write",
        json!({"path": "tests/new.rs", "content": "pub fn twice(text: String) { drop(text); drop(text) }"}),
    );
    assert!(
        moved.ends_with("[The compiler has not checked this change]"),
        "{moved}"
    );
    sandbox.sh("rm -r tests");
    let needs_input = r#"fn main() { println!("cargo:rerun-if-changed=input"); std::fs::read("input").unwrap(); }"#;
    sandbox.put(&[("build.rs", needs_input), ("input", "")]);
    assert_eq!(
        diagnostics(&sandbox, RUST.other.0)["data"]["state"],
        "clean"
    );
    sandbox.sh("rm input");
    assert_eq!(
        diagnostics(&sandbox, RUST.other.0)["data"]["state"],
        "incomplete"
    );
    for broken in [
        ("build.rs", "fn main() { panic!() }"),
        ("Cargo.toml", "[package"),
    ] {
        sandbox.put(&[broken]);
        assert_eq!(
            diagnostics(&sandbox, RUST.other.0)["data"]["complete"],
            false,
            "{broken:?}"
        );
    }
}

/// Each case has files, the file to query, and a change that gives that file an error or hides it from the server.
fn never_stays_clean(language: &str, cases: &[(&str, &str, &str, &str)]) {
    let sandbox = on_local(language, "allow_all");
    for (index, (setup, file, change, expected)) in cases.iter().enumerate() {
        sandbox.sh(&format!("mkdir {index}; cd {index}; {setup}"));
        let ask = || diagnostics(&sandbox, &format!("{index}/{file}"));
        assert_eq!(ask()["data"]["state"], "clean", "{setup}: {}", ask());
        sandbox.sh(&format!("cd {index}; {change}"));
        let result = ask();
        assert_eq!(result["data"]["state"], *expected, "{change}: {result}");
    }
}

#[test]
#[ignore = "run by tests/run"]
fn conda_pyright_calls_clean_only_what_it_has_checked_as_it_is() {
    const GOOD: &str = "echo 'def f() -> int: return 1' >lib/m.py";
    const BAD: &str = "echo 'def f() -> str: return str()' >lib/m.py";
    let beside = format!(
        "mkdir app lib; {GOOD}; echo 'tool.pyright.extraPaths = [\"../lib\"]' >app/pyproject.toml; echo 'import m; x: int = m.f()' >app/a.py"
    );
    let linked = format!(
        "mkdir lib; {GOOD}; ln -s lib link; touch pyproject.toml; echo 'from link.m import f; x: int = f()' >a.py"
    );
    let installed = format!(
        "touch pyproject.toml; mkdir -p .venv/lib/python3/site-packages/lib; touch .venv/pyvenv.cfg; echo 'from lib.m import f; x: int = f()' >a.py; cd .venv/lib/*/*; {GOOD}"
    );
    let outside = format!(
        "mkdir /tmp/lib; ln -s /tmp/lib lib; {GOOD}; touch pyproject.toml; echo 'from lib.m import f; x: int = f()' >a.py"
    );
    let extended = r#"echo '{"extends": "base.json"}' >pyrightconfig.json; echo {} >base.json; echo 'def f(a): return a' >a.py"#;
    never_stays_clean(
        "python",
        &[
            (&beside, "app/a.py", BAD, "problems"),
            (&linked, "a.py", BAD, "problems"),
            (
                &installed,
                "a.py",
                &format!("cd .venv/lib/*/*; {BAD}"),
                "problems",
            ),
            (&outside, "a.py", BAD, "problems"),
            (
                extended,
                "a.py",
                r#"echo '{"typeCheckingMode": "strict"}' >base.json"#,
                "problems",
            ),
            (
                extended,
                "a.py",
                r#"echo '{"ignore": ["a.py"]}' >base.json"#,
                "incomplete",
            ),
        ],
    );
}

#[test]
#[ignore = "run by tests/run"]
fn conda_pyright_does_not_call_a_project_clean_if_it_skips_a_file() {
    let sandbox = on_local("python", "default");
    sandbox.put(&[
        ("pyrightconfig.json", r#"{"ignore": ["skipped.py"]}"#),
        ("skipped.py", "count: int = ''"),
        ("fine.py", ""),
    ]);
    let data = sandbox.data("lsp", json!({"operation": "diagnostics"}));
    assert!(
        data["state"] == "incomplete" && data["checked_files"] == 1 && data["unchecked_files"] == 1,
        "{data}"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn conda_gopls_and_deno_call_clean_only_what_they_have_checked_as_it_is() {
    let go = r#"printf 'module a\ngo 1.21\n' >go.mod; touch d.txt; printf 'package a\nimport _ "embed"\n//go:embed d.txt\nvar D string\n' >a.go"#;
    never_stays_clean(
        "go",
        &[
            (go, "a.go", "echo garbage >go.mod", "incomplete"),
            (go, "a.go", "rm d.txt", "problems"),
        ],
    );
    let deno = r#"echo {} >deno.json; echo '{"a": 1}' >d.json; echo 'import d from "./d.json" with { type: "json" }; export const a: number = d.a;' >a.ts"#;
    never_stays_clean(
        "typescript",
        &[
            (deno, "a.ts", r#"echo '{"a": "text"}' >d.json"#, "problems"),
            (
                deno,
                "a.ts",
                r#"echo '{"exclude": ["a.ts"]}' >deno.json"#,
                "incomplete",
            ),
        ],
    );
}
