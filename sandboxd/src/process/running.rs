//! Follows one command from its start until nothing of it is left.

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
    spool::Spool,
    streams::{Input, Outputs, Streams},
    tree,
    wire::Report,
};
use crate::{lock, memory, setup::DaemonContext};

/// Output that pauses this long is taken to be a whole answer.
const QUIET: Duration = Duration::from_millis(200);
const MAX_LINGERING: usize = 512 * 1024;
const MAX_DESCRIPTION: usize = 200;

pub(super) type Events = mpsc::Sender<Result<StartResponse, Status>>;

/// What calls can see of a command and do to it.
pub(crate) struct Process {
    pub id: String,
    description: String,
    leader: i32,
    input: Mutex<Option<Input>>,
    /// Held during a write, to keep the bytes of two writes apart.
    writing: tokio::sync::Mutex<LineSplitter>,
    kill: Notify,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    spool: Spool,
    /// Where the last read ended.
    cursor: u64,
    /// Its output goes to the spool.
    kept: bool,
    exit: Option<Exit>,
    gone: bool,
}

/// What drives a [`Process`].
pub(super) struct Driver {
    pub process: Arc<Process>,
    supervisor: Supervisor,
    outputs: Outputs,
    /// When the command times out, on [`CLOCK`].
    deadline: Option<Duration>,
    earlier_kills: u64,
    /// As it was about to be killed.
    tasks: Option<u32>,
}

impl Driver {
    pub(super) async fn start(request: &StartRequest, context: &DaemonContext) -> Result<Self> {
        super::freeze::check().await?;
        let mut command = Command::new(request, context)?;
        let owner = command.launch.user.as_ref().map(|user| user.uid);
        let Streams {
            mut theirs,
            input,
            outputs,
        } = Streams::open(request, owner).map_err(cannot_start)?;
        theirs.extend(command.script.take());
        if let Some(terminal) = input.as_ref().filter(|_| !request.stdin) {
            terminal.write(b"\x04").await.map_err(cannot_start)?;
        }
        let mut id = [0; 4];
        getrandom::fill(&mut id).map_err(|error| Reason::Internal.because(error.to_string()))?;
        let earlier_kills = memory::kills();
        let (supervisor, report) = pool::launch(&command.launch, &theirs)
            .await
            .map_err(cannot_start)?;
        super::freeze::settle().await;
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
                kept: request.background,
                ..State::default()
            }),
        });
        let timeout = Some(request.timeout_ms)
            .filter(|timeout| *timeout > 0)
            .map(Duration::from_millis);
        let deadline = timeout.and_then(|timeout| CLOCK.now().checked_add(timeout));
        Ok(Self {
            process,
            supervisor,
            outputs,
            deadline,
            earlier_kills,
            tasks: None,
        })
    }

    /// Sends output and the exit to `caller`. Without a caller, and after the exit, output goes to the spool.
    pub(super) async fn run(mut self, caller: Option<Events>) {
        let timed_out = self
            .follow(caller.as_ref(), |supervisor| supervisor.status.is_some())
            .await;
        let tasks = self
            .tasks
            .or_else(|| (self.supervisor.status != Some(0)).then(tree::count_tasks))
            .unwrap_or(0);
        let mut last = if caller.is_some() {
            self.linger().await
        } else {
            Vec::new()
        };
        let status = self.supervisor.status.map(ExitStatus::from_raw);
        let exit = Exit {
            code: status.and_then(|status| status.code()),
            signal: status.map_or(Some(libc::SIGKILL), |status| status.signal()),
            timed_out,
            oom_killed: memory::kills() > self.earlier_kills,
            left_children: !self.supervisor.empty,
            supervisor_killed: self.supervisor.lost,
            tasks,
        };
        last.extend(self.outputs.drain());
        if caller.is_some() {
            self.deadline = None;
        } else {
            last.drain(..).for_each(|event| self.process.keep(event));
        }
        self.process.state.send_modify(|state| {
            (state.exit, state.kept) = (Some(exit), state.kept || exit.left_children)
        });
        let tell_caller = async move {
            let Some(caller) = caller else { return };
            for event in last.into_iter().chain([Event::Exit(exit)]) {
                let _ = caller.send(Ok(StartResponse { event: Some(event) })).await;
            }
        };
        tokio::join!(self.finish(), tell_caller);
    }

    /// Gives children that are about to end, such as the `tee` of `exec > >(tee log)`, a moment to do so.
    async fn linger(&mut self) -> Vec<Event> {
        if self.supervisor.empty {
            return Vec::new();
        }
        let mut events = self.outputs.drain();
        let mut bytes = 0;
        let until = CLOCK.now() + QUIET;
        while !self.supervisor.empty && bytes < MAX_LINGERING {
            tokio::select! {
                () = self.supervisor.advance() => {}
                () = CLOCK.sleep_until(until) => break,
                event = self.outputs.next() => {
                    if let Event::Stdout(data) | Event::Stderr(data) = &event {
                        // However little it holds, a piece takes room.
                        bytes += data.len().max(1024);
                    }
                    events.push(event);
                }
            }
        }
        events
    }

    async fn finish(mut self) {
        if !self.supervisor.empty {
            while !self.supervisor.empty {
                if self.follow(None, |_| false).await {
                    self.deadline = None;
                    self.process.state.send_modify(|state| {
                        state.exit.iter_mut().for_each(|exit| exit.timed_out = true)
                    });
                }
            }
            self.outputs
                .drain()
                .into_iter()
                .for_each(|event| self.process.keep(event));
        }
        self.supervisor.release();
        lock(&self.process.input).take();
        self.process.state.send_modify(|state| state.gone = true);
    }

    /// Carries output until `done`, or until the tree has ended. Returns whether the deadline ended it.
    async fn follow(&mut self, caller: Option<&Events>, done: fn(&Supervisor) -> bool) -> bool {
        let Self {
            process,
            supervisor,
            outputs,
            deadline,
            tasks,
            ..
        } = self;
        let watch = async {
            while !done(supervisor) && !supervisor.empty {
                let timed_out = tokio::select! {
                    biased;
                    () = supervisor.advance() => continue,
                    () = or_never(deadline.map(|deadline| CLOCK.sleep_until(deadline))) => true,
                    () = or_never(caller.map(Events::closed)) => false,
                    () = process.kill.notified() => false,
                };
                *tasks = Some(tree::count_tasks());
                supervisor.end_tree().await;
                return timed_out;
            }
            false
        };
        // A caller that stops reading holds up the command's output, and not its timeout.
        let carry = async {
            loop {
                match or_none(caller.map(Events::reserve)).await {
                    Some(Ok(room)) => room.send(Ok(StartResponse {
                        event: Some(outputs.next().await),
                    })),
                    _ => {
                        process.keep(outputs.next().await);
                        tokio::task::yield_now().await;
                    }
                }
            }
        };
        tokio::select! { biased; timed_out = watch => timed_out, never = carry => never }
    }
}

async fn or_none<T>(future: Option<impl Future<Output = T>>) -> Option<T> {
    Some(future?.await)
}

async fn or_never(future: Option<impl Future<Output = ()>>) {
    if or_none(future).await.is_none() {
        pending().await
    }
}

fn describe(request: &StartRequest) -> String {
    let words = || {
        String::from_utf8_lossy(&request.argv.join(&b' '))
            .chars()
            .take(MAX_DESCRIPTION)
            .collect()
    };
    request.script.as_ref().map_or_else(words, |script| {
        script.chars().take(MAX_DESCRIPTION).collect()
    })
}

impl Process {
    fn keep(&self, event: Event) {
        if let Event::Stdout(data) | Event::Stderr(data) = event {
            self.state.send_modify(|state| state.spool.push(&data));
        }
    }

    pub(super) fn is_kept(&self) -> bool {
        self.state.borrow().kept
    }

    pub(super) fn is_gone(&self) -> bool {
        self.state.borrow().gone
    }

    async fn gone(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.gone).await;
    }

    pub(super) fn summary(&self) -> daemon::Process {
        let state = self.state.borrow();
        let (process_id, command) = (self.id.clone(), self.description.clone());
        daemon::Process {
            process_id,
            command,
            running: !state.gone,
            exit: state.exit,
        }
    }

    pub(super) async fn read(&self, cursor: Option<u64>, wait: Duration) -> ReadOutputResponse {
        let cursor = cursor.unwrap_or_else(|| self.state.borrow().cursor);
        let mut changes = self.state.subscribe();
        let answered = async {
            let _ = changes
                .wait_for(|state| state.gone || state.spool.total() > cursor)
                .await;
            while !self.is_gone() && time::timeout(QUIET, changes.changed()).await.is_ok() {}
        };
        if !wait.is_zero() {
            let _ = time::timeout(wait, answered).await;
        }
        let mut output = ReadOutputResponse::default();
        self.state.send_if_modified(|state| {
            output = state.spool.read(cursor, !state.gone);
            state.cursor = output.next_cursor;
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
            splitter.encode(data, input.buffers_lines(), close)
        } else {
            data.to_vec()
        };
        tokio::select! {
            biased;
            written = input.write(&data) => written.map_err(|_| self.deaf())?,
            () = self.gone() => return Err(self.deaf()),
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
        if self.leader > 0 && !self.is_gone() {
            let _ = nix::sys::signal::killpg(Pid::from_raw(self.leader), signal);
        }
        Ok(())
    }

    pub(super) fn ask_to_end(&self) {
        self.kill.notify_one();
    }

    pub(super) async fn kill(&self) -> Result<()> {
        self.ask_to_end();
        time::timeout(Duration::from_secs(10), self.gone())
            .await
            .map_err(|_| {
                Reason::TimedOut.because(format!(
                    "process {} is stuck in the kernel and has not ended",
                    self.id
                ))
            })
    }

    fn input(&self) -> Result<Input> {
        lock(&self.input).clone().ok_or_else(|| self.deaf())
    }

    fn deaf(&self) -> Failure {
        Reason::InvalidInput.because(format!(
            "process {} takes no input: it has ended, or its input is closed",
            self.id
        ))
    }
}
