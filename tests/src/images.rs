//! Gives a rig the engine's test images, for the `local` backend.

use std::{
    env,
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
};

use crate::{Rig, host::docker, image};

/// Returns the `docker save` archive of one of the images that `tests/images` builds. Every user can read it.
///
/// The archive is kept between tests and between runs, under the image's ID.
pub fn saved_image(name: &str) -> PathBuf {
    let id = docker(&["image", "inspect", "--format", "{{.Id}}", &image(name)]).ok();
    let directory =
        env::temp_dir().join(format!("sandboxd-test-images-{}", nix::unistd::geteuid()));
    fs::create_dir_all(&directory).unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
    let lock = File::create(directory.join(format!("{name}.lock"))).unwrap();
    lock.lock().unwrap();

    let archive = directory.join(format!("{name}.tar"));
    let id_file = directory.join(format!("{name}.id"));
    if !archive.exists() || fs::read_to_string(&id_file).ok().as_ref() != Some(&id) {
        // The engine's client renames the finished file into place.
        docker(&["save", "--output", archive.to_str().unwrap(), &image(name)]).ok();
        fs::set_permissions(&archive, Permissions::from_mode(0o644)).unwrap();
        fs::write(id_file, id).unwrap();
    }
    archive
}

impl Rig {
    /// Imports one of the images that `tests/images` builds, and returns its full name.
    pub fn import_image(&self, name: &str) -> String {
        self.run(&["image", "import", saved_image(name).to_str().unwrap()])
            .ok();
        image(name)
    }
}
