//! A receiver with a recording handler, a store that fails on demand, and this thread's log.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Once};
use std::time::Duration;

use o3o_webhook_core::store::async_trait;
use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::*;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::operations::{Intercepted, Middleware, Operation, Output};

pub type Answer = Result<Outcome<(), String>, Code>;
pub const HANDLED: Answer = Ok(Outcome::Handled(()));
pub const DUPLICATE: Answer = Ok(Outcome::Duplicate);
pub const STALE: Answer = Ok(Outcome::Stale);

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn time(second: i64) -> Timestamp {
    Timestamp::constant(1_800_000_000 + second, 0)
}

pub fn saved(version: u64, second: i64) -> TestCallback {
    TestCallback::saved("k", version).at(time(second))
}

pub fn closed(version: u64, second: i64) -> TestCallback {
    TestCallback::closed("k", version).at(time(second))
}

/// Follows Tokio's virtual time, from `time(0)`.
#[derive(Debug, Clone)]
struct VirtualClock(Instant);

impl Clock for VirtualClock {
    fn now(&self) -> Timestamp {
        time(0) + self.0.elapsed()
    }
}

#[derive(Clone)]
pub struct Rig {
    pub receiver: Receiver,
    pub store: Arc<Unreliable>,
    /// Where requests are sent. With none, they lend their handlers to nothing.
    pub url: &'static str,
    /// Added to each request that has a URL.
    pub headers: &'static [(&'static str, &'static str)],
    start: Instant,
    handled: Arc<Mutex<Vec<Delivery>>>,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(|builder| builder)
    }

    pub fn with(settings: impl FnOnce(ReceiverBuilder) -> ReceiverBuilder) -> Self {
        Self::on_clock(|store, clock| settings(Receiver::builder(testing::secrets(), store).clock(clock)))
    }

    pub fn build(builder: impl FnOnce(Intercepted<Unreliable>) -> ReceiverBuilder) -> Self {
        Self::on_clock(|store, clock| builder(store).clock(clock))
    }

    fn on_clock(builder: impl FnOnce(Intercepted<Unreliable>, VirtualClock) -> ReceiverBuilder) -> Self {
        capture_log();
        let (store, start) = (Arc::new(Unreliable::default()), Instant::now());
        let builder = builder(Intercepted(store.clone()), VirtualClock(start));
        Self { receiver: builder.build().unwrap(), store, url: "", headers: &[], start, handled: Arc::default() }
    }

    /// Another process on the same data, with its own connection to fail.
    pub fn neighbour(&self) -> Self {
        let store = Arc::new(Unreliable { inner: self.store.inner.clone(), ..Unreliable::default() });
        let receiver =
            Receiver::builder(testing::secrets(), Intercepted(store.clone())).clock(VirtualClock(self.start));
        Self { receiver: receiver.build().unwrap(), store, ..self.clone() }
    }

    /// The process that follows this one after a clean shutdown. It has none of its handlers.
    pub async fn restart(&self) -> Self {
        self.receiver.shutdown().await;
        self.neighbour()
    }

    /// The process that follows this one when it has died, with whatever it was running.
    pub fn crash(&self) -> Self {
        *self.store.health.lock() = Health::Hung;
        self.neighbour()
    }

    pub fn at(&self, url: &'static str) -> Self {
        Self { url, ..self.clone() }
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    pub async fn send(&self, callback: &TestCallback) -> Answer {
        self.send_to(callback, async |_| Ok(())).await
    }

    pub async fn fail(&self, callback: &TestCallback) {
        assert_eq!(
            self.send_to(callback, async |_| Err("broken".into())).await,
            Ok(Outcome::Failed("broken".to_owned()))
        );
    }

    /// Sends in the background to a handler that takes this long, and lets it start.
    pub async fn send_slow(&self, callback: &TestCallback, duration: Duration) -> JoinHandle<Answer> {
        let (rig, callback) = (self.clone(), callback.clone());
        let slow = move |_| async move {
            sleep(duration).await;
            Ok(())
        };
        let task = tokio::spawn(async move { rig.send_to(&callback, slow).await });
        tokio::task::yield_now().await;
        task
    }

    pub async fn send_to<F>(
        &self,
        callback: &TestCallback,
        work: impl FnOnce(Delivery) -> F + Clone + Send + 'static,
    ) -> Answer
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        let (rig, delivery) = (self.clone(), self.receive(callback).await?);
        let outcome = self.receiver.handle(delivery, move |event| rig.clone().record(event, work.clone())).await;
        Ok(match outcome.map_err(|refusal| refusal.code())? {
            Outcome::Failed(error) => Outcome::Failed(error.to_string()),
            Outcome::Handled(()) => Outcome::Handled(()),
            Outcome::Duplicate => Outcome::Duplicate,
            Outcome::Stale => Outcome::Stale,
        })
    }

    /// Goes through the receiver's own checks if the rig has a URL.
    pub async fn receive(&self, callback: &TestCallback) -> Result<Delivery, Code> {
        let Some(slash) = self.url.find('/') else { return Ok(callback.delivery()) };
        let (host, path) = self.url.split_at(slash);
        let mut request = callback.clone().signed_at(time(0) + self.elapsed()).request("/");
        self.headers.iter().for_each(|&(name, value)| _ = request.headers_mut().append(name, value.parse().unwrap()));
        let body = futures_util::stream::iter([Ok::<_, ()>(callback.body())]);
        self.receiver.receive_at(Address::new(host, path), request.headers(), body).await.map_err(|it| it.code())
    }

    pub async fn enqueue(&self, callback: &TestCallback) {
        self.receiver.enqueue(self.receive(callback).await.unwrap()).await.unwrap();
    }

    pub fn worker<F>(&self, work: impl FnOnce(Delivery) -> F + Clone + Send + 'static) -> Worker
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        let rig = self.clone();
        Worker::new(self.receiver.clone(), |event| rig.record(event, work))
    }

    pub async fn work_off(&self) {
        self.worker(async |_| Ok(())).run(testing::idle(&self.receiver)).await;
    }

    async fn record<F>(self, event: Delivery, work: impl FnOnce(Delivery) -> F) -> Result<(), HandlerError>
    where
        F: Future<Output = Result<(), HandlerError>>,
    {
        work(event.clone()).await?;
        self.handled.lock().push(event);
        Ok(())
    }

    pub fn deliveries(&self) -> Vec<Delivery> {
        self.handled.lock().clone()
    }

    /// What the handler has finished, such as `saved 1, closed 1`.
    pub fn handled(&self) -> String {
        self.deliveries().iter().map(label).collect::<Vec<_>>().join(", ")
    }

    pub async fn entries(&self) -> Vec<InboxEntry> {
        self.receiver.inbox().list(0, 1000).await.unwrap()
    }

    pub async fn kept(&self) -> String {
        let describe = |entry: &InboxEntry| {
            format!("{}{}", label(entry.delivery.as_ref().unwrap()), if entry.due == Due::Never { " dead" } else { "" })
        };
        self.entries().await.iter().map(describe).collect::<Vec<_>>().join(", ")
    }
}

pub fn version(delivery: &Delivery) -> u64 {
    delivery.event().document().map_or(0, |document| document.version)
}

fn label(delivery: &Delivery) -> String {
    let name = delivery.event().name().trim_start_matches("document.");
    delivery.event().document().map_or(name.to_owned(), |document| format!("{name} {}", document.version))
}

#[derive(Debug, Clone, Copy, Default)]
pub enum Health {
    #[default]
    Well,
    Failing,
    Hung,
    /// Knows of no lease, as after a failover.
    Forgetful,
    /// Does the work, and answers this much later.
    Slow(Duration),
}

#[derive(Debug, Default)]
pub struct Unreliable {
    pub inner: Arc<MemoryStore>,
    pub health: Mutex<Health>,
    pub calls: AtomicUsize,
    /// The number of rows that listings and scans have returned.
    pub reads: AtomicUsize,
    pub fails_counts: AtomicBool,
}

#[async_trait]
impl Middleware for Unreliable {
    /// Polling and maintenance are not counted in `calls`, and only `list_due` among them ever fails.
    async fn handle_operation(self: Arc<Self>, operation: Operation) -> Result<Output, StoreError> {
        let failure = || Err(StoreError::backend("disk on fire at /srv/private"));
        let health = match operation {
            Operation::CountEntries(..) if self.fails_counts.load(SeqCst) => return failure(),
            Operation::CountEntries(..) | Operation::Prune(..) => Health::Well,
            Operation::ListDue(..) => *self.health.lock(),
            _ => {
                // A loop that never sleeps would otherwise hang virtual time instead of failing.
                assert!(self.calls.fetch_add(1, SeqCst) < 1_000_000, "the store is called in a busy loop");
                *self.health.lock()
            }
        };
        let output = match (health, operation) {
            (Health::Forgetful, Operation::RenewLease(..)) => Output::RenewLease(false),
            (Health::Forgetful, Operation::Commit(..)) => Output::Commit(store::CommitResult::LeaseLost),
            (Health::Well | Health::Forgetful, operation) => operation.apply_to(&self.inner).await?,
            (Health::Failing, _) => return failure(),
            (Health::Hung, _) => std::future::pending().await,
            (Health::Slow(delay), operation) => tokio::join!(operation.apply_to(&self.inner), sleep(delay)).0?,
        };
        let row_count = match &output {
            Output::ListDue(rows) => rows.len(),
            Output::ListEntries(rows) | Output::ScanEntries(rows) => rows.len(),
            _ => 0,
        };
        self.reads.fetch_add(row_count, SeqCst);
        Ok(output)
    }
}

thread_local!(static LOG: RefCell<Vec<u8>> = RefCell::default());

struct ThreadLog;

impl std::io::Write for ThreadLog {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn capture_log() {
    static INSTALL: Once = Once::new();
    INSTALL
        .call_once(|| tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(|| ThreadLog).init());
    take_log();
}

/// What this thread has logged since the last call.
pub fn take_log() -> String {
    String::from_utf8(LOG.take()).unwrap()
}
