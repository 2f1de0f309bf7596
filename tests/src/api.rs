//! A gRPC client of a rig's controller, for measurements that starting a process for each call would distort.

use std::{fs::File, os::fd::AsRawFd};

use sandboxd_proto::{
    controller::{
        CallRequest, CreateRequest, CreateSnapshotRequest, ForkRequest, ListToolsRequest,
        RemoveRequest, RollbackRequest, ToolResult, call_response, create_response,
        sandbox_service_client::SandboxServiceClient,
        snapshot_service_client::SnapshotServiceClient, tool_service_client::ToolServiceClient,
    },
    transport::Channel,
};
use serde_json::Value;
use tokio::{net::UnixStream, runtime::Runtime};

use crate::Rig;

pub struct Api {
    runtime: Runtime,
    channel: Channel,
}

impl Api {
    /// Connects to the rig's controller, which must be running.
    pub fn connect(rig: &Rig) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        Self {
            channel: runtime.block_on(Self::channel(rig)),
            runtime,
        }
    }

    pub async fn channel(rig: &Rig) -> Channel {
        Self::try_channel(rig).await.unwrap()
    }

    pub async fn try_channel(rig: &Rig) -> Option<Channel> {
        let state = File::open(rig.home().join("state")).ok()?;
        let socket = format!("/proc/self/fd/{}/controller.sock", state.as_raw_fd());
        Channel::open(UnixStream::connect(socket).await.ok()?)
            .await
            .ok()
    }

    /// Creates a sandbox from the default profile. No call in it needs approval.
    pub fn create(&self) -> String {
        self.create_from("default")
    }

    pub fn create_from(&self, profile: &str) -> String {
        self.runtime.block_on(async {
            let host_env = std::env::vars()
                .filter(|(name, _)| name == "KUBECONFIG")
                .collect();
            let request = CreateRequest {
                profile: Some(profile.into()),
                mode: Some("allow_all".into()),
                host_env,
                ..Default::default()
            };
            let mut events = SandboxServiceClient::new(self.channel.clone())
                .create(request)
                .await
                .unwrap()
                .into_inner();
            loop {
                if let Some(create_response::Event::Ready(sandbox)) =
                    events.message().await.unwrap().unwrap().event
                {
                    break sandbox.id;
                }
            }
        })
    }

    pub fn remove(&self, sandbox: String) {
        self.runtime
            .block_on(
                SandboxServiceClient::new(self.channel.clone()).remove(RemoveRequest {
                    sandbox,
                    force: false,
                }),
            )
            .unwrap();
    }

    /// Returns the snapshot's ID.
    pub fn snapshot(&self, sandbox: &str) -> String {
        let request = CreateSnapshotRequest {
            sandbox: sandbox.into(),
            ..Default::default()
        };
        let response = self
            .runtime
            .block_on(self.snapshots().create_snapshot(request));
        response.unwrap().into_inner().snapshot.unwrap().id
    }

    /// Returns the fork's ID.
    pub fn fork(&self, sandbox: &str) -> String {
        let request = ForkRequest {
            sandbox: sandbox.into(),
            ..Default::default()
        };
        let response = self.runtime.block_on(self.snapshots().fork(request));
        response.unwrap().into_inner().sandboxes.remove(0).id
    }

    pub fn roll_back(&self, sandbox: &str, snapshot: &str) {
        let request = RollbackRequest {
            before_call: String::new(),
            sandbox: sandbox.into(),
            snapshot: snapshot.into(),
        };
        self.runtime
            .block_on(self.snapshots().rollback(request))
            .unwrap();
    }

    fn snapshots(&self) -> SnapshotServiceClient<Channel> {
        SnapshotServiceClient::new(self.channel.clone())
    }

    /// Returns how many tools a model is given for a message.
    pub fn select(&self, sandbox: &str, message: String) -> usize {
        let request = ListToolsRequest {
            sandbox: Some(sandbox.into()),
            message: Some(message),
            ..Default::default()
        };
        self.runtime
            .block_on(ToolServiceClient::new(self.channel.clone()).list_tools(request))
            .unwrap()
            .into_inner()
            .tools
            .len()
    }

    pub fn call(&self, sandbox: &str, tool: &str, input: &Value) -> ToolResult {
        self.runtime.block_on(async {
            let request = CallRequest {
                sandbox: sandbox.into(),
                tool: tool.into(),
                arguments_json: input.to_string(),
                ..Default::default()
            };
            let mut events = ToolServiceClient::new(self.channel.clone())
                .call(request)
                .await
                .unwrap()
                .into_inner();
            match events.message().await.unwrap().unwrap().event {
                Some(call_response::Event::Result(result)) => result,
                other => panic!("{other:?}"),
            }
        })
    }
}
