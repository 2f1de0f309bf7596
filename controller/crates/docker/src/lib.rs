//! The `docker` backend: a daemon as the first process of a container, in any image.
//!
//! [`DockerFactory`] caches one `Engine` for each engine address. It resolves a request against that engine and the image
//! into `ContainerSettings`, from which a `DockerBackend` is loaded. The backend creates the `container` as `config`
//! describes it, and `connect` starts the container and reaches its daemon.
//!
//! There are two `Transport`s. Where the engine shares this machine's files and kernel, the daemon and its socket arrive by a
//! read-only mount. Otherwise the daemon is uploaded to a volume, and the `relay` carries its connection.

mod account;
mod address;
mod archive;
mod backend;
mod build;
mod config;
mod connect;
mod container;
mod credentials;
mod disk;
mod engine;
mod flatten;
mod helper;
mod image;
mod info;
mod leftovers;
mod limits;
mod mounts;
mod podman_links;
mod protect;
mod redirect;
mod relay;
mod resolve;
mod settings;
mod snapshot;
mod volumes;

pub use self::backend::DockerFactory;
