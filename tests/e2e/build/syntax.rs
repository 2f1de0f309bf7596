//! What the engine's classic builder lacks, checked against the Dockerfile reference.

use std::fs;

use sandboxd_tests::Rig;

use super::{FROM, build_log, config, context, sh, with_busybox};

#[test]
#[ignore = "run by tests/run"]
fn docker_heredocs_are_scripts_input_and_files() {
    let instructions = r#"ARG WHO=world
WORKDIR /out
RUN <<EOF
# A comment, and then a blank line.

echo "script $WHO" >1
EOF
RUN cat <<ONE >2 && cat <<-'TWO' >3
input $WHO
ONE
	literal $WHO
	TWO
RUN <<EOF
#!/bin/awk -f
BEGIN { print "interpreted" >"4" }
EOF
RUN cat >5 << EOF
FROM is no instruction here
EOF
COPY <<EOF 6
"file" ${WHO} \$WHO
EOF
COPY --chmod=750 <<7 <<"8" ./
seven
7
eight $WHO
8
RUN << EOF
echo spaced >9
EOF
SHELL ["/bin/env", "OF_SHELL=it's", "/bin/sh", "-c"]
RUN <<EOF
#!/bin/sh
echo "$OF_SHELL" 'quoted' >a
EOF
"#;
    let expected = "script world\ninput world\nliteral $WHO\ninterpreted\nFROM is no instruction here\n\"file\" world $WHO\n\
        seven\neight $WHO\nspaced\nit's quoted\n644\n750\n";
    let rig = with_busybox(Rig::default());
    for instructions in [instructions.to_owned(), instructions.replace('\n', "\r\n")] {
        build_log(&rig, &context(&rig, &instructions), &[]);
        assert_eq!(sh(&rig, "cat /out/*; stat -c %a /out/6 /out/7"), expected);
    }
}

#[test]
fn variables_take_patterns_and_only_the_targets_stages_are_read() {
    let dockerfile = r"FROM --platform=linux/MACHINE scratch AS base
ARG FILE=dir/sub/name.tar.gz
ARG TARGETOS
FROM example.com/never-pulled AS unused
RUN --mount=type=cache,target=/cache true
FROM base AS wanted
LABEL all=${FILE#*/},${FILE##*/},${FILE%.*},${FILE%%.*},${FILE/\//-},${FILE//a/A},${NONE-${TARGETOS}}
FROM unused
";
    let rig = Rig::default();
    let dockerfile = dockerfile.replace("MACHINE", std::env::consts::ARCH);
    let context = rig.directory(&[("Dockerfile", dockerfile)]);
    let log = build_log(
        &rig,
        &context,
        &["--target", "wanted", "--build-arg", "TYPO=1"],
    );
    assert!(
        log.contains("no ARG declares the build argument TYPO"),
        "{log}"
    );
    assert_eq!(
        config(&rig)["config"]["Labels"]["all"],
        "sub/name.tar.gz,name.tar.gz,dir/sub/name.tar,dir/sub/name,dir-sub/name.tar.gz,dir/sub/nAme.tAr.gz,linux"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_new_directories_get_the_user_and_copies_keep_links() {
    let instructions = "RUN mkdir -p /tree/bin /real && echo x >/tree/bin/one && ln /tree/bin/one /tree/bin/two && ln -s /real /merged\n\
        FROM first\nRUN mkdir /root && ln -s /real /root/bin\nCOPY --link --from=first /tree /root\n\
        COPY missing* /nothing/\nCOPY --chown=7:8 Other /made/too/\nRUN rm -r /tree && mkdir /tree\nUSER 12:34\nWORKDIR /merged/new\n";
    let rig = with_busybox(Rig::default());
    let context = rig.directory(&[("Other", format!("{} AS first\n{instructions}", FROM.trim()))]);
    build_log(
        &rig,
        &context,
        &["--file", context.join("Other").to_str().unwrap()],
    );
    let script =
        "readlink /root/bin; stat -c %h /real/two; stat -c %u:%g /real /real/new /made; ls /tree";
    assert_eq!(sh(&rig, script), "/real\n2\n0:0\n12:34\n7:8\n");
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_dockerfiles_own_ignore_list_wins_and_exceptions_reach_into_directories() {
    let rig = with_busybox(Rig::default());
    let context = rig.directory(&[
        (".dockerignore", "**"),
        ("Dockerfile.dockerignore", "*\n!**/*.c\n"),
        ("a/b/kept.c", ""),
        ("a/b/dropped.o", ""),
        ("c/dropped.o", ""),
    ]);
    fs::write(context.join("Dockerfile"), format!("{FROM}COPY . /src\n")).unwrap();
    build_log(&rig, &context, &[]);
    assert_eq!(
        sh(&rig, "find /src"),
        "/src\n/src/a\n/src/a/b\n/src/a/b/kept.c\n"
    );
}

#[test]
fn a_bundled_image_builds_on_the_local_backend() {
    let rig = Rig::default();
    rig.run(&[
        "image",
        "build",
        "daemon",
        "--backend",
        "local",
        "--tag",
        "built",
    ])
    .ok();
    assert_eq!(config(&rig)["config"]["Entrypoint"][0], "/sandboxd");
    let run = [
        "run",
        "--backend",
        "local",
        "--image",
        "built",
        "--",
        "/sandboxd",
        "--help",
    ];
    assert!(rig.run(&run).ok().contains("Usage: sandboxd"));
}
