//! The host users that a layer's files belong to.

use std::{
    fs::{self, File},
    io::{self, Write},
    sync::Arc,
};

use nix::unistd::{Gid, Uid};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{Ids, UserMapping},
};
use serde::{Deserialize, Serialize};

use crate::{Layers, store::write_error, subuid};

/// When root runs the controller, the users of images are the host IDs from here on. That is far above any account or
/// subordinate range, and just above the IDs of the sandboxes without an image.
const FIRST_RESERVED_ID: u32 = 0x7100_0000;
const RESERVED_IDS: u32 = 0x0e00_0000;
const NOBODY: u32 = 65534;

/// Where the users of an image come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum UserMode {
    /// The controller is root, and maps them to a range of unprivileged IDs.
    Reserved,
    /// Root is the controller's user, and the others are its subordinate IDs.
    Subuid,
    /// Root is the only user, and changes of user and owner only appear to succeed.
    Emulated,
}

impl UserMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Reserved => "reserved",
            Self::Subuid => "subuid",
            Self::Emulated => "emulated",
        }
    }
}

#[derive(Clone)]
pub struct Owners {
    /// `None` for the layers of a sandbox without an image, whose files have one owner.
    pub mode: Option<UserMode>,
    /// The host IDs of that owner, or of an image's root.
    pub host_root: Ids,
    pub mapping: UserMapping,
    /// Keeps `mapping.namespace` open.
    _namespace: Option<Arc<File>>,
}

/// The host IDs of an image's users. They are stored, so a change here is a change of format.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct HostIds {
    pub mode: UserMode,
    pub root_uid: u32,
    pub root_gid: u32,
    pub first_other_uid: u32,
    pub first_other_gid: u32,
    pub others: u32,
}

impl Owners {
    pub fn single(owner: Ids) -> Self {
        Self {
            mode: None,
            host_root: owner,
            mapping: UserMapping {
                root: Some(owner),
                ..Default::default()
            },
            _namespace: None,
        }
    }
}

impl Layers {
    /// The owners of every image's files. They stay the same for as long as the store has any such file.
    pub async fn image_owners(&self) -> Result<Owners> {
        let owners = self
            .image_owners
            .get_or_try_init(|| self.choose_image_owners());
        owners.await.cloned()
    }

    async fn choose_image_owners(&self) -> Result<Owners> {
        let record = self.directory.join("image-users.json");
        if self.store.has_image_layers()? {
            let read =
                || -> io::Result<HostIds> { Ok(serde_json::from_slice(&fs::read(&record)?)?) };
            let ids = read()
                .map_err(|error| Failure::io(format_args!("read {}", record.display()), error))?;
            let owners = self.map(ids).await?;
            // A base from an earlier release may lack a mount point.
            self.write_base(owners.host_root).map_err(write_error)?;
            return Ok(owners);
        }
        let mut ids = available_ids()?;
        let owners = match self.map(ids).await {
            Err(failure) if ids.mode == UserMode::Subuid => {
                tracing::warn!("images get an emulated root: {}", failure.message);
                ids = emulated(ids.root_uid, ids.root_gid);
                self.map(ids).await?
            }
            owners => owners?,
        };
        let write = || -> io::Result<()> {
            self.write_base(owners.host_root)?;
            let mut file = File::create(&record)?;
            file.write_all(&serde_json::to_vec(&ids)?)?;
            file.sync_all()
        };
        write().map_err(write_error)?;
        Ok(owners)
    }

    async fn map(&self, ids: HostIds) -> Result<Owners> {
        let host_root = Ids {
            uid: ids.root_uid,
            gid: ids.root_gid,
        };
        let mut mapping = UserMapping {
            root: Some(host_root),
            first_other: Some(Ids {
                uid: ids.first_other_uid,
                gid: ids.first_other_gid,
            }),
            others: ids.others,
            namespace: None,
        };
        let mut namespace = None;
        if ids.mode == UserMode::Subuid {
            // Mapping subordinate IDs takes two setuid programs. So that is done once, and every jail starts from the result.
            let file = subuid::create_namespace(&self.program, ids).await?;
            mapping.root = Some(Ids { uid: 0, gid: 0 });
            mapping.first_other = Some(Ids { uid: 1, gid: 1 });
            mapping.namespace = Some(subuid::path_for_children(&file));
            namespace = Some(Arc::new(file));
        }
        Ok(Owners {
            mode: Some(ids.mode),
            host_root,
            mapping,
            _namespace: namespace,
        })
    }
}

/// The best IDs that this process can give to images.
fn available_ids() -> Result<HostIds> {
    let uid = Uid::effective().as_raw();
    let gid = Gid::effective().as_raw();
    if uid != 0 {
        return Ok(subuid::granted_ids(uid, gid).unwrap_or(emulated(uid, gid)));
    }
    if is_mapped(FIRST_RESERVED_ID) && is_mapped(FIRST_RESERVED_ID + RESERVED_IDS - 1) {
        return Ok(HostIds {
            mode: UserMode::Reserved,
            root_uid: FIRST_RESERVED_ID,
            root_gid: FIRST_RESERVED_ID,
            first_other_uid: FIRST_RESERVED_ID + 1,
            first_other_gid: FIRST_RESERVED_ID + 1,
            others: RESERVED_IDS - 1,
        });
    }
    if is_mapped(NOBODY) {
        return Ok(emulated(NOBODY, NOBODY));
    }
    Err(Reason::Setup
        .because("root is the only user in this user namespace, and a sandbox never runs as root")
        .hint("run sandboxctl as an ordinary user, or use --image with --backend docker"))
}

fn emulated(uid: u32, gid: u32) -> HostIds {
    HostIds {
        mode: UserMode::Emulated,
        root_uid: uid,
        root_gid: gid,
        first_other_uid: 0,
        first_other_gid: 0,
        others: 0,
    }
}

/// Whether `uid` exists in the controller's user namespace. Inside a container, only some do.
pub fn is_mapped(uid: u32) -> bool {
    let uid_map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    for line in uid_map.lines() {
        let numbers: Vec<u64> = line.split_whitespace().flat_map(str::parse).collect();
        if let [first, _, count] = numbers[..]
            && (first..first + count).contains(&uid.into())
        {
            return true;
        }
    }
    false
}
