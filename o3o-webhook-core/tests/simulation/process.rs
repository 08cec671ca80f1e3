//! One process of the application, and its connection to the store, through which it can also be killed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use o3o_webhook_core::store::{Insertion, async_trait};
use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Address, Documents, Headers, Inbox, Outcome, Receiver, StoreError, Tenants, Worker};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::operations::{Intercepted, Middleware, Operation, Output};
use crate::simulation::{HANDLER_TIMEOUT, Mode, Simulation, SimulationClock};
use crate::{application, gate};

pub struct Process {
    receiver: Receiver,
    connection: Arc<Connection>,
}

/// What the store wrapper and the handler know of their process.
pub struct Connection {
    pub simulation: Arc<Simulation>,
    pub number: usize,
    started_at: Duration,
    is_dead: AtomicBool,
    died: Notify,
}

impl Process {
    pub fn start(simulation: &Arc<Simulation>, number: usize) -> Arc<Self> {
        let (scenario, (is_dead, died)) = (&simulation.scenario, Default::default());
        let connection = Arc::new(Connection {
            simulation: simulation.clone(),
            number,
            started_at: simulation.elapsed(),
            is_dead,
            died,
        });
        let (store, for_conflicts) = (Intercepted(connection.clone()), connection.clone());
        let builder = if scenario.tenants {
            let look_up = async |_| Ok::<_, StoreError>(Some(testing::secrets()));
            Receiver::for_tenants(Tenants::new(|address| Some(address.host()), look_up), store)
        } else {
            Receiver::builder(testing::secrets(), store)
        };
        let builder = builder.on_conflict(|conflict| application::handle_conflict(for_conflicts, conflict));
        let receiver =
            builder.clock(SimulationClock(simulation.clone())).handler_timeout(HANDLER_TIMEOUT).build().unwrap();
        if scenario.mode == Mode::Inbox || (scenario.mode == Mode::InlineWithWorker && number == 0) {
            let connection = connection.clone();
            let worker = Worker::new(receiver.clone(), |delivery| application::handle(connection, delivery));
            tokio::spawn(worker.poll_interval(Duration::from_secs(3)).run(std::future::pending::<()>()));
        }
        Arc::new(Self { receiver, connection })
    }

    pub fn get_documents(&self) -> Documents {
        self.receiver.documents().tenant(if self.connection.simulation.scenario.tenants { "a" } else { "" })
    }

    pub fn get_inbox(&self) -> Inbox {
        self.receiver.inbox()
    }

    pub fn is_dead(&self) -> bool {
        self.connection.is_dead()
    }

    /// Returns whether the response is 2xx.
    pub async fn handle_request(self: Arc<Self>, customer: &'static str, callback: TestCallback) -> bool {
        let (Self { receiver, connection }, headers) = (&*self, callback.headers());
        let scenario = &connection.simulation.scenario;
        let forwarded = (!scenario.tenants).then_some(("x-forwarded-host", customer.as_bytes()));
        let headers: Headers = headers.iter().map(|(name, value)| (*name, value.as_bytes())).chain(forwarded).collect();
        let address = Address::new(if scenario.tenants { customer } else { "app" }, "/");
        let body = futures_util::stream::iter([Ok::<_, ()>(callback.body())]);
        let (false, Ok(delivery)) = (connection.is_dead(), receiver.receive_at(address, headers, body).await) else {
            return false;
        };
        let (number, id) = (gate::identify_event(delivery.body()).0, delivery.id().to_owned());
        let response = if scenario.mode == Mode::Inbox {
            receiver.enqueue(delivery).await.map(|()| Outcome::Handled(()))
        } else {
            let connection = connection.clone();
            receiver
                .handle(delivery, move |event| application::handle_inline(connection.clone(), customer, event))
                .await
        };
        connection
            .simulation
            .add_trace(|| format!("process {} responds to #{number} ({id}): {response:?}", connection.number));
        !connection.is_dead() && response.is_ok_and(|outcome| !matches!(outcome, Outcome::Failed(_)))
    }
}

/// Kills, deploys and restarts one process.
pub async fn supervise_process(simulation: &Arc<Simulation>, number: usize) {
    loop {
        let process = simulation.processes.lock()[number].clone();
        if timeout(simulation.pick_duration(5_000..90_000), process.connection.died.notified()).await.is_err() {
            if simulation.injects_fault(simulation.scenario.deploys, 0.6) {
                let start = Instant::now();
                simulation.add_trace(|| format!("process {number} is told to shut down"));
                // A task, as the process can die during it.
                let receiver = process.receiver.clone();
                let shutdown = tokio::spawn(async move { receiver.shutdown().await });
                let in_time = timeout(Duration::from_secs(9), shutdown).await.is_ok();
                simulation.oracle().require(in_time, || format!("a shutdown took over {:?}", start.elapsed()));
            } else if !simulation.injects_fault(simulation.scenario.crashes, 0.3) {
                continue;
            }
            process.connection.kill();
        }
        sleep(simulation.pick_duration(200..5_000)).await;
        simulation.processes.lock()[number] = Process::start(simulation, number);
    }
}

impl Connection {
    pub fn kill(&self) {
        if !self.is_dead.swap(true, SeqCst) {
            self.simulation.add_trace(|| format!("process {} ends", self.number));
            self.died.notify_one();
        }
    }

    pub fn is_dead(&self) -> bool {
        self.is_dead.load(SeqCst)
    }

    /// Ends the calling task if its process has ended.
    fn exit_if_dead(&self, chance_of_crash: f64) {
        if self.simulation.injects_fault(self.simulation.scenario.crashes, chance_of_crash) {
            self.kill();
        }
        if self.is_dead() {
            std::panic::resume_unwind(Box::new(()));
        }
    }

    /// Applies the operation to the database, and tells the oracle what it has done.
    async fn apply_operation(self: Arc<Self>, operation: Operation) -> Result<Output, StoreError> {
        let (simulation, holder) = (&self.simulation, (self.number, self.started_at));
        let (insertion, lease) = match &operation {
            Operation::InsertEntry(insertion) => (Some(insertion), None),
            Operation::AcquireLease(request) => (request.insertion.as_ref(), Some(request.lease)),
            Operation::Commit(commit) => (None, commit.next_lease),
            _ => (None, None),
        };
        if let Some(Insertion { entry, .. }) = insertion {
            let (number, date) = gate::identify_event(&entry.payload);
            simulation.add_trace(|| format!("#{number} is in the store, dated {date:?}"));
            simulation.oracle().record_arrival(number, date, entry.fingerprint);
        }
        simulation.oracle().lease_holders.extend(lease.map(|lease| (lease.token, holder)));
        let output = simulation.database.clone().handle_operation(operation).await?;
        if let Output::AcquireLease(Some(grant)) = &output
            && let Some(interrupted) = grant.interrupted
        {
            simulation.oracle().record_takeover(interrupted, holder);
        }
        Ok(output)
    }
}

#[async_trait]
impl Middleware for Connection {
    async fn handle_operation(self: Arc<Self>, operation: Operation) -> Result<Output, StoreError> {
        let (simulation, scenario) = (&self.simulation, &self.simulation.scenario);
        let failure = || Err(StoreError::backend("on purpose"));
        self.exit_if_dead(0.004);
        if simulation.is_during(&scenario.store_outage) || simulation.injects_fault(scenario.store_errors, 0.15) {
            return failure();
        }
        let applied = self.clone().apply_operation(operation);
        let result = if simulation.injects_fault(scenario.slow_store, 0.04) {
            // A task, so that it takes effect even if the caller has given up by then.
            let (before, after) = (simulation.pick_duration(0..9_000), simulation.pick_duration(0..3_000));
            let late = tokio::spawn(async move {
                sleep(before).await;
                tokio::join!(biased; applied, sleep(after)).0
            });
            late.await.unwrap()
        } else {
            applied.await
        };
        self.exit_if_dead(0.004);
        if simulation.injects_fault(scenario.slow_store, 0.04) { failure() } else { result }
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "process {}", self.number)
    }
}
