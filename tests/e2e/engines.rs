//! What differs between container engines and their setups. `tests/podman` also runs these tests on Podman.

use std::{
    fs,
    os::unix::fs::{chown, symlink},
    path::{Path, PathBuf},
    sync::mpsc,
};

use sandboxd_tests::{
    Authority, Rig, Target, host, image,
    loopback::{self, Response},
};
use serde_json::{Value, json};

/// Makes a directory that a container may mount, which one of root's is not.
fn mountable(rig: &Rig, name: &str) -> PathBuf {
    let directory = rig.root.join(name);
    fs::create_dir(&directory).unwrap();
    if nix::unistd::geteuid().is_root() {
        chown(&directory, Some(4321), Some(4321)).unwrap();
    }
    directory
}

fn is_podman() -> bool {
    host::docker(&["version"]).ok().contains("Podman Engine")
}

#[test]
#[ignore = "run by tests/run"]
fn docker_the_owner_of_a_mounted_directory_has_an_account_and_keeps_it_in_a_fork() {
    let name = if host::is_engine_rootless() {
        "root"
    } else {
        "sandbox"
    };
    let python = "python3 -c 'import getpass; print(getpass.getuser())'";
    for (target, lookup) in [
        (Target::Debian, python),
        (Target::ReadOnly, python),
        (Target::Busybox, "id -un"),
    ] {
        let rig = target.rig();
        let directory = mountable(&rig, "project");
        let sandbox = target.sandbox_in(rig, &["--mount", directory.to_str().unwrap()]);
        let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();
        let script = format!("whoami; id -gn; {lookup}");
        for id in [&sandbox.id, fork.trim()] {
            let said = sandbox.rig.run(&["exec", id, "sh", "-c", &script]).ok();
            assert_eq!(said, format!("{name}\n").repeat(3), "{target:?}");
        }
        if target != Target::Busybox {
            assert_eq!(sandbox.sh("id -u app"), "1234\n");
        }
    }
}

#[test]
#[ignore = "run by tests/run"]
fn docker_no_account_is_written_through_a_link_into_the_mounted_directory() {
    let rig = Rig::default();
    let directory = mountable(&rig, "project");
    let files = rig.directory(&[("etc/group", "")]);
    symlink("/workspace/passwd", files.join("etc/passwd")).unwrap();
    let archive = rig.root.join("image.tar");
    let mut builder = tar::Builder::new(fs::File::create(&archive).unwrap());
    builder.follow_symlinks(false);
    builder.append_dir_all(".", files).unwrap();
    builder.finish().unwrap();
    let image = image(&format!("linked-passwd-{}", std::process::id()));
    host::docker(&["import", archive.to_str().unwrap(), &image]).ok();
    let mount = format!("--mount={}", directory.display());
    let create = ["create", "--image", &image, &mount];

    for options in [&[][..], &["--read-only-root"]] {
        let ran = rig.run(&[&create, options].concat());
        if is_podman() {
            ran.refused(2, &["/etc/passwd is a link into it"]);
        } else {
            rig.run(&["rm", ran.ok().trim()]).ok();
        }
    }

    host::docker(&["rmi", &image]).ok();
    assert_eq!(fs::read_dir(directory).unwrap().count(), 0);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_comma_in_a_path_is_never_read_as_a_mount_option() {
    let rig = Rig::default();
    let directory = mountable(&rig, "a,ro=true");
    let options = ["--mount", directory.to_str().unwrap(), "touch", "new"];
    let ran = Target::Busybox.run(&rig, "run", &options);
    if is_podman() {
        return ran.refused(125, &["Podman cannot mount", "contains ','"]);
    }
    ran.ok();
    assert!(directory.join("new").exists());
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_fork_lacks_what_was_deleted_from_a_volume_and_leaves_no_volume_or_image() {
    let options = ["--user", "app", "--env", "HOME=/home/app"];
    let sandbox = Target::ReadOnly.sandbox_in(Rig::default(), &options);
    let rig = &sandbox.rig;
    sandbox.sh("rm ~/.bashrc ~/.bash_logout");

    let fork = rig.run(&["fork", &sandbox.id]).ok();

    let fork = fork.trim();
    let listed = rig.run(&["exec", fork, "ls", "-A", "/home/app"]).ok();
    assert_eq!(listed, ".profile\n");
    let container = host::docker(&["inspect", &format!("sandboxctl-{fork}")]).json();
    let image = container[0]["Image"].as_str().unwrap();
    let labels = &host::docker(&["image", "inspect", image]).json()[0]["Config"]["Labels"];
    assert!(labels["sandboxctl.snapshot"].is_string(), "{labels}");

    rig.run(&["rm", fork]).ok();

    let remaining = host::docker(&["volume", "ls", "--quiet"]).ok()
        + &host::docker(&["images", "--all", "--quiet", "--no-trunc"]).ok();
    let mounts = container[0]["Mounts"].as_array().unwrap();
    let volumes = mounts.iter().filter(|mount| mount["Type"] == "volume");
    let names = volumes.map(|mount| mount["Name"].as_str().unwrap());
    for name in names.chain([image]) {
        assert!(!remaining.contains(name), "{name}");
    }
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_fork_of_a_stopped_sandbox_keeps_the_owners_and_links_in_a_volume() {
    let fill = "cd /data; long=sys/$(printf %0120d 0); mkdir sys; seq 200000 >$long; ln $long twin; ln -s $long link
        chown -h app:app sys twin link";
    let describe = "cd /data; stat -c '%N %U %h' * sys/*; cksum link";
    let sandbox = Target::Debian.sandbox();
    let rig = &sandbox.rig;
    sandbox.sh(fill);
    let before = sandbox.sh(describe);
    rig.run(&["stop"]).ok();
    host::docker(&["stop", &format!("sandboxctl-{}", sandbox.id)]).ok();

    let fork = rig.run(&["fork", &sandbox.id]).ok();

    let after = rig.run(&["exec", fork.trim(), "sh", "-c", describe]).ok();
    assert_eq!(after, before);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_fork_of_a_mount_lacks_the_withheld_files() {
    for target in [Target::Debian, Target::ReadOnly] {
        let rig = target.rig();
        let directory = mountable(&rig, "project");
        fs::write(directory.join(".env"), "KEY=made-up").unwrap();
        fs::write(directory.join("file"), "").unwrap();
        let sandbox = target.sandbox_in(rig, &["--mount", directory.to_str().unwrap()]);
        let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();
        let listed = sandbox.rig.run(&["exec", fork.trim(), "ls", "-A"]).ok();
        assert_eq!(listed, "file\n");
    }
}

#[test]
#[ignore = "run by tests/run"]
fn docker_limits_reach_the_kernel_with_no_swap_or_are_refused() {
    let rig = Rig::default();
    let script = "cd /sys/fs/cgroup; cat memory.max memory.swap.max cpu.max 2>/dev/null ||
        cat memory/memory.limit_in_bytes memory/memory.memsw.limit_in_bytes cpu/cpu.cfs_quota_us";
    let options = ["--memory", "64MiB", "--cpus", "0.5", "sh", "-c", script];
    let ran = Target::Busybox.run(&rig, "run", &options);
    if !host::engine_has_cgroups() {
        return ran.refused(125, &["cannot enforce `memory`"]);
    }
    let expected = if host::engine_info()["CgroupVersion"] == "2" {
        "67108864\n0\n50000 100000\n"
    } else {
        "67108864\n67108864\n50000\n"
    };
    assert_eq!(ran.ok(), expected);
}

/// Asks for limits from a stand-in that answers as rootless Podman does under cgroup v2. Returns the host configuration of the
/// container, or the refusal.
fn limit_on_rootless_podman(cgroup_manager: &'static str) -> Result<Value, String> {
    let (sender, requests) = mpsc::channel();
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let engine = loopback::http(move |request| {
        let path = request.path.split('?').next().unwrap();
        let (status, body) = match path.rsplit('/').next().unwrap() {
            "version" => (200, json!({"ApiVersion": "1.41"})),
            "info" => (
                200,
                json!({
                    "CgroupVersion": "2", "CgroupDriver": cgroup_manager, "BuildahVersion": "1.39.3", "Rootless": true,
                    "MemoryLimit": true, "PidsLimit": true, "SwapLimit": false, "CpuCfsQuota": false,
                }),
            ),
            "json" => (200, json!({"Id": "1", "Architecture": architecture})),
            "create" => {
                sender.send(request.body.clone()).unwrap();
                (500, json!({"message": "far enough"}))
            }
            _ => (404, json!({"message": "no such container"})),
        };
        Response::new(status, "application/json", body.to_string())
    });
    let mut rig = Rig::default();
    rig.env
        .push(("DOCKER_HOST", format!("tcp://{engine}").into()));
    let ran = rig.run(&["create", "--image=any", "--memory=64MiB", "--cpus=0.5"]);
    let body = requests.try_recv().map_err(|_| ran.stderr)?;
    Ok(serde_json::from_slice::<Value>(&body).unwrap()["HostConfig"].take())
}

#[test]
fn rootless_podman_on_v2_gets_cpu_and_swap_limits_but_only_with_systemd() {
    let config = limit_on_rootless_podman("systemd").unwrap();
    assert_eq!(config["NanoCpus"], 500_000_000);
    assert_eq!(config["MemorySwap"], 64 << 20);
    let refusal = limit_on_rootless_podman("cgroupfs").unwrap_err();
    assert!(refusal.contains("systemd cgroup manager"), "{refusal}");
}

/// A rig whose engine is the real one, and claims these security options.
fn rig_with_security_options(options: &[&str]) -> Rig {
    let mut info = host::engine_info();
    info["SecurityOptions"] = json!(options);
    let mut rig = Rig::default();
    let socket = rig.root.join("engine.sock");
    loopback::engine_proxy_with_info(&socket, info.to_string());
    rig.env
        .push(("DOCKER_HOST", format!("unix://{}", socket.display()).into()));
    rig
}

fn label_for_containers(rig: &Rig, directory: &Path) {
    let script = "import os, sys; os.setxattr(sys.argv[1], 'security.selinux', b'system_u:object_r:container_file_t:s0\\0')";
    let mut python = rig.program("python3");
    let status = python.args(["-c", script]).arg(directory).status();
    assert!(status.unwrap().success());
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_under_selinux_only_a_directory_labelled_for_containers_is_mounted() {
    let rig = rig_with_security_options(&["name=selinux"]);
    let directory = mountable(&rig, "project");
    let mount = ["--mount", directory.to_str().unwrap()];
    Target::Busybox
        .run(&rig, "create", &mount)
        .refused(2, &["SELinux", "--backend local"]);

    label_for_containers(&rig, &directory);

    let rootless = rig_with_security_options(&["name=selinux", "name=rootless"]);
    Target::Busybox
        .run(&rootless, "create", &mount)
        .refused(2, &["needs the relay", "--copy"]);
    // The relay needs no access to the controller's files, which have the host's labels.
    let sandbox = Target::Busybox.sandbox_in(rig, &mount);
    assert_eq!(sandbox.facts()["transport"], "relay");
    assert_eq!(sandbox.sh("touch new; whoami"), "sandbox\n");
    assert!(directory.join("new").exists());
    assert_ne!(sandbox.exec(&[], &["touch", ".envrc"]).code, 0);
}

/// Creates a Docker context and makes it the current one.
fn use_context(rig: &mut Rig, name: &str, endpoint: &str) {
    rig.env.retain(|(name, _)| *name != "DOCKER_HOST");
    for arguments in [&["create", name, "--docker", endpoint][..], &["use", name]] {
        let output = rig
            .program("docker")
            .arg("context")
            .args(arguments)
            .output();
        sandboxd_tests::Ran::from(output.unwrap()).ok();
    }
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_context_with_tls_is_verified_and_outlasts_the_controller() {
    let mut rig = Rig::default();
    let (address, certificates) = Authority::default().engine_proxy(&rig);
    let (impostor, _) = Authority::default().engine_proxy(&rig);
    let files = certificates.display();
    let files = format!("ca={files}/ca.pem,cert={files}/cert.pem,key={files}/key.pem");

    use_context(&mut rig, "other", &format!("host=tcp://{impostor},{files}"));
    rig.run(&["create", "--image", &image("busybox")])
        .refused(1, &["certificate", "ca.pem"]);

    use_context(&mut rig, "remote", &format!("host=tcp://{address},{files}"));
    let sandbox = Target::Busybox.sandbox_in(rig, &[]);
    sandbox.rig.run(&["stop"]).ok();
    assert_eq!(sandbox.sh("echo reached"), "reached\n");
}

#[test]
#[ignore = "run by tests/run"]
fn docker_tls_variables_apply_to_their_own_caller_and_never_give_way_to_plain_tcp() {
    let mut rig = Rig::default();
    let (address, certificates) = Authority::default().engine_proxy(&rig);
    let plain = format!("tcp://{}", loopback::engine_proxy());
    let run = |rig: &Rig, variables: &[(&str, &str)]| {
        let mut command = rig.command(&["run", "--image", &image("busybox"), "true"]);
        sandboxd_tests::Ran::from(command.envs(variables.iter().copied()).output().unwrap())
    };

    // This call starts the controller, which inherits the variables.
    let with_tls = [
        ("DOCKER_HOST", &format!("tcp://{address}")[..]),
        ("DOCKER_TLS_VERIFY", "1"),
        ("DOCKER_CERT_PATH", certificates.to_str().unwrap()),
    ];
    run(&rig, &with_tls).ok();
    run(&rig, &[("DOCKER_HOST", &plain)]).ok();

    for switch in ["DOCKER_TLS", "DOCKER_TLS_VERIFY"] {
        run(
            &rig,
            &[("DOCKER_HOST", &plain), (switch, "1"), ("HOME", "")],
        )
        .refused(125, &["uses TLS", "ca.pem"]);
    }
    use_context(
        &mut rig,
        "unverified",
        &format!("host={plain},skip-tls-verify=true"),
    );
    run(&rig, &[]).refused(125, &["skipping verification is not supported"]);
}
