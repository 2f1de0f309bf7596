//! The git tools. `gitea` runs against the real forge, and the rest against a stand-in with real git behind it.

mod clone;
mod daily_work;
mod diff;
mod fetch;
mod gitea;
mod lfs;
mod mirror;
mod operator;
mod pull_requests;
mod push;
mod replace;
mod reviews;
mod setup;
mod submodules;

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Arc, Mutex},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxd_tests::{
    Rig, Sandbox, Target,
    loopback::{self, Request, Response},
};
use serde_json::Value;

use crate::copy::{git, repository};

/// The forge's token. It has characters that are special in a URL, a header or a shell.
const TOKEN: &str = "made-up/to:k@en%20+$(x)#1";

type Hook = Box<dyn Fn(&Request, &dyn Fn() -> Response) -> Response + Send + Sync>;

/// A forge that serves git over HTTP to the holder of `TOKEN`, and a sandbox whose profile names it.
struct Scene {
    sandbox: Sandbox,
    url: String,
    /// Holds the forge's bare repositories.
    served: PathBuf,
    requests: Arc<Mutex<Vec<Request>>>,
    /// Answers each request, and may pass it on to git.
    hook: Arc<Mutex<Arc<Hook>>>,
}

impl Scene {
    fn new() -> Self {
        Self::with("", "mode = 'allow_all'")
    }

    /// Adds `settings` to the profile's `git` table, and `permissions` to its `permissions` table.
    fn with(settings: &str, permissions: &str) -> Self {
        let rig = Rig::default();
        let served = rig.directory::<&str>(&[]);
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let hook = Arc::new(Mutex::new(Arc::<Hook>::new(Box::new(|_, git| git()))));
        let root = served.clone();
        let seen = requests.clone();
        let current = hook.clone();
        let address = loopback::http(move |request| {
            seen.lock().unwrap().push(request.clone());
            let hook = current.lock().unwrap().clone();
            hook(request, &|| serve_git(&root, request))
        });
        let url = format!("http://{address}");
        rig.run_with_input(&["secret", "set", "TOKEN"], TOKEN.as_bytes())
            .ok();
        rig.configure(&format!(
            "[profile.default.git]\nforge_url = '{url}'\ncredential = {{ secret = 'TOKEN' }}\nrepos = ['acme/**', 'fork/app']\n{settings}\n\
             [profile.default.permissions]\n{permissions}"
        ));
        Self {
            sandbox: Target::Local.sandbox_in(rig, &[]),
            url,
            served,
            requests,
            hook,
        }
    }

    fn intercept(
        &self,
        hook: impl Fn(&Request, &dyn Fn() -> Response) -> Response + Send + Sync + 'static,
    ) {
        *self.hook.lock().unwrap() = Arc::new(Box::new(hook));
    }

    /// Makes an empty repository on the forge, whose default branch is `trunk`.
    fn empty(&self, name: &str) -> PathBuf {
        self.git(
            &self.served,
            &[
                "init",
                "--bare",
                "--initial-branch=trunk",
                &format!("{name}.git"),
            ],
        );
        self.served.join(format!("{name}.git"))
    }

    /// Creates a repository on the forge with this many commits. Returns a work tree that pushes to it.
    fn publish(&self, name: &str, commits: usize) -> PathBuf {
        let bare = self.empty(name);
        let work = repository(&self.sandbox.rig, &[("file", "1\n")]);
        self.git(&work, &["branch", "--move", "trunk"]);
        self.git(&work, &["remote", "add", "origin", bare.to_str().unwrap()]);
        for number in 2..=commits {
            self.commit(&work, "file", &format!("{number}\n"));
        }
        self.git(&work, &["push", "origin", "trunk"]);
        work
    }

    /// Commits a file, and returns the commit's ID.
    fn commit(&self, work: &Path, file: &str, content: &str) -> String {
        fs::write(work.join(file), content).unwrap();
        self.git(work, &["add", "."]);
        self.git(work, &["commit", "--message", &format!("change {file}")]);
        self.git(work, &["rev-parse", "HEAD"]).trim().to_owned()
    }

    fn git(&self, directory: &Path, arguments: &[&str]) -> String {
        git(&self.sandbox.rig, directory, arguments)
    }

    /// Lists the refs of a repository on the forge.
    fn refs(&self, name: &str) -> String {
        self.git(
            &self.served.join(format!("{name}.git")),
            &["for-each-ref", "--format=%(refname:short) %(subject)"],
        )
    }

    fn count_requests(&self, end: &str) -> usize {
        self.requests
            .lock()
            .unwrap()
            .iter()
            .filter(|request| request.path.ends_with(end))
            .count()
    }
}

/// Adds the repository `acme/app` to a tool's input.
fn app(mut input: Value) -> Value {
    input["repo"] = "acme/app".into();
    input
}

fn serve_git(root: &Path, request: &Request) -> Response {
    let accepted = ["x-access-token", "oauth2"].map(|user| {
        format!(
            "Basic {}",
            BASE64_STANDARD.encode(format!("{user}:{TOKEN}"))
        )
    });
    if !accepted
        .iter()
        .any(|value| request.header("authorization") == value)
    {
        return Response {
            headers: "WWW-Authenticate: Basic\r\n".into(),
            ..Response::new(401, "", "")
        };
    }
    let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
    let mut backend = Command::new("git");
    backend
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    backend.envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "test"),
        ("REQUEST_METHOD", &request.method),
        ("PATH_INFO", path),
        ("QUERY_STRING", query),
    ]);
    let passed_on = [
        ("CONTENT_TYPE", "content-type"),
        ("HTTP_CONTENT_ENCODING", "content-encoding"),
        ("GIT_PROTOCOL", "git-protocol"),
    ];
    let mut child = backend
        .envs(passed_on.map(|(name, header)| (name, request.header(header))))
        .spawn()
        .unwrap();
    let _ = child.stdin.take().unwrap().write_all(&request.body);
    let output = child.wait_with_output().unwrap().stdout;
    let (head, body) = output.split_at(
        output
            .windows(4)
            .position(|end| end == b"\r\n\r\n")
            .unwrap()
            + 4,
    );
    let headers = String::from_utf8_lossy(&head[..head.len() - 2]).into_owned();
    Response {
        status: headers
            .strip_prefix("Status: ")
            .map_or(200, |status| status[..3].parse().unwrap()),
        headers,
        body: body.into(),
    }
}

/// Returns whether `bytes` contain the secret in any of its usual encodings.
fn holds(bytes: &[u8], secret: &str) -> bool {
    let in_base64 = (0..3).map(|skip| {
        BASE64_STANDARD.encode(&secret.as_bytes()[skip..][..(secret.len() - skip) / 3 * 3])
    });
    let in_url: String = secret
        .bytes()
        .map(|byte| {
            if byte.is_ascii_alphanumeric() || byte == b'-' {
                char::from(byte).into()
            } else {
                format!("%{byte:02X}")
            }
        })
        .collect();
    let text = String::from_utf8_lossy(bytes);
    in_base64
        .chain([secret.to_owned(), in_url, hex::encode(secret)])
        .any(|form| text.contains(&form))
}

/// Returns everything that the controller has written, except the secrets' own files.
fn state_without_secrets(rig: &Rig) -> Vec<u8> {
    let script = "find . -path ./state/secrets -prune -o -type f ! -name sandboxd ! -path './state/daemon/*' -exec cat {} +";
    rig.program("sh")
        .current_dir(rig.home())
        .args(["-c", script])
        .output()
        .unwrap()
        .stdout
}
