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
    OmissionKind,
    ordered::{OrderedOutput, Results},
    record_omission,
    scope::display_path,
    walk::Walk,
    with_helpers,
};
use crate::{blocking::Replies, files, lock, memory, setup::DaemonContext};

const BATCH_SIZE: usize = 16;
/// A larger file is searched as a stream.
const MAX_UNSTREAMED_BYTES: usize = 1 << 20;
/// The longest line, and for a multiline search the largest file. Under a memory limit it is less.
const MAX_BUFFER_BYTES: usize = 64 << 20;
/// How many bytes of a long line are shown.
const LONG_LINE_WINDOW: usize = 500;
const BYTES_BEFORE_MATCH: usize = 200;

/// Hands out the walk's files in numbered batches.
struct Batches<'a> {
    walk: Walk<'a>,
    next_number: usize,
}

impl Batches<'_> {
    /// Returns the next batch's number and files. There are no files once the walk has ended.
    fn next(&mut self) -> (usize, Vec<PathBuf>) {
        let number = self.next_number;
        self.next_number += 1;
        (number, self.walk.by_ref().take(BATCH_SIZE).collect())
    }
}

/// The state that the threads of one search share.
struct Grep<'a> {
    request: &'a GrepRequest,
    context: &'a DaemonContext,
    batches: Mutex<Batches<'a>>,
    output: OrderedOutput<'a>,
}

pub(super) fn grep(
    request: &GrepRequest,
    context: &DaemonContext,
    replies: &Replies<GrepResponse>,
) -> Result<()> {
    let matcher = build_matcher(request)?;
    let is_cancelled = || replies.check_cancelled().is_err();
    let walk = Walk::new(
        &request.scope.clone().unwrap_or_default(),
        false,
        context,
        &is_cancelled,
    )?;
    let grep = Grep {
        request,
        context,
        batches: Mutex::new(Batches {
            walk,
            next_number: 0,
        }),
        output: OrderedOutput::new(replies),
    };
    with_helpers(&|| grep.run_worker(&matcher.clone()), || {
        grep.run_worker(&matcher)
    });
    let walk = &mut lock(&grep.batches).walk;
    replies.send(GrepResponse {
        files: grep.output.take_remaining(),
        omissions: Some(std::mem::take(&mut walk.omissions)),
        files_in_scope: walk.yielded,
    })
}

fn build_matcher(request: &GrepRequest) -> Result<RegexMatcher> {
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
    fn run_worker(&self, matcher: &RegexMatcher) {
        let mut searcher = FileSearcher::new(self.request);
        loop {
            let (batch, files) = lock(&self.batches).next();
            let mut results = Results::default();
            for path in &files {
                let display_path = display_path(path, self.context);
                let mut sink = Collector {
                    output: &self.output,
                    files_only: self.request.files_only,
                    matcher,
                    batch,
                    display_path: &display_path,
                    results: &mut results,
                    matched: false,
                    binary: false,
                };
                let searched =
                    panic::catch_unwind(AssertUnwindSafe(|| searcher.search(path, &mut sink)));
                if let Err(kind) = searched.unwrap_or(Err(OmissionKind::Unreadable)) {
                    record_omission(&mut lock(&self.batches).walk.omissions, kind, display_path);
                }
            }
            self.output.finish(batch, results);
            if files.is_empty() {
                return;
            }
        }
    }
}

/// One thread's searchers and buffer. Text is decoded first, so that a wildcard matches a byte that is not UTF-8.
struct FileSearcher<'a> {
    request: &'a GrepRequest,
    content: Vec<u8>,
    max_buffer: usize,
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
        let whole = builder.build();
        let max_buffer = MAX_BUFFER_BYTES.min((memory::limit() / 32) as usize);
        builder
            .binary_detection(BinaryDetection::quit(0))
            .encoding(Encoding::new("utf-8").ok())
            .heap_limit(Some(max_buffer));
        Self {
            request,
            content: Vec::new(),
            max_buffer,
            whole,
            streamed: builder.build(),
        }
    }

    fn search(&mut self, path: &Path, sink: &mut Collector<'_>) -> Result<(), OmissionKind> {
        match self.read_and_search(path, sink) {
            Err(error) if error.raw_os_error().is_some() => Err(OmissionKind::Unreadable),
            // Any error that is not from the OS is the searcher's heap limit.
            Err(_) => Err(OmissionKind::TooLarge),
            Ok(()) if sink.binary => Err(OmissionKind::Binary),
            Ok(())
                if !sink.matched
                    && !self.request.pattern.is_ascii()
                    && files::is_malformed(path).unwrap_or(false) =>
            {
                Err(OmissionKind::NotUtf8)
            }
            Ok(()) => Ok(()),
        }
    }

    /// Decoding a whole file that is UTF-8 already copies nothing, so only a large one is streamed.
    fn read_and_search(&mut self, path: &Path, sink: &mut Collector<'_>) -> io::Result<()> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let max_bytes = if self.request.multiline {
            self.max_buffer
        } else {
            MAX_UNSTREAMED_BYTES
        };
        self.content.clear();
        while self.content.len() <= max_bytes {
            self.content.reserve(MAX_UNSTREAMED_BYTES.min(max_bytes));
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

/// Collects the matching lines of one file.
struct Collector<'a> {
    output: &'a OrderedOutput<'a>,
    files_only: bool,
    matcher: &'a RegexMatcher,
    batch: usize,
    display_path: &'a str,
    results: &'a mut Results,
    matched: bool,
    binary: bool,
}

impl Collector<'_> {
    /// Adds a line to the results. Returns whether to keep searching.
    fn add(&mut self, number: u64, bytes: &[u8], context: bool) -> bool {
        let bytes = bytes.strip_suffix(b"\n").unwrap_or(bytes);
        let text = String::from_utf8_lossy(bytes.strip_suffix(b"\r").unwrap_or(bytes));
        let mut line = Line {
            number,
            context,
            ..Line::default()
        };
        if text.len() <= LONG_LINE_WINDOW {
            line.text = text.into_owned();
        } else {
            let found = match self.matcher.find(text.as_bytes()) {
                Ok(Some(found)) => found.start(),
                _ => 0,
            };
            let start = text.floor_char_boundary(
                found
                    .saturating_sub(BYTES_BEFORE_MATCH)
                    .min(text.len() - LONG_LINE_WINDOW),
            );
            let end = text.ceil_char_boundary(start + LONG_LINE_WINDOW);
            line.characters_before = text[..start].chars().count() as u64;
            line.characters_after = text[end..].chars().count() as u64;
            line.text = text[start..end].to_owned();
        }
        self.results.add(self.display_path, Some(line));
        !self.results.is_full() || self.output.send_partial(self.batch, self.results).is_ok()
    }
}

impl Sink for Collector<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch<'_>) -> io::Result<bool> {
        self.matched = true;
        if self.files_only {
            self.results.add(self.display_path, None);
            return Ok(false);
        }
        let first_number = found.line_number().unwrap_or(1);
        for (number, line) in (first_number..).zip(found.lines()) {
            if !self.add(number, line, false) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext<'_>) -> io::Result<bool> {
        Ok(self.add(line.line_number().unwrap_or(1), line.bytes(), true))
    }

    fn binary_data(&mut self, _: &Searcher, _: u64) -> io::Result<bool> {
        self.binary = true;
        Ok(false)
    }
}
