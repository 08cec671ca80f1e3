//! Chooses a subject's next action.
//!
//! A step that needs more than the snapshot has returns `Err(Read)`. The executor performs that read and asks
//! for a plan again, so every step must be safe to repeat.

use std::sync::Arc;
use std::time::Duration;

use super::entry::DecodedEntry;
use super::keys::KeysUpdate;
use super::outcome::{EventSource, PlannedInvocation};
use super::rules::MAX_CRASHES;
use super::schedule::Schedule;
use super::snapshot::{Context, Disposition, InlineRequest, Mark, Read, Snapshot};
use super::sort_key::{ALL, DEAD, LIVE, NEW, SortKey};
use super::sorting::{self, WINDOW};
use super::version::Decision;
use crate::base::clock;

/// How long a due inline entry is left to the replica that has its original request head. That replica polls
/// more than twice in this time, and an interrupted entry has waited longer for its lease to expire.
pub(crate) const ORIGINAL_HEAD_GRACE: Duration = Duration::from_secs(5);

const POISON_FILE: &str = "its file is that of a dead letter which kept ending the process";
const CONFLICT: &str = "a conflict: its document has been replaced or opened under a newer key, and this process \
                        has no on_conflict handler";
const UNKNOWN_KEY: &str = "no document is known for its key: the key is another store's or namespace's, or its \
                           state is corrupt or was pruned";

#[derive(Debug)]
pub(crate) struct Plan {
    /// The new state and entries, with the changes that lead to them.
    pub(crate) snapshot: Snapshot,
    /// Valid whatever the action, so that the executor can release the lease instead.
    pub(crate) schedule: Option<Schedule>,
    pub(crate) action: Action,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "the largest is the usual one, and a box would cost an allocation")]
pub(crate) enum Action {
    Read(Read),
    UpdateKeys(KeysUpdate),
    Invoke(PlannedInvocation),
    /// Commit, and return to the caller with the lease.
    Commit,
    /// Commit, and release the lease.
    Release,
}

/// What this process can invoke for an entry.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum HandlerKind {
    /// A worker's handler, or that of the entry's own request.
    Original,
    /// That of another request on the same route.
    Fallback,
}

pub(crate) type FindHandler<'a> = &'a dyn Fn(&DecodedEntry) -> Option<HandlerKind>;

/// Runs `decide` once an interrupted invocation and a pending update of the keys are accounted for.
pub(super) fn build_plan(
    mut snapshot: Snapshot,
    context: Context<'_>,
    decide: impl FnOnce(&mut Snapshot) -> Result<Action, Read>,
) -> Plan {
    let horizon = || clock::after(context.now, context.rules.get_schedule_horizon());
    if snapshot.state.retry.as_ref().is_some_and(|retry| retry.retry_at > horizon()) {
        snapshot.advance_retry(context.now);
    }
    let settled = sorting::settle_interruption(&mut snapshot, context);
    let decided =
        settled.and_then(|()| snapshot.keys_update.map_or_else(|| decide(&mut snapshot), |_| Ok(Action::Commit)));
    let action = snapshot.keys_update.map_or_else(|| decided.unwrap_or_else(Action::Read), Action::UpdateKeys);
    Plan { schedule: snapshot.get_schedule(context.now), action, snapshot }
}

pub(crate) fn plan_next_action(snapshot: Snapshot, find_handler: FindHandler<'_>, context: Context<'_>) -> Plan {
    build_plan(snapshot, context, |snapshot| {
        start_request(snapshot, context)?;
        while let Some((entry, handler_kind)) = select_entry(snapshot, find_handler, context)? {
            if let Some(action) = prepare_invocation(snapshot, entry, handler_kind, context)? {
                return Ok(action);
            }
        }
        prepare_release(snapshot, context)
    })
}

/// An inline request starts a retry cycle, even if it is O3O's retry of an entry that is waiting or dead.
fn start_request(snapshot: &mut Snapshot, context: Context<'_>) -> Result<(), Read> {
    let Some(request @ InlineRequest { disposition: None, .. }) = snapshot.request else { return Ok(()) };
    let entry = snapshot.entries.find_entry(request.fingerprint)?;
    if request.is_new {
        let entry = entry.filter(|entry| !entry.metadata.is_poison).cloned();
        snapshot.request = Some(InlineRequest { is_new: false, ..request });
        match entry {
            None => snapshot.set_disposition(request.fingerprint, Disposition::Dead),
            Some(entry) if entry.is_dead() => snapshot.requeue_entry(entry, context.now),
            Some(_) if snapshot.state.retry.is_some() => snapshot.advance_retry(context.now),
            Some(_) => {}
        }
    }
    Ok(())
}

fn select_entry(
    snapshot: &mut Snapshot,
    find_handler: FindHandler<'_>,
    context: Context<'_>,
) -> Result<Option<(DecodedEntry, HandlerKind)>, Read> {
    let may_invoke = |snapshot: &Snapshot| snapshot.request.is_none_or(|it| it.disposition.is_none());
    // While nothing has failed, entries run in order of arrival, and only the first is examined.
    while snapshot.state.retry.is_none() {
        if !may_invoke(snapshot) {
            return Ok(None);
        }
        let [first] = snapshot.entries.list_first(LIVE, 1)? else { return Ok(None) };
        let is_requested = snapshot.request.is_none_or(|request| request.fingerprint == first.fingerprint);
        if first.sort_key != SortKey::NEW || !is_requested || find_handler(first) != Some(HandlerKind::Original) {
            break;
        }
        let Some(entry) = sorting::admit_entry(snapshot, first.clone(), context) else { continue };
        snapshot.update_entry(entry.clone());
        match snapshot.state.classify_entry(&entry, context.rules, context.now) {
            Decision::Invoke => {}
            Decision::SaveFirst if snapshot.entries.list_first(LIVE, 2)?.len() == 1 => {}
            _ => break,
        }
        return Ok(Some((entry, HandlerKind::Original)));
    }
    let runnable = sorting::list_runnable(snapshot, context)?;
    Ok(select_in_cycle(snapshot, &runnable, find_handler, context).filter(|_| may_invoke(snapshot)))
}

/// Chooses the next entry of the retry cycle. If there is none, it sets the time of the next cycle.
fn select_in_cycle(
    snapshot: &mut Snapshot,
    runnable: &[DecodedEntry],
    find_handler: FindHandler<'_>,
    Context { rules, now, jitter }: Context<'_>,
) -> Option<(DecodedEntry, HandlerKind)> {
    let retry = snapshot.state.retry.as_ref().filter(|retry| retry.retry_at <= now)?;
    let shares_version = |a: &DecodedEntry, b: &DecodedEntry| {
        a.id == b.id || a.content_version().is_some_and(|it| Some(it) == b.content_version())
    };
    // A later end than any crash delay has was set by a wrong clock.
    let horizon = clock::after(now, rules.get_max_crash_delay(MAX_CRASHES).saturating_add(rules.tolerance));
    let get_delay_end = |entry: &DecodedEntry| entry.metadata.delayed_until.filter(|&end| now < end && end <= horizon);
    let delayed: Vec<_> = runnable.iter().filter(|entry| get_delay_end(entry).is_some()).collect();
    let ready = runnable.iter().filter(|entry| !delayed.iter().any(|it| shares_version(it, entry)));
    let mut candidates: Vec<_> = ready.map(|entry| (entry, find_handler(entry))).collect();
    let has_ready_entry = !candidates.is_empty();

    // During the grace period, another replica may have the head of any entry on a route that this one serves.
    let is_in_grace = now < clock::after(retry.retry_at, ORIGINAL_HEAD_GRACE);
    let routes: Vec<_> = candidates.iter().filter_map(|(entry, kind)| kind.and(entry.route)).collect();
    candidates
        .retain(|(entry, kind)| kind.is_some() || (is_in_grace && entry.route.is_some_and(|it| routes.contains(&it))));

    let entries = || candidates.iter().map(|&(entry, _)| entry);
    let waits_for_save = |closed: &DecodedEntry| {
        closed.event.is_closed() && entries().any(|it| it.event.is_save() && shares_version(it, closed))
    };
    let ordered = entries().filter(|entry| entry.content_version().is_some() && !waits_for_save(entry));
    // Each forced save overwrites the one before, so none may overtake another.
    let is_forced = |entry: &DecodedEntry| entry.content_version().is_none() && entry.metadata.forced.is_some();
    let first_forced = runnable.iter().find(|entry| is_forced(entry)).map(|entry| entry.id);
    let unordered =
        entries().filter(|it| it.content_version().is_none() && (!is_forced(it) || Some(it.id) == first_forced));
    let (ordered, unordered): (Vec<_>, Vec<_>) =
        (ordered.map(|it| it.id).collect(), unordered.map(|it| it.id).collect());

    if let Some(id) = retry.select_id(&ordered, &unordered) {
        let &(entry, kind) = candidates.iter().find(|(entry, _)| entry.id == id)?;
        return kind.filter(|&kind| kind == HandlerKind::Original || !is_in_grace).map(|kind| (entry.clone(), kind));
    }
    if retry.is_in_cycle() {
        snapshot.get_retry_mut(now).end_cycle(rules, jitter, now);
    } else if let Some(end) = delayed.into_iter().filter_map(get_delay_end).min()
        && (!has_ready_entry || !candidates.is_empty())
    {
        snapshot.get_retry_mut(now).retry_at = end.min(clock::after(now, rules.get_max_backoff()));
    }
    None
}

/// Returns `None` if the snapshot has changed, and an entry must be selected again.
fn prepare_invocation(
    snapshot: &mut Snapshot,
    mut entry: DecodedEntry,
    handler_kind: HandlerKind,
    context: Context<'_>,
) -> Result<Option<Action>, Read> {
    let is_save_first = snapshot.state.classify_entry(&entry, context.rules, context.now) == Decision::SaveFirst;
    // An entry that arrived during the last invocation may be newer, or the real save of this `closed`.
    if (is_save_first || snapshot.state.retry.is_some()) && std::mem::take(&mut snapshot.may_have_arrivals) {
        snapshot.entries.invalidate_range(NEW);
        return Ok(None);
    }
    let mut source = EventSource::Entry;
    if let Some(version) = entry.content_version().filter(|_| is_save_first || entry.event.is_save()) {
        if is_save_first {
            sorting::list_entries_at(snapshot, version)?;
            snapshot.entries.list_last(DEAD, WINDOW)?;
        }
        let siblings = snapshot
            .entries
            .list_cached(ALL)
            .iter()
            .filter(|it| it.id != entry.id && it.event.has_same_file(&entry.event));
        if is_save_first {
            // A dead letter's link is as old as the entry, and may have expired long before this `closed`.
            let is_usable = |save: &DecodedEntry| {
                !save.is_dead() || entry.received_at.duration_since(save.received_at).as_hours() < 1
            };
            let save = siblings.clone().find(|it| it.event.is_save() && is_usable(it));
            source = save.map_or(EventSource::RecoveredSave, |save| EventSource::StoredSave(Box::new(save.clone())));
        }
        // The entries of one file share a crash count, until an operator resets it.
        if entry.metadata.retried_at.is_none() {
            if siblings.clone().any(|sibling| sibling.metadata.is_poison) {
                snapshot.dead_letter_entry(entry, POISON_FILE.to_owned(), Disposition::Dead);
                return Ok(None);
            }
            entry.metadata.crash_count =
                siblings.map(|it| it.metadata.crash_count).fold(entry.metadata.crash_count, u32::max);
        }
    }

    let (is_save, is_forced) = (is_save_first || entry.event.is_save(), entry.metadata.forced.is_some());
    let (mut document_id, mut is_conflict) = (None, false);
    if let Some(session) = entry.event.session {
        let keys = snapshot.keys.as_ref().ok_or(Read::Keys)?.as_ref();
        if is_save && !is_forced && keys.is_some_and(|keys| keys.is_retired(session)) {
            return Ok(Some(Action::UpdateKeys(KeysUpdate::Revive(session))));
        }
        let Some(id) = keys.map(|keys| &keys.id).or(entry.metadata.document_id.as_ref()).cloned() else {
            snapshot.dead_letter_entry(entry, UNKNOWN_KEY.to_owned(), Disposition::OutOfOrder);
            return Ok(None);
        };
        document_id = Some(Arc::from(id.as_str()));
        is_conflict =
            !keys.is_some_and(|keys| keys.is_latest(session)) && !is_forced && entry.content_version().is_some();
        // The end of an old session says nothing of the document, which somebody may be editing.
        if is_conflict && !is_save {
            sorting::reject_entry(snapshot, entry, Decision::Stale);
            return Ok(None);
        }
        if is_conflict {
            entry.metadata.document_id = Some(id);
            if !context.rules.has_conflict_handler {
                snapshot.dead_letter_entry(entry, CONFLICT.to_owned(), Disposition::OutOfOrder);
                return Ok(None);
            }
        }
    }

    let state = snapshot.get_state_mut();
    let revision = match (entry.content_version(), entry.metadata.forced) {
        _ if is_conflict => 0,
        (Some(version), _) if !is_save => state.revisions.get_revision(version),
        (Some(version), None) => {
            state.pin_key(entry.event.session);
            state.assign_revision(entry.event.session, version)
        }
        (_, Some(previous)) if is_save => {
            *entry.metadata.forced.insert(state.assign_unordered_revision(previous, context.now))
        }
        _ => 0,
    };
    // A successor repeats everything above with the same result, except what the metadata has gained.
    let has_own_metadata = is_forced || is_conflict || entry.metadata.crash_count > 0;
    if has_own_metadata {
        snapshot.update_entry(entry.clone());
    }
    let is_marked = snapshot.mark == Some(Mark::Own(entry.fingerprint)) && !has_own_metadata;
    let uses_fallback = handler_kind == HandlerKind::Fallback;
    Ok(Some(Action::Invoke(PlannedInvocation {
        entry,
        source,
        revision,
        document_id,
        is_conflict,
        uses_fallback,
        is_marked,
    })))
}

pub(super) fn prepare_release(snapshot: &mut Snapshot, context: Context<'_>) -> Result<Action, Read> {
    if snapshot.has_invoked {
        sorting::remove_dead_duplicates(snapshot, context)?;
    }
    if snapshot.state.retry.is_some() && snapshot.entries.list_first(LIVE, 1)?.is_empty() {
        snapshot.get_state_mut().retry = None;
    }
    Ok(Action::Release)
}
