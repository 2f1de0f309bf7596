//! Drives one command from its start until its whole process tree has exited.

use std::{
    future::pending,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    sync::{Arc, Mutex},
    time::Duration,
};

use nix::unistd::Pid;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{
        self, Exit, ReadOutputResponse, StartRequest, StartResponse, TerminalSize,
        start_response::Event,
    },
};
use tokio::{
    sync::{Notify, mpsc, watch},
    time,
};
use tonic::Status;

use super::{
    command::{Command, cannot_start},
    freeze::CLOCK,
    long_lines::LineSplitter,
    pool::{self, Supervisor},
    protocol::Report,
    spool::Spool,
    streams::{Input, Outputs, Streams},
    tree,
};
use crate::{lock, memory, setup::DaemonContext};

/// Output is treated as complete once it has paused for this long.
const QUIET_PERIOD: Duration = Duration::from_millis(200);
const MAX_LINGER_BYTES: usize = 512 * 1024;
const MAX_DESCRIPTION: usize = 200;

pub(super) type EventSender = mpsc::Sender<Result<StartResponse, Status>>;

/// The handle through which calls observe and control a command.
pub(crate) struct Process {
    pub id: String,
    description: String,
    leader: i32,
    input: Mutex<Option<Input>>,
    /// Locked during a write, so that two writes do not interleave.
    writing: tokio::sync::Mutex<LineSplitter>,
    kill: Notify,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    spool: Spool,
    /// Where the last read ended.
    cursor: u64,
    /// The command is in the background or left children behind, so its output goes to the spool.
    spooled: bool,
    exit: Option<Exit>,
    /// The command and all of its descendants have exited.
    finished: bool,
    /// A caller has been given the exit.
    exit_reported: bool,
}

/// Why a command is ended before it has exited.
#[derive(PartialEq)]
enum StopCause {
    Timeout,
    CallerGone,
    Kill,
}

/// Owns a command's supervisor and output, and updates its [`Process`].
pub(super) struct Driver {
    pub process: Arc<Process>,
    supervisor: Supervisor,
    outputs: Outputs,
    /// When the command times out, on [`CLOCK`].
    deadline: Option<Duration>,
    spares_daemons: bool,
    oom_kills_at_start: u64,
    /// The sandbox's task count just before the command was killed.
    tasks: Option<u32>,
}

impl Driver {
    pub(super) async fn start(request: &StartRequest, context: &DaemonContext) -> Result<Self> {
        super::freeze::ensure_not_frozen().await?;
        let mut command = Command::new(request, context)?;
        let owner = command.launch.user.as_ref().map(|user| user.uid);
        let Streams {
            mut child_fds,
            input,
            outputs,
        } = Streams::open(request, owner).map_err(cannot_start)?;
        if let Some(script) = command.script.take() {
            child_fds.push(script);
        }
        // A terminal cannot be closed like a pipe, so Ctrl-D tells the command that no input will come.
        if !request.stdin
            && let Some(terminal) = &input
        {
            terminal.write(b"\x04").await.map_err(cannot_start)?;
        }
        let mut id = [0; 4];
        getrandom::fill(&mut id).map_err(|error| Reason::Internal.because(error.to_string()))?;
        let oom_kills_at_start = memory::oom_kills();
        let (supervisor, report) = pool::launch(&command.launch, &child_fds)
            .await
            .map_err(cannot_start)?;
        super::freeze::wait_until_stopped().await;
        let Report::Started(leader) = report else {
            supervisor.release();
            return Err(command.failure(report));
        };
        let process = Arc::new(Process {
            id: format!("p{}", hex::encode(id)),
            description: describe(request),
            leader,
            input: Mutex::new(input),
            writing: tokio::sync::Mutex::default(),
            kill: Notify::new(),
            state: watch::Sender::new(State {
                spooled: request.background,
                ..State::default()
            }),
        });
        let deadline = match request.timeout_ms {
            0 => None,
            timeout_ms => CLOCK.now().checked_add(Duration::from_millis(timeout_ms)),
        };
        Ok(Self {
            process,
            supervisor,
            outputs,
            deadline,
            spares_daemons: request.spare_daemons,
            oom_kills_at_start,
            tasks: None,
        })
    }

    /// Sends output and the exit to `caller`. Without a caller, and after the exit, output goes to the spool.
    pub(super) async fn run(mut self, caller: Option<EventSender>) {
        let timed_out = self
            .forward_until(caller.as_ref(), |supervisor| supervisor.status.is_some())
            .await;
        let tasks = match self.tasks {
            Some(tasks) => tasks,
            None if self.supervisor.status == Some(0) => 0,
            None => tree::count_tasks(),
        };
        let mut final_events = if caller.is_some() {
            self.linger().await
        } else {
            Vec::new()
        };
        let status = self.supervisor.status.map(ExitStatus::from_raw);
        let usage = self.supervisor.usage();
        let exit = Exit {
            code: status.and_then(|status| status.code()),
            signal: status.map_or(Some(libc::SIGKILL), |status| status.signal()),
            timed_out,
            oom_killed: memory::oom_kills() > self.oom_kills_at_start,
            left_children: !self.supervisor.tree_empty,
            supervisor_killed: self.supervisor.killed,
            tasks,
            cpu_time_ms: usage.cpu_time_ms(),
            peak_memory_bytes: usage.peak_memory,
        };
        final_events.extend(self.outputs.drain());
        if caller.is_some() {
            self.deadline = None;
        } else {
            for event in final_events.drain(..) {
                self.process.spool_event(event);
            }
        }
        self.process.state.send_modify(|state| {
            state.exit = Some(exit);
            state.spooled |= exit.left_children;
            state.exit_reported = caller.is_some();
        });
        let notify_caller = async move {
            let Some(caller) = caller else { return };
            // The daemon's exit ends this call instead, so that the controller tells the caller what became of the sandbox.
            if crate::shutdown::has_begun() {
                std::future::pending::<()>().await;
            }
            for event in final_events.into_iter().chain([Event::Exit(exit)]) {
                let _ = caller.send(Ok(StartResponse { event: Some(event) })).await;
            }
        };
        tokio::join!(self.finish(), notify_caller);
    }

    /// Gives children that are about to end, such as the `tee` of `exec > >(tee log)`, a moment to do so.
    async fn linger(&mut self) -> Vec<Event> {
        if self.supervisor.tree_empty {
            return Vec::new();
        }
        let mut events = self.outputs.drain();
        let mut bytes = 0;
        let until = CLOCK.now() + QUIET_PERIOD;
        while !self.supervisor.tree_empty && bytes < MAX_LINGER_BYTES {
            tokio::select! {
                () = self.supervisor.next_report() => {}
                () = CLOCK.sleep_until(until) => break,
                event = self.outputs.next() => {
                    if let Event::Stdout(data) | Event::Stderr(data) = &event {
                        // Even a tiny chunk occupies memory.
                        bytes += data.len().max(1024);
                    }
                    events.push(event);
                }
            }
        }
        events
    }

    /// Spools the output of any remaining children until they exit, then releases the supervisor.
    async fn finish(mut self) {
        if !self.supervisor.tree_empty {
            while !self.supervisor.tree_empty {
                if self.forward_until(None, |_| false).await {
                    self.deadline = None;
                    self.process.state.send_modify(|state| {
                        if let Some(exit) = &mut state.exit {
                            exit.timed_out = true;
                        }
                    });
                }
            }
            for event in self.outputs.drain() {
                self.process.spool_event(event);
            }
        }
        let usage = self.supervisor.usage();
        self.supervisor.release();
        lock(&self.process.input).take();
        self.process.state.send_modify(|state| {
            state.finished = true;
            if let Some(exit) = &mut state.exit {
                exit.cpu_time_ms = usage.cpu_time_ms();
                exit.peak_memory_bytes = usage.peak_memory;
            }
        });
    }

    /// Forwards output until `done`, or until the tree is empty. Terminates the tree on a timeout, on a kill request,
    /// or when the caller disconnects. Returns whether it timed out.
    async fn forward_until(
        &mut self,
        caller: Option<&EventSender>,
        done: fn(&Supervisor) -> bool,
    ) -> bool {
        let Self {
            process,
            supervisor,
            outputs,
            deadline,
            spares_daemons,
            tasks,
            ..
        } = self;
        let watch = async {
            while !done(supervisor) && !supervisor.tree_empty {
                let cause = tokio::select! {
                    biased;
                    () = supervisor.next_report() => continue,
                    () = await_or_pend(deadline.map(|deadline| CLOCK.sleep_until(deadline))) => StopCause::Timeout,
                    () = await_or_pend(caller.map(EventSender::closed)) => StopCause::CallerGone,
                    () = process.kill.notified() => StopCause::Kill,
                };
                *tasks = Some(tree::count_tasks());
                if *spares_daemons && cause != StopCause::Kill && supervisor.status.is_none() {
                    let _ = process.signal(libc::SIGKILL);
                    while supervisor.status.is_none() && !supervisor.tree_empty {
                        supervisor.next_report().await;
                    }
                } else {
                    supervisor.terminate_tree().await;
                }
                return cause == StopCause::Timeout;
            }
            false
        };
        // A caller that stops reading holds up the command's output, and not its timeout.
        let forward = async {
            loop {
                match await_if_some(caller.map(EventSender::reserve)).await {
                    Some(Ok(permit)) => permit.send(Ok(StartResponse {
                        event: Some(outputs.next().await),
                    })),
                    _ => {
                        process.spool_event(outputs.next().await);
                        tokio::task::yield_now().await;
                    }
                }
            }
        };
        tokio::select! { biased; timed_out = watch => timed_out, never = forward => never }
    }
}

/// Awaits `future` if there is one.
async fn await_if_some<T>(future: Option<impl Future<Output = T>>) -> Option<T> {
    Some(future?.await)
}

/// Awaits `future`, or stays pending forever if there is none.
async fn await_or_pend(future: Option<impl Future<Output = ()>>) {
    if await_if_some(future).await.is_none() {
        pending().await
    }
}

fn describe(request: &StartRequest) -> String {
    let truncate = |text: &str| text.chars().take(MAX_DESCRIPTION).collect();
    match &request.script {
        Some(script) => truncate(script),
        None => truncate(&String::from_utf8_lossy(&request.argv.join(&b' '))),
    }
}

impl Process {
    fn spool_event(&self, event: Event) {
        if let Event::Stdout(data) | Event::Stderr(data) = event {
            self.state.send_modify(|state| state.spool.push(&data));
        }
    }

    pub(super) fn is_spooled(&self) -> bool {
        self.state.borrow().spooled
    }

    pub(super) fn is_finished(&self) -> bool {
        self.state.borrow().finished
    }

    /// Whether a caller may still come for the output or the exit status.
    pub(super) fn has_unread_result(&self) -> bool {
        let state = self.state.borrow();
        state.spooled && (!state.exit_reported || state.cursor < state.spool.total())
    }

    async fn finished(&self) {
        let _ = self
            .state
            .subscribe()
            .wait_for(|state| state.finished)
            .await;
    }

    pub(super) fn summary(&self) -> daemon::Process {
        let state = self.state.borrow();
        daemon::Process {
            process_id: self.id.clone(),
            command: self.description.clone(),
            running: !state.finished,
            exit: state.exit,
        }
    }

    pub(super) async fn read(&self, cursor: Option<u64>, wait: Duration) -> ReadOutputResponse {
        let cursor = cursor.unwrap_or_else(|| self.state.borrow().cursor);
        let mut changes = self.state.subscribe();
        let answered = async {
            let _ = changes
                .wait_for(|state| state.finished || state.spool.total() > cursor)
                .await;
            while !self.is_finished()
                && time::timeout(QUIET_PERIOD, changes.changed()).await.is_ok()
            {}
        };
        if !wait.is_zero() {
            let _ = time::timeout(wait, answered).await;
        }
        let mut output = ReadOutputResponse::default();
        self.state.send_if_modified(|state| {
            output = state.spool.read(cursor, !state.finished);
            state.cursor = output.next_cursor;
            state.exit_reported |= state.exit.is_some();
            false
        });
        ReadOutputResponse {
            process: Some(self.summary()),
            ..output
        }
    }

    pub(crate) async fn write(&self, data: &[u8], close: bool) -> Result<()> {
        let mut splitter = self.writing.lock().await;
        let input = self.input()?;
        let data = if input.terminal {
            splitter.encode(data, input.is_canonical(), close)
        } else {
            data.to_vec()
        };
        tokio::select! {
            biased;
            written = input.write(&data) => written.map_err(|_| self.input_closed())?,
            () = self.finished() => return Err(self.input_closed()),
        }
        if close && !input.terminal {
            lock(&self.input).take();
        }
        Ok(())
    }

    pub(super) fn resize(&self, size: TerminalSize) -> Result<()> {
        self.input()?
            .resize(size)
            .map_err(|error| Failure::io("resize the terminal", error))
    }

    pub(super) fn signal(&self, number: i32) -> Result<()> {
        let signal = nix::sys::signal::Signal::try_from(number)
            .map_err(|_| Reason::InvalidInput.because(format!("{number} is not a signal")))?;
        if self.leader > 0 && !self.is_finished() {
            let _ = nix::sys::signal::killpg(Pid::from_raw(self.leader), signal);
        }
        Ok(())
    }

    pub(super) fn request_kill(&self) {
        self.kill.notify_one();
    }

    pub(super) async fn kill(&self) -> Result<()> {
        self.request_kill();
        time::timeout(Duration::from_secs(10), self.finished())
            .await
            .map_err(|_| {
                Reason::TimedOut.because(format!(
                    "process {} is stuck in the kernel and has not ended",
                    self.id
                ))
            })
    }

    fn input(&self) -> Result<Input> {
        lock(&self.input).clone().ok_or_else(|| self.input_closed())
    }

    fn input_closed(&self) -> Failure {
        Reason::InvalidInput.because(format!(
            "process {} takes no input: it has ended, or its input is closed",
            self.id
        ))
    }
}
