//! Runs blocking work off the thread that serves calls.
//!
//! No thread can be started at the process limit. So one permanent worker is started early, and more are started and
//! stopped as the load and the limit allow.

use std::{
    collections::VecDeque,
    panic::{self, AssertUnwindSafe},
    sync::{Condvar, Mutex, PoisonError},
    thread,
    time::Duration,
};

use sandboxd_proto::{Failure, Reason, Result};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::lock;

const MAX_WORKERS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

struct Queue {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    idle: usize,
    workers: usize,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    jobs: VecDeque::new(),
    idle: 0,
    workers: 0,
});
static WAKE: Condvar = Condvar::new();

/// Starts the permanent worker.
pub(crate) fn start() {
    add_worker(&mut lock(&QUEUE));
}

/// Starts `job` at once. The future gives its result.
pub(crate) fn run<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let (sender, receiver) = oneshot::channel();
    submit(move || {
        let _ = sender.send(catch_panic(job));
    });
    async { receiver.await.map_err(|_| panicked())? }
}

pub(crate) type Stream<T> = ReceiverStream<Result<T, Status>>;

/// The sending end of a response stream, for a blocking job.
pub(crate) struct Replies<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Replies<T> {
    /// Blocks while the stream is full. Fails once the caller has disconnected.
    pub(crate) fn send(&self, reply: T) -> Result<()> {
        self.0
            .blocking_send(Ok(reply))
            .or_else(|_| self.check_cancelled())
    }

    pub(crate) fn check_cancelled(&self) -> Result<()> {
        if self.0.is_closed() {
            Err(Failure::caller_gone())
        } else {
            Ok(())
        }
    }
}

/// Runs a job that streams its replies. If the job fails, the stream ends with its error.
pub(crate) fn stream<T: Send + 'static>(
    job: impl FnOnce(&Replies<T>) -> Result<()> + Send + 'static,
) -> Stream<T> {
    let (sender, receiver) = mpsc::channel(4);
    submit(move || {
        let replies = Replies(sender);
        if let Err(failure) = catch_panic(|| job(&replies)) {
            let _ = replies.0.blocking_send(Err(failure.into()));
        }
    });
    ReceiverStream::new(receiver)
}

fn catch_panic<T>(job: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(job)).map_err(|_| panicked())?
}

fn panicked() -> Failure {
    Reason::Internal.because("the sandbox's daemon hit a bug in this call")
}

fn submit(job: impl FnOnce() + Send + 'static) {
    let mut queue = lock(&QUEUE);
    queue.jobs.push_back(Box::new(job));
    if queue.jobs.len() > queue.idle && queue.workers < MAX_WORKERS {
        add_worker(&mut queue);
    }
    drop(queue);
    WAKE.notify_one();
}

fn add_worker(queue: &mut Queue) {
    if thread::Builder::new().spawn(worker_loop).is_ok() {
        queue.workers += 1;
    }
}

fn worker_loop() {
    let mut queue = lock(&QUEUE);
    loop {
        if let Some(job) = queue.jobs.pop_front() {
            drop(queue);
            job();
            queue = lock(&QUEUE);
            continue;
        }
        queue.idle += 1;
        let timeout = if queue.workers > 1 {
            IDLE_TIMEOUT
        } else {
            Duration::MAX
        };
        let (woken, wait) = WAKE
            .wait_timeout(queue, timeout)
            .unwrap_or_else(PoisonError::into_inner);
        queue = woken;
        queue.idle -= 1;
        if wait.timed_out() && queue.jobs.is_empty() && queue.workers > 1 {
            queue.workers -= 1;
            return;
        }
    }
}
