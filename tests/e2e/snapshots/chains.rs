//! A fork of a fork of a fork, beyond the number of layers that the kernel or an engine allows.

use sandboxd_tests::{Rig, Sandbox, Target, host, host::BuiltImage, image};

use super::{count_entries, move_to_fork, wait_until_no_layer_is_left};

/// Each link adds a file, appends to another, and deletes a third that the link before it made.
fn follow_chain(sandbox: &mut Sandbox, links: usize) {
    sandbox.sh("mkdir kept; touch last-0");
    let mut numbers = String::new();
    for link in 1..=links {
        let previous = link - 1;
        sandbox.sh(&format!(
            "echo {link} | tee kept/{link} >>log && rm last-{previous} && touch last-{link}"
        ));
        numbers += &format!("{link}\n");
        move_to_fork(sandbox);
    }
    assert_eq!(sandbox.sh("cat log"), numbers);
    assert_eq!(sandbox.sh("cat kept/* | sort -n"), numbers);
    assert_eq!(sandbox.sh("ls"), format!("kept\nlast-{links}\nlog\n"));
}

fn follow_local_chain(links: usize) {
    let mut sandbox = Target::Local.sandbox();
    follow_chain(&mut sandbox, links);
    sandboxd_tests::eventually("the layers are merged", || {
        count_entries(&sandbox.rig, "layers") <= 25
    });
    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    wait_until_no_layer_is_left(&sandbox.rig);
}

#[test]
fn a_chain_of_60_forks_keeps_every_change_in_few_layers() {
    follow_local_chain(60);
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_a_chain_of_1000_forks_keeps_every_change_in_few_layers() {
    follow_local_chain(1000);
}

#[test]
#[ignore = "run by tests/run full"]
fn slow_docker_a_chain_of_140_forks_keeps_every_change_and_the_images_variables() {
    let rig = Rig::default();
    let recipe = format!("FROM {}\nENV FROM_IMAGE='a \"b\" $c'\n", image("busybox"));
    let built = BuiltImage::new(&rig.directory::<&str>(&[]), &recipe);
    let options = ["--image", &built.name, "--env", "OWN=é"];
    let mut sandbox = Target::Local.sandbox_in(rig, &options);

    follow_chain(&mut sandbox, 140);

    assert_eq!(sandbox.sh("echo $FROM_IMAGE $OWN"), "a \"b\" $c é\n");
    let facts = sandbox.facts();
    let container = facts["container"].as_str().unwrap();
    let last_image = host::docker(&["inspect", "--format", "{{.Image}}", container]).ok();
    let images = host::docker(&["history", "--quiet", last_image.trim()]).ok();
    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    for image in images.lines() {
        host::docker(&["image", "inspect", image]).refused(1, &["o such"]);
    }
}

#[test]
fn the_branches_of_a_long_chain_share_one_merge() {
    let mut sandbox = Target::Local.sandbox();
    follow_chain(&mut sandbox, 24);
    let forks = sandbox.rig.run(&["fork", &sandbox.id, "--count", "3"]).ok();
    let mut added = Vec::new();
    for fork in forks.lines() {
        let before = count_entries(&sandbox.rig, "layers");
        sandbox.rig.run(&["exec", fork, "touch", "own"]).ok();
        sandbox.rig.run(&["snapshot", "create", fork]).ok();
        added.push(count_entries(&sandbox.rig, "layers") - before);
    }
    // Each gets a new top layer, and only the first the merged one.
    assert_eq!(added, [2, 1, 1]);
}

#[test]
fn a_tree_that_is_too_deep_to_merge_can_be_deleted() {
    let mut sandbox = Target::Local.sandbox();
    follow_chain(&mut sandbox, 23);
    sandbox.sh(&format!("mkdir -p {}", "deep/".repeat(300)));
    move_to_fork(&mut sandbox);
    sandbox.sh("touch more");
    sandbox
        .rig
        .run(&["fork", &sandbox.id])
        .refused(2, &["nested more than 256"]);
    sandbox.sh("rm -r deep");
    move_to_fork(&mut sandbox);
    assert_eq!(sandbox.sh("ls"), "kept\nlast-23\nlog\nmore\n");
}
