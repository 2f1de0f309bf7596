//! The lifecycle's races. Each test holds one operation in the fake backend while it starts another.

use std::{future::pending, pin::pin, sync::Arc};

use futures_util::{FutureExt, future::join};
use sandboxctl_config::{HostPattern, Origins, Profile};
use sandboxctl_host::{
    home::Home, lock, principal::Principal, progress::ProgressReporter, secrets::Vault,
    store::Store,
};
use sandboxctl_policy::Answer;
use sandboxd_proto::{
    Reason, Result,
    controller::{Approval, CreateRequest, Lifetimes},
};

use super::state::Phase;
use crate::{
    Backends, ConnectionApprover, CreateOptions, CreateOutcome, EmbeddedDaemon, Sandbox, Sandboxes,
    SetupError, ToolSettings, ToolValidator,
    backend::{async_trait, fake::Fake},
};

/// Just enough of an ELF header to name an architecture.
const DAEMON: EmbeddedDaemon = EmbeddedDaemon {
    bytes: b"\x7fELF\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x3e\0",
    hash: "fake",
};

struct NoTools;

#[async_trait]
impl ToolValidator for NoTools {
    fn validate_profile(&self, _: &Profile) -> Result<()> {
        Ok(())
    }

    fn validate_settings(&self, _: &ToolSettings, _: &Origins) -> Result<()> {
        Ok(())
    }

    async fn check_requirements(&self, _: &Arc<Sandbox>) -> Result<(), SetupError> {
        Ok(())
    }
}

struct NoOperator;

#[async_trait]
impl ConnectionApprover for NoOperator {
    async fn approve(&self, _: &str, _: Approval, _: HostPattern) -> Result<(Answer, String)> {
        pending().await
    }
}

struct Rig {
    sandboxes: Arc<Sandboxes>,
    fake: Fake,
    owner: Principal,
    directory: tempfile::TempDir,
}

fn open(directory: &tempfile::TempDir, backends: Backends) -> Result<Arc<Sandboxes>> {
    let home = Home {
        config: directory.path().join("config.toml"),
        state: directory.path().join("state"),
    }
    .prepare()?;
    let store = Arc::new(Store::open(&home.state, |_| {})?);
    let vault = Arc::new(Vault::new(&home.state, false));
    Sandboxes::open(
        home,
        store,
        vault,
        backends,
        Arc::new(NoTools),
        Arc::new(NoOperator),
    )
}

impl Rig {
    fn new() -> Result<Self> {
        let directory = tempfile::tempdir().expect("a temporary directory");
        let fake = Fake::default();
        let mut backends = Backends::new(DAEMON);
        backends.register(fake.clone());
        Ok(Self {
            sandboxes: open(&directory, backends)?,
            fake,
            owner: Principal::owner(),
            directory,
        })
    }

    async fn create(&self) -> Result<CreateOutcome> {
        let request = CreateRequest {
            name: Some("box".into()),
            if_absent: true,
            ..Default::default()
        };
        let options = CreateOptions {
            profile: Some(Profile::plain()),
            validate_tools: &|_, _| Ok(()),
        };
        let progress = ProgressReporter::new(|_| {});
        Box::pin(
            self.sandboxes
                .create(&self.owner, request, options, &progress, pending()),
        )
        .await
    }

    async fn running_sandbox(&self) -> Result<Arc<Sandbox>> {
        let sandbox = self.create().await?.sandbox;
        self.fake.take_calls();
        Ok(sandbox)
    }

    /// Runs `first` until it calls `operation`, starts `second`, which must have to wait, and then lets both finish.
    async fn race<A: Future, B: Future>(
        &self,
        operation: &'static str,
        first: A,
        second: B,
    ) -> (A::Output, B::Output) {
        let held = self.fake.hold(operation);
        let second = async {
            let gate = held.await;
            let mut second = Box::pin(second);
            assert!(
                second.as_mut().now_or_never().is_none(),
                "it did not wait for {operation}"
            );
            gate.succeed();
            second.await
        };
        join(Box::pin(first), second).await
    }

    /// Runs `work`, and fails its call of `operation`.
    async fn failing<T>(&self, operation: &'static str, work: impl Future<Output = T>) -> T {
        let held = self.fake.hold(operation);
        join(Box::pin(work), async { held.await.fail() }).await.0
    }
}

fn reason<T>(outcome: Result<T>) -> Option<Reason> {
    outcome.err().map(|failure| failure.reason)
}

fn end_lease(sandbox: &Sandbox) -> Result<()> {
    sandbox.update_life(|life| {
        *life = life.with(Lifetimes {
            lease_ms: Some(3_600_000),
            ..Default::default()
        });
        life.lease_ends = Some(sandboxctl_host::time::now_ms() - 1);
    })
}

#[tokio::test]
async fn a_failed_create_leaves_nothing() -> Result<()> {
    for operation in ["create", "connect"] {
        let rig = Rig::new()?;
        assert!(rig.failing(operation, rig.create()).await.is_err());
        assert_eq!(rig.fake.take_calls().last(), Some(&"remove"));
        assert!(rig.sandboxes.is_empty());
    }
    Ok(())
}

#[tokio::test]
async fn concurrent_creates_of_one_name_share_a_sandbox() -> Result<()> {
    let rig = Rig::new()?;
    let (first, second) = rig.race("create", rig.create(), rig.create()).await;
    assert!(!first?.existed);
    assert!(second?.existed);
    assert_eq!(rig.fake.take_calls(), ["create", "connect"]);
    Ok(())
}

#[tokio::test]
async fn a_removal_during_a_create_fails_the_create() -> Result<()> {
    let rig = Rig::new()?;
    let held = rig.fake.hold("create");
    let remove = async {
        let gate = held.await;
        assert!(rig.sandboxes.list(&rig.owner).is_empty());
        let sandbox = lock(&rig.sandboxes.all)
            .values()
            .next()
            .cloned()
            .expect("it is reserved");
        rig.sandboxes.discard(&sandbox).await;
        gate.succeed();
    };
    let (created, ()) = join(rig.create(), remove).await;
    assert_eq!(reason(created), Some(Reason::Cancelled));
    assert!(rig.sandboxes.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_removal_waits_for_a_restart() -> Result<()> {
    let rig = Rig::new()?;
    let sandbox = rig.running_sandbox().await?;
    sandbox.connection.clear();
    let (_, removed) = rig
        .race(
            "connect",
            sandbox.daemon(),
            rig.sandboxes.remove(&rig.owner, &sandbox),
        )
        .await;
    removed?;
    assert_eq!(reason(sandbox.daemon().await), Some(Reason::Cancelled));
    assert_eq!(rig.fake.take_calls(), ["connect", "remove"]);
    Ok(())
}

#[tokio::test]
async fn concurrent_first_calls_start_one_daemon() -> Result<()> {
    let rig = Rig::new()?;
    let sandbox = rig.running_sandbox().await?;
    sandbox.connection.clear();
    let (first, second) = rig
        .race("connect", sandbox.daemon(), sandbox.daemon())
        .await;
    assert!(Arc::ptr_eq(&first?.facts, &second?.facts));
    assert_eq!(rig.fake.take_calls(), ["connect"]);
    Ok(())
}

#[tokio::test]
async fn a_failed_removal_can_be_retried() -> Result<()> {
    let rig = Rig::new()?;
    let sandbox = rig.running_sandbox().await?;
    assert!(
        rig.failing("remove", rig.sandboxes.remove(&rig.owner, &sandbox))
            .await
            .is_err()
    );
    assert_eq!(sandbox.state().phase, Phase::RemovalFailed);
    rig.sandboxes.find(&rig.owner, "box")?;
    rig.sandboxes.remove(&rig.owner, &sandbox).await?;
    assert_eq!(sandbox.state().phase, Phase::Removed);
    Ok(())
}

#[tokio::test]
async fn a_pause_waits_for_a_snapshot() -> Result<()> {
    let rig = Rig::new()?;
    let sandbox = rig.running_sandbox().await?;
    let snapshot = rig.sandboxes.snapshots.take(&rig.owner, &sandbox, None);
    let (snapshot, paused) = rig
        .race("save", snapshot, sandbox.set_paused(&rig.owner, true))
        .await;
    snapshot?;
    paused?;
    assert_eq!(rig.fake.take_calls(), ["freeze", "save", "thaw", "freeze"]);
    Ok(())
}

#[tokio::test]
async fn a_renewal_before_the_kill_keeps_the_daemon() -> Result<()> {
    let rig = Rig::new()?;
    let sandbox = rig.running_sandbox().await?;
    let daemon_lock = sandbox.locks.daemon.lock().await;
    end_lease(&sandbox)?;
    let mut stop = pin!(sandbox.stop_for_lease());
    assert!(stop.as_mut().now_or_never().is_none());
    assert!(sandbox.state().suspended);
    rig.sandboxes.renew(&sandbox)?;
    drop(daemon_lock);
    stop.await?;
    assert!(!sandbox.state().suspended);
    assert!(rig.fake.take_calls().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_renewal_during_the_kill_starts_a_new_daemon() -> Result<()> {
    let rig = Rig::new()?;
    let sandbox = rig.running_sandbox().await?;
    let held = rig.fake.hold("stop");
    end_lease(&sandbox)?;
    let gate = held.await;
    assert_eq!(reason(sandbox.daemon().await), Some(Reason::LeaseEnded));
    rig.sandboxes.renew(&sandbox)?;
    gate.succeed();
    sandbox.daemon().await?;
    assert_eq!(rig.fake.take_calls(), ["stop", "connect"]);
    Ok(())
}

#[tokio::test]
async fn a_sandbox_survives_a_build_without_its_backend() -> Result<()> {
    let rig = Rig::new()?;
    rig.running_sandbox().await?;
    let sandbox = open(&rig.directory, Backends::new(DAEMON))?.find(&rig.owner, "box")?;
    assert_eq!(reason(sandbox.daemon().await), Some(Reason::Setup));
    assert_eq!(rig.sandboxes.store.sandboxes()?.len(), 1);
    Ok(())
}

#[tokio::test]
async fn usage_is_unknown_if_the_daemon_lacks_the_call() -> Result<()> {
    let rig = Rig::new()?;
    let sandbox = rig.running_sandbox().await?;

    let described = sandbox.describe_with_usage().await;

    assert_eq!(rig.fake.take_calls(), ["get_usage"]);
    assert_eq!(described.cpu_time_ms, None);
    assert_eq!(described.peak_memory_bytes, None);
    assert_eq!(described.disk_used_bytes, None);
    Ok(())
}
