//! Through the controller, with policy and history, and on a daemon by itself.

use std::process::Stdio;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};
use sandboxd_proto::{
    address::Address,
    controller::{
        self, CallRequest, ReadFileRequest, WriteFileRequest, call_response,
        tool_service_client::ToolServiceClient,
    },
    daemon::{
        ReadRequest, StartRequest, StartResponse, Target, WriteRequest,
        file_service_client::FileServiceClient, process_service_client::ProcessServiceClient,
        start_response::Event, write_request::Step,
    },
    transport::Channel,
};
use sandboxd_tests::{Api, Rig, Sandbox};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use super::{Place, Runner};

/// As the Python client sends it.
const PIECE: usize = 1 << 20;

fn script(text: &str) -> StartRequest {
    StartRequest {
        script: Some(text.into()),
        ..Default::default()
    }
}

/// How many bytes of output an event has.
fn printed(event: StartResponse) -> usize {
    match event.event.unwrap() {
        Event::Stdout(data) => return data.len(),
        Event::Exit(exit) => assert_eq!(exit.code, Some(0)),
        _ => {}
    }
    0
}

fn steps(name: &str, content: Bytes) -> impl Iterator<Item = WriteRequest> + use<> {
    let target = Step::Target(Target {
        path: name.into(),
        ..Default::default()
    });
    let pieces = (0..content.len())
        .step_by(PIECE)
        .map(move |start| Step::Data(content.slice(start..content.len().min(start + PIECE))));
    [target]
        .into_iter()
        .chain(pieces)
        .chain([Step::Commit(true)])
        .map(|step| WriteRequest { step: Some(step) })
}

async fn sum<T>(
    replies: Result<tonic::Response<tonic::Streaming<T>>, tonic::Status>,
    size: fn(T) -> usize,
) -> usize {
    replies
        .unwrap()
        .into_inner()
        .try_fold(0, async |sum, reply| Ok(sum + size(reply)))
        .await
        .unwrap()
}

pub(super) struct Controller {
    channel: Channel,
    sandbox: String,
}

impl Controller {
    pub(super) async fn new(sandbox: &Sandbox) -> Self {
        Self {
            channel: Api::channel(&sandbox.rig).await,
            sandbox: sandbox.id.clone(),
        }
    }

    fn files(&self) -> controller::file_service_client::FileServiceClient<Channel> {
        controller::file_service_client::FileServiceClient::new(self.channel.clone())
    }
}

#[tonic::async_trait(?Send)]
impl Runner for Controller {
    async fn run_true(&mut self, count: usize) {
        let call = async |_| {
            let arguments_json = r#"{"command": "true"}"#.into();
            let request = CallRequest {
                sandbox: self.sandbox.clone(),
                tool: "bash".into(),
                arguments_json,
                ..Default::default()
            };
            let succeeded = |reply: controller::CallResponse| match reply.event {
                Some(call_response::Event::Result(result)) => {
                    result.data_json.contains(r#""exit_code":0"#).into()
                }
                _ => 0,
            };
            assert_eq!(
                sum(
                    ToolServiceClient::new(self.channel.clone())
                        .call(request)
                        .await,
                    succeeded
                )
                .await,
                1
            );
        };
        join_all((0..count).map(call)).await;
    }

    async fn output(&mut self, text: &str) -> usize {
        let sandbox = self.sandbox.clone();
        let arguments_json = serde_json::json!({"command": text}).to_string();
        let request = CallRequest {
            sandbox,
            tool: "bash".into(),
            arguments_json,
            ..Default::default()
        };
        let stored = |reply: controller::CallResponse| {
            let Some(call_response::Event::Result(result)) = reply.event else {
                return 0;
            };
            let (head, _) = result
                .text
                .split_once(" bytes are left out here. Read on")
                .unwrap();
            head.rsplit(' ').next().unwrap().parse().unwrap()
        };
        sum(
            ToolServiceClient::new(self.channel.clone())
                .call(request)
                .await,
            stored,
        )
        .await
    }

    async fn read(&mut self, name: &str) -> usize {
        sum(
            self.files()
                .read_file(ReadFileRequest {
                    sandbox: self.sandbox.clone(),
                    path: name.into(),
                    ..Default::default()
                })
                .await,
            |piece| piece.data.len(),
        )
        .await
    }

    async fn write(&mut self, name: &str, content: Bytes) {
        let sandbox = self.sandbox.clone();
        let requests = stream::iter(steps(name, content)).map(move |step| WriteFileRequest {
            sandbox: sandbox.clone(),
            step: Some(step),
        });
        self.files().write_file(requests).await.unwrap();
    }
}

pub(super) struct Daemon {
    channel: Channel,
    _process: Child,
}

impl Daemon {
    pub(super) async fn start(rig: &Rig, Place { directory, env }: Place) -> Self {
        rig.run(&["daemon", "export", "."]).ok();
        let socket = rig.root.join("daemon.sock");
        let mut command = Command::new(rig.root.join("sandboxd"));
        command
            .args(["--keep-home", "--listen"])
            .arg(&socket)
            .current_dir(directory)
            .env_clear()
            .envs(env);
        let mut process = command
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        BufReader::new(process.stderr.as_mut().unwrap())
            .lines()
            .next_line()
            .await
            .unwrap();
        Self {
            channel: Channel::dial(&Address::Unix(socket), false).await.unwrap(),
            _process: process,
        }
    }
}

#[tonic::async_trait(?Send)]
impl Runner for Daemon {
    async fn run_true(&mut self, count: usize) {
        join_all((0..count).map(async |_| {
            sum(
                ProcessServiceClient::new(self.channel.clone())
                    .start(script("true"))
                    .await,
                printed,
            )
            .await
        }))
        .await;
    }

    async fn output(&mut self, text: &str) -> usize {
        sum(
            ProcessServiceClient::new(self.channel.clone())
                .start(script(text))
                .await,
            printed,
        )
        .await
    }

    async fn read(&mut self, name: &str) -> usize {
        sum(
            FileServiceClient::new(self.channel.clone())
                .read(ReadRequest {
                    path: name.into(),
                    ..Default::default()
                })
                .await,
            |piece| piece.data.len(),
        )
        .await
    }

    async fn write(&mut self, name: &str, content: Bytes) {
        FileServiceClient::new(self.channel.clone())
            .write(stream::iter(steps(name, content)))
            .await
            .unwrap();
    }
}
