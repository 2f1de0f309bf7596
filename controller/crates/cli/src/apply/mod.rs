//! The `apply` command: merges a sandbox's changes into a directory of the host.
//!
//! 1. [`receive`] downloads each changed file, as it arrived in the sandbox and as it is there now.
//! 2. The [`record`] of earlier runs says which version of each file the directory has already had.
//! 3. [`merge`] compares that version with the directory's and the sandbox's, and plans a step for each file.
//! 4. [`transaction`] takes all the steps, or none.
//!
//! Everything from the sandbox is untrusted, including its account of how a file arrived.

mod merge;
mod receive;
mod record;
mod transaction;

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use sandboxctl_host::{
    directory::{self, Root},
    home::Home,
};
use sandboxctl_server::client::{
    Client,
    text::{format_quoted, sanitize_line},
};
use sandboxctl_tools::tool::count;
use sandboxd_proto::{Failure, Reason, Result, controller::Sandbox};
use tokio::signal::unix::{SignalKind, signal};

use self::{
    merge::{Conflict, Plan, Step},
    record::{Changes, Record},
};
use crate::{
    args::Apply,
    copy::HostFiles,
    display::{self, PathList},
    project::Project,
    sandboxes,
    terminal::Prompter,
};

/// How many files one message names. The rest are counted.
const MAX_NAMED: usize = 30;

pub(crate) async fn run(client: &Client, args: Apply) -> Result<()> {
    let sandbox = sandboxes::get(client, args.id.clone()).await?;
    let home = Home::from_env()?.prepare()?;
    // The checks of `--copy` also keep changes out of the home directory, the controller's state and credential stores.
    let project = Project::open(&target_directory(client, &sandbox, &args)?, &[], &home)?;
    let root = Root::open(&project.root).map_err(host_error)?;
    let relative = |paths: &[PathBuf]| {
        Vec::from_iter(
            paths
                .iter()
                .map(|path| directory::relative_to(path, &root.path)),
        )
    };
    let excluded = relative(&args.exclude);
    let trusted = relative(&args.trust);

    let mut record = Record::open(&home, &sandbox.id, &root.path).map_err(host_error)?;
    if args.again {
        record.forget();
    }
    let changes = receive::changes(client, &sandbox, &root, &record).await?;
    let mut pending = record.pending(changes);
    pending.retain(|path, _| !is_inside(path, &excluded) && !project.is_controller_file(path));
    let Plan {
        mut steps,
        conflicts,
    } = merge::plan(&root, &record, &pending, args.markers).map_err(host_error)?;
    if !conflicts.is_empty() {
        return Err(conflict_error(&root, &conflicts));
    }
    if args.dry_run {
        print_steps(&steps);
        return Ok(());
    }
    confirm_protected(&root, &record, &trusted, &mut steps, &mut pending)?;

    // With a handler in place, these signals no longer end the process halfway.
    let _handlers = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ]
    .map(signal);
    transaction::run(&root, &record, &steps)
        .map_err(|error| Failure::io(format_args!("change {}", root.path.display()), error))?;
    print_steps(&steps);
    record.save(pending).map_err(host_error)?;
    if steps.is_empty() && !args.again && record.applied_paths().next().is_some() {
        display::notice(
            "The sandbox has no new changes. To repeat earlier ones that you have discarded, add --again.",
        );
        return Ok(());
    }
    report(&root, &steps)
}

fn target_directory(client: &Client, sandbox: &Sandbox, args: &Apply) -> Result<PathBuf> {
    if let Some(mount) = &sandbox.mount {
        return Err(Reason::InvalidInput
            .because(format!(
                "the sandbox {} mounts {mount}, so its changes are there already",
                sandbox.name
            ))
            .hint("there is nothing to apply"));
    }
    let recorded = sandbox
        .copied_from
        .as_ref()
        .filter(|_| client.is_local)
        .map(PathBuf::from);
    let Some(directory) = args.to.clone().or(recorded) else {
        return Err(Reason::InvalidInput
            .because(format!(
                "there is no record of a directory on this machine that {} was copied from",
                sandbox.name
            ))
            .hint("name the directory with --to"));
    };
    if !directory.is_dir() {
        return Err(Reason::NotFound
            .because(format!("there is no directory {}", directory.display()))
            .hint("name the project's directory with --to"));
    }
    Ok(directory)
}

/// Asks about each file that the host may run. One that the user declines is left out, and is offered again next time.
fn confirm_protected(
    root: &Root,
    record: &Record,
    trusted: &[PathBuf],
    steps: &mut Vec<Step>,
    pending: &mut Changes,
) -> Result<()> {
    let host_files = HostFiles::of_directory(&root.path).map_err(host_error)?;
    let protected = steps
        .iter()
        .filter(|step| host_files.is_protected(&step.path) && !is_inside(&step.path, trusted));
    let protected = Vec::from_iter(protected);
    let Some(first) = protected.first() else {
        return Ok(());
    };
    let Some(prompter) = Prompter::open().filter(|_| io::stdin().is_terminal()) else {
        let mut paths = PathList::<MAX_NAMED>::default();
        paths.extend(protected.iter().map(|step| show(&step.path)).collect());
        return Err(Reason::PermissionDenied
            .because(format!("nothing was changed, because your shell, editor or git may run or trust these files: {paths}"))
            .hint(format!(
                "run this on a terminal to review each, or add --trust PATH or --exclude PATH for each, starting with {}",
                show(&first.path)
            )));
    };
    for step in protected {
        let difference = merge::describe(root, record, step).map_err(host_error)?;
        let shown = format_quoted(&difference, display::colours(io::stderr()));
        let question = format!(
            "Your shell, editor or git may run or trust {}. Make this change?",
            show(&step.path)
        );
        if !prompter.confirm(&shown, &question)? {
            pending.remove(&step.path);
        }
    }
    steps.retain(|step| pending.contains_key(&step.path));
    Ok(())
}

fn print_steps(steps: &[Step]) {
    for step in steps {
        display::line(&format!("{:<9} {}", step.verb(), show(&step.path)));
    }
}

fn report(root: &Root, steps: &[Step]) -> Result<()> {
    let directory = root.path.display();
    let marked = steps.iter().filter(|step| step.has_markers).count() as u64;
    if marked > 0 {
        return Err(Reason::StaleFile
            .because(format!(
                "the changes are in {directory}, with conflict markers in {}",
                count(marked, "file", "files")
            ))
            .hint("edit the files that are listed as conflict"));
    }
    display::notice(&match steps.len() as u64 {
        0 => format!("Nothing to change in {directory}."),
        files => format!("Changed {} in {directory}.", count(files, "file", "files")),
    });
    Ok(())
}

fn conflict_error(root: &Root, conflicts: &[Conflict]) -> Failure {
    let mut message = format!(
        "nothing was changed in {}, because these files conflict:",
        root.path.display()
    );
    for Conflict { path, cause } in conflicts.iter().take(MAX_NAMED) {
        message += &format!("\n  {}: {cause}", show(path));
    }
    if conflicts.len() > MAX_NAMED {
        message += &format!("\n  and {} more", conflicts.len() - MAX_NAMED);
    }
    Reason::StaleFile
        .because(message)
        .hint("add --markers to resolve text conflicts in your editor, or --exclude PATH to keep your version of a file")
}

fn is_inside(path: &Path, directories: &[PathBuf]) -> bool {
    directories
        .iter()
        .any(|directory| path.starts_with(directory))
}

fn show(path: &Path) -> String {
    sanitize_line(&path.to_string_lossy()).into_owned()
}

fn host_error(error: io::Error) -> Failure {
    Failure::io("apply the changes", error)
}
