//! Makes any of the controller's calls over TCP, in JSON, from the descriptors alone.

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor};
use sandboxd_proto::{DESCRIPTORS, Result, address::Address, transport::Channel};
use serde_json::Value;
use tokio::runtime::Runtime;
use tonic::{
    Status, Streaming,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

pub struct Rpc {
    runtime: Runtime,
    channel: Channel,
}

pub struct Replies<'a>(&'a Runtime, Streaming<DynamicMessage>);

pub fn methods() -> Vec<MethodDescriptor> {
    static POOL: std::sync::LazyLock<DescriptorPool> =
        std::sync::LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).unwrap());
    let services = POOL
        .services()
        .filter(|service| service.package_name() == "sandboxctl.v1");
    services
        .flat_map(|service| Vec::from_iter(service.methods()))
        .collect()
}

impl Rpc {
    pub fn connect(address: &str, token: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let channel = runtime
            .block_on(Channel::dial(&Address::Tcp(address.into()), false))
            .unwrap();
        Self {
            runtime,
            channel: channel.with_token(token).unwrap(),
        }
    }

    pub fn with_header(self, name: &'static str, value: &str) -> Self {
        Self {
            channel: self.channel.with_header(name, value).unwrap(),
            ..self
        }
    }

    /// Starts a call, and returns its replies. `request` is one message, or an array of messages.
    pub fn open(&self, name: &str, request: Value) -> Result<Replies<'_>> {
        let method = methods()
            .into_iter()
            .find(|method| method.name() == name)
            .unwrap();
        let requests = if let Value::Array(all) = request {
            all
        } else {
            vec![request]
        };
        let requests = Vec::from_iter(
            requests
                .into_iter()
                .map(|one| DynamicMessage::deserialize(method.input(), one).unwrap()),
        );
        let path = format!("/{}/{name}", method.parent_service().full_name());
        let mut grpc = Grpc::new(self.channel.clone());
        let request = tonic::Request::new(futures_util::stream::iter(requests));
        let replies = self.runtime.block_on(async {
            grpc.streaming(request, path.parse().unwrap(), Dynamic(method.output()))
                .await
        })?;
        Ok(Replies(&self.runtime, replies.into_inner()))
    }

    /// Makes a call that must succeed, and returns its last reply.
    #[track_caller]
    pub fn last(&self, name: &str, request: Value) -> Value {
        self.open(name, request)
            .and_then(Iterator::collect::<Result<Vec<_>>>)
            .unwrap()
            .pop()
            .unwrap_or_default()
    }
}

impl Iterator for Replies<'_> {
    type Item = Result<Value>;

    fn next(&mut self) -> Option<Self::Item> {
        let reply = self.0.block_on(self.1.message()).transpose()?;
        Some(
            reply
                .map(|reply| serde_json::to_value(reply).unwrap())
                .map_err(Into::into),
        )
    }
}

/// A codec for dynamic messages. It holds the type of the replies.
#[derive(Clone)]
struct Dynamic(MessageDescriptor);

impl Codec for Dynamic {
    type Encode = DynamicMessage;
    type Decode = DynamicMessage;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(&mut self, item: DynamicMessage, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        item.encode(buffer)
            .map_err(|error| Status::internal(error.to_string()))
    }
}

impl Decoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<DynamicMessage>, Status> {
        Ok(Some(
            DynamicMessage::decode(self.0.clone(), buffer).unwrap(),
        ))
    }
}
