//! Turns a page, a PDF or a feed into text.
//!
//! A hostile file can make a parser recurse, loop or allocate without end. So each runs in a process of its own, with no
//! environment and with limits, and costs only its own call.

use std::{
    io::{self, Read, Write},
    process::Stdio,
    time::Duration,
};

use encoding_rs::{Encoding, UTF_8};
use nix::sys::resource::{Resource, setrlimit};
use sandboxd_proto::{Failure, Reason, Result};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::Semaphore,
};
use url::Url;

use super::{feed, html, pdf};

/// The one variable of a reader.
const MARK: &str = "SANDBOXCTL_READER_OF_PAGES";
const TIME: Duration = Duration::from_secs(30);
const MAX_MEMORY: u64 = 2 << 30;
const MAX_TEXT: usize = 20 << 20;
const MAX_ITEMS: usize = 100;
const MAX_FIELD: usize = 8192;
/// The largest text, with every character escaped.
const MAX_ANSWER: u64 = 128 << 20;

/// So many run at once, and more wait.
static READERS: Semaphore = Semaphore::const_new(4);

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) enum Format {
    Html,
    Pdf,
    Feed,
    /// DuckDuckGo's page of results.
    Results,
}

#[derive(Deserialize, Serialize)]
struct Job {
    format: Format,
    url: String,
    /// What the server's header declared.
    charset: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Extracted {
    pub title: String,
    pub text: String,
    pub items: Vec<Item>,
    /// How many items there were.
    pub total: usize,
    /// Some of the text could not be read, or was too much.
    pub partial: bool,
    /// Some bytes were not valid in the charset.
    pub malformed: bool,
}

/// An entry of a feed, or a hit of a search.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Item {
    pub title: String,
    pub url: String,
    pub published: Option<String>,
    pub summary: String,
}

pub(crate) async fn extract(
    format: Format,
    body: Vec<u8>,
    url: &Url,
    charset: Option<&'static Encoding>,
) -> Result<Extracted> {
    let job =
        serde_json::json!(Job { format, url: url.to_string(), charset: charset.map(|charset| charset.name().into()) });
    let (mut command, _turn) = (tokio::process::Command::new("/proc/self/exe"), READERS.acquire().await);
    command
        .env_clear()
        .env(MARK, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| Failure::io("start the reader of pages", error))?;
    let exchange = async {
        let (mut answer, mut input) = (Vec::new(), child.stdin.take()?);
        input.write_all(format!("{job}\n").as_bytes()).await.and(input.write_all(&body).await).ok()?;
        drop((input, body));
        child.stdout.take()?.take(MAX_ANSWER).read_to_end(&mut answer).await.ok()?;
        serde_json::from_slice::<Result<Extracted, String>>(&answer).ok()
    };
    let answer = tokio::time::timeout(TIME, exchange).await.ok().flatten();
    let answer = answer.ok_or_else(|| {
        Reason::LimitExceeded.because("it is damaged, or too complex to read").hint("try another source")
    })?;
    answer.map_err(|problem| Reason::InvalidInput.because(problem))
}

/// The program may be any that uses this library, so a reader takes its process over before `main`.
#[used]
#[allow(unsafe_code, reason = "the loader calls it once, with the C library ready, and it touches no other state")]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn serve_if_asked() {
        if std::env::var_os(MARK).is_some() {
            std::process::exit(serve().is_err().into());
        }
    }
    serve_if_asked
};

/// A job on the first line of standard input, and then the file.
fn serve() -> Result<()> {
    let limits =
        [(Resource::RLIMIT_DATA, MAX_MEMORY), (Resource::RLIMIT_CPU, TIME.as_secs()), (Resource::RLIMIT_CORE, 0)];
    // Only a lower limit that is already there makes this fail.
    for (resource, most) in limits {
        let _ = setrlimit(resource, most, most);
    }
    let run = || {
        let (mut line, mut body) = (String::new(), Vec::new());
        io::stdin().read_line(&mut line).and_then(|_| io::stdin().read_to_end(&mut body))?;
        let job: Job = serde_json::from_str(&line)?;
        io::stdout()
            .write_all(&serde_json::to_vec(&convert(&job, &body).map(Extracted::bounded))?)
            .and_then(|()| io::stdout().flush())
    };
    run().map_err(|error| Failure::io("extract the text", error))
}

/// Its errors are our own words, and hold nothing of the file.
fn convert(job: &Job, body: &[u8]) -> Result<Extracted, &'static str> {
    let url = Url::parse(&job.url).map_err(|_| "the address is not valid")?;
    let declared = job.charset.as_ref().and_then(|name| Encoding::for_label(name.as_bytes()));
    // A byte-order mark wins over the header, and that over the page's own word.
    let decoded = || declared.or_else(|| html::declared_charset(body)).unwrap_or(UTF_8).decode(body);
    match job.format {
        Format::Html => {
            let (text, _, malformed) = decoded();
            Ok(Extracted { malformed, ..html::to_markdown(&text, &url)? })
        }
        Format::Results => html::search_results(&decoded().0, &url),
        Format::Feed => feed::read(&decoded().0, &url),
        Format::Pdf => pdf::read(body),
    }
}

impl Extracted {
    /// A small file can stand for a great deal of text, and the controller holds all that it is given.
    fn bounded(mut self) -> Self {
        let cut = |text: &mut String, most| text.truncate(text.floor_char_boundary(most));
        (self.partial, self.total) = (self.partial || self.text.len() > MAX_TEXT, self.items.len());
        cut(&mut self.text, MAX_TEXT);
        self.items.truncate(MAX_ITEMS);
        let fields = self.items.iter_mut().flat_map(|item| [&mut item.title, &mut item.url, &mut item.summary]);
        fields.chain([&mut self.title]).for_each(|field| cut(field, MAX_FIELD));
        self
    }
}
