//! `status` and `inbox count`: where a document stands, and where entries are.

use clap::Args;
use o3o_webhook_core::{Counts, Inbox, Share};
use serde_json::{Value, json};

use crate::Result;
use crate::entries::{print_entries, summarize_entry};
use crate::store_options::StoreOptions;
use crate::terminal::{cell, say, table};

#[derive(Args)]
pub struct StatusCommand {
    /// The document key, as in the editor config
    key: String,
    #[command(flatten)]
    store_options: StoreOptions,
}

impl StatusCommand {
    pub async fn run(self) -> Result {
        let status = self.store_options.open_inbox().await?.status(&self.key).await?;
        let entries: Vec<_> = status.entries.iter().map(summarize_entry).collect();
        let fields = json!({
            "key": self.key, "document": status.document_id, "version": status.version, "closed": status.is_closed,
            "entries": entries,
        });
        if self.store_options.json {
            return say(fields.to_string());
        }
        ["key", "document", "version", "closed"]
            .iter()
            .try_for_each(|name| say(format!("{name:<10}{}", cell(&fields[name]))))?;
        match (entries.is_empty(), status.version) {
            (false, _) => print_entries(&entries),
            (true, Some(_)) => say("nothing is waiting or dead"),
            (true, None) => say("nothing is known of this key: check --namespace and --tenant, or it has been pruned"),
        }
    }
}

pub async fn count(inbox: &Inbox, as_json: bool) -> Result {
    let row = |Share { namespace, tenant, counts: Counts { ready, retrying, dead, oldest }, .. }| {
        let oldest = oldest.map(|time| format!("{time:.0}"));
        json!({ "namespace": namespace, "tenant": tenant, "ready": ready, "retrying": retrying, "dead": dead, "oldest": oldest })
    };
    let rows: Vec<_> = inbox.count_everywhere().await?.into_iter().map(row).collect();
    match (as_json, rows.is_empty()) {
        (true, _) => say(Value::from(rows).to_string()),
        (false, true) => say("no entries in this store"),
        (false, false) => table(&["namespace", "tenant", "ready", "retrying", "dead", "oldest"], &rows),
    }
}
