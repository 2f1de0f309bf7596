//! Parses one shell word: its text without quotes, and whether the shell would expand it.

use sandboxctl_config::matches_wildcard;

#[derive(Clone, Debug, Default)]
pub(crate) struct Word {
    /// The word with its quotes and escapes removed.
    pub text: String,
    /// The offset in `text` of each `*` that was not quoted.
    wildcards: Vec<usize>,
    /// The word has something other than `*` that the shell expands: `?`, `[`, braces or a leading `~`.
    pub has_expansion: bool,
}

impl Word {
    pub(crate) fn literal(text: &str) -> Self {
        Self {
            text: text.to_owned(),
            ..Self::default()
        }
    }

    /// A word whose value is known only when the script runs, such as `$A`.
    pub(crate) fn unknown() -> Self {
        Self {
            has_expansion: true,
            ..Self::default()
        }
    }

    /// Parses the word at the start of `source`, and returns it with the text that follows. The error names the
    /// construct that is not plain text.
    pub(crate) fn parse(source: &str) -> Result<(Self, &str), &'static str> {
        let mut word = Self::default();
        let mut open_quote = None;
        let mut characters = source.char_indices().peekable();
        while let Some((index, character)) = characters.next() {
            let next = characters.peek().map(|(_, next)| *next);
            match (open_quote, character) {
                // White space, an operator or a comment ends the word.
                (None, ' ' | '\t' | '\n' | ';' | '&' | '|' | '<' | '>' | '(' | ')') => {
                    return Ok((word, &source[index..]));
                }
                (None, '#') if index == 0 => return Ok((word, source)),

                (None, '\'' | '"') => open_quote = Some(character),
                (Some(quote), _) if character == quote => open_quote = None,
                // Nothing is special in single quotes. In the arms below, an open quote is a double quote.
                (Some('\''), _) => word.text.push(character),

                (Some(_), '$') if next == Some('"') => word.text.push('$'),
                (_, '$' | '`') => return Err("a substitution"),
                (_, '\\') => match next {
                    None | Some('\n') => return Err("a word that continues on the next line"),
                    Some(escaped) if open_quote.is_none() || "$`\"\\".contains(escaped) => {
                        word.text.push(escaped);
                        characters.next();
                    }
                    Some(_) => word.text.push('\\'),
                },
                (Some(_), _) => word.text.push(character),

                (None, _) if character.is_control() || character.is_whitespace() => {
                    return Err("a control character or an unusual space");
                }
                (None, _) => word.push_unquoted(character, index == 0),
            }
        }
        if open_quote.is_some() {
            return Err("a quote that is not closed");
        }
        Ok((word, ""))
    }

    /// Appends a character that is neither quoted nor escaped, and records whether the shell would expand it.
    fn push_unquoted(&mut self, character: char, is_first: bool) {
        match character {
            '*' => self.wildcards.push(self.text.len()),
            '?' | '[' => self.has_expansion = true,
            '~' if is_first || self.text.ends_with(['=', ':']) => self.has_expansion = true,
            '}' if self.has_open_brace_list() => self.has_expansion = true,
            _ => {}
        }
        self.text.push(character);
    }

    /// Braces expand only around a comma or `..`, so `HEAD@{1}` is literal.
    fn has_open_brace_list(&self) -> bool {
        let Some((_, list)) = self.text.split_once('{') else {
            return false;
        };
        list.contains(',') || list.contains("..")
    }

    /// Whether the shell passes the word on unchanged.
    pub(crate) fn is_literal(&self) -> bool {
        self.wildcards.is_empty() && !self.has_expansion
    }

    pub(crate) fn is_option(&self) -> bool {
        self.text.starts_with('-')
    }

    pub(crate) fn ends_in_wildcard(&self) -> bool {
        self.wildcards
            .last()
            .is_some_and(|offset| offset + 1 == self.text.len())
    }

    /// Whether `text` equals this word, with any text in place of each unquoted `*`.
    pub(crate) fn matches(&self, text: &str) -> bool {
        let after_wildcards = self.wildcards.iter().map(|offset| offset + 1);
        let starts = [0].into_iter().chain(after_wildcards);
        let ends = self.wildcards.iter().copied().chain([self.text.len()]);
        let literal_parts = starts.zip(ends).map(|(start, end)| &self.text[start..end]);
        matches_wildcard(literal_parts, text)
    }

    /// Returns shell text that parses back to this word, if the word is literal. Any other word is left unquoted.
    pub(crate) fn quoted(&self) -> String {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:,=+@%".contains(c);
        let needs_quotes = self.text.is_empty() || !self.text.chars().all(is_plain);
        if self.is_literal() && needs_quotes {
            format!("'{}'", self.text.replace('\'', r"'\''"))
        } else {
            self.text.clone()
        }
    }
}

/// The name of a program without its directory.
pub(crate) fn base_name(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}
