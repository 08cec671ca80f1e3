//! Errors as text that is fit for a log.

use std::error::Error;

/// Longest description that is logged and stored, in characters.
const MAX_TEXT: usize = 1000;

pub(crate) fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// An error and its causes, fit for a log.
pub(crate) fn describe(error: &(dyn Error + 'static)) -> String {
    let mut causes: Vec<_> = chain(error).map(ToString::to_string).collect();
    // Some errors print their cause as well as return it.
    causes.dedup_by(|cause, error| error.ends_with(cause.as_str()));
    scrub(&causes.join(": "))
}

/// One short line with no query in it. HTTP clients quote the URL that failed, signature and all.
pub(crate) fn scrub(text: &str) -> String {
    let words = text.split_whitespace().map(|word| match word.split_once('?') {
        Some((public, query)) if query.contains('=') => format!("{public}?…"),
        _ => word.to_owned(),
    });
    words.collect::<Vec<_>>().join(" ").chars().take(MAX_TEXT).collect()
}

/// Returns the first 200 characters of a key or a name, for a log field.
pub(crate) fn truncate_field(text: &str) -> &str {
    const MAX_CHARS: usize = 200;
    let end = (text.len() > MAX_CHARS).then(|| text.char_indices().nth(MAX_CHARS)).flatten();
    end.map_or(text, |(end, _)| &text[..end])
}
