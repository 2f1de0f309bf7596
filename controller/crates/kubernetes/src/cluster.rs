//! Requests to the API of one namespace of one cluster.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::{Method, header::CONTENT_TYPE};
use hyper_util::{client::legacy, rt::TokioExecutor};
use kube::{Client, Config, client::ConfigExt};
use sandboxctl_host::time::now_ms;
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::{Value, json};
use tokio::time;

use crate::{
    errors::{api_error, timeout_error},
    json::text,
    manifest::CONTROLLER_LABEL,
    oidc,
    settings::ClusterAddress,
    status::PodStatus,
    survey::SurveyCache,
    watch::{PodRef, Watch},
};

pub(crate) const API_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Pod,
    Claim,
    Policy,
    StorageClass,
}

impl Kind {
    fn collection_path(self, namespace: &str) -> String {
        match self {
            Self::Pod => format!("/api/v1/namespaces/{namespace}/pods"),
            Self::Claim => format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims"),
            Self::Policy => {
                format!("/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies")
            }
            Self::StorageClass => "/apis/storage.k8s.io/v1/storageclasses".into(),
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Pod => "pod",
            Self::Claim => "claim",
            Self::Policy => "network policy",
            Self::StorageClass => "storage class",
        }
    }
}

/// What a request does, with its body.
#[derive(Clone, Copy)]
enum Operation<'a> {
    Read,
    Create(&'a Value),
    Apply(&'a Value),
    Patch(&'a Value),
    Delete(&'a Value),
}

impl Operation<'_> {
    fn to_request(self, path: &str) -> Result<http::Request<Vec<u8>>> {
        let (method, query, format) = match self {
            Self::Read => (Method::GET, "", "json"),
            Self::Create(_) => (Method::POST, "?fieldValidation=Strict", "json"),
            Self::Apply(_) => (
                Method::PATCH,
                "?fieldManager=sandboxctl&force=true",
                "apply-patch+yaml",
            ),
            Self::Patch(_) => (Method::PATCH, "", "merge-patch+json"),
            Self::Delete(_) => (Method::DELETE, "", "json"),
        };
        let body = match self {
            Self::Read => Vec::new(),
            Self::Create(body) | Self::Apply(body) | Self::Patch(body) | Self::Delete(body) => {
                body.to_string().into_bytes()
            }
        };
        http::Request::builder()
            .method(method)
            .uri(format!("{path}{query}"))
            .header(CONTENT_TYPE, format!("application/{format}"))
            .body(body)
            .map_err(|error| Reason::Internal.because(error.to_string()))
    }

    fn failure(self, kind: Kind, error: &kube::Error) -> Failure {
        let verb = match self {
            Self::Read => "read",
            Self::Create(_) => "create",
            Self::Apply(_) | Self::Patch(_) => "set",
            Self::Delete(_) => "delete",
        };
        let failure = api_error(&format!("{verb} a {}", kind.noun()), error);
        let is_invalid =
            matches!(error, kube::Error::Api(status) if matches!(status.code, 400 | 422));
        if is_invalid && kind == Kind::Pod && matches!(self, Self::Create(_)) {
            return failure.hint(
                "check the profile and its `kubernetes.pod_template`, where sizes are written as 1Gi",
            );
        }
        failure
    }
}

pub(crate) struct Cluster {
    pub address: ClusterAddress,
    /// The value of the [`CONTROLLER_LABEL`] label on this controller's objects.
    pub controller_id: String,
    client: Client,
    oidc_expiry_ms: Option<i64>,
    pub exec_client: Client,
    pub watch: Watch,
    pub surveys: SurveyCache,
    /// Held while a probe pod is found or started.
    pub probe_lock: tokio::sync::Mutex<()>,
}

impl Cluster {
    pub(crate) fn new(
        address: &ClusterAddress,
        config: Config,
        controller_id: String,
    ) -> Result<Self> {
        if config.cluster_url.to_string() != address.server {
            return Err(Reason::Setup
                .because(format!(
                    "the sandbox is on {}, and its context now names {}",
                    address.server, config.cluster_url
                ))
                .hint("put that address back in the kubeconfig"));
        }
        oidc::require_unexpired(&config)?;
        let credentials_error = |error| Failure {
            reason: Reason::Setup,
            ..api_error("use the cluster's credentials", &error)
        };
        let client = Client::try_from(config.clone()).map_err(credentials_error)?;
        let exec_client = if config.proxy_url.is_some() {
            client.clone()
        } else {
            no_delay_client(&config).map_err(credentials_error)?
        };
        let watch = Watch::start(&client, address, &controller_id);
        Ok(Self {
            address: address.clone(),
            controller_id,
            client,
            oidc_expiry_ms: oidc::expiry_ms(&config),
            exec_client,
            watch,
            surveys: Default::default(),
            probe_lock: Default::default(),
        })
    }

    /// Whether the client's credential has expired. A credential plugin's certificate and an OIDC token are read only once.
    pub(crate) fn has_expired(&self) -> bool {
        let certificate_expiry_ms = self.client.valid_until().map(|end| end.as_millisecond());
        [certificate_expiry_ms, self.oidc_expiry_ms]
            .into_iter()
            .flatten()
            .any(|expiry| expiry <= now_ms())
    }

    /// Reads the status of one of this controller's pods from the API, which can be ahead of the watch.
    pub(crate) async fn fetch_pod(&self, name: &str) -> Result<Option<PodStatus>> {
        let pod = self.get_owned(Kind::Pod, name).await?;
        Ok(pod.as_ref().map(PodStatus::parse))
    }

    /// Returns an object, if it exists and is this controller's.
    pub(crate) async fn get_owned(&self, kind: Kind, name: &str) -> Result<Option<Value>> {
        let object = match self.send(Operation::Read, kind, name).await {
            Err(failure) if failure.reason == Reason::NotFound => return Ok(None),
            result => result?,
        };
        let is_owned = object["metadata"]["labels"][CONTROLLER_LABEL] == self.controller_id;
        Ok(is_owned.then_some(object))
    }

    pub(crate) async fn list(&self, kind: Kind) -> Result<Vec<Value>> {
        let mut list = self.send(Operation::Read, kind, "").await?;
        match list["items"].take() {
            Value::Array(items) => Ok(items),
            _ => Ok(Vec::new()),
        }
    }

    /// Creates an object, and returns its UID. A field that the cluster does not know is an error.
    pub(crate) async fn create(&self, kind: Kind, object: &Value) -> Result<String> {
        let created = self.send(Operation::Create(object), kind, "").await?;
        Ok(text(&created["metadata"]["uid"]).into())
    }

    /// Creates an object or resets its fields, with server-side apply.
    pub(crate) async fn apply(&self, kind: Kind, object: &Value) -> Result<()> {
        let name = text(&object["metadata"]["name"]);
        self.send(Operation::Apply(object), kind, name).await?;
        Ok(())
    }

    pub(crate) async fn patch(&self, kind: Kind, name: &str, patch: &Value) -> Result<()> {
        self.send(Operation::Patch(patch), kind, name).await?;
        Ok(())
    }

    /// Starts to delete an object, and returns its UID. An object that is not this controller's is left alone.
    pub(crate) async fn delete(&self, kind: Kind, name: &str) -> Result<Option<String>> {
        let Some(object) = self.get_owned(kind, name).await? else {
            return Ok(None);
        };
        let uid = &object["metadata"]["uid"];
        let options = json!({"preconditions": {"uid": uid}});
        match self.send(Operation::Delete(&options), kind, name).await {
            Err(failure) if failure.reason != Reason::NotFound => Err(failure),
            _ => Ok(uid.as_str().map(str::to_owned)),
        }
    }

    /// Deletes a pod, and returns whether it was gone in time. A pod on an unreachable node stays until the node is back.
    pub(crate) async fn delete_pod(&self, name: &str) -> Result<bool> {
        let mut is_gone = true;
        if let Some(uid) = self.delete(Kind::Pod, name).await? {
            let pod = PodRef { name, uid: &uid };
            let status = self
                .watch
                .wait_for(pod, API_TIMEOUT, |status| status.is_gone)
                .await;
            is_gone = status.is_some();
        }
        self.watch.forget(name);
        Ok(is_gone)
    }

    pub(crate) fn delete_pod_in_background(self: &Arc<Self>, name: String) {
        let cluster = self.clone();
        tokio::spawn(async move { cluster.delete_pod(&name).await });
    }

    pub(crate) async fn delete_helpers(&self) {
        let helpers = self.watch.helpers();
        join_all(helpers.iter().map(|(name, _)| self.delete(Kind::Pod, name))).await;
    }

    /// Sends a request about the object `name`, or about the whole collection if `name` is empty.
    async fn send(&self, operation: Operation<'_>, kind: Kind, name: &str) -> Result<Value> {
        let mut path = kind.collection_path(&self.address.namespace);
        if !name.is_empty() {
            path = format!("{path}/{name}");
        }
        let request = operation.to_request(&path)?;
        let deadline = time::Instant::now() + API_TIMEOUT;
        loop {
            let response = time::timeout_at(deadline, self.client.request(request.clone()))
                .await
                .map_err(|_| timeout_error(&self.address.server))?;
            match response {
                Err(error) if is_quota_conflict(&error) => continue,
                response => return response.map_err(|error| operation.failure(kind, &error)),
            }
        }
    }
}

/// Creates that arrive together collide on the count of a quota, and can be retried.
fn is_quota_conflict(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else {
        return false;
    };
    status.reason == "Conflict" && status.message.contains("resourcequotas")
}

/// Builds a client with `TCP_NODELAY`. kube's own leaves Nagle's algorithm on, under which a call can wait 40 ms for an
/// acknowledgement.
fn no_delay_client(config: &Config) -> kube::Result<Client> {
    let mut tcp = legacy::connect::HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE / 3));
    let https = config.rustls_https_connector_with_connector(tcp)?;
    let http = legacy::Client::builder(TokioExecutor::new()).build(https);
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(tower::BoxError::from)
        .service(http);
    Ok(Client::new(service, ""))
}
