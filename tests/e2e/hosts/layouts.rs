//! Other distributions' layouts, each staged in a mount namespace of its own.

use std::{fs, os::unix::fs::symlink, path::Path};

use sandboxd_tests::{Ran, Rig};

/// Moves to a root in which the host's `/usr` is the package `$store/system`, and only the loader, `sh` and `env` have links.
const STORE_LAYOUT: &str = r#"
    mkdir new; mount -t tmpfs none new; cd new
    mkdir -p .$store/system ".$OLDPWD" old bin usr/bin etc/ssl/certs run proc sys dev
    mount --rbind /usr .$store/system
    for directory in /proc /sys /dev; do mount --rbind $directory .$directory; done
    mount --bind "$OLDPWD" ".$OLDPWD"
    touch sandboxctl; mount --bind "$0" sandboxctl
    ln -s $store/system/lib $store/system/lib64 .
    ln -s $store/system/bin/dash bin/sh
    ln -s $store/system/bin/env usr/bin/env
    PATH=$PATH:/usr/sbin pivot_root . old
    cd /; export PATH=$store/system/bin; hash -r
    sandboxctl=/sandboxctl
"#;

/// Runs `script` in a new mount namespace, where `$sandboxctl` is the program. Stops the controller afterwards.
fn staged(rig: &Rig, script: &str) -> String {
    let script = format!("sandboxctl=$0; trap '\"$sandboxctl\" stop' EXIT\n{script}");
    let mut shell = rig.program("unshare");
    shell
        .args(["--mount", "sh", "-ec", &script])
        .arg(&rig.binary);
    Ran::from(shell.output().unwrap()).ok()
}

fn link(root: &Path, path: &str, target: &str) {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    symlink(target, path).unwrap();
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_fedoras_trust_store_and_crypto_policy_are_present_and_its_keys_are_not() {
    let rig = Rig::default();
    let key = "-----BEGIN PRIVATE KEY-----\nmade-up-key\n-----END PRIVATE KEY-----\n";
    let etc = rig.directory(&[
        ("crypto-policies/back-ends/opensslcnf.config", "policy\n"),
        ("crypto-policies/back-ends/openssl_fips.config", "fips\n"),
        ("pki/ca-trust/extracted/java/cacerts", "java\n"),
        ("pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "bundle\n"),
        ("pki/tls/openssl.cnf", "settings\n"),
        ("pki/tls/openssl.d/provider.conf", "provider\n"),
        ("pki/tls/certs/server.crt", "certificate\n"),
        ("pki/tls/certs/sendmail.pem", key),
        ("pki/tls/certs/site/server.key", key),
        ("pki/tls/private/localhost.key", key),
        ("pki/java/server.jks", "made-up-key"),
        ("pki/nssdb/key4.db", "made-up-key"),
        ("pki/entitlement/1-key.pem", key),
    ]);
    for (path, target) in [
        (
            "pki/java/cacerts",
            "/etc/pki/ca-trust/extracted/java/cacerts",
        ),
        (
            "pki/tls/cert.pem",
            "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        ),
        (
            "pki/tls/certs/ca-bundle.crt",
            "../../ca-trust/extracted/pem/tls-ca-bundle.pem",
        ),
        ("pki/tls/certs/linked.key", "../private/localhost.key"),
        (
            "pki/tls/fips_local.cnf",
            "/etc/crypto-policies/back-ends/openssl_fips.config",
        ),
        ("ssl/certs", "../pki/tls/certs"),
        ("ssl/openssl.cnf", "/etc/pki/tls/openssl.cnf"),
    ] {
        link(&etc, path, target);
    }
    rig.configure(
        "profile.shared.sandbox.host_paths = ['/etc/ssl/certs', '/etc/pki/tls/cert.pem']",
    );
    let script = r#"
        "$sandboxctl" run sh -ec 'cd /etc/pki
            cat java/cacerts tls/cert.pem tls/openssl.cnf tls/openssl.d/* tls/fips_local.cnf
            cd /etc; cat crypto-policies/back-ends/opensslcnf.config ssl/openssl.cnf ssl/certs/*.crt
            grep -Rls made-up-key /etc || true'
        "$sandboxctl" run --profile shared cat /etc/ssl/certs/server.crt /etc/pki/tls/cert.pem"#;

    let printed = staged(
        &rig,
        &format!("mount --bind {} /etc{script}", etc.display()),
    );

    assert_eq!(
        printed.replace('\n', " "),
        "java bundle settings provider fips policy settings bundle certificate certificate bundle "
    );
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_on_nixos_the_store_and_the_profiles_are_shown_and_the_nix_daemon_is_not() {
    let rig = Rig::default();
    rig.configure("profile.node.sandbox.toolchains = ['node']");
    let script = r#"
        mkdir -p $store/etc/ssl/certs /run/current-system /etc/profiles/per-user /nix/var/nix/daemon-socket
        ln -s $store/system /run/current-system/sw
        echo bundle >$store/etc/ssl/certs/ca-bundle.crt
        ln -s $store/etc /etc/static
        ln -s /etc/static/ssl/certs/ca-bundle.crt /etc/ssl/certs
        for name in own node; do
            mkdir -p $store/$name/bin
            printf '#!/usr/bin/env bash\necho %s' $name >$store/$name/bin/$name
            chmod +x $store/$name/bin/$name
        done
        ln -s $store/own "$HOME/.nix-profile"
        ln -s $store/node /etc/profiles/per-user/someone
        export USER=someone PATH=/etc/profiles/per-user/someone/bin:/run/current-system/sw/bin

        "$sandboxctl" doctor | grep ' local  '
        inside='own; node; command -v ls; cat /etc/ssl/certs/*; test ! -e /nix/var/nix/daemon-socket'
        "$sandboxctl" run sh -ec "$inside"
        "$sandboxctl" run --profile node sh -ec "$inside""#;

    let printed = staged(&rig, &format!("store=/nix/store{STORE_LAYOUT}{script}"));

    let (finding, rest) = printed.split_once('\n').unwrap();
    assert!(finding.starts_with("ok"), "{finding}");
    assert_eq!(
        rest,
        "own\nnode\n/run/current-system/sw/bin/ls\nbundle\n".repeat(2)
    );
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_doctor_fails_on_a_layout_whose_programs_do_not_run_and_its_fix_works() {
    let rig = Rig::default();
    rig.configure("profile.default.sandbox = { host_paths = ['/other/store'], env.PATH = '/other/store/system/bin' }");
    let script = r#""$sandboxctl" doctor || true; "$sandboxctl" run sh -c 'env echo mended'"#;

    let printed = staged(&rig, &format!("store=/other/store{STORE_LAYOUT}{script}"));

    for expected in [
        "no    local           sandboxes start, but the host's programs do not run",
        "`host_paths`",
        "local --image",
        "\nmended\n",
    ] {
        assert!(printed.contains(expected), "{printed}");
    }
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_in_a_container_doctor_advises_a_profile_only_if_the_host_restricts_namespaces() {
    let advice = |restriction: u8| {
        // As in a container, a mount covers part of /proc, so the kernel refuses a sandbox its own.
        let script = format!(
            r#"mkdir kernel; cd kernel; mkdir random; cat /proc/sys/kernel/random/boot_id >random/boot_id
            uname -r >osrelease; echo {restriction} >apparmor_restrict_unprivileged_userns
            mount --bind . /proc/sys/kernel
            container=podman "$sandboxctl" doctor || true"#
        );
        staged(&Rig::default(), &script)
    };

    let unrestricted = advice(0);
    assert!(
        unrestricted.contains("apparmor=unconfined"),
        "{unrestricted}"
    );
    let restricted = advice(1);
    let profile = include_str!("../../../packaging/sandboxctl.apparmor");
    assert!(
        restricted.contains("apparmor=usr.bin.sandboxctl ")
            && restricted.contains(&format!("<<'END'\n{profile}END\n"))
            && !restricted.contains("apparmor=unconfined"),
        "{restricted}"
    );
}
