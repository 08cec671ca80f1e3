//! The options that `inbox` and `status` share.

use clap::Args;
use o3o_webhook_core::{Inbox, store};

use crate::Result;

/// Which store to look at, and how to print.
#[derive(Args)]
pub struct StoreOptions {
    /// sqlite:PATH or postgres://…; give a password in PGPASSWORD
    #[arg(long, global = true, value_name = "URL", env = "O3O_WEBHOOK_STORE", hide_env_values = true)]
    store: Option<String>,
    /// The receiver's namespace, if it has one
    #[arg(long, global = true, value_name = "NAME")]
    namespace: Option<String>,
    /// Only this tenant
    #[arg(long, global = true, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    tenant: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl StoreOptions {
    pub async fn open_inbox(&self) -> Result<Inbox> {
        let location = self.store.as_deref().ok_or("give --store sqlite:PATH or --store postgres://…")?;
        let inbox = Inbox::new(store::open_existing(location).await?);
        Ok(inbox
            .namespace(self.namespace.as_deref().unwrap_or_default())
            .tenant(self.tenant.as_deref().unwrap_or_default()))
    }
}
