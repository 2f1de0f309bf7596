//! The `kubernetes` backend: a daemon as the first process of a pod, in any image.
//!
//! [`KubernetesFactory`] caches one `Cluster` for each namespace in use. A `Cluster` sends API requests, and its `Watch`
//! keeps a current `PodStatus` for each of this controller's pods.
//!
//! `resolve` validates a request, learns the image's user and working directory from a `survey` pod, and stores the result
//! as `PodSettings`. A `KubernetesBackend` is loaded from those, and creates the pod and the claim that `manifest` describes.
//! `connect` waits for the pod to `start`, has `network_policy` verify that it is isolated, and then reaches its daemon
//! through an `exec` stream.

mod backend;
mod cache;
mod cluster;
mod connect;
mod errors;
mod exec;
mod json;
mod kubeconfig;
mod machine;
mod manifest;
mod network_policy;
mod oidc;
mod records;
mod resolve;
mod settings;
mod start;
mod status;
mod survey;
mod template;
mod watch;

pub use self::backend::KubernetesFactory;
