//! A fake daemon that completes the handshake and then misbehaves. The controller stays up, and its memory stays small.

use std::{
    convert::Infallible,
    fs,
    future::pending,
    iter,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll},
};

use bytes::Bytes;
use hyper::{HeaderMap, Request, Response, body::Frame, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use sandboxd_proto::{PROTOCOL_VERSION, daemon::*};
use sandboxd_tests::{Rig, Sandbox, Target, eventually, host};
use serde_json::{Value, json};
use tokio::{net::UnixListener, runtime::Runtime};

type Pieces = Box<dyn Iterator<Item = Bytes> + Send>;
/// Returns the reply to a method, or `None` to stay silent.
type Script = Box<dyn Fn(&str) -> Option<Pieces> + Send>;

struct Reply(Box<dyn Iterator<Item = Frame<Bytes>> + Send>);

impl hyper::body::Body for Reply {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.next().map(Ok))
    }
}

fn framed(message: impl Message) -> Bytes {
    [
        &[0][..],
        &(message.encoded_len() as u32).to_be_bytes(),
        &message.encode_to_vec(),
    ]
    .concat()
    .into()
}

fn once(message: impl Message) -> Option<Pieces> {
    Some(Box::new(iter::once(framed(message))))
}

fn endless(message: impl Message) -> Option<Pieces> {
    Some(Box::new(iter::repeat(framed(message))))
}

struct Fake {
    sandbox: Sandbox,
    script: Arc<Mutex<Script>>,
    sent: Arc<AtomicUsize>,
    controller: i32,
    _runtime: Runtime,
}

impl Fake {
    fn attach() -> Self {
        let rig = Rig::default();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let script = Arc::new(Mutex::new(Box::new(|_: &str| None) as Script));
        let sent = Arc::new(AtomicUsize::new(0));
        let own_script = script.clone();
        let own_sent = sent.clone();
        let answer = service_fn(move |request: Request<_>| {
            let text = |text: &str| text.to_owned();
            let pieces = match request.uri().path().rsplit('/').next().unwrap() {
                "Hello" => once(HelloResponse {
                    has_system_path: true,
                    has_startup_script: false,
                    protocol_version: PROTOCOL_VERSION,
                    has_file_options: false,
                    has_edit_changes: false,
                    user: text("a"),
                    workspace: text("/w"),
                    shell: text("/bash"),
                    home: text("/w"),
                    workdir: text("/w"),
                    guards_workspace: false,
                }),
                method => own_script.lock().unwrap()(method),
            };
            let sent = own_sent.clone();
            async move {
                let Some(pieces) = pieces else {
                    return pending::<Result<_, Infallible>>().await;
                };
                let end = Frame::trailers(HeaderMap::from_iter([(
                    "grpc-status".parse().unwrap(),
                    0.into(),
                )]));
                let frames = pieces
                    .inspect(move |piece| _ = sent.fetch_add(piece.len(), Ordering::Relaxed))
                    .map(Frame::data)
                    .chain([end]);
                Ok(Response::builder()
                    .header("content-type", "application/grpc")
                    .body(Reply(Box::new(frames)))
                    .unwrap())
            }
        });
        let listener =
            runtime.block_on(async { UnixListener::bind(rig.root.join("socket")).unwrap() });
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(
                    http2::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(stream), answer.clone()),
                );
            }
        });
        let id = rig
            .run(&["attach", "unix:socket", "--mode", "allow_all"])
            .ok()
            .trim()
            .into();
        Self {
            controller: rig.controller_pid(),
            sandbox: Sandbox {
                rig,
                id,
                target: Target::Local,
            },
            script,
            sent,
            _runtime: runtime,
        }
    }

    /// Reports every path as a small file, and answers the other methods with `script`.
    fn answers(&self, script: impl Fn(&str) -> Option<Pieces> + Send + 'static) {
        let entry = Some(Entry {
            name: "a".into(),
            kind: EntryKind::File.into(),
            ..Default::default()
        });
        let stat = StatResponse {
            resolved_path: "/w/a".into(),
            entry,
        };
        *self.script.lock().unwrap() = Box::new(move |method| {
            if method == "Stat" {
                once(stat.clone())
            } else {
                script(method)
            }
        });
    }

    /// Makes a call, and cancels it once `is_enough`, unless it has ended.
    fn call_until(&self, tool: &str, input: &Value, is_enough: impl Fn() -> bool) {
        let Sandbox { rig, id, .. } = &self.sandbox;
        std::thread::scope(|scope| {
            let call = scope.spawn(|| self.sandbox.call(tool, input.clone()));
            eventually("the call has ended", || {
                if is_enough() {
                    let log = rig.run(&["log", "--json", id]).json();
                    for entry in log
                        .as_array()
                        .unwrap()
                        .iter()
                        .filter(|entry| entry["status"] == "running")
                    {
                        rig.run(&["cancel", entry["call_id"].as_str().unwrap()]);
                    }
                }
                call.is_finished()
            });
            assert!(call.join().unwrap()["text"].as_str().unwrap().len() < 100_000);
        });
    }

    fn assert_unharmed(&self) {
        assert_eq!(
            self.sandbox.rig.run(&["run", "echo", "served"]).ok(),
            "served\n"
        );
        assert!(
            host::memory_kib(self.controller, "RssAnon") < 48 << 10
                && self.sandbox.rig.controller_pid() == self.controller
        );
        let peak = host::peak_data_kib(self.controller);
        assert!(peak < 80 << 10, "the controller took {peak} KiB");
    }
}

fn calls() -> [(&'static str, Value); 5] {
    [
        ("bash", json!({"command": "true"})),
        ("read", json!({"path": "a"})),
        ("ls", json!({})),
        ("glob", json!({"pattern": "*"})),
        ("grep", json!({"pattern": "a"})),
    ]
}

#[test]
fn endless_streams_take_no_more_memory_than_short_ones() {
    let fake = Fake::attach();
    let text = "x".repeat(60_000);
    fake.answers(move |method| match method {
        "Start" => {
            let started = once(StartResponse {
                event: Some(start_response::Event::Started("p1".into())),
            })?;
            let output = endless(StartResponse {
                event: Some(start_response::Event::Stdout(text.clone().into())),
            })?;
            Some(Box::new(started.chain(output)))
        }
        "ReadText" => endless(ReadTextResponse {
            event: Some(read_text_response::Event::Text(text.clone())),
        }),
        "List" => endless(ListResponse {
            entries: vec![Entry {
                name: text.clone(),
                ..Default::default()
            }],
        }),
        "Glob" => endless(GlobResponse {
            paths: vec![text.clone()],
            ..Default::default()
        }),
        _ => {
            let lines = vec![Line {
                text: text.clone(),
                ..Default::default()
            }];
            endless(GrepResponse {
                files: vec![FileMatches {
                    path: "a".into(),
                    lines,
                    count: 0,
                }],
                ..Default::default()
            })
        }
    });
    for (tool, input) in calls() {
        fake.sent.store(0, Ordering::Relaxed);
        fake.call_until(tool, &input, || {
            fake.sent.load(Ordering::Relaxed) > 120 << 20
        });
        assert!(fake.sent.load(Ordering::Relaxed) > 0, "{tool}");
        fake.assert_unharmed();
    }
}

#[test]
fn empty_messages_and_lists_of_empty_items_are_refused() {
    let fake = Fake::attach();
    let rig = &fake.sandbox.rig;
    let id = fake.sandbox.id.as_str();
    fake.answers(|method| match method {
        "Pack" => endless(PackResponse::default()),
        "Survey" => once(SurveyResponse {
            path: "/w".into(),
            ..Default::default()
        }),
        "Send" => endless(SendResponse {
            nested: vec![String::new(); 400_000],
            ..Default::default()
        }),
        "List" => endless(ListResponse {
            entries: vec![Entry::default(); 2_000_000],
        }),
        _ => once(ListProcessesResponse {
            processes: vec![Process::default(); 2_000_000],
        }),
    });
    rig.run(&["cp", &format!("{id}:a"), "copy"])
        .refused(1, &["only empty messages"]);
    rig.run(&["diff", id]).refused(1, &["too many items"]);
    fake.sandbox.failure("ls", json!({}), "limit_exceeded");
    fake.sandbox
        .failure("process", json!({"action": "list"}), "limit_exceeded");
    fake.assert_unharmed();
}

#[test]
fn an_oversized_message_is_refused_before_it_is_read() {
    let fake = Fake::attach();
    fake.answers(|_| {
        Some(Box::new(
            iter::once(Bytes::from_static(&[0, 0x7f, 0, 0, 0]))
                .chain(iter::repeat(vec![0; 1 << 16].into())),
        ))
    });
    let changes = [
        ("write", json!({"path": "a", "content": ""})),
        (
            "edit",
            json!({"path": "a", "old_string": "a", "new_string": "b"}),
        ),
    ];
    for (tool, input) in calls().into_iter().chain(changes) {
        fake.sandbox.failure(tool, input, "limit_exceeded");
    }
    fake.assert_unharmed();
}

#[test]
fn an_archive_writes_nothing_outside_its_target() {
    use tar::EntryType::{Char, Directory, Link, Regular, Symlink};
    let fake = Fake::attach();
    let rig = &fake.sandbox.rig;
    let outside = rig.directory(&[("kept", "old")]);
    let target = rig.directory::<&str>(&[]);
    let absolute = outside.display().to_string();
    let climbing = format!("a/../../../{}", outside.file_name().unwrap().display());
    for entries in [
        vec![(Regular, format!("{climbing}/kept"), "")],
        vec![(Regular, format!("{absolute}/kept"), "")],
        vec![(Regular, "beside".into(), "")],
        vec![
            (Symlink, "a/link".into(), &*absolute),
            (Regular, "a/link/kept".into(), ""),
        ],
        vec![
            (
                Symlink,
                "a/link".into(),
                &*format!("{absolute}/kept").leak(),
            ),
            (Regular, "a/link".into(), ""),
        ],
        vec![
            (Link, "a/link".into(), &*format!("{absolute}/kept").leak()),
            (Regular, "a/link".into(), ""),
        ],
        vec![(Char, "a/device".into(), "")],
    ] {
        let mut archive = tar::Builder::new(Vec::new());
        for (kind, name, link) in [(Directory, "a".into(), "")].iter().chain(&entries) {
            let mut header = tar::Header::new_gnu();
            let content = if *kind == Regular { &b"new"[..] } else { b"" };
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o755);
            header.set_mtime(0);
            header.set_size(content.len() as u64);
            header.set_cksum();
            archive.append(&header, content).unwrap();
        }
        let data = Bytes::from(archive.into_inner().unwrap());
        fake.answers(move |_| {
            once(PackResponse {
                data: data.clone(),
                skipped: 0,
            })
        });
        let ran = rig.run(&[
            "cp",
            &format!("{}:a", fake.sandbox.id),
            target.to_str().unwrap(),
        ]);
        assert!(
            ran.stderr.contains("cannot copy to the host")
                && fs::read_dir(&target).unwrap().count() == 0,
            "{entries:?}: {ran:?}"
        );
        assert_eq!(
            (
                fs::read(outside.join("kept")).unwrap(),
                fs::read_dir(&outside).unwrap().count()
            ),
            (b"old".into(), 1)
        );
    }
    fake.assert_unharmed();
}

#[test]
fn silence_holds_up_only_its_own_calls_and_they_can_be_cancelled() {
    let fake = Fake::attach();
    for (tool, input) in calls() {
        fake.call_until(tool, &input, || {
            fake.assert_unharmed();
            true
        });
    }
    fake.sandbox.rig.run(&["rm", &fake.sandbox.id]).ok();
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_silence_ends_at_the_deadline_of_the_call() {
    Fake::attach().sandbox.failure(
        "bash",
        json!({"command": "true", "timeout_ms": 1}),
        "outcome_unknown",
    );
}

#[test]
fn a_daemon_of_an_earlier_release_gets_no_list_of_changes_and_its_lines_are_counted() {
    let fake = Fake::attach();
    let edits = Arc::new(AtomicUsize::new(0));
    let own_edits = edits.clone();
    fake.answers(move |method| {
        own_edits.fetch_add(usize::from(method == "Edit"), Ordering::Relaxed);
        let file = |path: &str| FileMatches {
            path: path.into(),
            lines: vec![Line::default(); 2],
            count: 0,
        };
        once(GrepResponse {
            files: vec![file("a"), file("a"), file("b")],
            omissions: Some(Default::default()),
            files_in_scope: 2,
        })
    });
    let change = json!({"old_string": "a", "new_string": "b"});
    let input = json!({"path": "a", "edits": [change, change]});
    fake.sandbox.failure("edit", input, "setup");
    assert_eq!(edits.load(Ordering::Relaxed), 0);
    let input = json!({"pattern": "a", "count": true, "limit": 1});
    assert_eq!(
        fake.sandbox.text("grep", input),
        "a:4\n[Stopped at the limit of 1 file. There are more]"
    );
}
