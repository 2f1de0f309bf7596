//! Turns a page, a PDF or a feed into text, in a process apart.

use encoding_rs::Encoding;
use sandboxctl_host::worker::{Worker, register_worker};
use sandboxd_proto::{Reason, Result};
use serde::{Deserialize, Serialize};
use url::Url;

use super::{charset, feed, html, pdf};

const MAX_TEXT: usize = 20 << 20;
const MAX_ITEMS: usize = 100;
const MAX_FIELD: usize = 8192;

static READER: Worker<Job, Result<Extracted, String>> = Worker {
    name: "reader of pages",
    cpu_seconds: 30,
    work: |job, body| Ok(convert(&job, body)?.bounded()),
};
register_worker!(READER);

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Format {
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
pub struct Extracted {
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
pub struct Item {
    pub title: String,
    pub url: String,
    pub published: Option<String>,
    pub summary: String,
}

pub async fn extract(
    format: Format,
    body: Vec<u8>,
    url: &Url,
    charset: Option<&'static Encoding>,
) -> Result<Extracted> {
    let job = Job {
        format,
        url: url.to_string(),
        charset: charset.map(|charset| charset.name().into()),
    };
    let answer = READER.ask(job, body).await?.ok_or_else(|| {
        Reason::LimitExceeded
            .because("it is damaged, or too complex to read")
            .hint("try another source")
    })?;
    answer.map_err(|problem| Reason::InvalidInput.because(problem))
}

/// Its errors are our own words, and hold nothing of the file.
fn convert(job: &Job, body: &[u8]) -> Result<Extracted, &'static str> {
    let url = Url::parse(&job.url).map_err(|_| "the address is not valid")?;
    let declared = job
        .charset
        .as_ref()
        .and_then(|name| Encoding::for_label(name.as_bytes()));
    // A byte-order mark wins over the header, and that over the page's own word.
    let decoded = || charset::decode(body, declared.or_else(|| html::declared_charset(body)));
    match job.format {
        Format::Html => {
            let page = decoded();
            Ok(Extracted {
                malformed: page.is_malformed,
                ..html::to_markdown(&page.text, &url)?
            })
        }
        Format::Results => html::search_results(&decoded().text, &url),
        Format::Feed => feed::read(&decoded().text, &url),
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
        let fields = self
            .items
            .iter_mut()
            .flat_map(|item| [&mut item.title, &mut item.url, &mut item.summary]);
        fields
            .chain([&mut self.title])
            .for_each(|field| cut(field, MAX_FIELD));
        self
    }
}
