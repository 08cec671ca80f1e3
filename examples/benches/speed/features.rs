//! Opening documents, completing calls and serving tenants, each beside the same with ten times the data.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use deadpool_postgres::{Manager, Pool, tokio_postgres::NoTls};
use futures_util::{StreamExt, stream};
use o3o_webhook_core::{Delivery, HandlerError, Receiver, Tenants, Worker, store, testing};
use tokio::task::spawn_blocking;

use crate::load::{save, scattered};
use crate::requests::{Kind, Place};
use crate::waiting::send;

const SIZES: [usize; 2] = [10_000, 100_000];
const ROUNDS: usize = 3;
/// How many calls a round times.
const CALLS: usize = 5000;

/// Calls a second, with `at_once` of them under way.
async fn rate(count: usize, at_once: usize, call: impl AsyncFn(usize)) -> f64 {
    let start = Instant::now();
    stream::iter(0..count).for_each_concurrent(at_once, |index| call(index)).await;
    count as f64 / start.elapsed().as_secs_f64()
}

pub async fn open(kind: Kind) {
    let mut stores = Vec::new();
    for size in SIZES {
        let place = Place::named(kind, &size.to_string()).await;
        let documents = Receiver::new(testing::secrets(), store::open(&place.location).await.unwrap()).documents();
        rate(size, 500, async |id| drop(documents.open(&id.to_string()).await.unwrap())).await;
        stores.push((size, documents, place));
    }
    for (title, at_once, is_one_document) in
        [("One opening at a time", 1, false), ("64 at once", 64, false), ("64 at once, of one document", 64, true)]
    {
        let mut rounds = vec![Vec::new(); ROUNDS];
        for round in &mut rounds {
            for (size, documents, _) in &stores {
                let id = || if is_one_document { 0 } else { fastrand::usize(..size) }.to_string();
                round.push(rate(CALLS / 5, at_once, async |_| drop(documents.open(&id()).await.unwrap())).await);
            }
        }
        crate::report(title, "/s", &["10,000 documents", "100,000 documents"], &rounds);
    }
}

/// An application's own connection to the store's database.
#[derive(Clone)]
enum Application {
    Sqlite(Arc<Mutex<rusqlite::Connection>>),
    Postgres(Pool),
}

impl Application {
    const TABLE: &str = "CREATE TABLE revisions (key text, revision bigint, PRIMARY KEY (key, revision))";
    const ADD: &str = "INSERT INTO revisions VALUES ($1, $2)";
    const COMPLETE: &str = "INSERT INTO o3o_completions (token) VALUES ($1)";

    async fn connect(location: &str) -> Self {
        if let Some(path) = location.strip_prefix("sqlite:") {
            let connection = rusqlite::Connection::open(path).unwrap();
            connection.execute_batch(&format!("PRAGMA wal_autocheckpoint = 0; {}", Self::TABLE)).unwrap();
            return Self::Sqlite(Arc::new(connection.into()));
        }
        let pool = Pool::builder(Manager::new(location.parse().unwrap(), NoTls)).max_size(16).build().unwrap();
        pool.get().await.unwrap().batch_execute(Self::TABLE).await.unwrap();
        Self::Postgres(pool)
    }

    /// One synced transaction.
    async fn handle(self, delivery: Delivery, completes: bool) -> Result<(), HandlerError> {
        let (key, revision) = (delivery.event().subject().unwrap().to_owned(), delivery.revision());
        let token = completes.then(|| delivery.completion().unwrap().expose().to_owned());
        match self {
            Self::Sqlite(connection) => {
                let write = move || {
                    let mut connection = connection.lock().unwrap();
                    let transaction = connection.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?;
                    transaction.prepare_cached(Self::ADD)?.execute((key, revision))?;
                    token.map(|token| transaction.prepare_cached(Self::COMPLETE)?.execute([token])).transpose()?;
                    transaction.commit()
                };
                spawn_blocking(write).await??;
            }
            Self::Postgres(pool) => {
                let mut connection = pool.get().await?;
                let transaction = connection.transaction().await?;
                transaction.execute(&transaction.prepare_cached(Self::ADD).await?, &[&key, &revision]).await?;
                if let Some(token) = token {
                    transaction.execute(&transaction.prepare_cached(Self::COMPLETE).await?, &[&token]).await?;
                }
                transaction.commit().await?;
            }
        }
        Ok(())
    }
}

/// A receiver whose store has had one save of each of its documents.
struct Filled {
    receiver: Receiver,
    place: Place,
    size: usize,
    tenants: usize,
    version: usize,
}

impl Filled {
    async fn new(kind: Kind, size: usize, tenants: usize) -> Self {
        let place = Place::named(kind, &format!("{size}_{tenants}")).await;
        let store = store::open(&place.location).await.unwrap();
        let by_path =
            Tenants::new(|it| Some(it.segment(0)?.to_owned()), async |_| anyhow::Ok(Some(testing::secrets())));
        let builder = if tenants > 1 {
            Receiver::for_tenants(by_path, store)
        } else {
            Receiver::builder(testing::secrets(), store)
        };
        let mut filled = Self { receiver: builder.build().unwrap(), place, size, tenants, version: 0 };
        filled.rate(size, async |_| Ok(())).await;
        filled
    }

    /// Saves a second, from the request until the worker has handled them.
    async fn rate<F>(&mut self, count: usize, handler: impl FnOnce(Delivery) -> F + Clone + Send + 'static) -> f64
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        self.version += 1;
        let (first, mut elapsed) = (fastrand::usize(..self.size), 0.0);
        let send_all = async {
            let start = Instant::now();
            let send = async |index: usize| {
                let document = (first + index) % self.size;
                let path = format!("/{}", document % self.tenants);
                send(&self.receiver, &path, save(&scattered(document), self.version)).await;
            };
            rate(count, 64, send).await;
            self.place.until_inbox_is_empty().await;
            elapsed = start.elapsed().as_secs_f64();
        };
        Worker::new(self.receiver.clone(), handler).run(send_all).await;
        count as f64 / elapsed
    }
}

pub async fn completing(kind: Kind) {
    let mut rounds = vec![Vec::new(); ROUNDS];
    let mut stores = Vec::new();
    for size in SIZES {
        let filled = Filled::new(kind, size, 1).await;
        stores.push((Application::connect(&filled.place.location).await, filled));
    }
    for round in &mut rounds {
        for (store, completes) in [(0, false), (0, true), (1, true)] {
            let (application, filled) = &mut stores[store];
            let application = application.clone();
            round.push(filled.rate(CALLS, move |delivery| application.handle(delivery, completes)).await);
        }
    }
    let rivals = ["no completion, 10,000 keys", "completing, 10,000 keys", "completing, 100,000 keys"];
    crate::report("A handler with one transaction", "/s", &rivals, &rounds);
}

pub async fn tenants(kind: Kind) {
    let mut stores = Vec::new();
    for (size, tenants) in [(SIZES[0], 1), (SIZES[0], 1000), (SIZES[1], 1000)] {
        stores.push(Filled::new(kind, size, tenants).await);
    }
    let mut rounds = vec![Vec::new(); ROUNDS];
    for round in &mut rounds {
        for filled in &mut stores {
            round.push(filled.rate(2 * CALLS, async |_| Ok(())).await);
        }
    }
    let rivals = ["no tenants, 10,000 keys", "1,000 tenants, 10,000 keys", "1,000 tenants, 100,000 keys"];
    crate::report("Saves, until handled", "/s", &rivals, &rounds);
}
