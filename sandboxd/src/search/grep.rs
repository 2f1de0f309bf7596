//! Searches the files of a walk, on ripgrep's libraries.

use std::{
    fmt::Display,
    fs::File,
    io::{self, Read},
    panic::{self, AssertUnwindSafe},
    path::{Path, PathBuf},
    sync::Mutex,
};

use grep_matcher::{LineTerminator, Matcher};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{
    BinaryDetection, Encoding, Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch,
};
use rustix::{
    buffer::spare_capacity,
    fs::{Mode, OFlags},
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{GrepRequest, GrepResponse, Line},
};

use super::{
    Omission, omit,
    ordered::{Ordered, Results},
    scope::shown,
    walk::Walk,
    with_helpers,
};
use crate::{blocking::Replies, files, lock, memory, setup::DaemonContext};

const BATCH: usize = 16;
/// A larger file is searched as a stream.
const MAX_WHOLE: usize = 1 << 20;
/// The longest line, and for a multiline search the largest file. Under a memory limit it is less.
const MAX_HELD: usize = 64 << 20;
/// How many bytes of a long line are shown, and how many of those come before the match.
const WINDOW: usize = 500;
const LEAD: usize = 200;

struct Grep<'a> {
    request: &'a GrepRequest,
    context: &'a DaemonContext,
    /// The walk, and the number of its next batch.
    walk: Mutex<(Walk<'a>, usize)>,
    output: Ordered<'a>,
}

pub(super) fn grep(
    request: &GrepRequest,
    context: &DaemonContext,
    replies: &Replies<GrepResponse>,
) -> Result<()> {
    let matcher = matcher(request)?;
    let wanted = || replies.wanted().is_ok();
    let walk = Walk::new(
        &request.scope.clone().unwrap_or_default(),
        false,
        context,
        &wanted,
    )?;
    let grep = Grep {
        request,
        context,
        walk: Mutex::new((walk, 0)),
        output: Ordered::new(replies),
    };
    with_helpers(&|| grep.work(&matcher.clone()), || grep.work(&matcher));
    let walk = &mut lock(&grep.walk).0;
    replies.send(GrepResponse {
        files: grep.output.rest(),
        omissions: Some(std::mem::take(&mut walk.omissions)),
        files_in_scope: walk.yielded,
    })
}

fn matcher(request: &GrepRequest) -> Result<RegexMatcher> {
    let mut builder = RegexMatcherBuilder::new();
    builder
        .case_insensitive(request.ignore_case)
        .fixed_strings(request.literal)
        .multi_line(true)
        .crlf(!request.multiline);
    let invalid = |error: &dyn Display| {
        Reason::InvalidInput
            .because(format!(
                "the pattern is not a valid regular expression: {error}"
            ))
            .hint("put a backslash before special characters, or set literal to true")
    };
    // The builder puts the pattern in brackets first, which makes `a)(b` valid and its messages puzzling.
    if !request.literal {
        regex_syntax::ast::parse::Parser::new()
            .parse(&request.pattern)
            .map_err(|error| invalid(&error))?;
    }
    builder
        .build(&request.pattern)
        .map_err(|error| match error.kind() {
            grep_regex::ErrorKind::NotAllowed(_) => Reason::InvalidInput
                .because("the pattern holds a line break, and lines are searched one at a time")
                .hint("set multiline to true"),
            _ => invalid(&error),
        })
}

impl Grep<'_> {
    fn work(&self, matcher: &RegexMatcher) {
        let mut searcher = FileSearcher::new(self.request);
        loop {
            let (files, batch) = {
                let (walk, next) = &mut *lock(&self.walk);
                *next += 1;
                (walk.take(BATCH).collect::<Vec<PathBuf>>(), *next - 1)
            };
            let mut results = Results::default();
            for path in &files {
                let shown = shown(path, self.context);
                let mut sink = Collector {
                    output: &self.output,
                    files_only: self.request.files_only,
                    matcher,
                    batch,
                    shown: &shown,
                    results: &mut results,
                    matched: false,
                    binary: false,
                };
                let searched =
                    panic::catch_unwind(AssertUnwindSafe(|| searcher.search(path, &mut sink)));
                if let Err(omission) = searched.unwrap_or(Err(|all| &mut all.unreadable)) {
                    omit(omission(&mut lock(&self.walk).0.omissions), shown);
                }
            }
            self.output.finish(batch, results);
            if files.is_empty() {
                return;
            }
        }
    }
}

/// One thread's means of searching a file. Text is decoded first, so that a wildcard matches a byte that is not UTF-8.
struct FileSearcher<'a> {
    request: &'a GrepRequest,
    content: Vec<u8>,
    most_held: usize,
    whole: Searcher,
    streamed: Searcher,
}

impl<'a> FileSearcher<'a> {
    fn new(request: &'a GrepRequest) -> Self {
        let context = if request.files_only {
            0
        } else {
            request.context as usize
        };
        let mut builder = SearcherBuilder::new();
        builder
            .before_context(context)
            .after_context(context)
            .line_number(!request.files_only)
            .multi_line(request.multiline);
        if !request.multiline {
            builder.line_terminator(LineTerminator::crlf());
        }
        let (whole, most_held) = (
            builder.build(),
            MAX_HELD.min((memory::limit() / 32) as usize),
        );
        builder
            .binary_detection(BinaryDetection::quit(0))
            .encoding(Encoding::new("utf-8").ok())
            .heap_limit(Some(most_held));
        Self {
            request,
            content: Vec::new(),
            most_held,
            whole,
            streamed: builder.build(),
        }
    }

    fn search(&mut self, path: &Path, sink: &mut Collector<'_>) -> Result<(), Omission> {
        match self.read_and_search(path, sink) {
            Err(error) if error.raw_os_error().is_some() => Err(|all| &mut all.unreadable),
            // The searcher's only error of its own is its limit.
            Err(_) => Err(|all| &mut all.too_large),
            Ok(()) if sink.binary => Err(|all| &mut all.binary),
            Ok(())
                if !sink.matched
                    && !self.request.pattern.is_ascii()
                    && files::is_malformed(path).unwrap_or(false) =>
            {
                Err(|all| &mut all.not_utf8)
            }
            Ok(()) => Ok(()),
        }
    }

    /// Decoding a whole file that is UTF-8 already copies nothing, so only a large one is streamed.
    fn read_and_search(&mut self, path: &Path, sink: &mut Collector<'_>) -> io::Result<()> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let most = if self.request.multiline {
            self.most_held
        } else {
            MAX_WHOLE
        };
        self.content.clear();
        while self.content.len() <= most {
            self.content.reserve(MAX_WHOLE.min(most));
            if rustix::io::read(&file, spare_capacity(&mut self.content))? == 0 {
                return self.search_whole(sink);
            }
        }
        if self.request.multiline {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.streamed
            .search_reader(sink.matcher, self.content.as_slice().chain(file), sink)
    }

    fn search_whole(&mut self, sink: &mut Collector<'_>) -> io::Result<()> {
        sink.binary = encoding_rs::Encoding::for_bom(&self.content).is_none()
            && memchr::memchr(0, &self.content).is_some();
        if sink.binary {
            return Ok(());
        }
        let mut text = encoding_rs::UTF_8.decode(&self.content).0;
        if self.request.multiline
            && !self.request.pattern.contains('\r')
            && !self.request.pattern.contains(r"\r")
        {
            // So that `\n` in a pattern matches in any file. A pattern that spells out CR gets the endings as they are.
            text = text.replace("\r\n", "\n").into();
        }
        self.whole.search_slice(sink.matcher, text.as_bytes(), sink)
    }
}

/// Takes the lines of one file.
struct Collector<'a> {
    output: &'a Ordered<'a>,
    files_only: bool,
    matcher: &'a RegexMatcher,
    batch: usize,
    shown: &'a str,
    results: &'a mut Results,
    matched: bool,
    binary: bool,
}

impl Collector<'_> {
    /// Returns whether to go on.
    fn add(&mut self, number: u64, bytes: &[u8], context: bool) -> bool {
        let bytes = bytes.strip_suffix(b"\n").unwrap_or(bytes);
        let text = String::from_utf8_lossy(bytes.strip_suffix(b"\r").unwrap_or(bytes));
        let mut line = Line {
            number,
            context,
            ..Line::default()
        };
        if text.len() <= WINDOW {
            line.text = text.into_owned();
        } else {
            let found = self
                .matcher
                .find(text.as_bytes())
                .ok()
                .flatten()
                .map_or(0, |found| found.start());
            let start =
                text.floor_char_boundary(found.saturating_sub(LEAD).min(text.len() - WINDOW));
            let end = text.ceil_char_boundary(start + WINDOW);
            line.characters_before = text[..start].chars().count() as u64;
            line.characters_after = text[end..].chars().count() as u64;
            line.text = text[start..end].to_owned();
        }
        self.results.add(self.shown, Some(line));
        !self.results.is_full() || self.output.send_part(self.batch, self.results).is_ok()
    }
}

impl Sink for Collector<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch<'_>) -> io::Result<bool> {
        self.matched = true;
        if self.files_only {
            self.results.add(self.shown, None);
            return Ok(false);
        }
        Ok((found.line_number().unwrap_or(1)..)
            .zip(found.lines())
            .all(|(number, line)| self.add(number, line, false)))
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext<'_>) -> io::Result<bool> {
        Ok(self.add(line.line_number().unwrap_or(1), line.bytes(), true))
    }

    fn binary_data(&mut self, _: &Searcher, _: u64) -> io::Result<bool> {
        self.binary = true;
        Ok(false)
    }
}
