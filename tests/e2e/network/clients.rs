//! Unmodified package managers and git, through the proxy.

use std::{
    fs,
    path::{Path, PathBuf},
};

use sandboxd_tests::{
    Authority, Rig, Sandbox, Target, eventually,
    loopback::{self, Request, Response},
};
use sha2::{Digest, Sha256};

use super::{NAMES, recorded};
use crate::copy::{git, repository};

/// Serves a directory. Returns a sandbox that may reach it, and its HTTP and HTTPS URLs.
fn serving(target: Target, rig: Rig, directory: &Path, settings: &str) -> (Sandbox, [String; 2]) {
    let files = |root: PathBuf| {
        move |request: &Request| {
            let path = root.join(&request.path.split('?').next().unwrap()[1..]);
            let page =
                fs::read(path.join("index.html")).map(|page| Response::new(200, "text/html", page));
            let file = page.or_else(|_| {
                fs::read(path).map(|file| Response::new(200, "application/octet-stream", file))
            });
            file.unwrap_or(Response::new(404, "text/plain", ""))
        }
    };
    let authority = Authority::default();
    let [plain, secure] = [
        loopback::http(files(directory.into())),
        authority.https(files(directory.into())),
    ]
    .map(|address| format!("files.example.com:{}", address.port()));
    rig.configure(&format!(
        "[profile.default]\n{settings}\nnetwork = {{ {NAMES}, allow_private = ['{plain}', '{secure}'], ca_file = '{}' }}",
        authority.file(&rig).display()
    ));
    (
        target.sandbox_in(rig, &["--mode", "allow_all"]),
        [format!("http://{plain}"), format!("https://{secure}")],
    )
}

fn shell(rig: &Rig, directory: &Path, script: &str) {
    sandboxd_tests::Ran::from(
        rig.program("sh")
            .current_dir(directory)
            .args(["-ec", script])
            .output()
            .unwrap(),
    )
    .ok();
}

fn pip_curl_and_git(target: Target) {
    let rig = target.rig();
    let directory = rig.directory(&[
        (
            "simple/greeting/index.html",
            "<a href='../../greeting-1-py3-none-any.whl'>greeting-1-py3-none-any.whl</a>",
        ),
        ("greeting.py", "print('hello')\n"),
        (
            "greeting-1.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n",
        ),
        (
            "greeting-1.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        ),
        ("greeting-1.dist-info/RECORD", ""),
    ]);
    shell(
        &rig,
        &directory,
        "python3 -m zipfile -c greeting-1-py3-none-any.whl greeting.py greeting-1.dist-info",
    );
    git(
        &rig,
        &directory,
        &[
            "clone",
            "--bare",
            repository(&rig, &[("file", "cloned\n")]).to_str().unwrap(),
            "repo.git",
        ],
    );
    git(&rig, &directory.join("repo.git"), &["update-server-info"]);
    let (sandbox, urls) = serving(target, rig, &directory, "");
    for url in &urls {
        let trust = if url.starts_with("https") {
            ""
        } else {
            "--trusted-host files.example.com"
        };
        let script = format!(
            "cd $(mktemp -d) && python3 -m pip -qq --disable-pip-version-check install {trust} --index-url {url}/simple --target . greeting &&
             python3 -m greeting && curl -sf {url}/greeting.py && git clone -q {url}/repo.git && cat repo/file"
        );
        assert_eq!(sandbox.bash(&script), "hello\nprint('hello')\ncloned\n");
    }
    let tunnel = format!("{} ok", urls[1].trim_start_matches("https://"));
    eventually("the tunnels are on record", || {
        recorded(&sandbox, "connect").contains(&tunnel)
    });
    let text = sandbox.bash("python3 -m pip download --retries 0 --disable-pip-version-check --index-url https://other.example.com/simple greeting");
    assert!(text.ends_with("--allow-host other.example.com`]"), "{text}");
}

#[test]
#[ignore = "run by tests/run"]
fn pip_curl_and_git_work_on_local() {
    pip_curl_and_git(Target::Local);
}

#[test]
#[ignore = "run by tests/run"]
fn pip_curl_and_git_work_on_docker() {
    pip_curl_and_git(Target::Debian);
}

#[test]
#[ignore = "run by tests/run"]
fn pip_curl_and_git_work_on_docker_through_the_relay() {
    pip_curl_and_git(Target::Relay);
}

#[test]
#[ignore = "run by tests/run"]
fn apt_works_on_docker() {
    apt_installs_a_package(Target::Debian);
}

in_each_user_mode!(pip_curl_and_git, apt_installs_a_package);

fn apt_installs_a_package(target: Target) {
    const CONTROL: &str =
        "Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n";
    let rig = target.rig();
    let directory = rig.directory(&[
        ("package/DEBIAN/control", CONTROL),
        ("package/opt/greeting", "hello\n"),
    ]);
    shell(
        &rig,
        &directory,
        "dpkg-deb --root-owner-group --build package greeting.deb",
    );
    let package = fs::read(directory.join("greeting.deb")).unwrap();
    let index = format!(
        "{CONTROL}Filename: greeting.deb\nSize: {}\nSHA256: {}\n",
        package.len(),
        hex::encode(Sha256::digest(&package))
    );
    fs::write(directory.join("Packages"), index).unwrap();
    let (sandbox, urls) = serving(target, rig, &directory, "");
    for url in urls {
        // The image's own apt settings would name the mirror and the proxy of the machine that made it.
        let script = format!(
            "rm -f /etc/apt/sources.list.d/* /opt/greeting; echo 'deb [trusted=yes] {url} /' >/etc/apt/sources.list
             apt-get update >&2 && apt-get install --reinstall --yes greeting >&2 && cat /opt/greeting"
        );
        assert_eq!(sandbox.sh(&script), "hello\n");
    }
}

#[test]
#[ignore = "run by tests/run"]
fn cargo_works_on_local() {
    const MANIFEST: &str = "[package]\nname = 'greeting'\nversion = '1.0.0'\nedition = '2021'\n";
    let rig = Rig::with_rustup();
    let directory = rig.directory(&[
        ("greeting-1.0.0/Cargo.toml", MANIFEST),
        ("greeting-1.0.0/src/lib.rs", ""),
    ]);
    shell(
        &rig,
        &directory,
        "mkdir -p gr/ee greeting/1.0.0 && tar -czf greeting/1.0.0/download greeting-1.0.0",
    );
    let sum = hex::encode(Sha256::digest(
        fs::read(directory.join("greeting/1.0.0/download")).unwrap(),
    ));
    let entry = serde_json::json!({"name": "greeting", "vers": "1.0.0", "deps": [], "cksum": sum, "features": {}});
    fs::write(directory.join("gr/ee/greeting"), entry.to_string()).unwrap();
    let (sandbox, [_, url]) = serving(
        Target::Local,
        rig,
        &directory,
        "sandbox.toolchains = ['rust']",
    );
    fs::write(
        directory.join("config.json"),
        format!(r#"{{"dl": "{url}"}}"#),
    )
    .unwrap();
    let manifest = MANIFEST.replace("greeting", "user")
        + "[dependencies]\ngreeting = { version = '1', registry = 'own' }";
    sandbox.put(&[("Cargo.toml", manifest.as_str()), ("src/lib.rs", "")]);
    let text = sandbox.bash(&format!(
        "CARGO_REGISTRIES_OWN_INDEX=sparse+{url}/ cargo fetch"
    ));
    assert!(text.contains("Downloaded greeting v1.0.0"), "{text}");
}
