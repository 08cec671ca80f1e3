//! Where the application keeps documents: files named by their sha256, and a table of revisions.
//!
//! The table is in the receiver's own SQLite file, so one transaction adds a revision and completes its event.

use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use o3o_webhook_core::{Checksum, Completion, Conflict, Delivery, Downloader, Event, Saved};
use rusqlite::{Connection, TransactionBehavior, params};

/// A conflict is a row with no revision.
const TABLE: &str =
    "CREATE TABLE IF NOT EXISTS revisions (document TEXT NOT NULL, revision INTEGER, sha256 TEXT NOT NULL);
    CREATE INDEX IF NOT EXISTS revisions_by_document ON revisions (document, revision)";

/// The application's own storage.
#[derive(Debug, Clone)]
pub struct Shelf {
    folder: PathBuf,
    downloader: Downloader,
    /// One connection, as SQLite has one writer at a time, and others would sleep between their tries.
    database: Arc<Mutex<Connection>>,
}

impl Shelf {
    /// Uses `o3o.db` and `files/` in this folder.
    pub fn open(folder: PathBuf, downloader: Downloader) -> anyhow::Result<Self> {
        std::fs::create_dir_all(folder.join("files"))?;
        let database = Connection::open(folder.join("o3o.db"))?;
        database.execute_batch(&format!("PRAGMA wal_autocheckpoint = 0; {TABLE}"))?;
        Ok(Self { folder, downloader, database: Arc::new(database.into()) })
    }

    /// The handler for events.
    pub async fn apply(self, delivery: Delivery) -> anyhow::Result<()> {
        match (delivery.event(), delivery.document_id()) {
            (Event::Saved(save), Some(id)) => {
                self.fetch(id, Some(delivery.revision()), save, delivery.completion()?).await
            }
            _ => Ok(()),
        }
    }

    /// The handler for conflicts.
    pub async fn keep_conflict(self, conflict: Conflict) -> anyhow::Result<()> {
        self.fetch(conflict.document_id(), None, conflict.save(), conflict.completion()?).await
    }

    /// Adds content that did not come from O3O.
    pub async fn add(&self, id: &str, revision: i64, content: impl AsRef<[u8]> + Send + 'static) -> anyhow::Result<()> {
        let files = self.folder.join("files");
        let write = move || {
            let (mut file, sha256) = (tempfile::NamedTempFile::new_in(&files)?, Checksum::of(&content));
            file.write_all(content.as_ref())?;
            file.as_file().sync_all()?;
            file.persist(files.join(sha256.to_string()))?;
            if cfg!(unix) {
                std::fs::File::open(files)?.sync_all()?;
            }
            anyhow::Ok(sha256)
        };
        self.insert(id, Some(revision), tokio::task::spawn_blocking(write).await??, None).await
    }

    /// The name of the file with a document's current content, if there is such a document.
    pub async fn current(&self, id: &str) -> anyhow::Result<Option<String>> {
        Ok(self.files(id, "revision IS NOT NULL ORDER BY revision DESC LIMIT 1").await?.pop())
    }

    /// The names of the files of its conflicts.
    pub async fn conflicts(&self, id: &str) -> anyhow::Result<Vec<String>> {
        self.files(id, "revision IS NULL ORDER BY rowid").await
    }

    /// The file with this name, if it is one of ours.
    pub async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        let path = self.folder.join("files").join(name);
        let is_ours = name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit()) && path.exists();
        Ok(if is_ours { Some(tokio::fs::read(path).await?) } else { None })
    }

    /// Downloading twice does no harm, so only the row needs the completion.
    async fn fetch(&self, id: &str, revision: Option<i64>, save: &Saved, token: Completion) -> anyhow::Result<()> {
        self.downloader.to_path(save, self.folder.join("files").join(save.file().sha256.to_string())).await?;
        self.insert(id, revision, save.file().sha256, Some(token)).await
    }

    async fn insert(
        &self,
        id: &str,
        revision: Option<i64>,
        file: Checksum,
        token: Option<Completion>,
    ) -> anyhow::Result<()> {
        self.with_database(id, move |database, id| {
            // After a completion comes the receiver's own commit, whose sync covers this one too.
            database.pragma_update(None, "synchronous", if token.is_some() { "NORMAL" } else { "FULL" })?;
            let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
            transaction.execute("INSERT INTO revisions VALUES (?, ?, ?)", params![id, revision, file.to_string()])?;
            if let Some(token) = token {
                transaction.execute("INSERT INTO o3o_completions (token) VALUES (?)", [token.expose()])?;
            }
            transaction.commit()
        })
        .await
    }

    async fn files(&self, id: &str, which: &'static str) -> anyhow::Result<Vec<String>> {
        self.with_database(id, move |database, id| {
            let sql = format!("SELECT sha256 FROM revisions WHERE document = ? AND {which}");
            database.prepare(&sql)?.query_map([id], |row| row.get(0))?.collect()
        })
        .await
    }

    async fn with_database<T: Send + 'static>(
        &self,
        id: &str,
        work: impl FnOnce(&mut Connection, &str) -> rusqlite::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let (database, id) = (self.database.clone(), id.to_owned());
        let work = move || work(&mut database.lock().unwrap_or_else(PoisonError::into_inner), &id);
        Ok(tokio::task::spawn_blocking(work).await??)
    }
}
