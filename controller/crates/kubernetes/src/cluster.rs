//! One namespace of one cluster: how it is found, and requests to its API.

use std::{
    collections::BTreeMap,
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{Method, header::CONTENT_TYPE};
use hyper_util::{client::legacy, rt::TokioExecutor};
use kube::{
    Client, Config,
    client::ConfigExt,
    config::{KubeConfigOptions, Kubeconfig},
};
use sandboxctl_config::KubernetesSettings;
use sandboxctl_host::{lock, stamp};
use sandboxctl_sandbox::backend::state_write_error;
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::Value;
use tokio::time;

use super::{status::Seen, survey::Surveys, watch::Watch};
use crate::settings::ClusterAddress;

pub(super) const ANSWER: Duration = Duration::from_secs(30);
const KEEPALIVE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Pod,
    Claim,
    Policy,
    StorageClass,
}

/// Those that this controller has used.
#[derive(Default)]
pub(crate) struct Clusters {
    open: Mutex<BTreeMap<ClusterAddress, Arc<Cluster>>>,
    opening: Mutex<BTreeMap<ClusterAddress, Arc<tokio::sync::Mutex<()>>>>,
}

pub(super) struct Cluster {
    pub address: ClusterAddress,
    pub controller: String,
    client: Client,
    /// For exec streams.
    pub streams: Client,
    pub watch: Watch,
    pub surveys: Surveys,
    /// Held while a probe is started.
    pub probes: tokio::sync::Mutex<()>,
}

impl Clusters {
    pub(super) async fn get(&self, address: &ClusterAddress, state: &Path) -> Result<Arc<Cluster>> {
        // A credential plugin's certificate is read only once.
        let is_valid = |cluster: &Arc<Cluster>| {
            cluster
                .client
                .valid_until()
                .is_none_or(|end| end.as_millisecond() > stamp::now_ms())
        };
        let known = || lock(&self.open).get(address).cloned().filter(is_valid);
        if let Some(cluster) = known() {
            return Ok(cluster);
        }
        let turn = lock(&self.opening)
            .entry(address.clone())
            .or_default()
            .clone();
        let _sole = time::timeout(3 * ANSWER, turn.lock())
            .await
            .map_err(|_| silence(&address.server))?;
        if let Some(cluster) = known() {
            return Ok(cluster);
        }
        let (config, id, own) = (
            load(&address.kubeconfig, address.context.clone()).await?.1,
            self.id(state)?,
            address.clone(),
        );
        // kube waits for a credential plugin without yielding.
        let made = time::timeout(
            ANSWER,
            tokio::task::spawn_blocking(move || Cluster::new(&own, config, id)),
        )
        .await;
        let cluster = Arc::new(made.ok().and_then(Result::ok).ok_or_else(no_credential)??);
        cluster.watch.until_first_list().await?;
        if lock(&self.open)
            .insert(address.clone(), cluster.clone())
            .is_none()
        {
            // They are an earlier controller's.
            for (name, _) in cluster.watch.helpers() {
                cluster.watch.forget(&name);
                let cluster = cluster.clone();
                tokio::spawn(async move { cluster.delete_pod(&name).await });
            }
        }
        Ok(cluster)
    }

    /// For the controller's end.
    pub(crate) async fn close(&self) {
        let open = std::mem::take(&mut *lock(&self.open));
        let closed =
            futures_util::future::join_all(open.values().map(|cluster| cluster.dismiss_helpers()));
        let _ = time::timeout(Duration::from_secs(5), closed).await;
    }

    /// The ID that marks this controller's objects. It is kept in the `state` directory.
    fn id(&self, state: &Path) -> Result<String> {
        let id_file = state.join("controller-id");
        let _sole = lock(&self.opening);
        match fs::read_to_string(&id_file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            id => {
                return id.map_err(|error| {
                    Failure::io(format_args!("read {}", id_file.display()), error)
                });
            }
        }
        let id = stamp::new_id(6)?;
        let keep = || {
            let directory = id_file.parent().unwrap_or(&id_file);
            let mut file = tempfile::NamedTempFile::new_in(directory)?;
            file.write_all(id.as_bytes())
                .and_then(|()| file.as_file().sync_data())?;
            file.persist(&id_file)?;
            fs::File::open(directory)?.sync_all()
        };
        keep().map(|()| id).map_err(state_write_error)
    }
}

/// Pins what a caller's kubeconfig means now, so that a later change of its current context moves no sandbox.
pub(super) async fn locate(
    settings: &KubernetesSettings,
    caller: &BTreeMap<String, String>,
) -> Result<ClusterAddress> {
    let usual = caller
        .get("HOME")
        .map(|home| Path::new(home).join(".kube/config"));
    let named = caller
        .get("KUBECONFIG")
        .map(|paths| Vec::from_iter(env::split_paths(paths)));
    let kubeconfig = Vec::from_iter(
        named
            .unwrap_or(Vec::from_iter(usual))
            .into_iter()
            .filter(|path| path.is_file()),
    );
    if kubeconfig.is_empty() && (caller.contains_key("KUBECONFIG") || settings.context.is_some()) {
        return Err(Reason::Setup
            .because("there is no kubeconfig")
            .hint("set KUBECONFIG to a file that exists"));
    }
    let (context, config) = load(&kubeconfig, settings.context.clone()).await?;
    let namespace = settings
        .namespace
        .clone()
        .unwrap_or(config.default_namespace);
    let is_fit = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    if namespace.is_empty() || !namespace.bytes().all(is_fit) {
        return Err(Reason::Setup
            .because(format!("{namespace:?} is not the name of a namespace"))
            .hint("use small letters, digits and `-`"));
    }
    Ok(ClusterAddress {
        kubeconfig,
        context,
        server: config.cluster_url.to_string(),
        namespace,
    })
}

/// With the name of its context. With no file, it is the cluster that the controller runs in.
async fn load(files: &[PathBuf], context: Option<String>) -> Result<(Option<String>, Config)> {
    let Some(first) = files.first() else {
        return Config::incluster()
            .map(|config| (None, config))
            .map_err(|_| {
                Reason::Setup
                    .because("there is no kubeconfig, and the controller does not run in a cluster")
                    .hint("set KUBECONFIG, or write ~/.kube/config")
            });
    };
    let read = async {
        let all = files.iter().try_fold(Kubeconfig::default(), |all, file| {
            all.merge(Kubeconfig::read_from(file)?)
        })?;
        let options = KubeConfigOptions {
            context: context.or(all.current_context.clone()),
            ..Default::default()
        };
        Config::from_custom_kubeconfig(all, &options)
            .await
            .map(|config| (options.context, config))
    };
    read.await.map_err(|error| {
        // The rest quotes the file, which holds credentials.
        let words = error
            .to_string()
            .lines()
            .next()
            .unwrap_or_default()
            .to_owned();
        Reason::Setup
            .because(format!(
                "cannot use the kubeconfig {}: {words}",
                first.display()
            ))
            .hint("check it with `kubectl config get-contexts`")
    })
}

impl Cluster {
    fn new(address: &ClusterAddress, config: Config, controller: String) -> Result<Self> {
        if config.cluster_url.to_string() != address.server {
            return Err(Reason::Setup
                .because(format!(
                    "the sandbox is on {}, and its context now names {}",
                    address.server, config.cluster_url
                ))
                .hint("put that address back in the kubeconfig"));
        }
        let unusable = |error| Failure {
            reason: Reason::Setup,
            ..refusal("use the cluster's credentials", &error)
        };
        let client = Client::try_from(config.clone()).map_err(unusable)?;
        let streams = if config.proxy_url.is_some() {
            client.clone()
        } else {
            prompt_client(&config).map_err(unusable)?
        };
        let (watch, (surveys, probes)) = (
            Watch::start(&client, address, &controller),
            Default::default(),
        );
        Ok(Self {
            address: address.clone(),
            controller,
            client,
            streams,
            watch,
            surveys,
            probes,
        })
    }

    /// Only if it is this controller's.
    pub(super) async fn pod(&self, name: &str) -> Result<Option<Seen>> {
        Ok(self.own(Kind::Pod, name).await?.as_ref().map(Seen::read))
    }

    pub(super) async fn own(&self, kind: Kind, name: &str) -> Result<Option<Value>> {
        match self.send(Method::GET, (kind, name, ""), None).await {
            Err(failure) if failure.reason == Reason::NotFound => Ok(None),
            found => found.map(Some).map(|found| {
                found.filter(|object| {
                    object["metadata"]["labels"][super::manifest::CONTROLLER] == self.controller
                })
            }),
        }
    }

    pub(super) async fn list(&self, kind: Kind) -> Result<Vec<Value>> {
        let mut list = self.send(Method::GET, (kind, "", ""), None).await?;
        Ok(list["items"]
            .as_array_mut()
            .map(std::mem::take)
            .unwrap_or_default())
    }

    /// Returns its UID. A field that the cluster does not know is an error.
    pub(super) async fn create(&self, kind: Kind, object: &Value) -> Result<String> {
        let made = self
            .send(
                Method::POST,
                (kind, "", "?fieldValidation=Strict"),
                Some(("json", object)),
            )
            .await?;
        Ok(made["metadata"]["uid"].as_str().unwrap_or_default().into())
    }

    /// Makes it, or puts it back as it is given.
    pub(super) async fn apply(&self, kind: Kind, object: &Value) -> Result<()> {
        let target = (
            kind,
            object["metadata"]["name"].as_str().unwrap_or_default(),
            "?fieldManager=sandboxctl&force=true",
        );
        self.send(Method::PATCH, target, Some(("apply-patch+yaml", object)))
            .await
            .map(drop)
    }

    pub(super) async fn patch(&self, kind: Kind, name: &str, change: &Value) -> Result<()> {
        self.send(
            Method::PATCH,
            (kind, name, ""),
            Some(("merge-patch+json", change)),
        )
        .await
        .map(drop)
    }

    /// Leaves alone what is not this controller's. Returns the UID of what it has asked to go.
    pub(super) async fn delete(&self, kind: Kind, name: &str) -> Result<Option<String>> {
        let Some(object) = self.own(kind, name).await? else {
            return Ok(None);
        };
        let uid = &object["metadata"]["uid"];
        let only_that = serde_json::json!({"preconditions": {"uid": uid}});
        match self
            .send(Method::DELETE, (kind, name, ""), Some(("json", &only_that)))
            .await
        {
            Err(failure) if failure.reason != Reason::NotFound => Err(failure),
            _ => Ok(uid.as_str().map(str::to_owned)),
        }
    }

    /// Returns whether it went in time. One on a node that is cut off stays until that is back.
    pub(super) async fn delete_pod(&self, name: &str) -> Result<bool> {
        let gone = match self.delete(Kind::Pod, name).await? {
            Some(uid) => self
                .watch
                .until((name, &uid), ANSWER, |pod| pod.is_gone)
                .await
                .is_some(),
            None => true,
        };
        self.watch.forget(name);
        Ok(gone)
    }

    async fn dismiss_helpers(&self) {
        futures_util::future::join_all(
            self.watch
                .helpers()
                .iter()
                .map(|(name, _)| self.delete(Kind::Pod, name)),
        )
        .await;
    }

    async fn send(
        &self,
        method: Method,
        (kind, name, query): (Kind, &str, &str),
        body: Option<(&str, &Value)>,
    ) -> Result<Value> {
        let namespace = &self.address.namespace;
        let (all, noun) = match kind {
            Kind::Pod => (format!("/api/v1/namespaces/{namespace}/pods"), "pod"),
            Kind::Claim => (
                format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims"),
                "claim",
            ),
            Kind::Policy => (
                format!("/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies"),
                "network policy",
            ),
            Kind::StorageClass => (
                "/apis/storage.k8s.io/v1/storageclasses".into(),
                "storage class",
            ),
        };
        let verbs = [
            (Method::GET, "read"),
            (Method::POST, "create"),
            (Method::DELETE, "delete"),
        ];
        let action = format!(
            "{} a {noun}",
            verbs
                .iter()
                .find(|(own, _)| *own == method)
                .map_or("set", |(_, verb)| verb)
        );
        let (form, content) = body.map_or(("json", Vec::new()), |(form, value)| {
            (form, value.to_string().into_bytes())
        });
        let request = http::Request::builder()
            .method(method)
            .uri(format!(
                "{all}{}{name}{query}",
                if name.is_empty() { "" } else { "/" }
            ))
            .header(CONTENT_TYPE, format!("application/{form}"))
            .body(content)
            .map_err(|error| Reason::Internal.because(error.to_string()))?;
        let give_up = time::Instant::now() + ANSWER;
        loop {
            let answer = time::timeout_at(give_up, self.client.request(request.clone())).await;
            match answer.map_err(|_| silence(&self.address.server))? {
                // Creates that arrive together collide on the count of a quota.
                Err(kube::Error::Api(status))
                    if status.reason == "Conflict" && status.message.contains("resourcequotas") => {
                }
                answer => return answer.map_err(|error| refusal(&action, &error)),
            }
        }
    }
}

/// kube's own leaves Nagle's algorithm on, under which a call can wait 40 ms for an acknowledgement.
fn prompt_client(config: &Config) -> kube::Result<Client> {
    let mut tcp = legacy::connect::HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE / 3));
    let http = legacy::Client::builder(TokioExecutor::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let layers = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?);
    Ok(Client::new(
        layers
            .layer(config.extra_headers_layer()?)
            .map_err(tower::BoxError::from)
            .service(http),
        "",
    ))
}

fn no_credential() -> Failure {
    Reason::Setup
        .because("the kubeconfig's user gave no credential that can be used")
        .hint("run `kubectl get pods` where the controller runs, and log in if it asks")
}

pub(super) fn silence(server: &str) -> Failure {
    Reason::Unavailable
        .because(format!("the cluster at {server} does not answer"))
        .hint("try `kubectl get pods`")
}

/// In the cluster's own words.
pub(super) fn refusal(action: &str, error: &kube::Error) -> Failure {
    let kube::Error::Api(status) = error else {
        let causes = || {
            std::iter::successors(Some(error as &dyn std::error::Error), |error| {
                error.source()
            })
        };
        // Its words quote what a credential plugin printed.
        if causes().any(|cause| cause.is::<kube::client::AuthError>()) {
            return no_credential();
        }
        return Reason::Unavailable
            .because(format!(
                "cannot {action}: {}",
                causes().last().map(ToString::to_string).unwrap_or_default()
            ))
            .hint("check that `kubectl get pods` works where the controller runs");
    };
    let (reason, hint) = match status.code {
        403 if status.message.contains("exceeded quota") => (
            Reason::LimitExceeded,
            "remove a sandbox, or raise the quota",
        ),
        403 if status.message.contains(" cannot ") => (
            Reason::Setup,
            "grant the role that deploy/rbac.yaml defines",
        ),
        401 => (
            Reason::Setup,
            "renew the credentials of the kubeconfig, and run `sandboxctl stop`",
        ),
        404 => (
            Reason::NotFound,
            "check the profile's `kubernetes.namespace`",
        ),
        400 | 422 if action == "create a pod" => (
            Reason::Setup,
            "check the profile and its `kubernetes.pod_template`, where sizes are written as 1Gi",
        ),
        400 | 403 | 422 => (
            Reason::Setup,
            "change the profile, or the namespace, to suit",
        ),
        _ => (Reason::Unavailable, "try again"),
    };
    reason
        .because(format!("cannot {action}: {:.2000}", status.message))
        .hint(hint)
}
