//! `image import` and `image export`.

use std::fs;

use sandboxd_tests::{Rig, host::docker, image};
use serde_json::{Value, json};

use super::{
    fixtures::{ARCHITECTURE, MANIFEST, Tar, TestImage, descriptor, gzip, members},
    import, layers, names, run_in, stored,
};

#[test]
fn an_archive_is_imported_under_its_own_name_or_the_given_one() {
    let rig = Rig::default();
    let image = TestImage::with_files(&["a", "b"]);
    assert_eq!(import(&rig, &image, "acme/app").ok(), "acme/app:latest\n");
    // Two gzip members, as parallel compressors write them.
    let archive = image.archive("latest");
    let compressed = [gzip(&archive[..1000]), gzip(&archive[1000..])].concat();
    fs::write(rig.root.join("app.tar.gz"), compressed).unwrap();
    let id = rig.run(&["image", "import", "app.tar.gz"]).ok();
    assert!(id.starts_with("sha256:"), "{id}");
    assert_eq!(
        rig.run(&["image", "import", "app.tar.gz", "--tag", "library/app:2"])
            .ok(),
        "app:2\n"
    );
    assert_eq!(names(&rig), ["acme/app:latest", "app:2"]);
    assert_eq!(layers(&rig).len(), 2);

    for name in [
        "App",
        "a//b",
        "a:",
        "a:b:c",
        "a..b",
        &format!("a@{}", id.trim()),
        id.trim(),
    ] {
        rig.run(&["image", "import", "app.tar.gz", "--tag", name])
            .refused(2, &["is not the name of an image"]);
    }
    rig.run(&["image", "import", "./missing.tar"])
        .refused(1, &["cannot read ./missing.tar"]);
}

#[test]
fn an_export_is_the_same_each_time_and_imports_again() {
    let rig = Rig::ordinary();
    let layer = Tar::new()
        .pax("SCHILY.xattr.user.note", b"two\nlines")
        .file("a", "content");
    let mut image = TestImage::new([layer.finish(), Tar::new().file(".wh.a", "").finish()]);
    image.config["config"]["Entrypoint"] = json!(["start"]);
    import(&rig, &image, "app:1").ok();
    let exported = rig.run(&["image", "export", "app:1", "-"]).bytes;
    rig.run(&["image", "export", "app:1", "file"]).ok();
    assert!(fs::read(rig.root.join("file")).unwrap() == exported);
    rig.run(&["image", "export", "app:2", "file"])
        .refused(1, &["there is no image"]);
    assert!(fs::read(rig.root.join("file")).unwrap() == exported);

    let files = members(&exported[..]);
    let listed: Value = serde_json::from_slice(&files["manifest.json"]).unwrap();
    let member = |path: &Value| &files[path.as_str().unwrap()][..];
    let config: Value = serde_json::from_slice(member(&listed[0]["Config"])).unwrap();
    assert_eq!(config["config"], image.config["config"]);
    assert!(
        String::from_utf8_lossy(member(&listed[0]["Layers"][0])).contains("user.note=two\nlines")
    );
    assert_eq!(
        Vec::from_iter(members(member(&listed[0]["Layers"][1])).into_keys()),
        [".wh.a"]
    );

    let other = Rig::default();
    assert_eq!(
        other
            .run_with_input(&["image", "import", "-"], &exported)
            .ok(),
        "app:1\n"
    );
    assert!(other.run(&["image", "export", "app:1", "-"]).bytes == exported);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_gives_an_image_by_name_and_loads_its_export() {
    let rig = Rig::default();
    let busybox = image("busybox");
    assert_eq!(rig.run(&["image", "import", &busybox]).ok().trim(), busybox);
    assert_eq!(run_in(&rig, &busybox, "echo ran").ok(), "ran\n");
    rig.run(&["image", "import", "sandboxd-test/missing"])
        .refused(1, &["there is no file", "no engine has"]);

    let name = format!("sandboxd-test/exported:{}", std::process::id());
    import(
        &rig,
        &TestImage::on_busybox([Tar::new().file("mark", "here").finish()]),
        &name,
    )
    .ok();
    let file = rig.root.join("exported.tar");
    rig.run(&["image", "export", &name, file.to_str().unwrap()])
        .ok();
    docker(&["load", "--input", file.to_str().unwrap()]).ok();
    let ran = docker(&["run", "--rm", "--network=none", &name, "cat", "/mark"]);
    docker(&["rmi", &name]).ok();
    assert_eq!(ran.ok(), "here");
}

#[test]
#[ignore = "run by tests/run"]
fn docker_save_of_debian_imports_for_an_ordinary_user() {
    let rig = Rig::ordinary();
    let debian = rig.import_image("debian");
    assert!(stored(&rig, "etc/debian_version").is_file());
    assert_eq!(
        run_in(
            &rig,
            &debian,
            "dpkg --verify coreutils | grep -c bin/; id -u"
        )
        .ok(),
        "0\n0\n"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn docker_image_check_reads_the_label_of_a_local_image_with_no_engine() {
    let mut rig = Rig::default();
    rig.env.push((
        "DOCKER_HOST",
        format!("unix://{}/none", rig.root.display()).into(),
    ));
    let mut image = TestImage::on_busybox([]);
    image.config["config"]["Labels"] = json!({"sandboxd.languages": "go"});
    import(&rig, &image, "labelled:1").ok();
    let report = rig
        .run(&[
            "image",
            "check",
            "labelled:1",
            "--backend",
            "local",
            "--json",
        ])
        .json();
    let rows = report["checks"]
        .as_array()
        .unwrap_or_else(|| panic!("{report}"))
        .iter();
    let failed = Vec::from_iter(
        rows.filter(|row| row["result"] == "failed")
            .map(|row| &row["check"]),
    );
    assert_eq!(failed, ["lsp go"], "{report}");
}

#[test]
fn of_one_name_on_several_platforms_this_machines_is_imported() {
    let mut archive = Tar::new();
    let mut entries = Vec::new();
    for architecture in [ARCHITECTURE, "s390x"] {
        let image = TestImage::with_files(&[architecture]);
        for (digest, content) in image.contents() {
            archive = archive.file(&format!("blobs/{}", digest.replace(':', "/")), content);
        }
        let mut entry = descriptor(MANIFEST, &image.manifest());
        entry["platform"] = json!({"os": "linux", "architecture": architecture});
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": "app:1"});
        entries.push(entry);
    }
    let archive = archive.file("index.json", json!({"manifests": entries}).to_string());
    let rig = Rig::default();
    let imported = rig.run_with_input(&["image", "import", "-"], &archive.finish());
    assert_eq!(imported.ok(), "app:1\n");
    assert!(stored(&rig, ARCHITECTURE).exists());
    rig.run(&["image", "rm", "scratch"])
        .refused(1, &["there is no image"]);
}
