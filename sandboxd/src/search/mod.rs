//! Finds files and lines, in process.
//!
//! A [`scope`] says where to start and which names match. A [`dir_filter`] applies that and the ignore [`rules`] to one
//! directory. A [`walk`] yields the files in a stable order, while other threads may [`prefetch`] directories. [`grep`]
//! searches the files on all cores, and [`ordered`] restores the order of its results.
//!
//! Every skipped path is counted, so that an empty result never hides files that were not searched.

mod dir_filter;
mod grep;
mod ordered;
mod prefetch;
mod rules;
mod scope;
mod walk;

use std::{mem, sync::Arc, thread};

use sandboxd_proto::{
    Result,
    daemon::{search_service_server::SearchService, *},
    transport::CHUNK,
};
use tonic::{Request, Response, Status};

use self::walk::Walk;
use crate::{
    blocking::{self, Replies, Stream},
    setup::DaemonContext,
};

const MAX_EXAMPLES: usize = 5;
const MAX_THREADS: usize = 8;

/// Why a search skipped a path.
#[derive(Clone, Copy)]
enum OmissionKind {
    Binary,
    Ignored,
    Link,
    NotUtf8,
    TooLarge,
    Unreadable,
    Utf32,
    Withheld,
}

pub(crate) struct Search {
    pub context: Arc<DaemonContext>,
}

#[tonic::async_trait]
impl SearchService for Search {
    type GlobStream = Stream<GlobResponse>;
    type GrepStream = Stream<GrepResponse>;

    async fn glob(
        &self,
        request: Request<GlobRequest>,
    ) -> Result<Response<Self::GlobStream>, Status> {
        let scope = request.into_inner().scope.unwrap_or_default();
        let context = self.context.clone();
        Ok(Response::new(blocking::stream(move |replies| {
            glob(&scope, &context, replies)
        })))
    }

    async fn grep(
        &self,
        request: Request<GrepRequest>,
    ) -> Result<Response<Self::GrepStream>, Status> {
        let context = self.context.clone();
        Ok(Response::new(blocking::stream(move |replies| {
            grep::grep(request.get_ref(), &context, replies)
        })))
    }
}

fn glob(scope: &Scope, context: &DaemonContext, replies: &Replies<GlobResponse>) -> Result<()> {
    let is_cancelled = || replies.check_cancelled().is_err();
    let mut walk = Walk::new(scope, true, context, &is_cancelled)?;
    let prefetcher = walk.prefetcher.clone();
    // The closure owns the walk, because the helpers only stop once it is dropped.
    with_helpers(&|| prefetcher.run_helper(), move || {
        let mut paths = Vec::new();
        let mut bytes = 0;
        for path in &mut walk {
            bytes += path.as_os_str().len();
            paths.push(scope::display_path(&path, context));
            if bytes >= CHUNK {
                replies.send(GlobResponse {
                    paths: mem::take(&mut paths),
                    omissions: None,
                })?;
                bytes = 0;
            }
        }
        replies.send(GlobResponse {
            paths,
            omissions: Some(mem::take(&mut walk.omissions)),
        })
    })
}

/// Runs `work` on this thread, and `helper` on each other core. At the process limit, no helper starts.
fn with_helpers<T>(helper: &(impl Fn() + Sync), work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        for _ in 1..cores.min(MAX_THREADS) {
            let _ = thread::Builder::new().spawn_scoped(scope, helper);
        }
        work()
    })
}

/// Counts a skipped path. The examples are the first few in name order, so they do not depend on thread timing.
fn record_omission(omissions: &mut Omissions, kind: OmissionKind, path: String) {
    let omitted = match kind {
        OmissionKind::Binary => &mut omissions.binary,
        OmissionKind::Ignored => &mut omissions.ignored,
        OmissionKind::Link => &mut omissions.links,
        OmissionKind::NotUtf8 => &mut omissions.not_utf8,
        OmissionKind::TooLarge => &mut omissions.too_large,
        OmissionKind::Unreadable => &mut omissions.unreadable,
        OmissionKind::Utf32 => &mut omissions.utf32,
        OmissionKind::Withheld => &mut omissions.withheld,
    };
    let omitted = omitted.get_or_insert_default();
    omitted.count += 1;
    let position = omitted.examples.partition_point(|example| *example < path);
    omitted.examples.insert(position, path);
    omitted.examples.truncate(MAX_EXAMPLES);
}
