//! Rigs whose image store already has the Debian image. Unpacking it for each test would take most of the suite's time.

use std::{
    env,
    fs::{self, File, Permissions},
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use crate::{Rig, UserMode, host, image, rig::built_binary};

/// The rig's layers are links to those of a store that is imported once for each build.
pub(crate) fn rig(mode: UserMode) -> Rig {
    let shared = shared_state(mode);
    let mut rig = mode.rig();
    let no_engine = format!("unix://{}/no-engine.sock", rig.root.display());
    rig.env.push(("DOCKER_HOST", no_engine.into()));

    let state = rig.home().join("state");
    for directory in [&state, &state.join("layers")] {
        fs::create_dir(directory).unwrap();
        rig.give(directory);
    }
    for file in ["state.db", "state.db-wal", "layers/image-users.json"] {
        if shared.join(file).exists() {
            fs::copy(shared.join(file), state.join(file)).unwrap();
            rig.give(&state.join(file));
        }
    }
    for layer in fs::read_dir(shared.join("layers")).unwrap() {
        let layer = layer.unwrap();
        if layer.path().is_dir() {
            symlink(layer.path(), state.join("layers").join(layer.file_name())).unwrap();
        }
    }
    rig
}

fn shared_state(mode: UserMode) -> PathBuf {
    let binary = built_binary();
    let mut hasher = DefaultHasher::new();
    binary.hash(&mut hasher);
    let state = env::temp_dir().join(format!(
        "sandboxd-test-store-{mode:?}-{:x}",
        hasher.finish()
    ));
    let lock = File::create(state.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    let modified = |path: &Path| {
        path.metadata()
            .and_then(|metadata| metadata.modified())
            .ok()
    };
    if modified(&state.join("complete")) < modified(&binary) {
        import(mode, &state);
    }
    state
}

fn import(mode: UserMode, state: &Path) {
    let rig = mode.rig();
    let archive = rig.root.join("image.tar");
    let archive_text = archive.to_str().unwrap();
    host::docker(&["save", "--output", archive_text, &image("debian")]).ok();
    rig.give(&archive);
    rig.run(&["image", "import", archive_text]).ok();
    rig.run(&["stop"]).ok();

    sandboxd_archive::remove_tree(state).unwrap();
    fs::rename(rig.home().join("state"), state).unwrap();
    // The users of a sandbox must be able to follow the links.
    fs::set_permissions(state, Permissions::from_mode(0o755)).unwrap();
    File::create(state.join("complete")).unwrap();
}
