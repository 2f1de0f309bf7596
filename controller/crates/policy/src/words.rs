//! Reads one shell word: what it is once its quotes are gone, and whether the shell would make anything else of it.

use sandboxctl_config::wildcard;

#[derive(Clone, Debug, Default)]
pub(super) struct Word {
    pub text: String,
    /// Where in `text` a `*` stood outside quotes.
    pub stars: Vec<usize>,
    /// It holds another thing that the shell expands into names: `?`, `[`, braces or a leading `~`.
    pub expands: bool,
}

impl Word {
    pub(super) fn plain(text: &str) -> Self {
        Self {
            text: text.to_owned(),
            ..Self::default()
        }
    }

    pub(super) fn is_literal(&self) -> bool {
        self.stars.is_empty() && !self.expands
    }

    /// Whether `text` is this word, with anything in place of each `*`.
    pub(super) fn covers(&self, text: &str) -> bool {
        let starts = [0]
            .into_iter()
            .chain(self.stars.iter().map(|star| star + 1));
        let ends = self.stars.iter().copied().chain([self.text.len()]);
        wildcard(
            starts.zip(ends).map(|(start, end)| &self.text[start..end]),
            text,
        )
    }

    /// Reads the word at the start of `source`, and returns what follows it. The error names what is not plain text.
    pub(super) fn read(source: &str) -> Result<(Self, &str), &'static str> {
        const SUBSTITUTION: &str = "a substitution";
        let (mut word, mut quote, mut characters) =
            (Self::default(), None, source.char_indices().peekable());
        while let Some((index, character)) = characters.next() {
            let next = characters.peek().map(|(_, next)| *next);
            match (quote, character) {
                (None, ' ' | '\t' | '\n' | ';' | '&' | '|' | '<' | '>' | '(' | ')') => {
                    return Ok((word, &source[index..]));
                }
                (None, '#') if index == 0 => return Ok((word, source)),
                (None, '\'' | '"') => quote = Some(character),
                (Some(open), _) if character == open => quote = None,
                (Some('\''), _) => word.text.push(character),
                (Some(_), '$') if next == Some('"') => word.text.push('$'),
                (_, '$' | '`') => return Err(SUBSTITUTION),
                (_, '\\') => match next {
                    None | Some('\n') => return Err("a word that goes on in the next line"),
                    Some(next) if quote.is_none() || "$`\"\\".contains(next) => {
                        word.text.extend(characters.next().map(|_| next))
                    }
                    Some(_) => word.text.push('\\'),
                },
                (Some(_), _) => word.text.push(character),
                (None, _) if character.is_control() || character.is_whitespace() => {
                    return Err("a control character or an unusual space");
                }
                (None, _) => {
                    word.stars
                        .extend((character == '*').then_some(word.text.len()));
                    // Braces expand only around a comma or `..`, which leaves `HEAD@{1}` as it is.
                    let closes_a_list = character == '}'
                        && word
                            .text
                            .split_once('{')
                            .is_some_and(|(_, list)| list.contains(',') || list.contains(".."));
                    word.expands |= closes_a_list
                        || "?[".contains(character)
                        || (character == '~' && (index == 0 || word.text.ends_with(['=', ':'])));
                    word.text.push(character);
                }
            }
        }
        if quote.is_some() {
            Err("a quote that is not closed")
        } else {
            Ok((word, ""))
        }
    }

    /// Shell text that reads back as this word, if it is literal.
    pub(super) fn quoted(&self) -> String {
        let is_plain =
            |character: char| character.is_ascii_alphanumeric() || "-_./:,=+@%".contains(character);
        if !self.is_literal() || (!self.text.is_empty() && self.text.chars().all(is_plain)) {
            return self.text.clone();
        }
        format!("'{}'", self.text.replace('\'', r"'\''"))
    }
}
