//! Builds the daemon as a static program for the controller to embed, unless `SANDBOXD_BINARY` names one.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use sha2::{Digest, Sha256};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=SANDBOXD_BINARY");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let daemon = match env::var("SANDBOXD_BINARY") {
        Ok(path) => {
            println!("cargo::rerun-if-changed={path}");
            fs::read(&path)
                .map_err(|error| format!("cannot read SANDBOXD_BINARY ({path}): {error}"))?
        }
        Err(_) => fs::read(build(&out)?)?,
    };
    println!(
        "cargo::rustc-env=SANDBOXD_HASH={}",
        hex::encode(&Sha256::digest(&daemon)[..8])
    );
    Ok(fs::write(out.join("sandboxd"), daemon)?)
}

fn build(out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    for source in ["archive", "proto", "sandboxd", "Cargo.lock", "Cargo.toml"] {
        println!("cargo::rerun-if-changed=../../../{source}");
    }
    let target = env::var("TARGET")?;
    let profile = if env::var("PROFILE")? == "release" {
        "daemon"
    } else {
        "daemon-dev"
    };
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. Builds, checks and tests have one each, and share this directory.
    let directory = out.ancestors().nth(4).unwrap_or(out).join("embedded");
    let status = Command::new(env::var("CARGO")?)
        .args([
            "build",
            "--package",
            "sandboxd",
            "--profile",
            profile,
            "--target",
            &target,
            "--target-dir",
        ])
        .arg(&directory)
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static",
        )
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .stdout(std::io::stderr())
        .status()?;
    if !status.success() {
        return Err(
            "cannot build the daemon. If linking failed, install the static C library: libc6-dev or glibc-static"
                .into(),
        );
    }
    Ok(directory.join(target).join(profile).join("sandboxd"))
}
