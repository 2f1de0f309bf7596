//! One sandbox of a rig, driven through the command line.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::{Ran, Rig, Target};

pub struct Sandbox {
    pub rig: Rig,
    pub id: String,
    pub target: Target,
}

impl Sandbox {
    /// Calls a tool, and returns the result whatever its status.
    pub fn call(&self, tool: &str, input: Value) -> Value {
        self.rig
            .run_with_input(
                &["call", "--json", &self.id, tool, "-"],
                input.to_string().as_bytes(),
            )
            .json()
    }

    /// Calls a tool, and returns at once if the call needs approval.
    pub fn call_without_waiting(&self, tool: &str, input: Value) -> Ran {
        let input = input.to_string();
        self.rig
            .run(&["call", "--json", "--no-wait", &self.id, tool, &input])
    }

    /// Makes a call that must wait for approval, and returns its ID.
    #[track_caller]
    pub fn ask(&self, tool: &str, input: Value) -> String {
        let ran = self.call_without_waiting(tool, input);
        assert_eq!(
            (ran.code, &ran.json()["status"]),
            (3, &json!("pending")),
            "{ran:?}"
        );
        ran.json()["call_id"].as_str().unwrap().to_owned()
    }

    /// Makes a call that must succeed, and returns its text.
    #[track_caller]
    pub fn text(&self, tool: &str, input: Value) -> String {
        let result = self.call(tool, input);
        assert_eq!(result["status"], "ok", "{result}");
        let text = result["text"].as_str().unwrap();
        let note = "[Ran with sh: the sandbox has no bash]";
        if tool == "bash" && self.target == Target::Busybox {
            return text
                .strip_suffix(note)
                .unwrap_or_else(|| panic!("no word of sh: {text}"))
                .to_owned();
        }
        text.to_owned()
    }

    /// Makes a call that must fail for `reason`, and returns its text.
    #[track_caller]
    pub fn failure(&self, tool: &str, input: Value, reason: &str) -> String {
        let result = self.call(tool, input);
        assert_eq!(
            (&result["status"], &result["error"]["reason"]),
            (&"error".into(), &reason.into()),
            "{result}"
        );
        result["text"].as_str().unwrap().to_owned()
    }

    /// Makes a call that must succeed, and returns its data.
    #[track_caller]
    pub fn data(&self, tool: &str, input: Value) -> Value {
        let mut result = self.call(tool, input);
        assert_eq!(result["status"], "ok", "{result}");
        result["data"].take()
    }

    /// Returns the names that `tools --json` lists with these options.
    pub fn tools(&self, options: &[&str]) -> Vec<String> {
        let listed = self
            .rig
            .run(&[&["tools", "--json", &self.id], options].concat())
            .json();
        listed
            .as_array()
            .unwrap()
            .iter()
            .map(|tool| tool["name"].as_str().unwrap().to_owned())
            .collect()
    }

    pub fn log(&self) -> Vec<Value> {
        self.rig
            .run(&["log", "--json", &self.id])
            .json()
            .as_array()
            .unwrap()
            .clone()
    }

    #[track_caller]
    pub fn bash(&self, command: &str) -> String {
        self.text("bash", json!({"command": command}))
    }

    pub fn exec(&self, options: &[&str], argv: &[&str]) -> Ran {
        self.rig
            .run(&[&["exec"], options, &[&self.id, "--"], argv].concat())
    }

    /// Runs a script that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.exec(&[], &["sh", "-c", script]).ok()
    }

    /// Returns the command lines of the sandbox's processes.
    pub fn processes(&self) -> String {
        self.sh("for p in /proc/[0-9]*; do tr '\\0' ' ' <$p/cmdline; echo; done 2>/dev/null")
    }

    pub fn inspect(&self) -> Value {
        self.rig.run(&["inspect", "--json", &self.id]).json()
    }

    /// Like [`Self::inspect`], without what changes by itself.
    pub fn facts(&self) -> Value {
        let mut facts = self.inspect();
        for field in [
            "cpu_time_ms",
            "peak_memory_bytes",
            "disk_used_bytes",
            "redirected",
        ] {
            facts[field].take();
        }
        facts
    }

    /// Puts files in the working directory. It needs no shell.
    pub fn put<Content: AsRef<[u8]>>(&self, files: &[(&str, Content)]) {
        self.put_dir(&self.rig.directory(files));
    }

    pub fn put_dir(&self, directory: &Path) {
        self.rig
            .run(&[
                "cp",
                &format!("{}/.", directory.display()),
                &format!("{}:.", self.id),
            ])
            .ok();
    }

    /// Copies a file or a directory out, and returns where it is.
    pub fn fetch(&self, path: &str) -> std::path::PathBuf {
        let copy = self.rig.directory::<&str>(&[]).join("copy");
        self.rig
            .run(&["cp", &format!("{}:{path}", self.id), copy.to_str().unwrap()])
            .ok();
        copy
    }

    pub fn get(&self, path: &str) -> Vec<u8> {
        fs::read(self.fetch(path)).unwrap()
    }

    /// Returns a call's full output, by paging through `read_tool_result`.
    pub fn whole_output(&self, result: &Value) -> String {
        let mut whole = String::new();
        let mut offset = json!(0);
        while !offset.is_null() {
            let page = self.call(
                "read_tool_result",
                json!({"call_id": result["call_id"], "offset": offset, "length": 1 << 20}),
            );
            let content = page["data"]["content"]
                .as_str()
                .unwrap_or_else(|| panic!("{page}"));
            assert!(content.len() <= 65_536);
            whole += content;
            offset = page["data"]["next_offset"].clone();
        }
        whole
    }
}
