//! The daemon that runs inside every sandbox, and the helpers that share its binary.
//!
//! The daemon returns data. It knows nothing of tools, policy or secrets, and needs nothing from the image around it.
//!
//! At startup, [`setup`] turns the [`Options`] into the `DaemonContext` that all services share. [`serve`] then dials
//! the controller, or accepts clients through [`listen`], and routes each gRPC call to its service: [`process`],
//! [`files`], [`search`], [`notebook`], [`repo`], [`lsp`], [`network`] or [`guard`]. One thread serves all calls, so
//! blocking work goes to the thread pool in [`blocking`].

mod blocking;
mod cell;
mod desktop;
mod files;
mod guard;
mod hold;
mod intercept;
mod jail;
mod layers;
mod listen;
mod lsp;
mod memory;
mod network;
mod notebook;
mod options;
mod pod;
mod process;
mod relay;
mod renames;
mod repo;
mod search;
mod seccomp;
mod serve;
mod setup;
mod shutdown;
mod usage;
mod users;
mod volume;

use std::{env, process::ExitCode};

use jail::Step;
use options::Options;

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args_os()
        .skip(1)
        .map(|argument| argument.to_string_lossy().into_owned())
        .collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let outcome = match arguments.as_slice() {
        ["supervise"] => process::supervise(),
        ["lfs-filter"] => repo::filter(),
        ["cell"] => cell::run(),
        ["desktop"] => return desktop::main(),
        ["jail"] => jail::start(),
        ["hold"] => hold::run().step("hold a systemd scope"),
        ["layer"] => layers::run(),
        ["user-namespace"] => jail::users::hold_namespace().step("create a user namespace"),
        ["protect"] => jail::protect(None),
        ["protect", plan_file] => jail::protect(Some(plan_file)),
        ["redirect"] => network::redirect::run_helper().step("redirect the sandbox's connections"),
        ["pod", rest @ ..] => pod::run(rest),
        ["relay", socket] => relay::run(socket.as_ref()),
        ["pack-volume", directory, top] => volume::pack(directory.as_ref(), top.as_ref()),
        ["health", address] => address.parse().and_then(listen::check_health),
        ["--version"] => {
            println!("sandboxd {}", env!("CARGO_PKG_VERSION"));
            Ok(())
        }
        [] | ["--help" | "-h"] => {
            print!("{}", options::USAGE);
            Ok(())
        }
        flags => Options::parse(flags).and_then(serve::run),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("{failure}");
            ExitCode::FAILURE
        }
    }
}

/// Locks a mutex, even if it is poisoned: a panic must fail only the request that caused it.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
