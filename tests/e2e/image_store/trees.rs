//! What an unpacked image looks like from inside.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
};

use sandboxd_tests::Rig;
use tar::EntryType;

use super::{
    fixtures::{Tar, TestImage},
    import, run_in, stored, tool,
};

/// Describes each file below /data. An overlay counts a directory's links in its own way.
const DESCRIBE: &str = "cd /data
    find . -type d | sort | xargs stat -c '%n %a %u:%g %y'
    find . ! -type d | sort | xargs stat -c '%N %F %a %u:%g %h %s %y'
    find . -type f | sort | xargs md5sum";

fn varied_image() -> TestImage {
    let owned = |uid, gid, mode| {
        move |header: &mut tar::Header| {
            header.set_uid(uid);
            header.set_gid(gid);
            header.set_mode(mode);
        }
    };
    let long = format!("data/{}é", "long-".repeat(40));
    let first = Tar::new()
        .directory("data")
        .directory("data/gone")
        .file("data/gone/file", "1")
        .directory("data/opaque")
        .file("data/opaque/old", "2")
        .directory("data/remade")
        .file("data/remade/old", "3")
        .directory("data/becomes-file")
        .file("data/becomes-file/old", "4")
        .file("data/becomes-directory", "5")
        .file("data/deleted", "6")
        .file("data/replaced", "7")
        .entry(
            EntryType::Directory,
            "data/shared",
            b"",
            owned(1000, 50, 0o3775),
        )
        .entry(
            EntryType::Regular,
            "data/shared/setuid",
            b"8",
            owned(1000, 1001, 0o6755),
        )
        .entry(
            EntryType::Directory,
            "data/closed",
            b"",
            owned(65534, 65534, 0),
        )
        .file("data/closed/inside", "9")
        .file("data/shared/late", "10")
        .entry(EntryType::Fifo, "data/pipe", b"", owned(7, 8, 0o620))
        .file("data/linked", "11")
        .hard_link("data/shared/link", "data/linked")
        .symlink("data/dangling", "..//no/./where")
        .pax("mtime", b"1500000000.25")
        .file("data/timed", "12")
        .pax("uid", b"3000000")
        .file("data/far", "13")
        .file(&long, "14")
        .pax_records(&[
            ("SCHILY.xattr.user.lines", b"\n\n"),
            ("path", b"data/after-lines"),
            ("uid", b"3000001"),
        ])
        .file("data/short", "19");
    let repeated = Tar::new()
        .directory("data")
        .file("data/replaced", "again")
        .finish();
    let second = Tar::new()
        .directory("data")
        .file("data/.wh.gone", "")
        .file("data/.wh.deleted", "")
        .file("data/.wh.never-there", "")
        .directory("data/opaque")
        .file("data/opaque/.wh..wh..opq", "")
        .file("data/opaque/new", "15")
        .file("data/.wh.remade", "")
        .directory("data/remade")
        .file("data/remade/new", "16")
        .file("data/becomes-file", "17")
        .directory("data/becomes-directory")
        .directory("data/only-here")
        .file("data/only-here/.wh.nothing", "")
        .file("data/replaced", "18")
        .pax("SCHILY.xattr.user.overlay.opaque", b"y")
        .entry(
            EntryType::Directory,
            "data/shared",
            b"",
            owned(1000, 50, 0o3775),
        );
    TestImage::on_busybox([first.finish(), repeated.clone(), second.finish(), repeated])
}

/// Unpacks an OCI archive with umoci, and describes the result.
fn describe_with_umoci(rig: &Rig, archive: &str) -> String {
    let layout = format!("{archive}.layout:it");
    let bundle = format!("{archive}.bundle");
    tool(
        rig,
        "skopeo",
        &[
            "copy",
            &format!("oci-archive:{archive}"),
            &format!("oci:{layout}"),
        ],
    );
    tool(rig, "umoci", &["unpack", "--image", &layout, &bundle]);
    tool(
        rig,
        "chroot",
        &[&format!("{bundle}/rootfs"), "/bin/sh", "-c", DESCRIBE],
    )
}

#[test]
#[ignore = "run by tests/run"]
fn docker_oci_tools_as_root_a_tree_equals_umocis_and_so_does_its_export() {
    let rig = Rig::default();
    fs::write(
        rig.root.join("original"),
        varied_image().archive("varied:1"),
    )
    .unwrap();
    let expected = describe_with_umoci(&rig, "original");
    assert!(
        expected.contains("./shared/setuid regular file 6755 1000:1001"),
        "{expected}"
    );

    rig.run(&["image", "import", "original"]).ok();
    assert_eq!(run_in(&rig, "varied:1", DESCRIBE).ok(), expected);
    rig.run(&["image", "export", "varied:1", "exported"]).ok();
    assert_eq!(describe_with_umoci(&rig, "exported"), expected);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_an_emulated_root_owns_everything_and_can_remove_it() {
    let rig = Rig::ordinary();
    import(&rig, &varied_image(), "varied:1").ok();
    let owners = run_in(
        &rig,
        "varied:1",
        "find /data | xargs stat -c %u:%g | sort -u; ls /data/opaque",
    );
    assert_eq!(owners.ok(), "0:0\nnew\n");
    rig.run(&["image", "rm", "varied:1"]).ok();
    super::assert_store_empties(&rig);
}

#[test]
fn a_sparse_file_keeps_its_holes_in_every_format() {
    let rig = Rig::default();
    let file = File::create(rig.root.join("sparse")).unwrap();
    file.write_all_at(b"start", 0).unwrap();
    file.write_all_at(b"middle", 3 << 20).unwrap();
    file.set_len(8 << 20).unwrap();
    let expected = fs::read(rig.root.join("sparse")).unwrap();
    let formats: [&[&str]; 4] = [
        &["--format=gnu"],
        &["--format=pax", "--sparse-version=0.0"],
        &["--format=pax", "--sparse-version=0.1"],
        &["--format=pax", "--sparse-version=1.0"],
    ];
    for format in formats {
        let arguments = [
            format,
            &[
                "--sparse",
                "--owner=0",
                "--group=0",
                "-cf",
                "layer",
                "sparse",
            ],
        ]
        .concat();
        tool(&rig, "tar", &arguments);
        let layer = fs::read(rig.root.join("layer")).unwrap();
        import(&rig, &TestImage::new([layer]), "sparse:1").ok();
        let unpacked = stored(&rig, "sparse");
        assert!(fs::read(&unpacked).unwrap() == expected, "{format:?}");
        assert!(
            fs::metadata(&unpacked).unwrap().blocks() < 100,
            "{format:?}"
        );
        rig.run(&["image", "rm", "sparse:1"]).ok();
    }
}

#[test]
fn a_layer_can_end_without_padding_and_have_large_entries_that_are_skipped() {
    let rig = Rig::default();
    let layer = Tar::new()
        .file(".wh..wh.plnk/1", vec![1; 2 << 20])
        .file("last", "content");
    let mut layer = layer.finish();
    layer.truncate(layer.len() - 3 * 512 + "content".len());
    import(&rig, &TestImage::new([layer]), "short:1").ok();
    assert_eq!(fs::read(stored(&rig, "last")).unwrap(), b"content");
}
