//! Exactly once: two replicas count events in the store's database, while they are killed and paused.
//!
//! `O3O_TEST_KILLS` sets the number of kills, with a pause after every fifth. The full form is 100.

#[path = "../../../o3o-webhook-core/tests/support/sql.rs"]
mod sql;

use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, future};

use o3o_webhook_axum::WebhookLayer;
use o3o_webhook_core::{Delivery, HandlerError, Inbox, Receiver, Worker, store, testing};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::application::Application;
use crate::server::Server;
use crate::{sqlite, until};
use sql::Sql;

const LEASE: Duration = Duration::from_millis(300);
/// A replica is this program, running this test with its settings in [`REPLICA`].
const ENTRY: &str = "once::a_counter_ends_exactly_right_on_sqlite";
const REPLICA: &str = "O3O_TEST_REPLICA";
/// The rows show that no double has made up for a loss.
const TABLES: &str = "CREATE TABLE IF NOT EXISTS counter AS SELECT CAST(0 AS bigint) AS n;
    CREATE TABLE IF NOT EXISTS audit (event text)";
const COUNTER: &str = "SELECT n FROM counter";

#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Replica {
    location: String,
    completes: bool,
    is_inline: bool,
}

impl Replica {
    fn start(&self) -> Server {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([ENTRY, "--exact", "--nocapture"]).env(REPLICA, serde_json::to_string(self).unwrap());
        Server::start(command.stdout(Stdio::null()))
    }

    async fn serve(self) {
        let store = persist(async || store::open(&self.location).await).await;
        let receiver = Receiver::builder(testing::secrets(), store).lease(LEASE).first_retry(LEASE / 10);
        let (receiver, is_inline, idle) = (receiver.build().unwrap(), self.is_inline, Arc::default());
        let handler = move |delivery| self.count(idle, delivery);
        let worker = Worker::new(receiver.clone(), handler.clone()).concurrency(4).poll_interval(LEASE / 10);
        tokio::spawn(worker.run(future::pending::<()>()));

        let inline = async |it: o3o_webhook_axum::Delivery| handler(it.0).await.map_err(o3o_webhook_axum::HandlerError);
        let route = match is_inline {
            true => axum::routing::post(inline).route_layer(WebhookLayer::new(receiver)),
            false => o3o_webhook_axum::inbox(receiver),
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        eprintln!("listening on {}", listener.local_addr().unwrap());
        axum::serve(listener, axum::Router::new().route("/o3o/callback", route)).await.unwrap();
    }

    async fn count(self, idle: Arc<Mutex<Vec<Sql>>>, delivery: Delivery) -> Result<(), HandlerError> {
        let event = format!("{} {}", delivery.event().name(), delivery.event().subject().unwrap());
        let mut statements =
            vec!["UPDATE counter SET n = n + 1".to_owned(), format!("INSERT INTO audit VALUES ('{event}')")];
        if self.completes {
            let completion = format!("INSERT INTO o3o_completions VALUES ('{}')", delivery.completion()?.expose());
            statements.insert(fastrand::usize(..=2), completion);
        }
        // The sleeps let faults land both before and after the commit.
        sleep(Duration::from_millis(fastrand::u64(..10))).await;
        let reused = idle.lock().unwrap().pop();
        let sql = if let Some(sql) = reused { sql } else { Sql::connect(&self.location).await? };
        sql.transaction(&statements).await?;
        idle.lock().unwrap().push(sql);
        sleep(Duration::from_millis(fastrand::u64(..30))).await;
        Ok(())
    }
}

/// Tries again, because another test crashes the same Postgres.
async fn persist<T, E: std::fmt::Display>(mut work: impl AsyncFnMut() -> Result<T, E>) -> T {
    let mut value = None;
    until("the database", async || {
        value = work().await.inspect_err(|error| println!("trying again: {error}")).ok();
        value.is_some()
    })
    .await;
    value.unwrap()
}

async fn number(location: &str, query: &'static str) -> i64 {
    persist(async || Sql::connect(location).await?.number(query).await).await
}

/// Sends each document's save twice and its close once, in any order. Returns the number of events.
async fn send(app: Arc<Application>, seed: u64) -> i64 {
    let (mut random, mut events) = (fastrand::Rng::with_seed(seed), 0);
    while events < 100_000 && !app.stop.load(SeqCst) {
        let mut steps = [(1, false), (1, false), (1, true)];
        random.shuffle(&mut steps);
        for step in steps {
            app.deliver(&format!("{seed}-{events}"), step, &mut random).await;
        }
        events += 2;
    }
    events
}

/// Returns by how much the counter is too high.
async fn doubles(location: &str, completes: bool) -> i64 {
    let kills: u32 = env::var("O3O_TEST_KILLS").map_or(10, |it| it.parse().expect("O3O_TEST_KILLS is a number"));
    let inbox = Inbox::new(persist(async || store::open(location).await).await);
    persist(async || Sql::connect(location).await?.run(TABLES).await).await;
    let replicas = [true, false].map(|is_inline| Replica { location: location.to_owned(), completes, is_inline });
    let (mut servers, app) = (replicas.each_ref().map(Replica::start), Arc::<Application>::default());
    *app.targets.lock().unwrap() = servers.iter().map(Server::url).collect();
    let senders: JoinSet<_> = (0..6).map(|seed| send(app.clone(), seed)).collect();
    let under_load = async || {
        let before = number(location, COUNTER).await;
        until("load", async || number(location, COUNTER).await > before + 20).await;
    };

    for kill in 1..=kills {
        under_load().await;
        let victim = fastrand::usize(..2);
        servers[victim].child.kill().unwrap();
        servers[victim] = replicas[victim].start();
        app.targets.lock().unwrap()[victim] = servers[victim].url();
        if kill % 5 == 0 {
            under_load().await;
            let paused = &servers[kill as usize % 2];
            paused.signal("STOP");
            sleep(LEASE * 3).await;
            paused.signal("CONT");
        }
    }
    app.stop.store(true, SeqCst);
    let (events, mut retried) = (senders.join_all().await.into_iter().sum::<i64>(), 0);
    until("an empty inbox", async || {
        // An event that keeps being there when its process dies is set aside for an operator.
        for letter in persist(async || inbox.dead_letters(0, 100).await).await {
            assert!(letter.last_error.as_ref().unwrap().contains("process"), "{letter:?}");
            retried += u32::from(persist(async || inbox.retry(letter.id).await).await);
        }
        persist(async || inbox.list(0, 1).await).await.is_empty()
    })
    .await;

    let counter = number(location, COUNTER).await;
    println!("completes: {completes}, kills: {kills}, events: {events}, counter: {counter}, retried: {retried}");
    assert_eq!(number(location, "SELECT count(DISTINCT event) FROM audit").await, events, "none is lost");
    counter - events
}

#[tokio::test(flavor = "multi_thread")]
async fn a_counter_ends_exactly_right_on_sqlite() {
    match env::var(REPLICA) {
        Ok(settings) => serde_json::from_str::<Replica>(&settings).unwrap().serve().await,
        Err(_) => assert_eq!(doubles(&sqlite().1, true).await, 0),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn without_the_statement_it_shows_doubles_on_sqlite() {
    let (_folder, location) = sqlite();
    assert!(doubles(&location, false).await > 0);
}

async fn postgres() -> String {
    persist(async || sql::new_database("O3O_TEST_POSTGRES").await).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn a_counter_ends_exactly_right_on_postgres() {
    assert_eq!(doubles(&postgres().await, true).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn without_the_statement_it_shows_doubles_on_postgres() {
    assert!(doubles(&postgres().await, false).await > 0);
}
