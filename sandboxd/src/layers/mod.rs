//! `sandboxd layer`: does one [`LayerJob`] for the controller.
//!
//! A layer's files are hostile, and may belong to many users. So a job runs as root of a user namespace that has exactly
//! those users, and never as the host's root. Its working directory is the layer store, and it follows no link in a layer.
//! The one exception is [`sandbox_size`], which reads only names and attributes.

mod build;
mod copy;
pub(crate) mod files;
mod manifest;
mod measure;
mod mounted;
mod pack;
mod sandbox_size;
mod unpack;

use std::{
    env,
    fs::File,
    io::{self, Read, Write},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use prost::Message;
use rustix::process::{Resource, getrlimit, setrlimit};
use sandboxd_proto::{
    Reason, Result,
    daemon::{LayerJob, LayerReport, layer_job::Work},
    layers::FILES,
};

pub(crate) use self::measure::measure_directory;
use crate::{
    jail::{Step, overlay, users},
    renames,
};

pub(crate) fn run() -> Result<()> {
    let outcome = do_job();
    let report = outcome.clone().unwrap_or_else(|failure| LayerReport {
        failure: failure.reason.name().into(),
        ..Default::default()
    });
    io::stdout()
        .write_all(&report.encode_to_vec())
        .step("print the report")?;
    outcome.map(drop)
}

fn do_job() -> Result<LayerReport> {
    // Standard input is not buffered, because a job's data may follow the job.
    let input = io::stdin().as_fd().try_clone_to_owned();
    let mut input = File::from(input.step("read the job")?);
    let job = read_job(&mut input).step("read the job")?;
    let work = job
        .work
        .ok_or_else(|| Reason::InvalidInput.because("the job names no work"))?;
    let mapping = job.users.unwrap_or_default();

    env::set_current_dir(&job.store).step("open the layer store")?;
    allow_all_descriptors().step("raise the limit on open files")?;
    if let Work::MeasureSandbox(request) = &work {
        return sandbox_size::measure(request, &mapping).step("measure the sandbox's files");
    }
    let mapped_store = match &work {
        Work::Probe(overlay) => overlay::open_mapped_store(overlay, mapping.root)?,
        _ => None,
    };
    users::become_root_of(&mapping).step("enter the layers' user namespace")?;

    let mut report = LayerReport::default();
    match work {
        Work::Copy(request) => report = copy::copy(&request).step("copy the files")?,
        Work::Measure(layer) => report = measure::measure(&layer).step("measure the files")?,
        Work::MeasureSandbox(_) => unreachable!("this job has returned above"),
        Work::Remove(layer) => empty(layer.as_ref()).step("delete the files")?,
        Work::Probe(overlay) => {
            mounted::probe(&overlay, mapped_store).step("use an overlay")?;
            report.can_intercept_calls = renames::is_possible();
        }
        Work::Graft(request) => mounted::graft(&request).step("add the directory")?,
        Work::Unpack(request) => unpack::unpack(&request, mapping.others, input)?,
        Work::Pack(layer) => pack::pack(&layer).step("pack the files")?,
        Work::CopyFiles(request) => report = build::copy_files(&request, &mapping)?,
        Work::HashFiles(source) => report = build::hash_files(&source)?,
        Work::ExtractContext(layer) => build::extract_context(&layer, input)?,
    }
    Ok(report)
}

fn read_job(input: &mut File) -> io::Result<LayerJob> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut encoded = vec![0; u32::from_le_bytes(length) as usize];
    input.read_exact(&mut encoded)?;
    LayerJob::decode(encoded.as_slice()).map_err(io::Error::other)
}

/// A walk keeps one directory open for each layer at each depth.
fn allow_all_descriptors() -> io::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

/// Deletes the subdirectories of a layer. The controller deletes the rest, since the store is not this user's to change.
fn empty(layer: &Path) -> io::Result<()> {
    for entry in layer.read_dir()? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            sandboxd_archive::remove_tree(&entry.path())?;
        }
    }
    Ok(())
}

/// The directory with a layer's files, relative to the store.
pub(crate) fn files_of(layer: &str) -> PathBuf {
    Path::new(layer).join(FILES)
}
