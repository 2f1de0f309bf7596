//! Checks that `src/generated` matches the `.proto` files. The code is committed, so that installing the programs does not
//! have to compile its generator.

use std::{env, error::Error, fs, path::Path};

use prost::Message;

#[test]
fn the_generated_code_is_up_to_date() -> Result<(), Box<dyn Error>> {
    let committed = Path::new("src/generated");
    if env::var_os("UPDATE_GENERATED").is_some() {
        return generate(committed);
    }
    let fresh = tempfile::tempdir()?;
    generate(fresh.path())?;
    for file in fs::read_dir(fresh.path())? {
        let file = file?;
        assert!(
            fs::read(file.path())? == fs::read(committed.join(file.file_name()))?,
            "{:?} is out of date: run `UPDATE_GENERATED=1 cargo test --package sandboxd-proto`",
            file.file_name()
        );
    }
    Ok(())
}

fn generate(output: &Path) -> Result<(), Box<dyn Error>> {
    let mut files = Vec::new();
    for directory in ["sandboxd/v1", "sandboxctl/v1"] {
        for entry in fs::read_dir(directory)? {
            files.push(entry?.path());
        }
    }
    files.sort();
    let descriptors = protox::compile(files, ["."])?;
    fs::write(output.join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .out_dir(output)
        .build_transport(false)
        .bytes(".")
        .btree_map(".")
        .compile_fds(descriptors)?;
    Ok(())
}
