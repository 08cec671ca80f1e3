//! Applies the ordering rules to a subject's entries: assigns versions, and removes what must not run.

use super::entry::{DecodedEntry, Interruption};
use super::outcome::{self, EventSource, PlannedInvocation};
use super::rules::MAX_CRASHES;
use super::snapshot::{Context, Disposition, Mark, Notice, Read, Snapshot};
use super::sort_key::{Cursor, DEAD, LIVE, NEW, ORDERED, SortKey, UNORDERED};
use super::version::{ContentVersion, Decision, Sequencing};
use crate::base::clock;

/// How many entries a plan considers at each end of a range, so that its cost does not grow with a backlog.
pub(super) const WINDOW: usize = 16;

const EARLIER_EPOCH: &str = "content that was never handled, from before the key was reused or O3O forgot it";
const BLOCKED: &str = "a newer save may have taken effect, and is a dead letter or was discarded";

/// Accounts for the invocation that an earlier holder left marked.
pub(super) fn settle_interruption(snapshot: &mut Snapshot, context: Context<'_>) -> Result<(), Read> {
    if let Some(Mark::Interrupted(fingerprint, interruption)) = snapshot.mark {
        let entry = snapshot.entries.find_entry(fingerprint)?.cloned();
        snapshot.mark = None;
        if let Some(mut entry) = entry {
            // A stored completion outranks the mark that a lease has put on the entry since.
            entry.metadata.interruption =
                entry.metadata.interruption.filter(|it| *it == Interruption::Completed).or(Some(interruption));
            sort_arrival(snapshot, entry, context);
        }
    }
    Ok(())
}

/// Sorts every new entry, and rejects the sorted ones that cannot run. Returns those that can, ascending.
pub(super) fn list_runnable(snapshot: &mut Snapshot, context: Context<'_>) -> Result<Vec<DecodedEntry>, Read> {
    let arrivals = if snapshot.corruption.is_some() { LIVE } else { NEW };
    while let [entry] = snapshot.entries.list_first(arrivals.clone(), 1)? {
        sort_arrival(snapshot, entry.clone(), context);
    }
    loop {
        // A blocked entry waits only while the version in doubt has a live entry.
        let mut pending_versions = Vec::new();
        for version in snapshot.state.list_in_doubt_versions() {
            let has_entry = list_entries_at(snapshot, version)?.iter().any(|it| it.content_version() == Some(version));
            pending_versions.extend(has_entry.then_some(version));
        }
        snapshot.entries.list_first(ORDERED, WINDOW)?;
        let (mut runnable, mut rejected) = (Vec::new(), Vec::new());
        for entry in snapshot.entries.list_cached(LIVE) {
            match snapshot.state.classify_entry(entry, context.rules, context.now) {
                Decision::Invoke | Decision::SaveFirst => runnable.push(entry.clone()),
                Decision::Blocked(version) if pending_versions.contains(&version) => {}
                decision => rejected.push((entry.clone(), decision)),
            }
        }
        if rejected.is_empty() {
            snapshot.entries.list_last(ORDERED, WINDOW)?;
            snapshot.entries.list_first(UNORDERED, WINDOW)?;
            return Ok(runnable);
        }
        rejected.into_iter().for_each(|(entry, decision)| reject_entry(snapshot, entry, decision));
    }
}

pub(super) fn list_entries_at(snapshot: &Snapshot, version: ContentVersion) -> Result<&[DecodedEntry], Read> {
    let (save, closed) = SortKey::of_version(version);
    snapshot.entries.list_first(Cursor::span(save, closed), WINDOW)
}

/// Removes the dead letters that are copies of what has been handled since.
pub(super) fn remove_dead_duplicates(snapshot: &mut Snapshot, context: Context<'_>) -> Result<(), Read> {
    let is_duplicate =
        |entry: &&DecodedEntry| snapshot.state.classify_entry(entry, context.rules, context.now) == Decision::Duplicate;
    let duplicates: Vec<_> = snapshot.entries.list_last(DEAD, WINDOW)?.iter().filter(is_duplicate).cloned().collect();
    duplicates.into_iter().for_each(|entry| reject_entry(snapshot, entry, Decision::Duplicate));
    Ok(())
}

pub(super) fn sort_arrival(snapshot: &mut Snapshot, entry: DecodedEntry, context: Context<'_>) {
    if let Some(entry) = admit_entry(snapshot, entry, context) {
        snapshot.advance_retry(entry.queued_at().min(context.now));
        snapshot.sort_entry(entry, context.now);
    }
}

/// Assigns a version to an entry that is new, requeued or interrupted. Returns it unless it was removed or
/// dead-lettered; the caller then stores it.
pub(super) fn admit_entry(
    snapshot: &mut Snapshot,
    mut entry: DecodedEntry,
    context: Context<'_>,
) -> Option<DecodedEntry> {
    if let Some(corruption) = &snapshot.corruption {
        let cause = format!("the state of its subject is unreadable: {corruption}");
        snapshot.dead_letter_entry(entry, cause, Disposition::Dead);
        return None;
    }
    let interruption = entry.metadata.interruption.take();
    let assigned =
        if entry.metadata.sequencing.is_none() { assign_version(snapshot, &mut entry, context) } else { Ok(()) };
    let decision = assigned.err().unwrap_or_else(|| snapshot.state.classify_entry(&entry, context.rules, context.now));
    match decision {
        Decision::Invoke => {}
        _ if entry.metadata.forced.is_some() && decision != Decision::Duplicate => {
            entry.metadata.sequencing = Some(Sequencing::Unordered)
        }
        Decision::SaveFirst | Decision::Blocked(_) => {}
        _ => {
            reject_entry(snapshot, entry, decision);
            return None;
        }
    }
    let Some(interruption) = interruption else { return Some(entry) };
    // The interrupted holder may have assigned this revision without a commit.
    let is_save_first = decision == Decision::SaveFirst && entry.content_version().is_some();
    let content =
        entry.content_version().filter(|_| is_save_first || (decision == Decision::Invoke && entry.event.is_save()));
    let is_conflict = entry.metadata.document_id.is_some() && entry.metadata.forced.is_none();
    let revision = content
        .filter(|_| !is_conflict)
        .map_or(0, |version| snapshot.state.assign_revision(entry.event.session, version));
    match interruption {
        Interruption::Completed => record_completion(snapshot, entry, revision, is_save_first, context),
        _ => record_interruption(snapshot, entry, interruption == Interruption::Crash, context),
    }
}

fn assign_version(snapshot: &mut Snapshot, entry: &mut DecodedEntry, context: Context<'_>) -> Result<(), Decision> {
    let is_first_look = entry.metadata.attempts == 0 && entry.metadata.retried_at.is_none();
    let as_of = if is_first_look { entry.received_at.min(context.now) } else { context.now };
    let new_epoch = snapshot.state.get_next_serial(entry.received_at);
    let key = snapshot.state.get_key_mut(entry.event.session);
    let (sequencing, has_restarted) = key.assign_version(&entry.event, context.rules, new_epoch, as_of)?;
    (entry.metadata.sequencing, snapshot.changes.is_state_changed) = (Some(sequencing), true);
    if has_restarted {
        snapshot.add_notice(&entry.event, Notice::VersionRestarted);
    }
    Ok(())
}

/// Returns the entry if it is a `closed` and only its save was completed.
fn record_completion(
    snapshot: &mut Snapshot,
    mut entry: DecodedEntry,
    revision: u64,
    is_save_first: bool,
    context: Context<'_>,
) -> Option<DecodedEntry> {
    let source = if is_save_first { EventSource::RecoveredSave } else { EventSource::Entry };
    (entry.metadata.crash_count, entry.metadata.delayed_until) = (0, None);
    let (document_id, is_conflict, uses_fallback, is_marked) = (None, false, true, true);
    let invocation = PlannedInvocation { entry, source, revision, document_id, is_conflict, uses_fallback, is_marked };
    outcome::record_success(snapshot, &invocation, context.now);
    is_save_first.then_some(invocation.entry)
}

/// Returns the entry unless it is a poison event.
fn record_interruption(
    snapshot: &mut Snapshot,
    mut entry: DecodedEntry,
    is_crash: bool,
    context: Context<'_>,
) -> Option<DecodedEntry> {
    snapshot.get_state_mut().get_key_mut(entry.event.session).record_in_doubt(entry.content_version());
    let metadata = &mut entry.metadata;
    metadata.last_error = Some("its process died or lost its lease during the invocation".to_owned());
    if is_crash {
        metadata.crash_count = metadata.crash_count.saturating_add(1);
        let delay = (context.rules.get_max_crash_delay(metadata.crash_count) / 1000)
            .saturating_mul(100 + (900.0 * context.jitter) as u32);
        metadata.delayed_until = (!delay.is_zero()).then(|| clock::after(context.now, delay));
    }
    let crash_count = metadata.crash_count;
    snapshot.add_notice(&entry.event, Notice::Interrupted { crash_count });
    if crash_count < MAX_CRASHES {
        return Some(entry);
    }
    entry.metadata.is_poison = true;
    let cause = format!("its process died or lost its lease in {crash_count} invocations in a row");
    snapshot.dead_letter_entry(entry, cause, Disposition::Dead);
    None
}

pub(super) fn reject_entry(snapshot: &mut Snapshot, entry: DecodedEntry, decision: Decision) {
    let (disposition, outcome) = match decision {
        Decision::Duplicate => (Disposition::Duplicate, "duplicate"),
        Decision::Stale => (Disposition::Stale, "stale"),
        Decision::Blocked(_) => return snapshot.dead_letter_entry(entry, BLOCKED.to_owned(), Disposition::OutOfOrder),
        _ => return snapshot.dead_letter_entry(entry, EARLIER_EPOCH.to_owned(), Disposition::OutOfOrder),
    };
    // O3O's retry of a handled event could be replayed under another delivery id. A stale event adds to its epoch.
    let handled_events = &mut snapshot.state.get_key_mut(entry.event.session).handled_events;
    let is_new_retry = entry.event.hashes.is_some_and(|hashes| handled_events.insert_retry(hashes));
    snapshot.changes.is_state_changed |= is_new_retry || decision == Decision::Stale;
    snapshot.add_notice(&entry.event, Notice::Outcome(outcome));
    snapshot.remove_entry(entry.fingerprint, disposition);
}
