//! One run: what may go wrong in it, its clock, and the order of its parts.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::{join_all, join3};
use o3o_webhook_core::{Clock, Inbox, Timestamp};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep};

use crate::database::Database;
use crate::operations::Intercepted;
use crate::oracle::{Oracle, Totals};
use crate::process::Process;
use crate::{gate, operator, people, process};

pub const HANDLER_TIMEOUT: Duration = Duration::from_secs(40);

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Inline,
    InlineWithWorker,
    Inbox,
}

/// Each kind of trouble is in some runs and absent from the others, so that none hides another.
#[derive(Debug, Clone, Default)]
pub struct Scenario {
    pub mode: Mode,
    pub processes: usize,
    pub documents: usize,
    /// Instead of those, people work on one managed document, and O3O's clock is this many seconds ahead.
    pub people: Option<i64>,
    /// The two readings of `timestamp`: O3O dates a retry anew, or keeps the first date.
    pub restamps: bool,
    pub lags: bool,
    pub restarts: bool,
    pub replays: bool,
    /// The chance that a request, or its answer, is lost.
    pub loss: f64,
    /// The chance that a handler reports a failure.
    pub failures: f64,
    /// When the application fails every invocation, in seconds.
    pub outage: Range<u64>,
    pub slow_handlers: bool,
    /// Handlers that take effect and then panic, stall or lose their answer.
    pub doubtful_handlers: bool,
    pub permanent_errors: bool,
    /// Version 2 of the first document ends any process that handles it.
    pub poison: bool,
    /// Handlers complete their invocations in a transaction of their own.
    pub completes: bool,
    /// Store operations that fail at once, with no effect.
    pub store_errors: bool,
    /// Store operations that stall, take effect late or lose their reply, and a time with no store at all.
    pub slow_store: bool,
    pub store_outage: Range<u64>,
    pub crashes: bool,
    pub deploys: bool,
    /// Documents belong to two customers: tenants that use the same keys, or else two forwarded hosts.
    pub tenants: bool,
    /// An operator retries, forces and discards entries.
    pub operator: bool,
    /// The second until which every clock is two hours ahead.
    pub wrong_clock_until: u64,
}

impl Scenario {
    fn draw(random: &mut fastrand::Rng) -> Self {
        let density = [0.1, 0.25, 0.5][random.usize(..3)];
        let mut span = |longest| {
            let start = random.u64(..100);
            if random.f64() < density { start..start + random.u64(1..longest) } else { 0..0 }
        };
        let (outage, store_outage, wrong_clock) = (span(300), span(40), span(2));
        let (mode, processes, documents) = (random.usize(..5), random.usize(1..=3), random.usize(1..=3));
        let (restamps, completes, level) = (random.bool(), random.u8(..4) == 0, [0.1, 0.3][random.usize(..2)]);
        let people = (random.u8(..3) == 0).then(|| [0, 200, -200][random.usize(..3)]);
        let mut sometimes = || random.f64() < density;
        Self {
            mode: [Mode::Inline, Mode::Inline, Mode::InlineWithWorker, Mode::Inbox, Mode::Inbox][mode],
            processes,
            documents,
            people,
            restamps,
            lags: documents == 2,
            restarts: sometimes() && people.is_none(),
            replays: sometimes(),
            loss: if sometimes() { level } else { 0.0 },
            failures: if sometimes() { level } else { 0.0 },
            outage,
            slow_handlers: sometimes(),
            doubtful_handlers: sometimes(),
            permanent_errors: sometimes() && sometimes(),
            poison: sometimes() && sometimes() && people.is_none(),
            completes,
            store_errors: sometimes(),
            slow_store: sometimes(),
            store_outage,
            crashes: sometimes(),
            deploys: sometimes(),
            tenants: sometimes(),
            operator: sometimes(),
            wrong_clock_until: if people.is_none() { wrong_clock.start } else { 0 },
        }
    }

    /// Whether a process can die, or lose a lease.
    pub fn loses_leases(&self) -> bool {
        self.crashes || self.poison || self.slow_store || !self.store_outage.is_empty()
    }

    /// Whether an invocation can end with nobody knowing its outcome.
    pub fn has_doubt(&self) -> bool {
        self.loses_leases() || self.doubtful_handlers || (self.deploys && self.slow_handlers)
    }

    /// Whether events come in order and invocations take no time, so that nothing but the outage gets in their way.
    pub fn has_only_an_outage(&self) -> bool {
        let is_orderly =
            self.people.is_none() && self.loss == 0.0 && self.failures == 0.0 && !self.restarts && !self.replays;
        is_orderly
            && !self.operator
            && !(self.has_doubt() || self.slow_handlers || self.permanent_errors || self.store_errors || self.deploys)
    }

    /// All keys of the managed document are the first customer's.
    pub fn get_customer(&self, key: usize) -> &'static str {
        if key.is_multiple_of(2) || (self.people.is_some() && key < gate::FIRST_UNRELATED_KEY) { "a" } else { "b" }
    }
}

pub struct Simulation {
    pub scenario: Scenario,
    pub database: Arc<Database>,
    pub processes: Mutex<Vec<Arc<Process>>>,
    start: Instant,
    random: Mutex<fastrand::Rng>,
    oracle: Mutex<Oracle>,
    trace: Option<Mutex<Vec<String>>>,
    /// Set once O3O has sent all. From then on nothing goes wrong but the poison.
    is_fault_free: AtomicBool,
}

impl Simulation {
    pub fn new(seed: u64, is_traced: bool, database: Database) -> Arc<Self> {
        let mut random = fastrand::Rng::with_seed(seed ^ 0x5EED);
        let scenario = Scenario::draw(&mut random);
        Arc::new(Self {
            trace: is_traced.then(|| Mutex::new(vec![format!("{scenario:?}")])),
            oracle: Mutex::new(Oracle::new(scenario.clone())),
            scenario,
            database: Arc::new(database),
            processes: Mutex::default(),
            start: Instant::now(),
            random: Mutex::new(random),
            is_fault_free: AtomicBool::new(false),
        })
    }

    pub async fn run_scenario(self: &Arc<Self>) -> Result<Totals, String> {
        *self.processes.lock() = (0..self.scenario.processes).map(|number| Process::start(self, number)).collect();
        let sending = async {
            match self.scenario.people {
                Some(_) => people::run_visits(self).await,
                None => gate::send_all(self).await,
            }
            self.is_fault_free.store(true, SeqCst);
        };
        let supervising = join_all((0..self.scenario.processes).map(|number| process::supervise_process(self, number)));
        let inbox = Inbox::new(Intercepted(self.database.clone()));
        tokio::select! {
            biased;
            _ = join3(sending, supervising, operator::run_commands(self)) => {}
            () = self.drain_inbox(&inbox) => {}
        }
        let entries = inbox.list(0, 1000).await.unwrap();
        self.processes.lock().clear();
        self.oracle().conclude_run(&entries)
    }

    /// Waits until nothing live is left, or for six hours.
    async fn drain_inbox(self: &Arc<Self>, inbox: &Inbox) {
        while !self.is_fault_free() {
            sleep(Duration::from_secs(20)).await;
        }
        for round in 0..2160 {
            if inbox.count().await.unwrap().oldest.is_none() {
                return;
            }
            // Other people's documents go on being saved, which is what a restarted inline process waits for.
            if self.scenario.mode == Mode::Inline && round % (3 + round / 30) == 0 {
                gate::send_unrelated(self, round).await;
            }
            sleep(Duration::from_secs(10)).await;
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn is_fault_free(&self) -> bool {
        self.is_fault_free.load(SeqCst)
    }

    pub fn is_during(&self, seconds: &Range<u64>) -> bool {
        seconds.contains(&self.elapsed().as_secs())
    }

    pub fn chance(&self, chance: f64) -> bool {
        self.random.lock().f64() < chance
    }

    /// A chance that holds only while this kind of trouble is on.
    pub fn injects_fault(&self, is_planned: bool, chance: f64) -> bool {
        is_planned && !self.is_fault_free() && self.chance(chance)
    }

    pub fn pick_index(&self, limit: usize) -> usize {
        self.random.lock().usize(..limit)
    }

    pub fn pick_duration(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.random.lock().u64(range))
    }

    pub fn now(&self) -> Timestamp {
        let error = if self.is_during(&(0..self.scenario.wrong_clock_until)) { 7200 } else { 0 };
        Timestamp::constant(1_800_000_000 + error, 0) + self.elapsed()
    }

    pub fn get_gate_time(&self) -> Timestamp {
        Timestamp::from_millisecond(self.now().as_millisecond() + self.scenario.people.unwrap_or(0) * 1000).unwrap()
    }

    pub fn oracle(&self) -> MutexGuard<'_, Oracle> {
        let mut oracle = self.oracle.lock();
        oracle.now = self.elapsed();
        oracle
    }

    pub fn add_trace(&self, line: impl FnOnce() -> String) {
        if let Some(trace) = &self.trace {
            trace.lock().push(format!("{:9.3} {}", self.elapsed().as_secs_f64(), line()));
        }
    }

    pub fn trace(&self) -> Vec<String> {
        self.trace.as_ref().map(|trace| trace.lock().clone()).unwrap_or_default()
    }
}

pub struct SimulationClock(pub Arc<Simulation>);

impl Clock for SimulationClock {
    fn now(&self) -> Timestamp {
        self.0.now()
    }
}

impl std::fmt::Debug for SimulationClock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("WorldClock")
    }
}
