//! Dockerfiles, contexts and options that are wrong or unsupported.

use std::{fs, os::unix::fs::symlink};

use sandboxd_tests::{Rig, eventually};

use super::{build, build_log, layer_count};

#[test]
fn what_is_wrong_or_unsupported_is_refused_by_name_before_any_step() {
    let rig = Rig::default();
    let doubling = format!("ENV A=12345678\n{}", "ENV A=$A$A\n".repeat(40));
    let nested = format!("ENV A={}", "${B:-".repeat(10_000));
    for (instructions, words) in [
        (
            "RUN --mount=type=cache,target=/c true",
            "line 3, `RUN --mount=type=cache,target=/c true`: RUN --mount is not",
        ),
        (
            "RUN --network=host true",
            "RUN --network=host is not supported",
        ),
        (
            "RUN --security=insecure true",
            "RUN --security=insecure is not supported",
        ),
        (
            "ADD https://example.com/file /",
            "ADD of a URL or a git repository is not",
        ),
        ("COPY --parents a /", "COPY --parents is not supported"),
        ("COPY --chmod=u+x a /", "give an octal mode"),
        ("ONBUILD RUN true", "ONBUILD is not supported"),
        (
            "FROM --platform=linux/s390x scratch",
            "the platform linux/s390x is not",
        ),
        ("COPY --from=1 a /", "only an earlier stage"),
        ("FROM $UNSET", "name is empty"),
        ("FETCH a", "line 3"),
        ("RUN cat <<EOF", "no closing EOF"),
        ("ENV A=\"open", "quote is not closed"),
        (r#"ENV A="${B:?give it}""#, "B is not set. give it"),
        ("EXPOSE http", "is not a port"),
        (&doubling, "more than 64 MiB"),
        (&nested, "nested too deeply"),
        (&"USER 0\n".repeat(1000), "more than 1000 instructions"),
    ] {
        let context = rig.directory(&[(
            "Dockerfile",
            format!("FROM scratch\nRUN true\n{instructions}\n"),
        )]);
        let ran = build(&rig, &context, &[]);
        assert!(
            ran.code != 0 && ran.stderr.contains(words) && !ran.stderr.contains("[1/"),
            "{words}: {}",
            ran.stderr
        );
    }
    for (dockerfile, words) in [
        (&b""[..], "has no FROM"),
        (
            b"# syntax=example.com/frontend\nFROM scratch",
            "# syntax=example.com/frontend",
        ),
        (b"\xff\xfeF\0R\0", "not UTF-8"),
    ] {
        build(&rig, &rig.directory(&[("Dockerfile", dockerfile)]), &[]).refused(2, &[words]);
    }
}

#[test]
fn wrong_options_name_the_next_step() {
    let rig = Rig::default();
    let context = rig.directory(&[("Dockerfile", "FROM scratch")]);
    let directory = context.to_str().unwrap();
    build(&rig, &context, &["--target", "nope"]).refused(2, &["no stage \"nope\""]);
    build(&rig, &context.join("nope"), &[])
        .refused(2, &["neither a directory nor a bundled image", "python"]);
    build(&rig, &rig.directory::<&str>(&[]), &[]).refused(1, &["Dockerfile", "--file"]);
    rig.run(&["image", "build", directory])
        .refused(2, &["--tag"]);
    rig.run(&[
        "image",
        "build",
        "base",
        "--no-cache",
        "--backend",
        "docker",
    ])
    .refused(2, &["only with the local backend"]);
    let ran = rig.run(&["image", "build", directory, "-t", "x"]);
    assert!(
        ran.code == 0 && ran.stderr.contains("built for the local backend"),
        "{ran:?}"
    );
}

#[test]
fn copy_and_add_reach_nothing_outside_the_context_and_the_image() {
    let rig = Rig::default();
    let outside = rig.directory(&[("file", "outside")]);
    let context = rig.directory(&[("inside", "inside")]);
    fs::write(context.join("packed.xz"), b"\xfd7zXZ\0rest").unwrap();
    symlink(&outside, context.join("link")).unwrap();
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..7].copy_from_slice(b"../file");
    header.set_size(0);
    header.set_cksum();
    fs::write(context.join("up.tar"), header.as_bytes()).unwrap();
    let write = |instructions: &str| {
        fs::write(
            context.join("Dockerfile"),
            format!("FROM scratch\n{instructions}\n"),
        )
        .unwrap()
    };

    let upwards = format!("COPY ../../../../../..{}/file /", outside.display());
    for (instructions, code, words) in [
        ("COPY link/file /", 1, "there is no link/file"),
        (&upwards, 1, "check .dockerignore"),
        ("ADD up.tar /", 2, "has `..`"),
        ("ADD packed.xz /", 2, "does not support xz"),
        ("COPY inside up.tar /file", 2, "end with /"),
        (
            "COPY --chown=nobody inside /",
            2,
            "no user or group \"nobody\"",
        ),
    ] {
        write(instructions);
        build(&rig, &context, &[]).refused(code, &["line 2", words]);
    }
    eventually("only the base layer is left", || layer_count(&rig) == 1);

    write("COPY . /\nCOPY inside /link/file");
    build_log(&rig, &context, &[]);
    assert_eq!(fs::read_to_string(outside.join("file")).unwrap(), "outside");
}
