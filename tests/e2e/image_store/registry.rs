//! Pulls from a real registry on loopback.

use std::{
    fs,
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use sandboxd_tests::{Authority, Ran, Registry, Rig, loopback};
use serde_json::{Value, json};

use super::{
    fixtures::{ARCHITECTURE, INDEX, MANIFEST, Tar, TestImage, descriptor, digest, noise},
    layers,
    pulls::log_in,
    stored, tool,
};

/// The bcrypt hash of `open sesame`.
const PASSWORDS: &str = "ann:$2b$04$hqB/RaYm7x0ZK1tTKPKmV.1Zo2pVw4dZ3nFx3gI/GD9guHHsBIn6S\n";

/// Returns the image's full name.
fn push(registry: &Registry, rig: &Rig, image: &TestImage, name: &str, options: &[&str]) -> String {
    fs::write(rig.root.join("pushed.tar"), image.archive("it")).unwrap();
    let name = format!("{}/{name}", registry.address);
    let target = format!("docker://{name}");
    let copy = [
        "copy",
        "--dest-tls-verify=false",
        "oci-archive:pushed.tar",
        &target,
    ];
    tool(rig, "skopeo", &[&copy, options].concat());
    name
}

/// Starts a proxy that shows each request to `decide`, and then passes on as many bytes of the response as that returns.
/// For zero, the proxy answers 503.
fn proxy_for(
    registry: &Registry,
    decide: impl Fn(&loopback::Request) -> u64 + Send + Sync + 'static,
) -> SocketAddr {
    let address = registry.address;
    loopback::listen(move |mut client| {
        let request = loopback::read_request(&mut client).unwrap();
        let limit = decide(&request);
        if limit == 0 {
            return client
                .write_all(b"HTTP/1.1 503 -\r\nContent-Length: 0\r\n\r\n")
                .unwrap();
        }
        let mut server = TcpStream::connect(address).unwrap();
        let headers = request.headers.replace('\n', "\r\n");
        write!(
            server,
            "GET {} HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n",
            request.path
        )
        .unwrap();
        let _ = io::copy(&mut server.take(limit), &mut client);
    })
}

#[test]
#[ignore = "run by tests/run"]
fn oci_tools_a_registry_with_tls_and_a_password_takes_dockers_login() {
    let rig = Rig::default();
    let authority = Authority::default();
    let issued = authority.issue(&rig);
    for name in ["chain.pem", "key.pem"] {
        let text = fs::read_to_string(issued.join(name)).unwrap();
        fs::write(rig.root.join(name), text.trim_start_matches('\u{feff}')).unwrap();
    }
    fs::write(rig.root.join("passwords"), PASSWORDS).unwrap();
    let settings = [
        ("REGISTRY_HTTP_TLS_CERTIFICATE", "chain.pem"),
        ("REGISTRY_HTTP_TLS_KEY", "key.pem"),
        ("REGISTRY_AUTH_HTPASSWD_REALM", "test"),
        ("REGISTRY_AUTH_HTPASSWD_PATH", "passwords"),
    ];
    let registry = Registry::start(&rig, &settings);
    let options = ["--dest-creds=ann:open sesame", "--format=v2s2"];
    let name = push(
        &registry,
        &rig,
        &TestImage::with_files(&["a"]),
        "acme/app:1",
        &options,
    );

    rig.run(&["image", "pull", &name])
        .refused(1, &["images.ca_file"]);
    rig.configure(&format!("images.ca_file = {:?}", authority.file(&rig)));
    rig.run(&["image", "pull", &name])
        .refused(1, &["401", "docker login"]);
    log_in(
        &rig,
        &registry.address.to_string(),
        json!({"auth": "YW5uOm9wZW4gc2VzYW1l"}),
    );
    rig.run(&["image", "pull", &format!("{name}-missing")])
        .refused(1, &["404", "check the name"]);
    rig.run(&["image", "pull", &name]).ok();
    assert_eq!(fs::read(stored(&rig, "a")).unwrap(), b"a");
}

#[test]
#[ignore = "run by tests/run"]
fn oci_tools_an_index_gives_this_machines_image_with_zstd_layers() {
    let rig = Rig::default();
    let registry = Registry::start(&rig, &[]);
    let mut entries = Vec::new();
    for architecture in ["s390x", ARCHITECTURE] {
        let image = TestImage::with_files(&[architecture]);
        let options = ["--dest-compress-format=zstd"];
        let name = push(
            &registry,
            &rig,
            &image,
            &format!("app:{architecture}"),
            &options,
        );
        let manifest = tool(
            &rig,
            "skopeo",
            &[
                "inspect",
                "--raw",
                "--tls-verify=false",
                &format!("docker://{name}"),
            ],
        );
        assert!(manifest.contains("tar+zstd"), "{manifest}");
        let mut entry = descriptor(MANIFEST, manifest.as_bytes());
        entry["platform"] = json!({"os": "linux", "architecture": architecture});
        entries.push(entry);
    }
    let put_index = |tag: &str, entries: &[Value]| {
        let index =
            json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}).to_string();
        let url = format!("http://{}/v2/app/manifests/{tag}", registry.address);
        let media_type = format!("Content-Type: {INDEX}");
        tool(
            &rig,
            "curl",
            &[
                "-fsS",
                "--noproxy",
                "*",
                "-X",
                "PUT",
                "-H",
                &media_type,
                "-d",
                &index,
                &url,
            ],
        );
        digest(index.as_bytes())
    };
    let both = put_index("both", &entries);
    put_index("foreign", &entries[..1]);

    let pull = |version: &str| {
        rig.run(&[
            "image",
            "pull",
            &format!("{}/app{version}", registry.address),
        ])
    };
    pull(":foreign").refused(1, &["only for linux/s390x"]);
    assert_eq!(pull(":both").ok(), pull(&format!("@{both}")).ok());
    assert!(stored(&rig, ARCHITECTURE).exists() && layers(&rig).len() == 1);
}

#[test]
#[ignore = "run by tests/run"]
fn oci_tools_pulls_at_once_download_each_layer_once() {
    let rig = Rig::default();
    let registry = Registry::start(&rig, &[]);
    let base = Tar::new().file("base", noise(2 << 20)).finish();
    let images =
        ["a", "b"].map(|name| TestImage::new([base.clone(), Tar::new().file(name, "").finish()]));
    push(&registry, &rig, &images[0], "app:0", &[]);
    push(&registry, &rig, &images[1], "app:1", &[]);
    let paths = Arc::new(Mutex::new(Vec::new()));
    let seen = paths.clone();
    let proxy = proxy_for(&registry, move |request| {
        seen.lock().unwrap().push(request.path.clone());
        u64::MAX
    });

    rig.run(&["image", "ls"]).ok();
    let start = |index: usize| {
        rig.command(&["image", "pull", &format!("{proxy}/app:{}", index % 2)])
            .spawn()
            .unwrap()
    };
    for pull in Vec::from_iter((0..8).map(start)) {
        Ran::from(pull.wait_with_output().unwrap()).ok();
    }
    let paths = paths.lock().unwrap();
    for blob in images.iter().flat_map(|image| &image.blobs) {
        let digest = digest(blob);
        assert_eq!(
            paths.iter().filter(|path| path.ends_with(&digest)).count(),
            1
        );
    }
    assert_eq!(layers(&rig).len(), 3);
}

#[test]
#[ignore = "run by tests/run"]
fn oci_tools_a_download_resumes_each_time_that_it_breaks() {
    let rig = Rig::default();
    let registry = Registry::start(&rig, &[]);
    let content = noise(2 << 20);
    push(
        &registry,
        &rig,
        &TestImage::new([Tar::new().file("noise", &content).finish()]),
        "app:1",
        &[],
    );
    // No response is long enough for the layer, and every fourth request fails.
    let requests = AtomicUsize::new(0);
    let proxy = proxy_for(&registry, move |_| {
        match requests.fetch_add(1, Ordering::SeqCst) % 4 {
            1 => 0,
            _ => 300_000,
        }
    });
    rig.run(&["image", "pull", &format!("{proxy}/app:1")]).ok();
    assert!(fs::read(stored(&rig, "noise")).unwrap() == content);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_oci_tools_a_create_pulls_once_and_then_needs_no_registry() {
    let rig = Rig::default();
    let registry = Registry::start(&rig, &[]);
    let name = push(&registry, &rig, &TestImage::on_busybox([]), "app:1", &[]);
    let first = super::run_in(&rig, &name, "echo ran");
    assert!(first.stderr.contains("Pulling"), "{first:?}");
    assert_eq!(first.ok(), "ran\n");
    drop(registry);
    assert_eq!(super::run_in(&rig, &name, "echo ran").ok(), "ran\n");
}
