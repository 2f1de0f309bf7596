//! The `sandboxctl` command: a gRPC client of the controller, which it starts on first use. All policy decisions are
//! the controller's.
//!
//! [`main`] parses the arguments into a `Command` (module `args`). `dispatch` turns the global options into a
//! [`Target`], connects to it, and calls the module for that command, which prints through `display`. A command
//! returns its exit code or a [`Failure`], which `main` reports. Only `serve` runs a controller in this process.

// For the `json!` that describes a sandbox, which recurses for each field.
#![recursion_limit = "256"]

mod agent;
mod apply;
mod approvals;
mod args;
mod artifacts;
mod bar;
mod build;
mod calls;
mod copy;
mod diff;
mod display;
mod doctor;
mod exec;
mod forward;
mod git_dir;
mod history;
mod image_check;
mod image_store;
mod images;
mod inherited_ignores;
mod input;
mod interrupted;
mod logging;
mod mcp;
mod pack;
mod project;
mod pull;
mod questions;
mod remove;
mod repository;
mod sandboxes;
mod secrets;
mod server;
mod snapshots;
mod terminal;
mod tokens;
mod tools;

use std::{path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser};
use sandboxctl_core::catalog::CatalogBuilder;
use sandboxctl_host::home::Home;
use sandboxctl_sandbox::Backends;
use sandboxctl_server::client::{Remote, Target};
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::json;

use self::{
    args::{Cli, Command, ControllerOptions, Daemon, Image, Policy},
    interrupted::Change,
};

/// Returns the definition of the command line.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Parses the process's arguments and runs the command.
pub fn main(catalog: CatalogBuilder, backends: Backends) -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return report_parse_error(&error).into(),
    };
    let reporter = FailureReporter::for_command(&cli.command);
    match execute(cli.command, cli.controller, catalog, &backends) {
        Ok(code) => code.into(),
        Err(failure) => reporter.report(failure).into(),
    }
}

/// Prints a usage error, the help or the version, and returns the exit code.
fn report_parse_error(error: &clap::Error) -> u8 {
    let _ = error.print();
    let matches = command()
        .ignore_errors(true)
        .try_get_matches()
        .unwrap_or_default();
    let forwards_exit_code = matches!(matches.subcommand_name(), Some("run" | "exec" | "shell"));
    if error.use_stderr() && forwards_exit_code {
        exec::EXIT_CLI_FAILURE
    } else {
        error.exit_code() as u8
    }
}

/// How a command reports a failure.
struct FailureReporter {
    /// The command exits with the code of a program in the sandbox, so its own failures need a distinct code.
    forwards_exit_code: bool,
    /// Exit code 1 means that the tool call or the image check failed, so other failures exit with 2.
    reserves_exit_code_1: bool,
    /// The failure is also printed as JSON on standard output.
    json: bool,
    change: Option<Change>,
}

impl FailureReporter {
    fn for_command(command: &Command) -> Self {
        Self {
            forwards_exit_code: matches!(
                command,
                Command::Run(_) | Command::Exec(_) | Command::Shell { .. }
            ),
            reserves_exit_code_1: matches!(
                command,
                Command::Call(_) | Command::Result { .. } | Command::Image(Image::Check(_))
            ),
            change: Change::of_command(command),
            json: match command {
                Command::Call(args) => args.json,
                Command::Agent(args) => args.json,
                Command::Result { listing, .. } => listing.json,
                Command::Image(Image::Check(args)) => args.listing.json,
                _ => false,
            },
        }
    }

    /// Prints the failure and returns the exit code.
    fn report(&self, mut failure: Failure) -> u8 {
        if let Some(change) = self.change {
            failure = change.explain(failure);
        }
        if self.json {
            display::json(&json!({
                "status": "error",
                "text": failure.to_string(),
                "error": display::failure_json(&failure),
            }));
        }
        display::error(&failure);
        if self.forwards_exit_code {
            return exec::EXIT_CLI_FAILURE;
        }
        match failure.reason {
            Reason::OutcomeUnknown => 1,
            Reason::Setup | Reason::InvalidInput => 2,
            _ if self.reserves_exit_code_1 => 2,
            _ => 1,
        }
    }
}

/// Runs the command on a new async runtime.
fn execute(
    command: Command,
    controller: ControllerOptions,
    catalog: CatalogBuilder,
    backends: &Backends,
) -> Result<u8> {
    let mut builder = match command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = builder
        .enable_all()
        .build()
        .map_err(|error| Failure::io("start the async runtime", error))?;
    let outcome = runtime.block_on(dispatch(command, controller, catalog, backends));
    // Do not wait for blocking threads: one may still be reading from the terminal.
    runtime.shutdown_background();
    outcome
}

/// Returns the value of an environment variable, unless it is unset or empty.
fn non_empty_env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Combines the global options with their environment variables.
///
/// The variables that name files are read only for a remote controller, so `attach` never sends a controller's token
/// to a daemon.
fn resolve_target(options: &ControllerOptions) -> Target {
    let text = |option: &Option<String>, name| option.clone().or_else(|| non_empty_env(name));
    let path = |option: &Option<PathBuf>, name| {
        option
            .clone()
            .or_else(|| non_empty_env(name).map(PathBuf::from))
    };
    let remote = text(&options.url, "SANDBOXCTL_URL").map(|url| Remote {
        url,
        token_file: path(&options.token_file, "SANDBOXCTL_TOKEN_FILE"),
        ca_file: path(&options.ca_file, "SANDBOXCTL_CA_FILE"),
    });
    Target {
        remote,
        team: text(&options.team, "SANDBOXCTL_TEAM"),
    }
}

fn validate_target(command: &Command, options: &ControllerOptions, target: &Target) -> Result<()> {
    let is_remote = target.remote.is_some();
    let is_local_only = matches!(
        command,
        Command::Attach(_)
            | Command::Doctor(_)
            | Command::Image(Image::Add { .. } | Image::Check(_))
    );
    if is_remote && is_local_only {
        return Err(Reason::InvalidInput
            .because("this command does not work with a remote controller")
            .hint("run it on the controller's machine, without --url or SANDBOXCTL_URL"));
    }
    // Ignoring the token would run the command as the local operator, with more rights than were intended.
    if !is_remote && options.token_file.is_some() && !matches!(command, Command::Attach(_)) {
        return Err(Reason::InvalidInput
            .because("--token-file requires a remote controller")
            .hint("add --url"));
    }
    Ok(())
}

/// Runs the command and returns its exit code. The arms that do not `return` exit with 0.
async fn dispatch(
    command: Command,
    controller: ControllerOptions,
    catalog: CatalogBuilder,
    backends: &Backends,
) -> Result<u8> {
    let target = resolve_target(&controller);
    validate_target(&command, &controller, &target)?;
    let connect = async || target.connect().await;
    match command {
        // Sandboxes and snapshots.
        Command::Create(args) => {
            sandboxes::create_and_print(&connect().await?, backends, args).await?
        }
        Command::Ls(args) => sandboxes::list(&connect().await?, args).await?,
        Command::Inspect { id, listing } => {
            sandboxes::inspect(&connect().await?, id, listing).await?
        }
        Command::Update(args) => sandboxes::update(&connect().await?, args).await?,
        Command::Rm(args) => return remove::run(&connect().await?, args).await,
        Command::Prune { older_than } => sandboxes::prune(&connect().await?, older_than).await?,
        Command::Renew { ids, snapshot } => {
            sandboxes::renew(&connect().await?, ids, snapshot).await?
        }
        Command::Pause { id } => sandboxes::pause(&connect().await?, id).await?,
        Command::Resume { id } => sandboxes::resume(&connect().await?, id).await?,
        Command::Snapshot(command) => return snapshots::run(&connect().await?, command).await,
        Command::Fork(args) => snapshots::fork(&connect().await?, args).await?,
        Command::Rollback {
            id,
            snapshot,
            before,
        } => snapshots::rollback(&connect().await?, id, snapshot, before).await?,
        Command::Attach(options) => {
            images::attach(&connect().await?, options, controller.token_file).await?
        }

        // Programs in a sandbox.
        Command::Run(args) => return exec::run(&connect().await?, backends, args).await,
        Command::Exec(args) => return Ok(exec::exec(connect().await, args).await),
        Command::Shell { id, user } => return Ok(exec::shell(&connect().await?, id, user).await),
        Command::Forward(args) => forward::run(&target, args).await?,

        // Files.
        Command::Cp {
            source,
            destination,
        } => copy::run(&connect().await?, &source, &destination).await?,
        Command::Pack(args) => pack::run(args).await?,
        Command::Diff {
            repository,
            base,
            stat,
        } => diff::run(&connect().await?, repository, base, stat).await?,
        Command::Apply(args) => apply::run(&connect().await?, args).await?,
        Command::Pull(args) => pull::run(&connect().await?, args).await?,
        Command::Artifacts(command) => artifacts::run(&connect().await?, command).await?,

        // Tool calls.
        Command::Agent(args) => return agent::run(&connect().await?, backends, args).await,
        Command::Mcp(args) if args.print_setting => mcp::print_client_config()?,
        Command::Mcp(args) => mcp::serve(target.clone(), backends.clone(), args).await?,
        Command::Tools(args) => tools::list(&connect().await?, args).await?,
        Command::Call(args) => return calls::call(&connect().await?, args).await,
        Command::Result { call_id, listing } => {
            return calls::await_result(&connect().await?, call_id, listing).await;
        }
        Command::Cancel { call_id } => calls::cancel(&connect().await?, call_id).await?,
        Command::Policy(Policy::Check(args)) => {
            calls::check_policy(&connect().await?, args).await?
        }
        Command::Approvals(args) => approvals::run(&connect().await?, args).await?,
        Command::Approve {
            call_id,
            always,
            prefix,
        } => approvals::approve(&connect().await?, call_id, always, prefix).await?,
        Command::Deny { call_id, reason } => {
            approvals::deny(&connect().await?, call_id, reason).await?
        }
        Command::Answer { call_id, answers } => {
            questions::answer(&connect().await?, call_id, &answers).await?
        }
        Command::Log(args) => history::log(&connect().await?, args).await?,
        Command::Todos { id, listing } => history::todos(&connect().await?, id, listing).await?,

        // Images.
        Command::Image(Image::Store(command)) => {
            image_store::run(&connect().await?, backends, command).await?
        }
        Command::Image(Image::Build(args)) => build::run(&target, backends, args).await?,
        Command::Image(Image::Add { image, tag }) => images::add(backends, &image, tag).await?,
        Command::Image(Image::Check(args)) => {
            return image_check::check(&connect().await?, backends, args).await;
        }
        Command::Daemon(Daemon::Export { path }) => images::export(backends, path)?,

        // The controller and this machine.
        Command::Serve(options) => {
            server::serve(&Home::from_env()?, options, catalog, backends).await?
        }
        Command::Status(listing) => return server::status(&target, listing).await,
        Command::Stop { now } => server::stop(&target, now).await?,
        Command::Token(command) => tokens::run(&connect().await?, command).await?,
        Command::Secret(command) => secrets::run(&connect().await?, command).await?,
        Command::Doctor(listing) => {
            return Ok(doctor::doctor(&Home::from_env()?, backends, listing).await);
        }
        Command::Manual { directory } => clap_mangen::generate_to(self::command(), directory)
            .map_err(|error| Failure::io("write the man pages", error))?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut self::command(), "sandboxctl", &mut script);
            display::write(&script);
        }
    }
    Ok(0)
}
