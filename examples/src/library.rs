//! Documents that people upload, read, and edit in O3O. The receiver looks after their keys.

use std::env;
use std::path::{Path, PathBuf};

use o3o_webhook_core::auth::{EmbedConfig, EmbedTokens, Token};
use o3o_webhook_core::{Downloader, Receiver, ReceiverBuilder, Secrets, SqliteStore, Timestamp, Worker};

use crate::shelf::Shelf;

/// The largest upload, in bytes.
pub const MAX_UPLOAD: usize = 100 << 20;

/// What the routes share.
#[derive(Debug, Clone)]
pub struct Library {
    /// Takes O3O's callbacks.
    pub receiver: Receiver,
    /// Keeps the documents.
    pub shelf: Shelf,
    tokens: EmbedTokens,
    /// This application's address, as O3O reaches it.
    own_url: String,
}

impl Library {
    /// Keeps its data in the working directory. It reads the callback secret, `O3O_EMBED_JWT_SECRET` and, where
    /// set, `O3O_URL`, `O3O_PUBLIC_URL` and `APP_URL`.
    pub fn from_env() -> anyhow::Result<Self> {
        let mut downloader = Downloader::new(&env::var("O3O_URL").unwrap_or("http://localhost:8080".to_owned()))?;
        if let Ok(public) = env::var("O3O_PUBLIC_URL") {
            downloader = downloader.public_base(&public)?;
        }
        let receiver = Receiver::builder(Secrets::from_env()?, SqliteStore::open("o3o.db")?);
        let own_url = env::var("APP_URL").unwrap_or("http://127.0.0.1:3000".to_owned());
        Self::new(receiver, Shelf::open(PathBuf::from("."), downloader)?, EmbedTokens::from_env()?, &own_url)
    }

    /// The receiver's store must be the shelf's SQLite file.
    pub fn new(receiver: ReceiverBuilder, shelf: Shelf, tokens: EmbedTokens, own_url: &str) -> anyhow::Result<Self> {
        let conflicts = shelf.clone();
        let receiver = receiver.on_conflict(async |conflict| Ok(conflicts.keep_conflict(conflict).await?)).build()?;
        Ok(Self { receiver, shelf, tokens, own_url: own_url.trim().trim_end_matches('/').to_owned() })
    }

    /// Stores what the receiver has recorded.
    pub fn worker(&self) -> Worker {
        let shelf = self.shelf.clone();
        Worker::new(self.receiver.clone(), async |delivery| Ok(shelf.apply(delivery).await?))
    }

    /// The token with which a browser opens the editor. A real application first checks who is asking.
    pub async fn editor_token(&self, name: &str) -> anyhow::Result<Option<Token>> {
        if self.shelf.current(name).await?.is_none() {
            return Ok(None);
        }
        let key = self.receiver.documents().open(name).await?;
        let encoded = percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC);
        let mut config = EmbedConfig::new(key, format!("{}/documents/{encoded}", self.own_url))
            .title(name)
            .user("u-1", "Example user")
            .callback_url(format!("{}/o3o/callback", self.own_url));
        config.document.file_type = Path::new(name).extension().map(|it| it.to_string_lossy().to_lowercase());
        Ok(Some(self.tokens.sign(&config, Timestamp::now())?))
    }

    /// Adds a document, or replaces its content.
    pub async fn upload(&self, name: &str, content: impl AsRef<[u8]> + Send + 'static) -> anyhow::Result<()> {
        self.receiver.documents().replace(name, |revision| self.shelf.add(name, revision, content)).await
    }

    /// A document's current content.
    pub async fn content(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        self.shelf.read(&self.shelf.current(name).await?.unwrap_or_default()).await
    }

    /// The paths that serve a document's conflicting saves.
    pub async fn conflicts(&self, name: &str) -> anyhow::Result<Vec<String>> {
        Ok(self.shelf.conflicts(name).await?.iter().map(|file| format!("/files/{file}")).collect())
    }
}
