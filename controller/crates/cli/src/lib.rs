//! The command line: a gRPC client of the controller, which it starts on first use. It makes no decisions.

mod agent;
mod approvals;
mod args;
mod artifacts;
mod bar;
mod calls;
mod copy;
mod display;
mod doctor;
mod exec;
mod forward;
mod git_folder;
mod history;
mod image_check;
mod images;
mod mcp;
mod mcp_setting;
mod project;
mod questions;
mod repository;
mod sandboxes;
mod secrets;
mod server;
mod snapshots;
mod terminal;
mod tokens;
mod tools;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use sandboxctl_host::home::Home;
use sandboxctl_server::client::{Remote, Target};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        CancelRequest, CreateRequest, DecideRequest, LogRequest, PauseRequest, ResumeRequest,
        UpdateRequest,
    },
};

use self::{
    args::{Cli, Command, ControllerOptions},
    bar::Bar,
};

/// The definition of the command line.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Runs the command that the process was given.
pub fn main() -> ExitCode {
    let Cli {
        command,
        controller,
    } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let (_, named) = (
                error.print(),
                command()
                    .ignore_errors(true)
                    .try_get_matches()
                    .unwrap_or_default(),
            );
            let passes_codes_on = matches!(named.subcommand_name(), Some("run" | "exec" | "shell"));
            return if error.use_stderr() && passes_codes_on {
                exec::OUR_FAILURE
            } else {
                error.exit_code() as u8
            }
            .into();
        }
    };
    // These pass on their command's exit code, and so keep their own failures apart from it.
    let passes_codes_on = matches!(
        command,
        Command::Run { .. } | Command::Exec(_) | Command::Shell { .. }
    );
    // For these, 1 means that the call or the image failed.
    let is_call = matches!(
        command,
        Command::Call(_) | Command::Result { .. } | Command::Image(args::Image::Check { .. })
    );
    let wants_json = matches!(
        &command,
        Command::Call(args::Call { json: true, .. })
            | Command::Agent(args::Agent { json: true, .. })
            | Command::Result {
                listing: args::Listing { json: true },
                ..
            }
            | Command::Image(args::Image::Check {
                listing: args::Listing { json: true },
                ..
            })
    );
    let code = execute(command, controller).unwrap_or_else(|failure| {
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

fn execute(command: Command, controller: ControllerOptions) -> Result<u8> {
    let mut builder = match command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = builder
        .enable_all()
        .build()
        .map_err(|error| Failure::io("start", error))?;
    let outcome = runtime.block_on(dispatch(command, controller));
    // A thread may still be waiting for a key.
    runtime.shutdown_background();
    outcome
}

/// The variables that name files count only for a remote controller, so that its token never goes to a daemon.
fn target(options: &ControllerOptions) -> Target {
    let variable = |name| {
        std::env::var(format!("SANDBOXCTL_{name}"))
            .ok()
            .filter(|value| !value.is_empty())
    };
    let remote = options
        .url
        .clone()
        .or_else(|| variable("URL"))
        .map(|url| Remote {
            url,
            token_file: options
                .token_file
                .clone()
                .or_else(|| Some(variable("TOKEN_FILE")?.into())),
            ca_file: options
                .ca_file
                .clone()
                .or_else(|| Some(variable("CA_FILE")?.into())),
        });
    Target {
        remote,
        team: options.team.clone().or_else(|| variable("TEAM")),
    }
}

async fn dispatch(command: Command, controller: ControllerOptions) -> Result<u8> {
    let target = target(&controller);
    let is_for_this_machine = matches!(
        command,
        Command::Attach(_) | Command::Doctor(_) | Command::Image(_)
    );
    if target.remote.is_some() && is_for_this_machine {
        return Err(Reason::InvalidInput
            .because("this command works only with this machine's controller")
            .hint("run it there, without --url or SANDBOXCTL_URL"));
    }
    // Otherwise it would act as this machine's operator, where something less was meant.
    if target.remote.is_none()
        && controller.token_file.is_some()
        && !matches!(command, Command::Attach(_))
    {
        return Err(Reason::InvalidInput
            .because("--token-file is for a remote controller")
            .hint("add --url"));
    }
    let connect = async || target.connect().await;
    match command {
        Command::Run {
            options,
            timeout,
            argv,
        } => return exec::run(&connect().await?, options, timeout, argv).await,
        Command::Exec(options) => return exec::exec(connect().await, options).await,
        Command::Shell { id, user } => return exec::shell(&connect().await?, id, user).await,
        Command::Agent(options) => return agent::agent(&connect().await?, options).await,
        Command::Call(call) => return calls::call(&connect().await?, call).await,
        Command::Result { call_id, listing } => {
            return calls::result(&connect().await?, call_id, listing).await;
        }
        Command::Rm { ids, label, force } => {
            return sandboxes::remove(&connect().await?, ids, label, force).await;
        }
        Command::Prune { older_than } => sandboxes::prune(&connect().await?, older_than).await?,
        Command::Renew { ids } => sandboxes::renew(&connect().await?, ids).await?,
        Command::Pause { id } => drop(
            connect()
                .await?
                .sandboxes()
                .pause(PauseRequest { sandbox: id })
                .await?,
        ),
        Command::Resume { id } => drop(
            connect()
                .await?
                .sandboxes()
                .resume(ResumeRequest { sandbox: id })
                .await?,
        ),
        Command::Cancel { call_id } => drop(
            connect()
                .await?
                .tools()
                .cancel(CancelRequest { call_id })
                .await?,
        ),
        Command::Snapshot(command) => snapshots::snapshot(&connect().await?, command).await?,
        Command::Fork(options) => snapshots::fork(&connect().await?, options).await?,
        Command::Token(command) => tokens::token(&connect().await?, command).await?,
        Command::Mcp(options) if options.print_setting => mcp_setting::print()?,
        Command::Mcp(options) => mcp::serve(target.clone(), options).await?,
        Command::Manual { folder } => clap_mangen::generate_to(self::command(), folder)
            .map_err(|error| Failure::io("write the manual", error))?,
        Command::Status(listing) => return server::status(&target, listing).await,
        Command::Doctor(listing) => return Ok(doctor::doctor(&Home::from_env()?, listing).await),
        Command::Create {
            options,
            if_absent,
            idempotency_key,
        } => {
            let once = CreateRequest {
                if_absent,
                idempotency_key,
                ..Default::default()
            };
            display::line(
                &sandboxes::create(&connect().await?, options, once, &Bar::reporter())
                    .await?
                    .id,
            )
        }
        Command::Ls { label, listing } => {
            sandboxes::list(&connect().await?, label, listing).await?
        }
        Command::Inspect { id, listing } => {
            sandboxes::inspect(&connect().await?, id, listing).await?
        }
        Command::Cp {
            source,
            destination,
        } => copy::cp(&connect().await?, &source, &destination).await?,
        Command::Tools(options) => tools::list(&connect().await?, options).await?,
        Command::Approvals {
            call_id: Some(id),
            listing,
            ..
        } => approvals::show(&connect().await?, id, listing).await?,
        Command::Approvals {
            watch: true,
            listing,
            ..
        } => approvals::watch(&connect().await?, listing).await?,
        Command::Approvals { listing, .. } => approvals::list(&connect().await?, listing).await?,
        Command::Approve { call_id, always } => {
            approvals::decide(
                &connect().await?,
                DecideRequest {
                    call_id,
                    approve: true,
                    always,
                    ..Default::default()
                },
            )
            .await?
        }
        Command::Deny { call_id, reason } => {
            approvals::decide(
                &connect().await?,
                DecideRequest {
                    call_id,
                    reason,
                    ..Default::default()
                },
            )
            .await?
        }
        Command::Answer { call_id, answers } => {
            questions::answer(&connect().await?, call_id, &answers).await?
        }
        Command::Artifacts(command) => artifacts::artifacts(&connect().await?, command).await?,
        Command::Diff { repository, base } => {
            repository::diff(&connect().await?, repository, base).await?
        }
        Command::Pull(which) => repository::pull(&connect().await?, which).await?,
        Command::Forward {
            id,
            port,
            local_port,
            any_user,
        } => forward::forward(&target, id, port, local_port, any_user).await?,
        Command::Attach(options) => {
            images::attach(&connect().await?, options, controller.token_file).await?
        }
        Command::Image(args::Image::Build {
            name,
            base,
            tag,
            build_arg,
        }) => images::build(&name, base, tag, build_arg).await?,
        Command::Image(args::Image::Add { image, tag }) => images::add(&image, tag).await?,
        Command::Image(args::Image::Check {
            image,
            profile,
            listing,
        }) => {
            return image_check::check(&connect().await?, image, profile, listing).await;
        }
        Command::Daemon(args::Daemon::Export { path }) => images::export(path)?,
        Command::Update {
            id,
            mode,
            allow_host: allow_hosts,
            reload,
            lifetimes,
        } => {
            sandboxes::update(
                &connect().await?,
                UpdateRequest {
                    sandbox: id,
                    mode,
                    allow_hosts,
                    reload,
                    lifetimes: Some(lifetimes.into()),
                },
            )
            .await?
        }
        Command::Policy(args::Policy::Check(check)) => {
            calls::check(&connect().await?, check).await?
        }
        Command::Secret(command) => secrets::secret(&connect().await?, command).await?,
        Command::Log {
            id: sandbox,
            follow,
            end_user: for_end_user,
            listing,
        } => {
            history::log(
                &connect().await?,
                LogRequest {
                    sandbox,
                    follow,
                    for_end_user,
                },
                listing,
            )
            .await?
        }
        Command::Todos { id, listing } => history::todos(&connect().await?, id, listing).await?,
        Command::Serve(options) => server::serve(&Home::from_env()?, options).await?,
        Command::Stop { now } => server::stop(&target, now).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut self::command(), "sandboxctl", &mut script);
            display::write(&script);
        }
    }
    Ok(0)
}
