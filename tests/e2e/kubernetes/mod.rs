//! Behaviour that is specific to the `kubernetes` backend. The conformance suite runs on a cluster too.

mod deployed;
mod faults;
mod fence;
mod pods;

use sandboxd_tests::{Rig, Sandbox, Target, image};

/// Returns a rig whose profile uses this image, with the keys in `more`.
fn rig(image_name: &str, more: &str) -> Rig {
    let rig = Rig::default();
    configure(&rig, image_name, more);
    rig
}

fn configure(rig: &Rig, image_name: &str, more: &str) {
    rig.configure(&format!(
        "[profile.default]\npermissions.mode = 'allow_all'\nsandbox.backend = 'kubernetes'\nsandbox.image = '{}'\n{more}",
        image(image_name)
    ));
}

#[track_caller]
fn create(rig: Rig, options: &[&str]) -> Sandbox {
    Sandbox {
        id: rig.run(&[&["create"], options].concat()).ok().trim().into(),
        rig,
        target: Target::Kubernetes,
    }
}

const OPEN: &str = "network = 'cluster'\n";
