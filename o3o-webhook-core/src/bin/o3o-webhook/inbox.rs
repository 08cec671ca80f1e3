//! `inbox`: what is stuck, and what to do about it.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Counts, Inbox, InboxEntry, Secrets};
use serde_json::{Value, json};

use crate::Result;
use crate::entries::{COLUMNS, print_entries, summarize_entry};
use crate::selection::{Which, progress, report};
use crate::status::count;
use crate::store_options::StoreOptions;
use crate::terminal::{cell, say, write_private};

#[derive(Args)]
pub struct InboxCommand {
    #[command(flatten)]
    store_options: StoreOptions,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// List entries, oldest first
    List {
        /// Dead letters only
        #[arg(long)]
        dead: bool,
        /// Start after this id
        #[arg(long, value_name = "ID", default_value_t = 0)]
        after: u64,
        /// At most this many
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: usize,
    },
    /// Count the entries of every namespace and tenant
    Count,
    /// Show one entry with its body, less the signatures of its links
    Show {
        id: u64,
        /// Also write the whole body to a new private file, to rescue its download by hand
        #[arg(long, value_name = "FILE")]
        save_body: Option<PathBuf>,
    },
    /// Have entries tried again
    Retry {
        #[command(flatten)]
        which: Which,
        /// Hand them over whatever the ordering rules say: a save may overwrite newer content, and a closed comes
        /// without its save
        #[arg(long, conflicts_with = "to")]
        force: bool,
        /// Instead, sign them anew and deliver them here, to an inline application
        #[arg(long, value_name = "URL", value_parser = crate::send::http_url)]
        to: Option<String>,
    },
    /// Delete entries for good
    Discard {
        #[command(flatten)]
        which: Which,
    },
}

impl InboxCommand {
    pub async fn run(self) -> Result {
        let inbox = self.store_options.open_inbox().await?;
        let (which, done) = match &self.action {
            &Action::List { dead, after, limit } => return self.list(&inbox, dead, after, limit).await,
            Action::Count => return count(&inbox, self.store_options.json).await,
            Action::Show { id, save_body } => return self.show(&find(&inbox, *id).await?, save_body.as_deref()),
            Action::Retry { which, to: Some(_), .. } => (which, "handled or superseded"),
            Action::Retry { which, to: None, .. } => (which, "due"),
            Action::Discard { which } => (which, "discarded"),
        };
        let Some(selection) = which.selection() else {
            // One mistyped id stops all of them. An entry that leaves later has been handled or superseded.
            for &id in &which.ids {
                find(&inbox, id).await?;
            }
            return self.one_by_one(&inbox, &which.ids, done).await;
        };
        let selected = inbox.select(selection).await?;
        let ids = selected.ids();
        let tally = match &self.action {
            Action::Retry { to: Some(_), .. } => return self.one_by_one(&inbox, &ids, done).await,
            Action::Retry { force: true, .. } => selected.force(progress(ids.len())).await?,
            Action::Retry { .. } => selected.retry(progress(ids.len())).await?,
            _ => selected.discard(progress(ids.len())).await?,
        };
        report(tally, done, self.store_options.json)
    }

    async fn one_by_one(&self, inbox: &Inbox, ids: &[u64], done: &str) -> Result {
        for &id in ids {
            let was_there = match &self.action {
                Action::Retry { to: Some(url), .. } => deliver(inbox, id, url).await?,
                Action::Retry { force: true, .. } => inbox.force(id).await?,
                Action::Retry { .. } => inbox.retry(id).await?,
                _ => inbox.discard(id).await?,
            };
            let result = if was_there { done } else { "gone" };
            say(if self.store_options.json {
                json!({ "id": id, "result": result }).to_string()
            } else {
                format!("{id}: {result}")
            })?;
        }
        Ok(())
    }

    async fn list(&self, inbox: &Inbox, dead: bool, after: u64, limit: usize) -> Result {
        let page = async |after, limit| {
            if dead { inbox.dead_letters(after, limit).await } else { inbox.list(after, limit).await }
        };
        let entries = page(after, limit).await?;
        let rows: Vec<_> = entries.iter().map(summarize_entry).collect();
        if let Some(last) = entries.last()
            && !page(last.id, 1).await?.is_empty()
        {
            eprintln!("there are more: continue with --after {}", last.id);
        }
        if rows.is_empty() {
            let text = nothing_listed(inbox).await?;
            if !self.store_options.json {
                return say(text);
            }
            eprintln!("{text}");
        }
        if self.store_options.json {
            return say(Value::from(rows).to_string());
        }
        print_entries(&rows)
    }

    fn show(&self, entry: &InboxEntry, save_body: Option<&Path>) -> Result {
        if let Some(path) = save_body {
            write_private(path, entry.body())?;
        }
        let mut fields = summarize_entry(entry);
        fields["body"] = serde_json::from_slice(entry.body()).unwrap_or_default();
        hide_queries(&mut fields["body"]);
        if self.store_options.json {
            return say(fields.to_string());
        }
        let names = COLUMNS.iter().chain(&["tenant", "title", "crashes", "next_attempt", "delivery", "body"]);
        names.into_iter().try_for_each(|name| say(format!("{name:<13}{}", cell(&fields[name]))))
    }
}

async fn nothing_listed(inbox: &Inbox) -> Result<String> {
    let Counts { ready, retrying, dead, .. } = inbox.count().await?;
    Ok(if ready + retrying + dead > 0 {
        format!("no entries match, but this namespace has {ready} ready, {retrying} retrying and {dead} dead")
    } else if inbox.count_everywhere().await?.is_empty() {
        "no entries in this namespace, or in any other".to_owned()
    } else {
        "no entries here, but other namespaces or tenants have some: see `inbox count`".to_owned()
    })
}

async fn find(inbox: &Inbox, id: u64) -> Result<InboxEntry> {
    Ok(inbox.get(id).await?.ok_or_else(|| format!("this namespace has no entry {id}"))?)
}

/// The application removes the entry when it has handled it. Doing that here could lose the event.
async fn deliver(inbox: &Inbox, id: u64, url: &str) -> Result<bool> {
    let Some(entry) = inbox.get(id).await? else { return Ok(false) };
    let delivery = entry.delivery.ok_or_else(|| format!("entry {id} is unreadable"))?;
    let callback = TestCallback::raw(delivery.event().name(), delivery.body().clone()).delivery_id(delivery.id());
    let (status, _) = crate::send::post(&callback.signed_with(Secrets::from_env()?), url).await?;
    match inbox.get(id).await? {
        _ if !status.is_success() => Err(format!("entry {id} was answered {status}, and stays in the inbox").into()),
        Some(_) => {
            Err(format!("entry {id} was answered {status}, yet is still in the inbox: see the application's log")
                .into())
        }
        None => Ok(true),
    }
}

/// Links are found by their look, since a new event may keep one under any name.
fn hide_queries(value: &mut Value) {
    match value {
        Value::String(text) if text.contains("://") || text.starts_with('/') => {
            if let Some(mark) = text.find('?') {
                text.replace_range(mark + 1.., "…");
            }
        }
        Value::Array(items) => items.iter_mut().for_each(hide_queries),
        Value::Object(members) => members.values_mut().for_each(hide_queries),
        _ => {}
    }
}
