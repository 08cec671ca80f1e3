//! The plans of operators, uploads and maintenance. None of them invokes a handler.

use super::entry::{DecodedEntry, EntryMetadata};
use super::fingerprint::Fingerprint;
use super::plan::{Action, Plan, build_plan, prepare_release};
use super::snapshot::{Context, Disposition, Snapshot};
use super::sort_key::LIVE;
use super::sorting;
use super::version::{Decision, Sequencing};
use crate::base::clock;

/// Commits what an earlier holder left, so that the store's entries are up to date.
pub(crate) fn plan_commit(snapshot: Snapshot, context: Context<'_>) -> Plan {
    build_plan(snapshot, context, |_| Ok(Action::Commit))
}

pub(crate) fn plan_release(snapshot: Snapshot, context: Context<'_>) -> Plan {
    build_plan(snapshot, context, |snapshot| prepare_release(snapshot, context))
}

/// Dead-letters the inline entries that no handler has been available for within `retry_for`.
pub(crate) fn plan_expiry(snapshot: Snapshot, context: Context<'_>) -> Plan {
    let (retry_for, now) = (context.rules.retry_for, context.now);
    let is_expired =
        |entry: &&DecodedEntry| entry.route.is_some() && entry.queued_at() <= clock::before(now, retry_for);
    build_plan(snapshot, context, |snapshot| {
        loop {
            sorting::list_runnable(snapshot, context)?;
            let expired: Vec<_> = snapshot.entries.list_cached(LIVE).iter().filter(is_expired).cloned().collect();
            if expired.is_empty() {
                snapshot.get_retry_mut(now).retry_at = now;
                return prepare_release(snapshot, context);
            }
            for entry in expired {
                let cause = format!("no request for its route and no worker came for it within {retry_for:?}");
                snapshot.dead_letter_entry(entry, cause, Disposition::Dead);
            }
        }
    })
}

/// Makes an entry due now, with a new `retry_for` and no crash count.
pub(crate) fn retry_entry(snapshot: &mut Snapshot, mut entry: DecodedEntry, context: Context<'_>) {
    let (retried_at, failing_since, delayed_until) = (Some(context.now), None, None);
    entry.metadata =
        EntryMetadata { retried_at, failing_since, delayed_until, crash_count: 0, is_poison: false, ..entry.metadata };
    snapshot.get_retry_mut(context.now).failing_since = None;
    snapshot.requeue_entry(entry, context.now);
}

/// Like [`retry_entry`], whatever the ordering rules say. Call it in order of arrival.
///
/// Unordered entries run after the others. So once one needs that, which sets `is_unordered`, all later ones do.
pub(crate) fn force_entry(
    snapshot: &mut Snapshot,
    mut entry: DecodedEntry,
    is_unordered: &mut bool,
    context: Context<'_>,
) {
    *is_unordered |= match entry.metadata.sequencing {
        None => entry.is_dead() && snapshot.corruption.is_none(),
        Some(Sequencing::Unordered) => entry.metadata.forced.is_some(),
        Some(Sequencing::Ordered(_)) => {
            snapshot.state.classify_entry(&entry, context.rules, context.now) != Decision::Invoke
        }
    };
    if *is_unordered {
        entry.metadata.sequencing = Some(Sequencing::Unordered);
    }
    snapshot.corruption = None;
    entry.metadata.forced.get_or_insert(0);
    retry_entry(snapshot, entry, context);
}

/// `entry` is `None` if it is unreadable.
pub(crate) fn discard_entry(
    snapshot: &mut Snapshot,
    fingerprint: Fingerprint,
    entry: Option<DecodedEntry>,
    context: Context<'_>,
) {
    // Its invocation may have taken effect, which still blocks older saves.
    if let Some(entry) = entry.filter(|entry| entry.metadata.interruption.is_some()) {
        sorting::sort_arrival(snapshot, entry, context);
    }
    snapshot.remove_entry(fingerprint, Disposition::Stale);
}

/// Returns the revision for content that the application writes itself.
pub(crate) fn assign_upload_revision(snapshot: &mut Snapshot, context: Context<'_>) -> u64 {
    snapshot.get_state_mut().assign_unordered_revision(0, context.now)
}
