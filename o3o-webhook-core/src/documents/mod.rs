//! Keys across editing sessions, so that an application deals only in its own documents.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::engine::codec;
use crate::engine::context::Engine;
use crate::engine::executor::Execution;
use crate::engine::keys::modify_keys;
use crate::engine::lease::iterate_poll_delays;
use crate::engine::timeout::run_with_timeout;
use crate::event::Checksum;
use crate::order::commands::{assign_upload_revision, plan_commit, plan_release};
use crate::order::keys::{Key, Keys, Opening, Pending};
use crate::order::sort_key::{LIVE, NEW};
use crate::receiver::Receiver;
use crate::store::{Direction, EntryRange, Namespace, PageLimit, StoreError, StoredEntry, Subject};

/// How long `open` waits for a `closed` that is in the inbox. A person is waiting too.
const CLOSE_PATIENCE: Duration = Duration::from_secs(3);
/// How many of a document's entries `open` looks at, from each end.
const PENDING_LIMIT: PageLimit = PageLimit { count: 8, bytes: 1 << 20 };

/// Gives out the keys of your documents, and retires them. Get it from [`Receiver::documents`].
///
/// A handler finds the id in [`Delivery::document_id`](crate::Delivery::document_id). All keys of a document
/// are handled one at a time, and its [revision](crate::Delivery::revision) rises across them.
#[derive(Clone)]
pub struct Documents {
    engine: Arc<Engine>,
    namespace: Namespace,
}

impl Receiver {
    /// Manages the keys of documents that you know by ids of your own.
    pub fn documents(&self) -> Documents {
        let engine = self.engine().clone();
        Documents { namespace: engine.settings.namespace.clone(), engine }
    }
}

impl Documents {
    /// Those of one [tenant](crate::Tenants). Its keys work only in callbacks that its secret has signed.
    pub fn tenant(self, name: &str) -> Self {
        Self { namespace: self.engine.settings.namespace.tenant(name), ..self }
    }

    /// The key for the editor config. `id` is any text.
    ///
    /// Everybody gets the same key for as long as a session may be running, and a new one once its `closed`
    /// is handled. Call it each time that somebody opens the editor, and do not keep the key. It waits up to
    /// 3 seconds for a `closed` that is in the inbox, and for a [`replace`](Self::replace) that is under way.
    pub async fn open(&self, id: &str) -> Result<String, StoreError> {
        // A task, or a browser that hangs up could leave a lease behind for everybody else to wait out.
        let (documents, id) = (self.clone(), id.to_owned());
        tokio::spawn(async move { documents.give_key(&id).await }).await.map_err(StoreError::backend)?
    }

    async fn give_key(&self, id: &str) -> Result<String, StoreError> {
        let (document, subject) = self.name(id);
        let (start, mut pauses) = (Instant::now(), iterate_poll_delays());
        loop {
            let pending = self.pending(&subject).await?;
            let now = self.engine.now();
            // The clock is mixed in, since a forked process goes on with its parent's random numbers.
            let fresh = Checksum::of_parts(&[&fastrand::u128(..).to_le_bytes(), &now.as_nanosecond().to_le_bytes()]);
            let can_wait = start.elapsed() < CLOSE_PATIENCE;
            match self.change(&subject, id, |keys| keys.open(&pending, can_wait, fresh.short(), now)).await? {
                Opening::Use(session) => return Ok(Key { document, session }.to_string()),
                Opening::WaitForClose => sleep(pauses.next().unwrap_or_default()).await,
                Opening::WaitForReplacement => {
                    // Once the lease is free, the replacement has ended or its process has.
                    let mut execution = Execution::start_command(&self.engine, &subject).await?;
                    let ended = self.change(&subject, id, Keys::end_replacing).await;
                    execution.run_command(plan_release).await.and(ended)?;
                }
            }
        }
    }

    /// Lets `write` put in new content, such as an upload, while no handler runs for the document.
    ///
    /// The key is retired first, even if `write` then fails, so later saves of a session that is running are
    /// [conflicts](crate::Conflict). `write` is given the content's revision. It waits up to 20 seconds for the
    /// running invocation, but not for those queued behind it, and must not be called from one for the same document.
    pub async fn replace<T, E, F>(&self, id: &str, write: impl FnOnce(i64) -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<StoreError>,
    {
        let (_, subject) = self.name(id);
        let mut execution = Execution::start_command(&self.engine, &subject).await?;
        let written = async {
            self.change(&subject, id, Keys::begin_replacing).await?;
            let revision = assign_upload_revision(&mut execution.snapshot, self.engine.get_context());
            execution.run_command(plan_commit).await?;
            let written = execution.run_under_lease(write(codec::to_public_revision(revision))).await?;
            // If this fails, the next `open` does it.
            let _ = self.change(&subject, id, Keys::end_replacing).await;
            Ok::<_, StoreError>(written)
        };
        let written = written.await;
        // The content is written or not by now, whatever becomes of the lease.
        let _ = execution.run_command(plan_release).await.map_err(|error| self.engine.log_store_error(&error));
        written?
    }

    fn name(&self, id: &str) -> ([u8; 12], Subject) {
        let document = Checksum::of_parts(&[self.namespace.as_bytes(), id.as_bytes()]).short();
        (document, codec::get_managed_subject(&self.namespace, &document))
    }

    async fn change<T>(
        &self,
        subject: &Subject,
        id: &str,
        change: impl FnOnce(&mut Keys) -> T,
    ) -> Result<T, StoreError> {
        modify_keys(&self.engine, subject, |keys| change(keys.get_or_insert_with(|| Keys::new(id)))).await
    }

    /// The saves and closes that wait. New ones sort first, and the newest of the others last.
    async fn pending(&self, subject: &Subject) -> Result<Vec<Pending>, StoreError> {
        let list_last = |cursors| {
            let range = EntryRange { cursors, direction: Direction::Descending };
            run_with_timeout(self.engine.store.list_entries(subject.clone(), range, PENDING_LIMIT))
        };
        let mut entries = list_last(LIVE).await?;
        if PENDING_LIMIT.is_reached_by(&entries) {
            entries.extend(list_last(NEW).await?);
        }
        let to_pending = |stored: &StoredEntry| {
            let event = codec::decode_entry(stored, None).ok()?.0.event;
            let (session, document) = event.session.zip(event.document)?;
            Some(Pending { session, version: document.version, is_closed: document.is_closed })
        };
        Ok(entries.iter().filter_map(to_pending).collect())
    }
}

impl fmt::Debug for Documents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Documents").field("namespace", &self.namespace).finish_non_exhaustive()
    }
}
