//! The entries that `inbox retry` and `inbox discard` work on, and what came of that.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use o3o_webhook_core::{Selection, Tally};
use serde_json::json;

use crate::Result;
use crate::terminal::say;

/// Ids, or conditions that must all hold.
#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct Which {
    /// These entries
    #[arg(value_name = "ID", conflicts_with_all = ["all", "dead", "key", "error"])]
    pub ids: Vec<u64>,
    /// Every entry: waiting, retrying or dead
    #[arg(long, conflicts_with_all = ["dead", "key", "error"])]
    all: bool,
    /// Only dead letters
    #[arg(long)]
    dead: bool,
    /// Only the entries of this document key or job id
    #[arg(long, value_name = "KEY")]
    key: Option<String>,
    /// Only the entries whose last error contains this text
    // An unset shell variable must not select everything.
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    error: Option<String>,
}

impl Which {
    /// `None` if ids were given.
    pub fn selection(&self) -> Option<Selection> {
        let selection = if self.dead { Selection::dead() } else { Selection::all() };
        let selection = self.key.iter().fold(selection, Selection::key);
        self.ids.is_empty().then(|| self.error.iter().fold(selection, Selection::error))
    }
}

/// Keeps one line of a terminal up to date, and writes nothing to a file or pipe.
pub fn progress(total: usize) -> impl FnMut(Tally) + Send {
    let (is_terminal, mut next) = (stderr().is_terminal(), Instant::now());
    move |tally| {
        let is_last = tally.total() == total as u64;
        if is_terminal && (is_last || Instant::now() >= next) {
            eprint!("\r{} of {total}{}", tally.total(), if is_last { "\n" } else { "" });
            next = Instant::now() + Duration::from_millis(100);
        }
    }
}

/// Fails if an entry was left as it was. `done` is the word for the others.
pub fn report(Tally { changed, gone, busy, unreadable, .. }: Tally, done: &str, as_json: bool) -> Result {
    say(match (as_json, gone) {
        (true, _) => json!({ done: changed, "gone": gone, "busy": busy, "unreadable": unreadable }).to_string(),
        (false, 0) => format!("{changed} {done}"),
        (false, _) => format!("{changed} {done}, {gone} gone"),
    })?;
    let left =
        [(busy, "a handler is busy with them: try later"), (unreadable, "they are unreadable: see them with `show`")];
    let left: Vec<_> =
        left.iter().filter(|it| it.0 > 0).map(|(count, why)| format!("{count} left, as {why}")).collect();
    if left.is_empty() { Ok(()) } else { Err(left.join("; ").into()) }
}
