//! Tables for the two pure functions: a snapshot gives a plan, and an outcome gives the next snapshot.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::commands::force_entry;
use super::entry::{DecodedEntry, EntryMetadata, Interruption};
use super::fingerprint;
use super::outcome::{DoubtCause, EventSource, InvocationOutcome, PlannedInvocation, apply_outcome};
use super::plan::{Action, HandlerKind, Plan, plan_next_action};
use super::rules::{MAX_CRASHES, Rules};
use super::snapshot::{Context, EntryCache, Mark, Read, Snapshot};
use super::sort_key::{ALL, DEAD, LIVE, SortKey};
use super::summary::EventSummary;
use crate::testing::TestCallback;

const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// A subject whose store holds exactly what the snapshot has.
struct Subject {
    snapshot: Snapshot,
    rules: Rules,
    now: Timestamp,
    last_id: u64,
}

impl Subject {
    /// `events` are in order of arrival: `s2` is the save of version 2, and `c2` its `closed`.
    /// `s2*` has another file, and `s2@60` a timestamp of 60 s.
    fn new(events: &str) -> Self {
        let mut subject = Self { snapshot: Snapshot::default(), rules: Rules::default(), now: START, last_id: 0 };
        subject.insert_events(events);
        subject
    }

    fn insert_events(&mut self, events: &str) {
        for event in events.split_whitespace() {
            let (event, second) = event.split_once('@').unwrap_or((event, &event[1..]));
            let (version, second) = (event[1..].trim_end_matches('*').parse().unwrap(), second.parse().unwrap());
            let create_callback = if event.starts_with('s') { TestCallback::saved } else { TestCallback::closed };
            let callback = create_callback("key", version).content(&event[1..]);
            let delivery = callback.at(START + Duration::from_secs(second)).delivery();
            self.last_id += 1;
            self.snapshot.entries.insert(DecodedEntry {
                id: self.last_id,
                fingerprint: fingerprint::of_entry(&delivery),
                received_at: self.now,
                route: None,
                sort_key: SortKey::NEW,
                event: Arc::new(EventSummary::new(&delivery)),
                metadata: EntryMetadata::default(),
            });
        }
    }

    fn plan(&mut self, handler_kind: Option<HandlerKind>) -> Action {
        loop {
            let context = Context { rules: &self.rules, now: self.now, jitter: 0.5 };
            let Plan { snapshot, action, .. } = plan_next_action(self.snapshot.clone(), &|_| handler_kind, context);
            self.snapshot = snapshot;
            match action {
                Action::Read(Read::Page(range)) => self.snapshot.entries.insert_page(range, Vec::new(), None),
                Action::Read(Read::Entry(fingerprint)) => self.snapshot.entries.insert_lookup(fingerprint, None),
                action => return action,
            }
        }
    }

    fn plan_invocation(&mut self) -> Option<PlannedInvocation> {
        if let Action::Invoke(invocation) = self.plan(Some(HandlerKind::Original)) { Some(invocation) } else { None }
    }

    fn apply(&mut self, invocation: &PlannedInvocation, outcome: InvocationOutcome) {
        let context = Context { rules: &self.rules, now: self.now, jitter: 0.5 };
        self.snapshot = apply_outcome(self.snapshot.clone(), invocation, outcome, context);
    }

    /// Ends each planned invocation with `outcome`, until the plan is to release the lease. A recovered save is `r2`.
    fn run_invocations(&mut self, outcome: &InvocationOutcome) -> String {
        let mut names = Vec::new();
        while let Some(invocation) = self.plan_invocation() {
            let document = invocation.source_entry().event.document.unwrap();
            let kind = match invocation.source {
                EventSource::RecoveredSave => 'r',
                _ if document.is_closed => 'c',
                _ => 's',
            };
            names.push(format!("{kind}{}", document.version));
            assert!(names.len() < 20, "{names:?}");
            self.apply(&invocation, outcome.clone());
        }
        names.join(" ")
    }

    /// Returns the numbers of live and dead entries.
    fn count_entries(&self) -> [usize; 2] {
        [LIVE, DEAD].map(|range| self.snapshot.entries.list_cached(range).len())
    }

    fn interrupt(&mut self, invocation: &PlannedInvocation, interruption: Interruption) {
        self.snapshot.mark = Some(Mark::Interrupted(invocation.entry.fingerprint, interruption));
    }
}

fn create_failure() -> InvocationOutcome {
    InvocationOutcome::RetryableError("unavailable".into())
}

#[test]
fn plans_invocations_for_arrivals() {
    for (arrivals, expected) in [
        ("", ""),
        ("s1 s2 c2", "s1 s2 c2"),
        ("c2", "r2 c2"),
        ("s1 c2", "s1 r2 c2"),
        ("c2 s2", "s2 c2"),
        ("s3 s1 s2", "s3"),
        ("s2 c1", "s2"),
        ("s1 s2 s1*@30", "s1 s2 s1"),
        ("s1 s2 s2*@60 s1*@30 s3*@40", "s1 s2 s2 s3"),
        ("s1 s2 s1*@60 s2*@40", "s1 s2 s1 s2"),
    ] {
        let mut subject = Subject::new(arrivals);
        assert_eq!(subject.run_invocations(&InvocationOutcome::Succeeded), expected, "{arrivals}");
        assert_eq!(subject.count_entries(), [0, 0], "{arrivals}");
        assert!(subject.snapshot.get_schedule(START).is_none(), "{arrivals}");
    }
}

#[test]
fn applies_outcome_to_entry_and_schedule() {
    let cause = || "cause".to_owned();
    // The live and dead entries, the attempts, and whether the subject is due at once.
    for (outcome, expected) in [
        (InvocationOutcome::Succeeded, ([0, 0], None, None)),
        (create_failure(), ([1, 0], Some(1), Some(false))),
        (InvocationOutcome::PermanentError(cause()), ([0, 1], Some(1), None)),
        (InvocationOutcome::InDoubt(DoubtCause::Failure(cause())), ([1, 0], Some(1), Some(false))),
        (InvocationOutcome::InDoubt(DoubtCause::Cancelled(cause())), ([1, 0], Some(0), Some(true))),
    ] {
        let mut subject = Subject::new("s1");
        let invocation = subject.plan_invocation().unwrap();
        subject.apply(&invocation, outcome.clone());
        subject.plan(None);
        let attempts = subject.snapshot.entries.list_cached(ALL).first().map(|entry| entry.metadata.attempts);
        let is_due = subject.snapshot.get_schedule(START).map(|schedule| schedule.scheduled_at <= START);
        assert_eq!((subject.count_entries(), attempts, is_due), expected, "{outcome:?}");
    }
}

#[test]
fn plans_older_save_only_if_newer_one_cannot_have_taken_effect() {
    let in_doubt = InvocationOutcome::InDoubt(DoubtCause::Failure("timeout".into()));
    for (outcome, expected) in [(create_failure(), "s1 s2"), (in_doubt, "s2"), (InvocationOutcome::Succeeded, "")] {
        let mut subject = Subject::new("s2");
        let invocation = subject.plan_invocation().unwrap();
        subject.apply(&invocation, outcome.clone());
        subject.plan(None);
        subject.insert_events("s1");
        subject.now += Duration::from_secs(10);
        assert_eq!(subject.run_invocations(&InvocationOutcome::Succeeded), expected, "{outcome:?}");
    }
}

#[test]
fn gives_forced_rerun_a_revision_above_save_in_doubt() {
    let mut subject = Subject::new("s1 s2");
    assert_eq!(subject.run_invocations(&create_failure()), "s1 s2");
    let context = Context { rules: &subject.rules, now: subject.now, jitter: 0.5 };
    let newer = subject.snapshot.entries.list_cached(LIVE)[1].clone();
    force_entry(&mut subject.snapshot, newer, &mut true, context);
    assert_eq!(subject.run_invocations(&create_failure()), "s1 s2");

    subject.now += Duration::from_secs(10);
    let in_doubt = subject.plan_invocation().unwrap();
    subject.apply(&in_doubt, InvocationOutcome::InDoubt(DoubtCause::Failure("timeout".into())));
    let forced = subject.plan_invocation().unwrap();
    assert!(forced.entry.metadata.forced.is_some() && forced.revision > in_doubt.revision);
}

#[test]
fn plans_rerun_after_interruption_unless_completed() {
    for (interruption, expected_crash_count) in
        [(Interruption::Crash, Some(1)), (Interruption::LeaseLost, Some(0)), (Interruption::Completed, None)]
    {
        let mut subject = Subject::new("s1");
        let first = subject.plan_invocation().unwrap();
        subject.interrupt(&first, interruption);
        let second = subject.plan_invocation();
        assert_eq!(second.as_ref().map(|it| it.entry.metadata.crash_count), expected_crash_count, "{interruption:?}");
        assert!(second.is_none_or(|second| second.revision == first.revision), "{interruption:?}");
    }
}

#[test]
fn delays_after_second_crash_and_dead_letters_after_last() {
    let mut subject = Subject::new("s1");
    let mut invocation = subject.plan_invocation();
    for crash_count in 1..=MAX_CRASHES {
        subject.interrupt(&invocation.unwrap(), Interruption::Crash);
        invocation = subject.plan_invocation();
        assert_eq!(invocation.is_some(), crash_count == 1, "after {crash_count} crashes");
        subject.now += subject.rules.get_max_crash_delay(crash_count);
        invocation = invocation.or_else(|| subject.plan_invocation());
    }
    assert!(invocation.is_none());
    assert_eq!(subject.count_entries(), [0, 1]);
}

#[test]
fn dead_letters_first_failure_after_retry_for() {
    for (elapsed_hours, expected) in [(23, [1, 0]), (24, [0, 1])] {
        let mut subject = Subject::new("s1");
        assert_eq!(subject.run_invocations(&create_failure()), "s1");
        subject.now += Duration::from_hours(elapsed_hours);
        assert_eq!(subject.run_invocations(&create_failure()), "s1");
        assert_eq!(subject.count_entries(), expected, "after {elapsed_hours} h");
    }
}

#[test]
fn uses_fallback_handler_only_after_grace_period() {
    for (handler_kind, elapsed_seconds, expected) in [
        (Some(HandlerKind::Original), 0, true),
        (Some(HandlerKind::Fallback), 4, false),
        (Some(HandlerKind::Fallback), 5, true),
        (None, 3600, false),
    ] {
        let mut subject = Subject::new("s1");
        subject.plan(None);
        subject.now += Duration::from_secs(elapsed_seconds);
        let is_invoked = matches!(subject.plan(handler_kind), Action::Invoke(_));
        assert_eq!(is_invoked, expected, "{handler_kind:?} after {elapsed_seconds} s");
    }
}

#[test]
fn plans_read_when_entries_are_unread() {
    let snapshot = Snapshot { entries: EntryCache::new(Vec::new(), Some(ALL.start)), ..Snapshot::default() };
    let context = Context { rules: &Rules::default(), now: START, jitter: 0.5 };
    let plan = plan_next_action(snapshot, &|_| Some(HandlerKind::Original), context);
    assert!(matches!(plan.action, Action::Read(Read::Page(range)) if range.cursors == LIVE));
    assert!(plan.snapshot.changes.is_empty());
}
