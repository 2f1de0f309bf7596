//! Finds files and lines, in process.
//!
//! A [`scope`] says where to start and which names count. A [`sieve`] applies that and the ignore [`rules`] to one folder.
//! A [`walk`] yields the files in a stable order, while other cores may read [`ahead`] of it. [`grep`] searches them on all
//! cores, and [`ordered`] puts its results back in that order.
//! Whatever is passed over is counted, so that an empty result never stands for an unknown one.

mod ahead;
mod grep;
mod ordered;
mod rules;
mod scope;
mod sieve;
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

type Omission = fn(&mut Omissions) -> &mut Option<Omitted>;

pub(crate) struct Search(pub Arc<DaemonContext>);

#[tonic::async_trait]
impl SearchService for Search {
    type GlobStream = Stream<GlobResponse>;
    type GrepStream = Stream<GrepResponse>;

    async fn glob(
        &self,
        request: Request<GlobRequest>,
    ) -> Result<Response<Self::GlobStream>, Status> {
        let (scope, context) = (
            request.into_inner().scope.unwrap_or_default(),
            self.0.clone(),
        );
        Ok(Response::new(blocking::stream(move |replies| {
            glob(&scope, &context, replies)
        })))
    }

    async fn grep(
        &self,
        request: Request<GrepRequest>,
    ) -> Result<Response<Self::GrepStream>, Status> {
        let context = self.0.clone();
        Ok(Response::new(blocking::stream(move |replies| {
            grep::grep(request.get_ref(), &context, replies)
        })))
    }
}

fn glob(scope: &Scope, context: &DaemonContext, replies: &Replies<GlobResponse>) -> Result<()> {
    let wanted = || replies.wanted().is_ok();
    let walk = Walk::new(scope, true, context, &wanted)?;
    let ahead = walk.ahead.clone();
    with_helpers(&|| ahead.help(), move || {
        let (mut walk, mut paths, mut bytes) = (walk, Vec::new(), 0);
        for path in &mut walk {
            bytes += path.as_os_str().len();
            paths.push(scope::shown(&path, context));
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

/// Runs `help` on each other core while this thread does its `own` part. At the process limit there is no help.
fn with_helpers<T>(help: &(impl Fn() + Sync), own: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        for _ in 1..thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MAX_THREADS)
        {
            let _ = thread::Builder::new().spawn_scoped(scope, help);
        }
        own()
    })
}

/// Counts a path that was passed over, and keeps the first few by name, whichever thread met them first.
fn omit(omitted: &mut Option<Omitted>, path: String) {
    let omitted = omitted.get_or_insert_default();
    omitted.count += 1;
    omitted.examples.insert(
        omitted.examples.partition_point(|example| *example < path),
        path,
    );
    omitted.examples.truncate(MAX_EXAMPLES);
}
