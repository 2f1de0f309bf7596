//! A warm `definition`, beside the same request to the same server with nothing in between.

use std::{
    io::{BufRead, BufReader, Read, Write},
    process::{Child, ChildStdout, Stdio},
};

use sandboxd_tests::{Api, Rig, Target, host};
use serde_json::{Value, json};

use crate::figures::{timed, turns, verdict};

const FILES: usize = 2000;
const USER: &str = "from part0.module0 import double\ndouble(1)\n";

struct Direct {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Direct {
    fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        let body = message.to_string();
        self.process
            .stdin
            .as_ref()
            .unwrap()
            .write_all(format!("Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
            .unwrap();
    }

    fn request(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({"id": 1, "method": method, "params": params}));
        loop {
            let head: Vec<_> = self
                .output
                .by_ref()
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let mut body = vec![0; head[0].split(' ').nth(1).unwrap().parse().unwrap()];
            self.output.read_exact(&mut body).unwrap();
            if let Some(result) = serde_json::from_slice::<Value>(&body)
                .unwrap()
                .get_mut("result")
            {
                return result.take();
            }
        }
    }
}

pub(crate) fn measure() {
    crate::figures::heading("Language servers");
    let rig = Rig::default();
    let tools = host::prefix_of("pyright-langserver");
    let names =
        Vec::from_iter((0..FILES).map(|index| format!("part{}/module{index}.py", index % 100)));
    let modules = names.iter().map(|name| {
        (
            name.as_str(),
            "def double(number: int) -> int:\n    return 2 * number\n",
        )
    });
    let project = rig.directory(&Vec::from_iter(modules.chain([("user.py", USER)])));
    rig.configure(&format!(
        "profile.default.sandbox = {{ host_paths = ['{0}'], env.PATH = '{0}/bin' }}",
        tools.display()
    ));
    let sandbox = Target::Local.sandbox_in(
        rig,
        &["--lsp", "python", "--copy", project.to_str().unwrap()],
    );
    let api = Api::connect(&sandbox.rig);
    let input = json!({"operation": "definition", "path": "user.py", "line": 2, "character": 1});
    let ours = || {
        timed(|| {
            assert!(
                api.call(&sandbox.id, "lsp", &input)
                    .text
                    .starts_with("part0/module0.py:1:5")
            )
        })
    };

    let mut server = sandbox.rig.program("pyright-langserver");
    server
        .arg("--stdio")
        .env("PATH", tools.join("bin"))
        .env("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1");
    let mut process = server
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut direct = Direct {
        output: BufReader::new(process.stdout.take().unwrap()),
        process,
    };
    let root = format!("file://{}", project.display());
    direct.request(
        "initialize",
        json!({"processId": null, "rootUri": root, "capabilities": {}}),
    );
    direct.send(json!({"method": "initialized", "params": {}}));
    let document = json!({"uri": format!("{root}/user.py"), "languageId": "python", "version": 1, "text": USER});
    direct.send(json!({"method": "textDocument/didOpen", "params": {"textDocument": document}}));
    let question =
        json!({"textDocument": {"uri": document["uri"]}, "position": {"line": 1, "character": 0}});
    let mut floor = || {
        timed(|| {
            assert!(
                direct
                    .request("textDocument/definition", question.clone())
                    .to_string()
                    .contains("module0.py")
            )
        })
    };

    let [measured, floor] = turns(2, 2000, |who| if who == 0 { ours() } else { floor() })[..]
    else {
        unreachable!()
    };
    let more = measured.p50 - floor.p50;
    println!(
        "| Warm `definition` among {FILES} files; pyright alone | {measured} | {floor} | {more:+.2} ms | {} |",
        verdict("+2 ms", more <= 2.0)
    );
    drop(direct.process.stdin.take());
    direct.process.wait().unwrap();
}
