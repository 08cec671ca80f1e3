//! Inbox entries as JSON and as a table.

use o3o_webhook_core::{Due, InboxEntry, Timestamp};
use serde_json::{Value, json};

use crate::Result;
use crate::terminal::table;

pub const COLUMNS: [&str; 8] = ["id", "state", "event", "subject", "version", "received", "attempts", "last_error"];

/// With a column for the tenant, if any has one.
pub fn print_entries(rows: &[Value]) -> Result {
    let tenant = rows.iter().any(|row| !row["tenant"].is_null()).then_some("tenant");
    table(&COLUMNS[..2].iter().copied().chain(tenant).chain(COLUMNS[2..].iter().copied()).collect::<Vec<_>>(), rows)
}

pub fn summarize_entry(entry: &InboxEntry) -> Value {
    let event = entry.delivery.as_ref().map(|delivery| delivery.event());
    let document = event.and_then(|event| event.document());
    let (state, next_attempt) = match entry.due {
        Due::Never => ("dead", None),
        Due::At(time) if time > Timestamp::now() => ("retrying", Some(format!("{time:.0}"))),
        _ => ("ready", None),
    };
    json!({
        "id": entry.id,
        "state": state,
        "event": event.map(|event| event.name()),
        "subject": event.and_then(|event| event.subject()),
        "tenant": entry.tenant,
        "version": document.map(|document| document.version),
        "title": document.map(|document| &document.title),
        "delivery": entry.delivery.as_ref().map(|delivery| delivery.id()),
        "received": format!("{:.0}", entry.received_at),
        "attempts": entry.attempts,
        "crashes": entry.crashes,
        "next_attempt": next_attempt,
        "last_error": entry.last_error,
    })
}
