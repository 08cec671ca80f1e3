//! What follows from an invocation: the next state, a retry, or a dead letter.

use std::sync::Arc;

use jiff::Timestamp;

use super::entry::DecodedEntry;
use super::keys::{self, KeysUpdate};
use super::retry::RetryState;
use super::snapshot::{Context, Disposition, Notice, Snapshot};
use super::summary::EventSummary;
use crate::base::clock;

/// One run of a handler, as a plan has chosen it.
#[derive(Debug, Clone)]
pub(crate) struct PlannedInvocation {
    /// The entry that is marked as started.
    pub(crate) entry: DecodedEntry,
    pub(crate) source: EventSource,
    pub(crate) revision: u64,
    pub(crate) document_id: Option<Arc<str>>,
    /// Whether it goes to the conflict handler.
    pub(crate) is_conflict: bool,
    /// Whether the handler has another request's head.
    pub(super) uses_fallback: bool,
    /// Whether the store's mark is all that a crash would need, so that no commit has to precede it.
    pub(crate) is_marked: bool,
}

/// Which event the handler is given.
#[derive(Debug, Clone)]
pub(crate) enum EventSource {
    Entry,
    /// A save that is made from the entry's `closed`.
    RecoveredSave,
    /// The real save of the entry's `closed`, which is another entry.
    StoredSave(Box<DecodedEntry>),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum InvocationOutcome {
    Succeeded,
    RetryableError(String),
    PermanentError(String),
    /// The invocation may have taken effect.
    InDoubt(DoubtCause),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum DoubtCause {
    /// A panic, the handler timeout, or the handler's own report. It counts as a failed attempt.
    Failure(String),
    /// A shutdown or a lost lease. Nothing counts against the entry, and it is due at once.
    Cancelled(String),
}

impl PlannedInvocation {
    /// The entry whose body the handler's event comes from.
    pub(crate) fn source_entry(&self) -> &DecodedEntry {
        if let EventSource::StoredSave(save) = &self.source { save } else { &self.entry }
    }
}

impl EventSource {
    pub(super) fn get_event(&self, entry: &DecodedEntry) -> Arc<EventSummary> {
        match self {
            Self::Entry => entry.event.clone(),
            Self::RecoveredSave => Arc::new(entry.event.to_recovered_save()),
            Self::StoredSave(save) => save.event.clone(),
        }
    }
}

pub(crate) fn apply_outcome(
    mut snapshot: Snapshot,
    invocation: &PlannedInvocation,
    outcome: InvocationOutcome,
    context: Context<'_>,
) -> Snapshot {
    (snapshot.mark, snapshot.keys) = (None, None);
    (snapshot.has_invoked, snapshot.may_have_arrivals) = (true, true);
    let mut entry = invocation.entry.clone();
    if let InvocationOutcome::InDoubt(_) = outcome {
        snapshot.get_state_mut().get_key_mut(entry.event.session).record_in_doubt(entry.content_version());
    }
    match outcome {
        InvocationOutcome::Succeeded => record_success(&mut snapshot, invocation, context.now),
        InvocationOutcome::PermanentError(cause) => record_failure(&mut snapshot, entry, cause, true, context),
        InvocationOutcome::RetryableError(cause) | InvocationOutcome::InDoubt(DoubtCause::Failure(cause)) => {
            record_failure(&mut snapshot, entry, cause, false, context);
        }
        InvocationOutcome::InDoubt(DoubtCause::Cancelled(cause)) => {
            entry.metadata.last_error = Some(cause.clone());
            snapshot.add_notice(&entry.event, Notice::Cancelled { cause });
            snapshot.set_disposition(entry.fingerprint, Disposition::Failed);
            snapshot.sort_entry(entry, context.now);
        }
    }
    snapshot
}

pub(super) fn record_success(snapshot: &mut Snapshot, invocation: &PlannedInvocation, now: Timestamp) {
    let (entry, event) = (&invocation.entry, invocation.source.get_event(&invocation.entry));
    let state = snapshot.get_state_mut();
    state.revisions.floor = state.revisions.floor.max(invocation.revision);
    state.get_key_mut(event.session).record_handled(&event, entry.content_version());
    if let Some(retry) = &mut state.retry {
        // The replica with the next entry's request head gets a new grace period, unless it has just missed one.
        *retry = RetryState::new(if invocation.uses_fallback { retry.retry_at.min(now) } else { now });
    }
    let outcome = match invocation.source {
        _ if invocation.is_conflict => "conflict",
        EventSource::RecoveredSave => "recovered",
        _ => "handled",
    };
    snapshot.add_notice(&event, Notice::Outcome(outcome));
    if let EventSource::Entry = invocation.source {
        snapshot.keys_update = get_keys_update(snapshot, entry);
        snapshot.remove_entry(entry.fingerprint, Disposition::Handled);
    } else {
        let mut closed = entry.clone();
        (closed.metadata.crash_count, closed.metadata.delayed_until) = (0, None);
        snapshot.update_entry(closed);
    }
}

fn get_keys_update(snapshot: &Snapshot, entry: &DecodedEntry) -> Option<KeysUpdate> {
    let (session, document) = entry.event.session.zip(entry.event.document)?;
    if !document.is_closed {
        return entry.metadata.forced.map(|_| KeysUpdate::Force(session));
    }
    let final_save_at = snapshot.state.get_key(Some(session)).and_then(|key| key.last_handled.final_save_at);
    let final_save_at = final_save_at.and_then(|at| Timestamp::from_nanosecond(at).ok());
    let ended = keys::session_end(document.timestamp, final_save_at, entry.event.signed_at, entry.received_at);
    Some(KeysUpdate::Close { session, version: document.version, ended })
}

fn record_failure(
    snapshot: &mut Snapshot,
    mut entry: DecodedEntry,
    cause: String,
    is_permanent: bool,
    context: Context<'_>,
) {
    let Context { rules, now, jitter } = context;
    // It has been failing for as long as it has waited behind failures, whether or not it was invoked.
    let since = snapshot.get_retry_mut(now).failing_since.map_or(now, |since| since.max(entry.queued_at()));
    let metadata = &mut entry.metadata;
    let since = *metadata.failing_since.insert(metadata.failing_since.unwrap_or(since).min(now));
    (metadata.attempts, metadata.crash_count, metadata.delayed_until) = (metadata.attempts.saturating_add(1), 0, None);
    if is_permanent || now >= clock::after(since, rules.retry_for) {
        return snapshot.dead_letter_entry(entry, cause, Disposition::Dead);
    }
    metadata.last_error = Some(cause.clone());
    snapshot.add_notice(&entry.event, Notice::Failed { attempts: entry.metadata.attempts, cause });
    snapshot.set_disposition(entry.fingerprint, Disposition::Failed);
    snapshot.get_retry_mut(now).record_failure(entry.id, rules, jitter, now);
    snapshot.sort_entry(entry, now);
}
