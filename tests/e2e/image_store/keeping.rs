//! Who may use an image, and when it goes.

use sandboxd_tests::{Rig, Served};

use super::{
    assert_store_empties,
    fixtures::{Tar, TestImage, gzip},
    import, layers, names,
};

#[test]
fn an_image_goes_with_its_last_name_and_shared_layers_stay() {
    let rig = Rig::default();
    let first = TestImage::with_files(&["base", "first"]);
    import(&rig, &first, "first:1").ok();
    import(&rig, &first, "first:2").ok();
    import(&rig, &TestImage::with_files(&["base", "old"]), "moved:1").ok();
    import(&rig, &TestImage::with_files(&["base", "new"]), "moved:1").ok();
    rig.run(&["stop"]).ok();
    assert_eq!(names(&rig), ["first:1", "first:2", "moved:1", "<none>"]);
    assert_eq!(layers(&rig).len(), 4);
    let listed = rig.run(&["image", "ls", "--json"]).json();
    assert!(listed[0]["size_bytes"].as_u64().unwrap() > 0);
    let id = |row: usize| listed[row]["id"].as_str().unwrap();

    assert_eq!(rig.run(&["image", "prune"]).ok().trim(), id(3));
    rig.run(&["image", "rm", "library/first:1"]).ok();
    assert_eq!(layers(&rig).len(), 3);
    rig.run(&["image", "rm", "first:2"]).ok();
    assert_eq!(layers(&rig).len(), 2);
    rig.run(&["image", "rm", "first:2"])
        .refused(1, &["there is no image"]);
    rig.run(&["image", "rm", &id(2)[7..19]]).ok();
    assert_store_empties(&rig);

    let log = rig.run(&["log"]).ok();
    assert!(
        ["image_import", "image_prune", "image_rm"]
            .iter()
            .all(|entry| log.contains(entry)),
        "{log}"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn docker_nothing_that_a_sandbox_or_a_snapshot_uses_is_collected() {
    let rig = Rig::default();
    import(
        &rig,
        &TestImage::on_busybox([Tar::new().file("mark", "here").finish()]),
        "used:1",
    )
    .ok();
    import(&rig, &TestImage::with_files(&["idle"]), "idle:1").ok();
    rig.run(&[
        "create",
        "--name",
        "first",
        "--backend",
        "local",
        "--image",
        "used:1",
    ])
    .ok();
    assert_eq!(rig.run(&["image", "prune", "--all"]).ok(), "idle:1\n");
    rig.run(&["snapshot", "create", "first", "--name", "saved"])
        .ok();
    rig.run(&["image", "rm", "used:1"]).ok();
    assert_eq!(rig.run(&["exec", "first", "cat", "/mark"]).ok(), "here");

    rig.run(&["rm", "first"]).ok();
    rig.run(&["stop"]).ok();
    rig.run(&["create", "--name", "second", "--from", "saved"])
        .ok();
    assert_eq!(rig.run(&["exec", "second", "cat", "/mark"]).ok(), "here");
    rig.run(&["rm", "second"]).ok();
    rig.run(&["snapshot", "rm", "saved"]).ok();
    assert_store_empties(&rig);
}

#[test]
fn a_team_gets_anothers_image_neither_by_name_nor_by_id_nor_by_a_layers_digest() {
    let served = Served::start(Rig::default(), &[]);
    let rig = &served.rig;
    let [red, blue] =
        ["red", "blue"].map(|team| served.token(&["--role", "operator", "--team", team]));
    let import_as = |token: &str, image: &TestImage| {
        let file = rig
            .directory(&[("image", image.archive("private:1"))])
            .join("image");
        served.run_as(token, &["image", "import", file.to_str().unwrap()])
    };
    let private = TestImage::with_files(&["secret"]);
    import_as(&red, &private).ok();
    let listed = rig.run(&["image", "ls", "--json"]).json();
    let id = listed[0]["id"].as_str().unwrap();

    assert_eq!(
        served.run_as(&blue, &["image", "ls", "--json"]).ok(),
        "[]\n"
    );
    for name in ["private:1", id] {
        served
            .run_as(&blue, &["image", "export", name, "-"])
            .refused(1, &["there is no image"]);
        served
            .run_as(&blue, &["image", "rm", name])
            .refused(1, &["there is no image"]);
    }
    served
        .run_as(&blue, &["create", "--backend", "local", "--image", id])
        .refused(2, &["there is no image"]);
    let mut guess = private.clone();
    guess.blobs[0] = gzip(&Tar::new().finish());
    import_as(&blue, &guess).refused(2, &["should have the digest"]);

    // A team that has the content shares the stored layer.
    import_as(&blue, &private).ok();
    assert_eq!(layers(rig).len(), 1);
    served.run_as(&red, &["image", "prune", "--all"]).ok();
    served
        .run_as(&blue, &["image", "export", "private:1", "file"])
        .ok();
    served.run_as(&blue, &["image", "rm", id]).ok();
    assert_store_empties(rig);
}
