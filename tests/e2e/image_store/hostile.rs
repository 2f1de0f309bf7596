//! Layers and archives that are damaged, or that try to leave their directory.

use std::{fs, io::Write, process::Stdio};

use sandboxd_tests::{Rig, eventually, host};
use serde_json::json;
use tar::EntryType;

use super::{
    assert_store_empties,
    fixtures::{Tar, TestImage, digest, gzip, noise},
    import, layers, names, stored,
};

#[test]
fn a_hostile_layer_is_refused_by_its_entry_and_leaves_nothing() {
    let rig = Rig::ordinary();
    rig.configure("images.max_layer_size = '4MiB'");
    let outside = rig.directory(&[("kept", "mine")]);
    let outside = outside.to_str().unwrap();
    let kept = format!("{outside}/kept");
    let device = |kind, path| Tar::new().entry(kind, path, b"", |_| {});
    let mut many = Tar::new();
    for index in 0..2000 {
        many = many.file(&index.to_string(), "");
    }
    let cases = [
        (Tar::new().file("../../escaped", "x"), "`..`"),
        (
            Tar::new().symlink("out", outside).file("out/kept", "x"),
            "through a link",
        ),
        (
            Tar::new().symlink("out", outside).file("out/.wh.kept", ""),
            "through a link",
        ),
        (
            Tar::new()
                .symlink("out", outside)
                .hard_link("copy", "out/kept"),
            "through a link",
        ),
        (Tar::new().hard_link("copy", &kept), "not in its layer"),
        (
            Tar::new().hard_link("copy", "../../../image-users.json"),
            "`..`",
        ),
        (Tar::new().file("a/.wh...", ""), "names no file"),
        (device(EntryType::Block, "disk"), "device outside /dev"),
        (device(EntryType::Char, "etc/passwd"), "device outside /dev"),
        (
            Tar::new().file(&"a/".repeat(300), ""),
            "nested more than 256",
        ),
        (
            Tar::new()
                .pax("comment", &vec![b'x'; 2 << 20])
                .file("a", ""),
            "larger than 1 MiB",
        ),
        (Tar::new().file("zeros", vec![0; 5 << 20]), "max_layer_size"),
        (
            Tar::new()
                .pax("GNU.sparse.size", b"999999999999999")
                .file("holes", ""),
            "max_layer_size",
        ),
        (many, "max_layer_size"),
        (Tar::new().file("\u{1b}[2J/../a", ""), r"\u{1b}[2J"),
    ];
    for (layer, problem) in cases {
        let image = TestImage::new([Tar::new().file("good", "").finish(), layer.finish()]);
        let ran = import(&rig, &image, "bad:1");
        assert!(ran.code != 0, "{problem}");
        let code = ran.code;
        ran.refused(code, &["layer 2", problem, "hint: "]);
        assert_store_empties(&rig);
    }
    assert_eq!(fs::read_dir(outside).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(kept).unwrap(), "mine");
}

#[test]
fn an_entry_replaces_a_link_and_never_writes_through_it() {
    let rig = Rig::ordinary();
    let outside = rig.directory(&[("kept", "mine")]);
    let before = fs::metadata(&outside).unwrap().permissions();
    let kept = outside.join("kept");
    let layer = Tar::new()
        .symlink("file", kept.to_str().unwrap())
        .file("file", "theirs")
        .symlink("directory", outside.to_str().unwrap())
        .entry(EntryType::Directory, "directory", b"", |header| {
            header.set_mode(0o777)
        })
        .file("/absolute", "inside")
        .entry(EntryType::Char, "dev/null", b"", |_| {});
    import(&rig, &TestImage::new([layer.finish()]), "links:1").ok();
    assert_eq!(fs::read_to_string(stored(&rig, "file")).unwrap(), "theirs");
    assert_eq!(
        fs::read_to_string(stored(&rig, "absolute")).unwrap(),
        "inside"
    );
    assert!(!layers(&rig)[0].join("dev/null").exists());
    assert_eq!(fs::read_to_string(kept).unwrap(), "mine");
    assert_eq!(fs::metadata(&outside).unwrap().permissions(), before);
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_an_owner_beyond_the_mapped_users_is_refused() {
    let rig = Rig::default();
    let layer = Tar::new().entry(EntryType::Regular, "far", b"", |header| {
        header.set_uid(4_000_000_000)
    });
    import(&rig, &TestImage::new([layer.finish()]), "far:1").refused(2, &["\"far\"", "4000000000"]);
    assert_store_empties(&rig);
}

#[test]
fn a_damaged_image_is_refused_and_the_name_keeps_its_image() {
    let rig = Rig::default();
    let good = TestImage::with_files(&["good"]);
    import(&rig, &good, "app:1").ok();
    let before = rig.run(&["image", "ls", "--json"]).ok();

    let layer = Tar::new().file("noise", noise(100_000)).finish();
    let with = |change: &dyn Fn(&mut TestImage)| {
        let mut image = TestImage::new([layer.clone()]);
        change(&mut image);
        image.archive("app:1")
    };
    let whole = with(&|_| {});
    let cases = [
        (
            with(&|image| image.config["rootfs"]["diff_ids"][0] = digest(b"other").into()),
            "should have the digest",
        ),
        (
            with(&|image| image.config["rootfs"]["diff_ids"][0] = "sha256:../../x".into()),
            "not a SHA-256 digest",
        ),
        (
            with(&|image| image.config["rootfs"]["diff_ids"] = json!([])),
            "different numbers of layers",
        ),
        (
            with(&|image| image.config["os"] = "windows".into()),
            "it is for windows",
        ),
        (with(&|image| image.blobs[0].truncate(50_000)), "cut short"),
        (
            TestImage::new([layer[..50_000].to_vec()]).archive("app:1"),
            "cut short",
        ),
        (
            TestImage::new([noise(5000)]).archive("app:1"),
            "not a valid tar archive",
        ),
        (whole[..whole.len() / 2].to_vec(), "not a whole"),
        (gzip(&whole)[..5000].to_vec(), "cut short"),
        (layer.clone(), "not a whole"),
        (Vec::new(), "not a whole"),
    ];
    for (archive, problem) in cases {
        rig.run_with_input(&["image", "import", "-"], &archive)
            .refused(2, &[problem, "hint: "]);
    }
    let tall = TestImage::with_files(&["same"; 200]);
    import(&rig, &tall, "app:1").refused(1, &["200 layers"]);
    assert_eq!(rig.run(&["image", "ls", "--json"]).ok(), before);
    eventually("only the good layer is left", || layers(&rig).len() == 1);
}

#[test]
fn an_import_whose_client_is_killed_stores_nothing() {
    let rig = Rig::default();
    let image = TestImage::with_files(&["a"]);
    let mut client = rig
        .command(&["image", "import", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    // The padding is more than the pipes hold, so the controller has the whole archive once it is written.
    let padded = [image.archive("app:1"), vec![0; 16 << 20]].concat();
    client.stdin.as_ref().unwrap().write_all(&padded).unwrap();
    host::kill(client.id() as i32);
    client.wait().unwrap();
    import(&rig, &image, "other:1").ok();
    assert_eq!(names(&rig), ["other:1"]);
}

#[test]
fn an_image_whose_user_tables_never_end_still_starts() {
    let rig = Rig::default();
    let layer = Tar::new().symlink("etc/passwd", "/dev/zero").entry(
        EntryType::Fifo,
        "etc/group",
        b"",
        |_| {},
    );
    import(&rig, &TestImage::new([layer.finish()]), "endless:1").ok();
    rig.run(&["create", "--backend", "local", "--image", "endless:1"])
        .ok();
}
