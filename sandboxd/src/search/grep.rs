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
    fs::{self, OFlags},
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

/// What a search returns for a file that matches.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Lines,
    Path,
    Count,
}

impl Mode {
    fn of(request: &GrepRequest) -> Self {
        if request.count_only {
            Self::Count
        } else if request.files_only {
            Self::Path
        } else {
            Self::Lines
        }
    }
}

/// Hands out the walk's files in numbered batches.
struct Batches<'a> {
    walk: Walk<'a>,
    next_number: usize,
    /// How many more results the search needs. Only finished batches have been subtracted.
    wanted: u64,
}

impl Batches<'_> {
    /// Returns the next batch's number and files. There are no files once the walk has ended, or enough is found.
    fn next(&mut self) -> (usize, Vec<PathBuf>) {
        let number = self.next_number;
        self.next_number += 1;
        if self.wanted == 0 {
            return (number, Vec::new());
        }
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
            wanted: match request.stop_after {
                0 => u64::MAX,
                limit => limit,
            },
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
            let mut batches = lock(&self.batches);
            let (batch, files) = batches.next();
            // Every finished batch comes before this one, so its results count towards the limit.
            let wanted = batches.wanted;
            drop(batches);
            let mut found = 0;
            let mut results = Results::default();
            for path in &files {
                if found >= wanted {
                    break;
                }
                let display_path = display_path(path, self.context);
                let mut sink = Collector {
                    output: &self.output,
                    mode: Mode::of(self.request),
                    wanted: wanted - found,
                    matcher,
                    batch,
                    display_path: &display_path,
                    results: &mut results,
                    matching_lines: 0,
                    binary: false,
                };
                let searched =
                    panic::catch_unwind(AssertUnwindSafe(|| searcher.search(path, &mut sink)));
                found += sink.finish();
                if let Err(kind) = searched.unwrap_or(Err(OmissionKind::Unreadable)) {
                    record_omission(&mut lock(&self.batches).walk.omissions, kind, display_path);
                }
            }
            let mut batches = lock(&self.batches);
            batches.wanted = batches.wanted.saturating_sub(found);
            drop(batches);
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
        let returns_lines = Mode::of(request) == Mode::Lines;
        let context = if returns_lines {
            request.context as usize
        } else {
            0
        };
        let mut builder = SearcherBuilder::new();
        builder
            .before_context(context)
            .after_context(context)
            .line_number(returns_lines)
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
        self.content.clear();
        match self.read_and_search(path, sink) {
            _ if files::utf32_name(&self.content).is_some() => Err(OmissionKind::Utf32),
            Err(error) if error.raw_os_error().is_some() => Err(OmissionKind::Unreadable),
            // Any error that is not from the OS is the searcher's heap limit.
            Err(_) => Err(OmissionKind::TooLarge),
            Ok(()) if sink.binary => Err(OmissionKind::Binary),
            Ok(())
                if sink.matching_lines == 0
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
        let file = File::from(fs::open(path, flags, fs::Mode::empty())?);
        let mut max_bytes = if self.request.multiline {
            self.max_buffer
        } else {
            MAX_UNSTREAMED_BYTES
        };
        while self.content.len() <= max_bytes {
            self.content.reserve(MAX_UNSTREAMED_BYTES.min(max_bytes));
            if rustix::io::read(&file, spare_capacity(&mut self.content))? == 0 {
                return self.search_whole(sink);
            }
            if files::utf32_name(&self.content).is_some() {
                return Ok(());
            }
            // Only the whole file can show that its lines end in CR.
            if max_bytes < self.max_buffer && files::has_cr_endings(&self.content) {
                max_bytes = self.max_buffer;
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
        // A pattern that spells out CR gets the endings as they are.
        let pattern = &self.request.pattern;
        if !pattern.contains('\r') && !pattern.contains(r"\r") {
            if files::has_cr_endings(text.as_bytes()) {
                text = text.replace('\r', "\n").into();
            } else if self.request.multiline {
                // So that `\n` in a pattern matches in any file.
                text = text.replace("\r\n", "\n").into();
            }
        }
        self.whole.search_slice(sink.matcher, text.as_bytes(), sink)
    }
}

/// Collects the matching lines of one file.
struct Collector<'a> {
    output: &'a OrderedOutput<'a>,
    mode: Mode,
    /// The number of results after which the search of this file can stop.
    wanted: u64,
    matcher: &'a RegexMatcher,
    batch: usize,
    display_path: &'a str,
    results: &'a mut Results,
    matching_lines: u64,
    binary: bool,
}

impl Collector<'_> {
    /// Ends the file, and returns how many results it has added.
    fn finish(self) -> u64 {
        if self.matching_lines == 0 {
            return 0;
        }
        match self.mode {
            Mode::Lines => return self.matching_lines,
            Mode::Path => self.results.add(self.display_path, None),
            Mode::Count => self
                .results
                .add_count(self.display_path, self.matching_lines),
        }
        1
    }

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
        self.matching_lines += found.lines().count() as u64;
        if self.mode != Mode::Lines {
            return Ok(self.mode == Mode::Count);
        }
        let first_number = found.line_number().unwrap_or(1);
        for (number, line) in (first_number..).zip(found.lines()) {
            if !self.add(number, line, false) {
                return Ok(false);
            }
        }
        Ok(self.matching_lines < self.wanted)
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext<'_>) -> io::Result<bool> {
        Ok(self.add(line.line_number().unwrap_or(1), line.bytes(), true))
    }

    fn binary_data(&mut self, _: &Searcher, _: u64) -> io::Result<bool> {
        self.binary = true;
        Ok(false)
    }
}
