//! The guarantees, checked against what really happened. It knows the truth about every event, and nothing of the
//! engine.
//!
//! A violation of the order is counted, and does not fail the run, only for a key that is [ambiguous](crate::ambiguity).

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use o3o_webhook_core::store::{Fingerprint, InterruptedInvocation};
use o3o_webhook_core::{Due, InboxEntry, Timestamp};

use crate::ambiguity::Requests;
use crate::gate;
use crate::operator::Command;
use crate::people::ManagedDocument;
use crate::simulation::{Mode, Scenario};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Saved,
    Closed,
    Unknown,
    Job,
}

/// The truth about an event. Its order is the one in which events were made.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fact {
    pub key: usize,
    pub epoch: u8,
    pub version: u64,
    pub kind: Kind,
}

#[derive(Debug, Clone, Copy)]
pub struct Invocation {
    /// For a save that was made from a `closed`, that save.
    pub fact: Fact,
    number: usize,
    serial: usize,
    pub revision: i64,
    pub is_conflict: bool,
    is_forced: bool,
}

/// Counts by name, summed over runs.
pub type Totals = BTreeMap<&'static str, u64>;
/// A process's number and start time.
type Holder = (usize, Duration);

#[derive(Default)]
struct Key {
    /// The dates under which each event has reached the store, and when it first did.
    arrivals: BTreeMap<usize, (Vec<Option<Timestamp>>, Duration)>,
    requests: Requests,
    has_violation: bool,
    /// Saves that were started and did not report a failure, by the serial of their invocation.
    possible_effects: BTreeMap<usize, Invocation>,
    effects: Vec<Invocation>,
    /// Invocations that failed, less three for each arrival, at one instant.
    burst: (Duration, i32),
}

#[derive(Default)]
pub struct Oracle {
    pub now: Duration,
    pub managed: ManagedDocument,
    pub lease_holders: BTreeMap<i64, Holder>,
    scenario: Scenario,
    facts: Vec<Fact>,
    keys: BTreeMap<usize, Key>,
    latest_invocations: BTreeMap<usize, usize>,
    /// The events that have each fingerprint. It is unique only within a subject.
    fingerprints: BTreeMap<Fingerprint, BTreeSet<Fact>>,
    /// For each file or other event: how many takeovers found it marked by another process.
    takeover_counts: BTreeMap<Fact, u32>,
    /// The files whose invocation started, or was marked as started, and reported no failure.
    in_doubt: BTreeSet<Fact>,
    permanent_failures: BTreeSet<Fact>,
    /// By key.
    last_failures: BTreeMap<usize, Duration>,
    commands: Vec<(usize, Command)>,
    poisoning_count: u32,
    totals: Totals,
    violation: Option<String>,
}

impl Fact {
    /// For a `closed`, its save. Any other event is unchanged.
    fn to_save(self) -> Self {
        Self { kind: if self.is_ordered() { Kind::Saved } else { self.kind }, ..self }
    }

    fn is_ordered(self) -> bool {
        self.kind <= Kind::Closed
    }
}

impl Oracle {
    pub fn new(scenario: Scenario) -> Self {
        Self { scenario, ..Self::default() }
    }

    pub fn require(&mut self, holds: bool, describe: impl FnOnce() -> String) {
        if !holds && self.violation.is_none() {
            self.violation = Some(format!("at {:?}, {}", self.now, describe()));
        }
    }

    fn require_order(&mut self, key: usize, holds: bool, describe: impl FnOnce() -> String) {
        if holds {
            return;
        }
        self.get_key(key).has_violation = true;
        // A discard can remove an event before any plan has seen it.
        let (requests, is_discarded) =
            (&self.keys[&key].requests, |it| self.commands.contains(&(it, Command::Discard)));
        self.require(requests.is_ambiguous || requests.is_ambiguous_without(is_discarded), describe);
    }

    fn add_count(&mut self, name: &'static str, count: impl Into<u64>) {
        *self.totals.entry(name).or_default() += count.into();
    }

    fn get_key(&mut self, key: usize) -> &mut Key {
        self.keys.entry(key).or_default()
    }

    /// The keys that people were given all stand for one document.
    fn get_document(&self, fact: Fact) -> usize {
        if self.managed.key(fact.key).is_some() { 0 } else { fact.key }
    }

    pub fn get_fact(&self, number: usize) -> Fact {
        self.facts[number]
    }

    fn has_command(&self, command: Command, matches: impl Fn(Fact) -> bool) -> bool {
        self.commands.iter().any(|&(number, it)| it == command && matches(self.facts[number]))
    }

    /// A discard removes the only record of a delivery id. For a `closed` or an unknown event, a replay under another
    /// id and a retry under another timestamp are then the requests of two events.
    fn has_two_identities(&self, fact: Fact) -> bool {
        let is_copied = self.scenario.replays && self.scenario.restamps;
        is_copied
            && matches!(fact.kind, Kind::Closed | Kind::Unknown)
            && self.has_command(Command::Discard, |it| it == fact)
    }

    /// Whether the outage ended in the middle of a retry cycle. Here handlers take no time, so a cycle lasts only while
    /// it moves to the replica that has the next entry's request head.
    fn has_split_cycle(&self, key: usize) -> bool {
        let (end, max_cycle) = (Duration::from_secs(self.scenario.outage.end), Duration::from_secs(6));
        let has_replicas = self.scenario.mode == Mode::Inline && self.scenario.processes > 1;
        has_replicas && self.last_failures.get(&key).is_some_and(|&failed_at| failed_at + max_cycle > end)
    }

    pub fn add_fact(&mut self, fact: Fact) -> usize {
        self.facts.push(fact);
        self.facts.len() - 1
    }

    pub fn has_arrived(&mut self, number: usize, date: Timestamp) -> bool {
        let is_same = |it: &Option<Timestamp>| it.is_none_or(|it| it.as_second() == date.as_second());
        self.get_key(self.facts[number].key).arrivals.get(&number).is_some_and(|(dates, _)| dates.iter().any(is_same))
    }

    pub fn record_acknowledgement(&mut self, number: usize) {
        let is_stored = self.get_key(self.facts[number].key).arrivals.contains_key(&number);
        self.require(is_stored, || format!("#{number} got a 2xx, and never reached the store"));
    }

    pub fn record_arrival(&mut self, number: usize, date: Option<Timestamp>, fingerprint: Fingerprint) {
        let (fact, now, has_wrong_clock) = (self.facts[number], self.now, self.scenario.wrong_clock_until > 0);
        self.fingerprints.entry(fingerprint).or_default().insert(fact.to_save());
        let key = self.get_key(fact.key);
        key.arrivals.entry(number).or_insert((Vec::new(), now)).0.push(date);
        key.burst = (now, if key.burst.0 == now { key.burst.1 } else { 0 } - 3);
        if let (true, Some(date)) = (fact.is_ordered(), date) {
            let second = date.as_second() - 1_800_000_000;
            let second = if has_wrong_clock && second >= 7200 { second - 7200 } else { second };
            key.requests.add_request(number, fact.epoch, (fact.version, fact.kind == Kind::Closed), second);
        }
    }

    pub fn record_takeover(&mut self, interrupted: InterruptedInvocation, successor: Holder) {
        for &fact in &self.fingerprints[&interrupted.fingerprint] {
            *self.takeover_counts.entry(fact).or_default() +=
                u32::from(self.lease_holders[&interrupted.token] != successor);
            self.in_doubt.insert(fact);
        }
    }

    pub fn record_command(&mut self, number: usize, command: Command) {
        self.commands.push((number, command));
        self.add_count("operator_commands", 1u64);
    }

    /// A conflict has no revision.
    pub fn record_start(&mut self, number: usize, is_save: bool, revision: Option<i64>) -> Invocation {
        let (is_conflict, revision) = (revision.is_none(), revision.unwrap_or_default());
        let fact = if is_save { self.facts[number].to_save() } else { self.facts[number] };
        self.add_count("invocations", 1u64);
        let (serial, is_forced) =
            (self.totals["invocations"] as usize, self.has_command(Command::Force, |it| it == fact));
        let invocation = Invocation { fact, number, serial, revision, is_conflict, is_forced };
        self.latest_invocations.insert(self.get_document(fact), serial);
        let has_forced_save = self.has_command(Command::Force, |it| it.key == fact.key && it.kind == Kind::Saved);
        let was_discarded = self.has_command(Command::Discard, |it| it == fact);

        let key = self.keys.entry(fact.key).or_default();
        let newer =
            key.possible_effects.values().find(|it| fact.is_ordered() && it.fact > fact && !it.is_forced).copied();
        // A forced save gets a revision above all before it, and so does whatever follows it.
        let fits_revision = |it: &Invocation| match has_forced_save {
            true => {
                it.revision < revision
                    || (it.revision == revision && it.fact == fact)
                    || (it.fact > fact && !is_forced && it.is_forced)
            }
            false => it.fact.cmp(&fact) == it.revision.cmp(&revision),
        };
        let misnumbered = key
            .possible_effects
            .values()
            .find(|it| is_save && !is_conflict && !it.is_conflict && !fits_revision(it))
            .copied();
        let is_saved = key.effects.iter().any(|it| it.fact == fact.to_save());
        let is_repeat = key.effects.iter().any(|it| it.fact == fact && (is_save || it.number == number));
        let has_real_save = key.arrivals.iter().any(|(&it, (_, since))| self.facts[it] == fact && *since < self.now);
        // A discarded or forced save has left the order.
        let is_recovered_needlessly = self.facts[number] != fact && has_real_save && !was_discarded && !is_forced;
        if is_save {
            key.possible_effects.insert(serial, invocation);
        }

        self.require_order(fact.key, newer.is_none() || is_forced, || format!("{invocation:?} came after {newer:?}"));
        self.require_order(fact.key, misnumbered.is_none(), || format!("{invocation:?} contradicts {misnumbered:?}"));
        let is_early = fact.kind == Kind::Closed && fact.version > 0 && !is_saved && !is_forced;
        self.require_order(fact.key, !is_early, || format!("{invocation:?} came before its save"));
        let may_repeat =
            is_forced || self.has_two_identities(fact) || (self.scenario.has_doubt() && !self.scenario.completes);
        self.require_order(fact.key, may_repeat || !is_repeat, || format!("{invocation:?} ran again for no reason"));
        // With a slow store, the real save can arrive between the read and the invocation.
        let may_miss_save = self.scenario.slow_store || self.scenario.store_errors || self.scenario.loses_leases();
        self.require_order(fact.key, !is_recovered_needlessly || may_miss_save, || {
            format!("{invocation:?} ignores the real save")
        });
        invocation
    }

    pub fn require_latest(&mut self, invocation: Invocation) {
        let is_latest = self.latest_invocations[&self.get_document(invocation.fact)] == invocation.serial;
        self.require(is_latest, || format!("{invocation:?} went on after a later invocation had started"));
    }

    pub fn record_failure(&mut self, invocation: Invocation, is_permanent: bool) {
        self.require_latest(invocation);
        self.last_failures.insert(invocation.fact.key, self.now);
        self.permanent_failures.extend(is_permanent.then_some(invocation.fact));
        let (now, is_counted) = (self.now, self.scenario.has_only_an_outage());
        let key = self.get_key(invocation.fact.key);
        key.possible_effects.remove(&invocation.serial);
        key.burst = (now, if key.burst.0 == now { key.burst.1 } else { 0 } + 1);
        let is_within_cycle = key.burst.1 <= 3;
        self.require(is_within_cycle || !is_counted, || format!("{invocation:?} was one too many for its retry cycle"));
    }

    pub fn record_poisoning(&mut self, invocation: Invocation) {
        self.poisoning_count += 1;
        // An invocation that returns an error, or an operator, resets the count. A crash goes uncounted if the
        // reply to the takeover is lost.
        let Scenario { failures, permanent_errors, ref outage, operator, store_errors, slow_store, .. } = self.scenario;
        let is_exact =
            failures == 0.0 && outage.is_empty() && !(permanent_errors || operator || store_errors || slow_store);
        let limit = if is_exact { 6 } else { 40 + 6 * self.commands.len() as u32 };
        self.require(self.poisoning_count <= limit, || format!("{invocation:?} has ended over {limit} processes"));
    }

    pub fn record_effect(&mut self, invocation: Invocation) {
        let (fact, completes) = (invocation.fact, self.scenario.completes);
        self.add_count("completions", completes);
        let may_repeat = invocation.is_forced || self.has_two_identities(fact);
        let effects = &mut self.get_key(fact.key).effects;
        let is_same = |it: &Invocation| it.fact == fact && (fact.kind == Kind::Saved || it.number == invocation.number);
        let is_double = completes && !may_repeat && effects.iter().any(is_same);
        let is_newer = |it: &&Invocation| it.fact.is_ordered() && it.fact > fact && !it.is_forced;
        let newer =
            effects.iter().find(is_newer).filter(|_| fact.kind == Kind::Saved && !invocation.is_forced).copied();
        effects.push(invocation);
        let violation = self.managed.store(invocation);
        self.require(violation.is_none(), || violation.unwrap_or_default());
        self.require_order(fact.key, !is_double, || format!("{invocation:?} took effect twice"));
        self.require_order(fact.key, newer.is_none(), || format!("{invocation:?} took effect over {newer:?}"));
    }

    /// Returns the name of the dead letter's cause, and whether the run really had it.
    fn check_cause(&self, fact: Fact, cause: &str) -> (&'static str, bool) {
        let key = &self.keys[&fact.key];
        let takeover_count = self.takeover_counts.get(&fact.to_save()).copied().unwrap_or_default();
        if cause == "gone" {
            (
                "dead_letters_permanent_error",
                [fact, fact.to_save()].iter().any(|it| self.permanent_failures.contains(it)),
            )
        } else if let Some(rest) = cause.strip_prefix("its process died or lost its lease in ") {
            ("dead_letters_crashes", rest.split(' ').next().unwrap().parse::<u32>().unwrap() <= takeover_count)
        } else if cause.starts_with("its file is that of a dead letter") {
            ("dead_letters_poison_file", takeover_count >= 6)
        } else if cause.starts_with("a newer save may have taken effect") {
            let mut in_doubt = key.possible_effects.values().map(|it| it.fact).chain(self.in_doubt.iter().copied());
            ("dead_letters_behind_doubt", in_doubt.any(|it| it.key == fact.key && it.is_ordered() && it > fact))
        } else if cause.starts_with("content that was never handled") {
            ("dead_letters_earlier_epoch", key.arrivals.keys().any(|&it| self.facts[it].epoch > fact.epoch))
        } else {
            ("dead_letters_unexplained", false)
        }
    }

    /// Every event that reached the store is handled, superseded, discarded by the operator, or a dead letter with
    /// a real cause.
    pub fn conclude_run(&mut self, entries: &[InboxEntry]) -> Result<Totals, String> {
        let mut dead_letters = BTreeSet::new();
        for entry in entries {
            let number = gate::identify_event(entry.body()).0;
            let fact = self.facts[number];
            let (name, is_real) = self.check_cause(fact, entry.last_error.as_deref().unwrap_or_default());
            let describe =
                || format!("the inbox is left with #{number} {fact:?}, due {:?}: {:?}", entry.due, entry.last_error);
            self.require(entry.due == Due::Never, describe);
            match name {
                "dead_letters_behind_doubt" | "dead_letters_earlier_epoch" => {
                    self.require_order(fact.key, is_real, describe)
                }
                _ => self.require(is_real, describe),
            }
            self.add_count(name, 1u64);
            dead_letters.insert(number);
        }
        for name in self.keys.keys().copied().collect::<Vec<_>>() {
            let (effects, numbers) =
                (self.keys[&name].effects.clone(), Vec::from_iter(self.keys[&name].arrivals.keys().copied()));
            let mut has_loss = false;
            for &number in &numbers {
                let fact = self.facts[number];
                // Two closes of one version say the same.
                let is_handled = effects.iter().any(|it| it.fact == fact && (fact.is_ordered() || it.number == number));
                let is_superseded =
                    fact.is_ordered() && effects.iter().any(|it| it.fact.is_ordered() && it.fact > fact);
                // The `closed` of an old session does not reach the handler, but its save does.
                let is_applied = if self.managed.key(name).is_some() {
                    self.managed.has(fact.to_save())
                } else {
                    is_handled || is_superseded
                };
                let is_safe =
                    is_applied || dead_letters.contains(&number) || self.commands.contains(&(number, Command::Discard));
                has_loss |= !is_safe;
                self.require_order(name, is_safe, || format!("#{number} is lost: {fact:?}"));
                let is_skipped = self.scenario.has_only_an_outage() && fact.kind == Kind::Saved && !is_handled;
                self.require(!is_skipped || self.has_split_cycle(name), || {
                    format!("#{number} came in order, and was skipped: {fact:?}")
                });
            }
            let saves = || effects.iter().filter(|it| it.fact.kind == Kind::Saved && !it.is_forced).map(|it| it.fact);
            let Key { requests: Requests { is_ambiguous, .. }, has_violation, .. } = self.keys[&name];
            self.add_count("events_in_the_store", numbers.len() as u64);
            self.add_count(
                "forgotten_keys",
                numbers.iter().any(|&it| self.facts[it].is_ordered() && self.facts[it].epoch > 0),
            );
            self.add_count("ambiguous_keys", is_ambiguous);
            self.add_count("ambiguous_keys_with_violation", has_violation);
            self.add_count("ambiguous_keys_with_older_content", has_loss || saves().next_back() < saves().max());
        }
        let (has_conflicts, is_unprovoked) = self.managed.conflicts();
        self.require(!is_unprovoked || self.scenario.restamps, || {
            "a conflict arose with no upload and no old tab".to_owned()
        });
        self.add_count("runs", 1u64);
        self.add_count("runs_with_people", self.scenario.people.is_some());
        self.add_count("runs_with_conflicts", has_conflicts);
        self.add_count("known_fault_restamped_close_retires_key_in_use", is_unprovoked);
        self.violation.take().map_or(Ok(std::mem::take(&mut self.totals)), Err)
    }
}
