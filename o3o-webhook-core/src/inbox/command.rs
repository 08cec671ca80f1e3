//! Retries, forces or discards entries of one subject, under its lease.

use std::sync::Arc;

use crate::engine::codec;
use crate::engine::context::Engine;
use crate::engine::executor::Execution;
use crate::engine::timeout::run_with_timeout;
use crate::order::commands::{discard_entry, force_entry, plan_commit, plan_release, retry_entry};
use crate::store::{Fingerprint, StoreError, StoredEntry, Subject};

/// The entries of one commit: few enough to be read well inside a lease.
const BATCH_SIZE: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Command {
    Retry,
    Force,
    Discard,
}

pub(super) struct SubjectEntries {
    pub(super) subject: Subject,
    /// Ids and fingerprints, in order of arrival.
    pub(super) entries: Vec<(u64, Fingerprint)>,
}

/// What has become of the selected entries.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Made due, or discarded.
    pub changed: u64,
    /// Gone from the inbox or the selection since they were found.
    pub gone: u64,
    /// Left alone, because a handler held their subject for 20 seconds.
    pub busy: u64,
    /// Left alone, because no handler could be given them. They can be discarded.
    pub unreadable: u64,
}

impl Tally {
    /// All four together.
    pub fn total(&self) -> u64 {
        self.changed + self.gone + self.busy + self.unreadable
    }
}

/// Changes the entries that still exist and satisfy `is_selected`. `report` gets the tally of each commit.
pub(super) async fn run_command(
    engine: &Arc<Engine>,
    SubjectEntries { subject, entries }: &SubjectEntries,
    command: Command,
    is_selected: &(dyn Fn(&StoredEntry) -> bool + Sync),
    report: &(dyn Fn(Tally) + Sync),
) -> Result<(), StoreError> {
    let mut execution = Execution::start_command(engine, subject).await?;
    let (mut is_unordered, mut batches) = (false, entries.chunks(BATCH_SIZE).peekable());
    while let Some(batch) = batches.next() {
        let mut tally = Tally::default();
        let staged = async {
            for &(id, fingerprint) in batch {
                let stored = get_entry(engine, subject, fingerprint).await?;
                let Some(stored) = stored.filter(|stored| stored.id == id && is_selected(stored)) else {
                    tally.gone += 1;
                    continue;
                };
                let snapshot = &mut execution.snapshot;
                match (command, codec::decode_entry(&stored, None).ok()) {
                    (Command::Discard, decoded) => {
                        discard_entry(snapshot, fingerprint, decoded.map(|it| it.0), engine.get_context())
                    }
                    (_, None) => {
                        tally.unreadable += 1;
                        continue;
                    }
                    // A rejected request is stored apart from its document's events, and moves there now.
                    (_, Some((_, delivery)))
                        if codec::get_subject(&engine.settings.namespace, &delivery) != *subject =>
                    {
                        let insertion =
                            codec::create_insertion(&engine.settings.namespace, &delivery, None, engine.now());
                        let (subject, moved) = (insertion.entry.subject.clone(), insertion.entry.fingerprint);
                        run_with_timeout(engine.store.insert_entry(insertion)).await?;
                        let entries =
                            Vec::from_iter(get_entry(engine, &subject, moved).await?.map(|it| (it.id, moved)));
                        let moved = SubjectEntries { subject, entries };
                        Box::pin(run_command(engine, &moved, command, &|_| true, &drop)).await?;
                        discard_entry(snapshot, fingerprint, None, engine.get_context());
                    }
                    (Command::Retry, Some((entry, _))) => retry_entry(snapshot, entry, engine.get_context()),
                    (Command::Force, Some((entry, _))) => {
                        force_entry(snapshot, entry, &mut is_unordered, engine.get_context())
                    }
                }
                tally.changed += 1;
            }
            Ok(())
        };
        let staged = staged.await;
        execution
            .run_command(if staged.is_ok() && batches.peek().is_some() { plan_commit } else { plan_release })
            .await?;
        report(tally);
        staged?;
    }
    if entries.is_empty() { execution.run_command(plan_release).await } else { Ok(()) }
}

pub(super) async fn get_entry(
    engine: &Engine,
    subject: &Subject,
    fingerprint: Fingerprint,
) -> Result<Option<StoredEntry>, StoreError> {
    run_with_timeout(engine.store.get_entry(subject.clone(), fingerprint)).await
}
