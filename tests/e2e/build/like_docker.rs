//! Each Dockerfile here is also built by the engine, and must give the same files and configuration.
//!
//! They avoid what the test engine's classic builder does unlike BuildKit: it leaves the parents that `COPY --chown` creates
//! to root, and on fuse-overlayfs it keeps the content of a directory that one `RUN` deletes and creates again.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    process::Command,
};

use sandboxd_tests::{
    Rig,
    host::{BuiltImage, docker},
};
use serde_json::Value;

use super::{FROM, build_log, config, sh, with_busybox};

/// Lists every file but those that an engine or a daemon adds to a running image.
const LIST: &str = r#"
find / -xdev -mindepth 1 '(' -path /proc -o -path /sys -o -path /dev -o -path /tmp -o -path /home -o -path /workspace \
    -o -path /.sandboxd -o -path /.dockerenv -o -path /etc/hosts -o -path /etc/hostname -o -path /etc/resolv.conf \
    -o -path /etc/mtab ')' -prune -o -print | sort | while read -r path; do
  if [ -L "$path" ]; then echo "$path -> $(readlink "$path")"
  elif [ -f "$path" ]; then echo "$(stat -c '%n %a %u:%g %h' "$path") $(md5sum <"$path") $(head -c 300 "$path" | grep -v ELF | tr -cd ' -~')"
  else stat -c '%n %F %a %u:%g' "$path"; fi
done"#;

const USERS: &str = "RUN echo root:x:0:0::/:/bin/sh >/etc/passwd && echo app:x:1234:1234::/app:/bin/sh >>/etc/passwd \
    && echo app:x:1234: >/etc/group && echo staff:x:50:app >>/etc/group\n";

fn files(rig: &Rig, ignore: &str) -> PathBuf {
    let names = [
        "a.txt",
        "b.txt",
        "with space.md",
        ".hidden",
        "run.sh",
        "src/main.c",
        "src/lib/util.c",
        "src/lib/util.o",
        "docs/keep.md",
        "docs/drop.md",
        "docs/deep/keep.md",
        "logs/1.log",
        "dev",
    ];
    let directory = rig.directory(&names.map(|name| (name, name)));
    fs::write(directory.join(".dockerignore"), ignore).unwrap();
    fs::create_dir(directory.join("src/empty")).unwrap();
    for (name, mode) in [("run.sh", 0o750), ("src/lib", 0o711), ("b.txt", 0o604)] {
        fs::set_permissions(directory.join(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    symlink("lib/util.c", directory.join("src/link")).unwrap();
    symlink("/nowhere", directory.join("src/dangling")).unwrap();
    symlink("a.txt", directory.join("alias")).unwrap();
    let script =
        "tar --owner=7 --group=8 -czf src.tgz src && tar -cf plain.bin docs && gzip -k a.txt";
    assert!(
        Command::new("sh")
            .args(["-c", script])
            .current_dir(&directory)
            .status()
            .unwrap()
            .success()
    );
    directory
}

#[track_caller]
fn compare(dockerfile: &str, ignore: &str) {
    let rig = with_busybox(Rig::default());
    let context = files(&rig, ignore);
    let theirs = BuiltImage::new(&context, dockerfile);
    build_log(&rig, &context, &[]);

    let run = [
        "run",
        "--rm",
        "--network=none",
        "--user=0",
        "--entrypoint=/bin/sh",
        &theirs.name,
        "-c",
        LIST,
    ];
    let expected = docker(&run).ok();
    let actual = sh(&rig, LIST);
    assert!(expected.contains("/bin/busybox 755 0:0"), "{expected}");
    let only_in = |one: &str, other: &str| -> Vec<String> {
        let lines = one
            .lines()
            .filter(|line| !other.lines().any(|same| same == *line));
        lines.map(str::to_owned).collect()
    };
    assert_eq!(only_in(&actual, &expected), only_in(&expected, &actual));

    let expected = docker(&["image", "inspect", &theirs.name]).json()[0].take();
    let actual = config(&rig);
    let keys = "Env User WorkingDir Labels Cmd Entrypoint Shell ExposedPorts Volumes StopSignal Healthcheck";
    let or_null = |value: &Value| {
        if value == "" {
            Value::Null
        } else {
            value.clone()
        }
    };
    for key in keys.split(' ') {
        assert_eq!(
            or_null(&actual["config"][key]),
            or_null(&expected["Config"][key]),
            "{key}"
        );
    }
    assert_eq!(or_null(&actual["author"]), or_null(&expected["Author"]));
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_copy_and_add_place_the_same_files() {
    let instructions = r#"
RUN mkdir -m 700 /kept && chown 5:6 /kept && ln -s /kept /through && mkdir /over && echo old >/over/main.c && echo stays >/over/other
COPY a.txt /renamed
COPY a.txt b.txt run.sh /several/
COPY ["with space.md", "/with space/"]
COPY *.txt .hid* /wild/
COPY src/*/*.[ch] /class/
COPY src /deep/er/src
COPY src/ /over
COPY alias /followed
COPY a.txt /through
RUN mkdir /owned
COPY --chown=app:staff src /owned/src
COPY --chown=77 b.txt /owned/number
WORKDIR /work
WORKDIR sub/../dir
COPY a.txt .
COPY b.txt relative/
ADD src.tgz plain.bin /extracted/
ADD a.txt.gz b.txt /added/
COPY src.tgz /unextracted/
"#;
    compare(&format!("{FROM}{USERS}{instructions}"), "");
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_variables_quotes_and_metadata_are_read_alike() {
    let instructions = r#"
ARG TAG
ARG UNSET
ARG LOCAL=local
ENV OLD style with  "quotes" and $LOCAL
ENV A=1 B="two words" C='$A' D=\$A E=a\ b \
    # A comment within the instruction.

    F=${UNSET:-fallback}${TAG:+-tagged} G="say \"$LOCAL\" \n" EMPTY=
ENV A=2 H=$A PATH=/extra:$PATH
ARG A=hidden
LABEL "com.example.name"="$B" version=${TAG}
MAINTAINER Someone <someone@example.com>
EXPOSE 80 53/UDP 7000-7002
STOPSIGNAL SIGINT
HEALTHCHECK --interval=1m30s --retries=2 CMD test -e /env
RUN env | grep -v ^HOSTNAME= | sort | md5sum >/env && echo "$A $LOCAL ${UNSET-unset} \
    $HOME" >/values
RUN ["/bin/sh", "-c", "echo $0 >/exec-form", "$A"]
SHELL ["/bin/env", "VIA=shell", "/bin/sh", "-c"]
RUN echo $VIA $((1 << 4)) >/shell
RUN mkdir /data /local
VOLUME ["/data", "/$LOCAL"]
CMD echo $A
ENTRYPOINT ["/bin/env"]
"#;
    let from = "ARG NAME=busybox\nARG TAG=2\nfrom sandboxd-test/${NAME}:$TAG";
    compare(&format!("{from}{instructions}"), "");
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_stages_users_and_deletions_give_the_same_image() {
    let instructions = r#"
RUN mkdir -p /out/dir /gone/inner /app && chown app /app && cd /out && echo one >file && ln file hard && ln -s /out/file absolute \
    && chown 9:9 dir && chmod 4755 file && chmod 1777 dir && mkfifo pipe
CMD ["inherited"]
FROM first AS second
RUN rm -r /gone /bin/vi && mv /out /moved
USER app
WORKDIR /app
RUN id >id && echo $HOME $PWD >>id && umask >>id
USER 4321:50
RUN id -u >/moved/dir/id
FROM second
COPY --from=first /out/dir /copied/dir
COPY --from=0 /out/absolute /copied/resolved
COPY --from=second /app /copied/app
COPY --from=sandboxd-test/busybox:2 /bin/busybox /copied/
ENTRYPOINT exec true
"#;
    compare(
        &format!("{} AS First\n{USERS}{instructions}", FROM.trim()),
        "",
    );
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_dockerignore_selects_the_same_files() {
    let ignore = "\u{feff}# comment\r\n**/*.o\r\n/logs/\n*.md\n docs \n!docs/keep.md\n?.txt\n!./a.txt\nsrc/[d-e]*\nmain.c\nDockerfile\n";
    compare(&format!("{FROM}COPY . /context\n"), ignore);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_a_bom_crlf_and_the_escape_directive_are_read_alike() {
    let dockerfile = format!(
        "\u{feff}# escape=`\n{FROM}ENV DIR=c:\\dir `\n  NEXT=`$DIR\nRUN echo \"$DIR\" ` \n  $NEXT >/out\n"
    );
    compare(&dockerfile.replace('\n', "\r\n"), "");
}
