//! The command line: a gRPC client of the controller, which it starts on first use. It makes no decisions.

mod approvals;
mod args;
mod bar;
mod calls;
mod client;
mod copy;
mod display;
mod doctor;
mod exec;
mod forward;
mod git_folder;
mod git_index;
mod history;
mod image_check;
mod images;
mod project;
mod repository;
mod sandboxes;
mod secrets;
mod server;
mod terminal;
mod tools;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{DecideRequest, UpdateRequest},
};

use self::{
    args::{Cli, Command},
    client::Client,
};
use crate::home::Home;

/// The definition of the command line.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Runs the command that the process was given.
pub fn main() -> ExitCode {
    // These pass on their command's exit code, and so keep their own failures apart from it.
    let passes_codes_on =
        std::env::args_os().nth(1).is_some_and(|name| name == "run" || name == "exec" || name == "shell");
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() && passes_codes_on { exec::OUR_FAILURE } else { error.exit_code() as u8 }
                .into();
        }
    };
    // For these, 1 means that the call or the image failed.
    let is_call =
        matches!(command, Command::Call(_) | Command::Result { .. } | Command::Image(args::Image::Check { .. }));
    let wants_json = matches!(
        &command,
        Command::Call(args::Call { json: true, .. })
            | Command::Result { listing: args::Listing { json: true }, .. }
            | Command::Image(args::Image::Check { listing: args::Listing { json: true }, .. })
    );
    let code = execute(command).unwrap_or_else(|failure| {
        if wants_json {
            display::json(&serde_json::json!({"status": "error", "text": failure.to_string(), "error": display::failure_json(&failure)}));
        }
        display::complain(&failure);
        match failure.reason {
            _ if passes_codes_on => exec::OUR_FAILURE,
            Reason::OutcomeUnknown => 1,
            Reason::Setup | Reason::InvalidInput => 2,
            _ => 1 + u8::from(is_call),
        }
    });
    code.into()
}

fn execute(command: Command) -> Result<u8> {
    let mut builder = match command {
        Command::Serve { .. } => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build().map_err(|error| Failure::io("start", error))?;
    let outcome = runtime.block_on(dispatch(command));
    // A thread may still be waiting for a key.
    runtime.shutdown_background();
    outcome
}

async fn dispatch(command: Command) -> Result<u8> {
    let connect = async || Client::connect(&Home::from_env()?).await;
    match command {
        Command::Run { options, timeout, argv } => return exec::run(&connect().await?, options, timeout, argv).await,
        Command::Exec(options) => return exec::exec(connect().await, options).await,
        Command::Shell { id, user } => return exec::shell(&connect().await?, id, user).await,
        Command::Call(call) => return calls::call(&connect().await?, call).await,
        Command::Result { call_id, listing } => return calls::result(&connect().await?, call_id, listing).await,
        Command::Rm { ids } => return Ok(sandboxes::remove(&connect().await?, ids).await),
        Command::Status(listing) => return server::status(&Home::from_env()?, listing).await,
        Command::Doctor(listing) => return Ok(doctor::doctor(&Home::from_env()?, listing).await),
        Command::Create { options } => display::line(&sandboxes::create(&connect().await?, options, false).await?.id),
        Command::Ls(listing) => sandboxes::list(&connect().await?, listing).await?,
        Command::Inspect { id, listing } => sandboxes::inspect(&connect().await?, id, listing).await?,
        Command::Cp { source, destination } => copy::cp(&connect().await?, &source, &destination).await?,
        Command::Tools(options) => tools::list(&connect().await?, options).await?,
        Command::Approvals { call_id: Some(id), listing, .. } => {
            approvals::show(&connect().await?, id, listing).await?
        }
        Command::Approvals { watch: true, listing, .. } => approvals::watch(&connect().await?, listing).await?,
        Command::Approvals { listing, .. } => approvals::list(&connect().await?, listing).await?,
        Command::Approve { call_id, always } => {
            approvals::decide(&connect().await?, DecideRequest { call_id, approve: true, reason: None, always }).await?
        }
        Command::Deny { call_id, reason } => {
            approvals::decide(&connect().await?, DecideRequest { call_id, reason, ..Default::default() }).await?
        }
        Command::Diff(which) => repository::diff(&connect().await?, which).await?,
        Command::Pull(which) => repository::pull(&connect().await?, which).await?,
        Command::Forward { id, port, local_port } => forward::forward(&connect().await?, id, port, local_port).await?,
        Command::Attach(options) => images::attach(&connect().await?, options).await?,
        Command::Image(args::Image::Build { name, base, tag, build_arg }) => {
            images::build(&name, base, tag, build_arg).await?
        }
        Command::Image(args::Image::Add { image, tag }) => images::add(&image, tag).await?,
        Command::Image(args::Image::Check { image, profile, listing }) => {
            return image_check::check(&connect().await?, image, profile, listing).await;
        }
        Command::Daemon(args::Daemon::Export { path }) => images::export(path)?,
        Command::Extract => crate::web::extract::serve()?,
        Command::Update { id, mode, allow_host: allow_hosts } => {
            sandboxes::update(&connect().await?, UpdateRequest { sandbox: id, mode, allow_hosts }).await?
        }
        Command::Policy(args::Policy::Check(check)) => calls::check(&connect().await?, check).await?,
        Command::Secret(command) => secrets::secret(&connect().await?, command).await?,
        Command::Log { id, follow, listing } => history::log(&connect().await?, id, follow, listing).await?,
        Command::Todos { id, listing } => history::todos(&connect().await?, id, listing).await?,
        Command::Serve { auto } => server::serve(&Home::from_env()?, auto).await?,
        Command::Stop => server::stop(&Home::from_env()?).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut self::command(), "sandboxctl", &mut script);
            display::write(&script);
        }
    }
    Ok(0)
}
