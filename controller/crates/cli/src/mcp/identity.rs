//! Decides which sandbox `mcp` serves.
//!
//! Without an ID, the same directory and options find the same sandbox again in a later session. A sandbox must never
//! be reused with rights that the options no longer give, so a digest of the options is in its name or in a label.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use sandboxd_proto::{Failure, Reason, Result, controller::Sandbox};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{args::SandboxOptions, display, sandboxes};

/// The label that holds the name of the directory that the server was started in.
const DIRECTORY_LABEL: &str = "mcp";
/// The label that holds the digest of the options.
const OPTIONS_LABEL: &str = "mcp-options";

#[derive(Clone)]
pub(super) struct SandboxIdentity {
    /// The ID from the command line. If set, that sandbox is served and none is created.
    pub explicit_id: Option<String>,
    /// The options to create the sandbox with, including the generated name and labels.
    pub options: SandboxOptions,
    /// Whether to use an existing sandbox that has the name in `options`.
    pub reuse: bool,
    /// The expected value of [`OPTIONS_LABEL`]. Set only if both `--name` and other options are given.
    options_digest: Option<String>,
}

impl SandboxIdentity {
    pub(super) fn resolve(
        explicit_id: Option<String>,
        mut options: SandboxOptions,
        force_new: bool,
    ) -> Result<Self> {
        let identifying = identifying_options(&options);
        if explicit_id.is_some() && (!identifying.is_empty() || options.name.is_some()) {
            return Err(sandboxes::options_conflict_with_id());
        }
        let directory = std::env::current_dir()
            .map_err(|error| Failure::io("find the working directory", error))?;
        let directory_name = directory.file_name().unwrap_or_default().to_string_lossy();
        let directory_label = (DIRECTORY_LABEL.into(), format!("{directory_name:.60}"));
        options.label.insert(0, directory_label);

        let serialized = json!(identifying).to_string();
        let mut options_digest = None;
        if options.name.is_none() {
            // A generated name already includes the digest of the options.
            if !force_new {
                options.name = Some(generate_name(&directory, &serialized));
            }
        } else if !identifying.is_empty() {
            let digest = hex::encode(&Sha256::digest(&serialized)[..8]);
            options.label.push((OPTIONS_LABEL.into(), digest.clone()));
            options_digest = Some(digest);
        }
        Ok(Self {
            explicit_id,
            options,
            reuse: !force_new,
            options_digest,
        })
    }

    /// The name under which an earlier session may have created a sandbox that this one should reuse.
    pub(super) fn reusable_name(&self) -> Option<&String> {
        if self.reuse {
            self.options.name.as_ref()
        } else {
            None
        }
    }

    /// Whether the sandbox is for this session alone, and the options leave its idle timeout open.
    pub(super) fn stops_after_session(&self) -> bool {
        !self.reuse && self.options.lifetimes.idle.is_none()
    }

    /// Fails if `sandbox` was created with other options than this session's.
    pub(super) fn verify(&self, sandbox: &Sandbox) -> Result<()> {
        if sandbox.labels.get(OPTIONS_LABEL) == self.options_digest.as_ref() {
            return Ok(());
        }
        let name = &sandbox.name;
        Err(Reason::AlreadyExists
            .because(format!(
                "the sandbox {name} exists, but was not created with the options of this `sandboxctl mcp` command"
            ))
            .hint(format!(
                "choose another --name, or serve the sandbox unchanged with `sandboxctl mcp {name}`"
            )))
    }
}

fn generate_name(directory: &Path, serialized_options: &str) -> String {
    let digest = Sha256::new()
        .chain_update(directory.as_os_str().as_encoded_bytes())
        .chain_update(serialized_options)
        .finalize();
    format!("mcp-{}", hex::encode(&digest[..5]))
}

/// Returns the options that are set and that make one sandbox differ from another, in a canonical form.
///
/// The keys and their order are hashed into the names and labels of existing sandboxes, so they must not change.
fn identifying_options(options: &SandboxOptions) -> Vec<(&'static str, Value)> {
    // No `..` here: a new option must not compile until it is either listed below or ignored on purpose.
    let SandboxOptions {
        profile,
        backend,
        image,
        read_only_root,
        mode,
        copy,
        repo,
        mount,
        share,
        from,
        workdir,
        user,
        env,
        allow_host,
        allow_private,
        group,
        hostname,
        lsp,
        toolchain,
        memory,
        cpus,
        pids,
        disk,
        memory_scope,
        // These change neither what the sandbox contains nor what it may do.
        name: _,
        pull: _,
        label: _,
        lifetimes: _,
    } = options;
    let profile = profile.as_ref().filter(|name| *name != "default");
    let mut fields = vec![
        ("profile", json!(profile)),
        ("backend", json!(backend)),
        ("image", json!(image)),
        ("mode", json!(mode)),
        ("read_only_root", json!(read_only_root)),
        ("copy", json!(copy.as_deref().map(canonical_path))),
        ("repo", json!(repo)),
        ("mount", json!(mount.as_deref().map(canonical_path))),
        ("from", json!(from)),
        ("workdir", json!(workdir)),
        ("user", json!(user)),
        ("env", json!(BTreeMap::from_iter(env.iter().cloned()))),
        ("allow_host", json!(BTreeSet::from_iter(allow_host))),
        ("lsp", json!(BTreeSet::from_iter(lsp))),
        ("cpus", json!(cpus)),
        ("memory", json!(memory.map(|size| size.0))),
        ("pids", json!(pids)),
        ("disk", json!(disk.map(|size| size.0))),
        ("memory_scope", json!(memory_scope)),
        ("share", json!(BTreeSet::from_iter(share))),
        ("allow_private", json!(BTreeSet::from_iter(allow_private))),
        ("group", json!(group)),
        ("hostname", json!(hostname)),
        ("toolchain", json!(BTreeSet::from_iter(toolchain))),
    ];
    fields.retain(|(_, value)| !display::is_empty(value) && *value != Value::Bool(false));
    fields
}

fn canonical_path(path: &Path) -> String {
    let canonical = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    canonical.display().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hashed_form_of_the_options_is_stable() {
        let options = SandboxOptions {
            profile: Some("default".into()),
            name: Some("work".into()),
            mode: Some("read_only".into()),
            allow_host: vec!["b.test".into(), "a.test".into()],
            pids: Some(64),
            ..Default::default()
        };
        assert_eq!(
            json!(identifying_options(&options)).to_string(),
            r#"[["mode","read_only"],["allow_host",["a.test","b.test"]],["pids",64]]"#
        );
    }
}
