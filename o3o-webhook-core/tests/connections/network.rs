//! Connections that die, hosts that stay silent, and servers with no connection to spare.

use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{HandlerError, Inbox, Outcome, PostgresStore, Receiver, StoreError};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, NoTls};

use crate::cluster::client;
use crate::proxy::{Fate, Proxy};

/// A new database on the shared server, with an owner of the same name.
struct Database {
    name: String,
    port: u16,
    admin: Client,
}

impl Database {
    async fn new(role_options: &str) -> Self {
        let url = std::env::var("O3O_TEST_POSTGRES").expect("run this under .ci/postgres");
        let (name, admin) = (format!("test_{}", fastrand::u64(..)), client(&url).await);
        admin.batch_execute(&format!("CREATE USER {name} {role_options}")).await.unwrap();
        admin.batch_execute(&format!("CREATE DATABASE {name} OWNER {name}")).await.unwrap();
        let port = url.parse::<tokio_postgres::Config>().unwrap().get_ports()[0];
        Self { admin: client(&format!("{url}?dbname={name}")).await, name, port }
    }

    fn url(&self, ports: &[u16]) -> String {
        let hosts: Vec<_> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
        format!("postgres://{0}@{1}/{0}", self.name, hosts.join(","))
    }

    async fn store_behind_proxy(&self) -> (PostgresStore, Proxy) {
        let proxy = Proxy::start(self.port).await;
        (PostgresStore::connect(&self.url(&[proxy.port])).await.unwrap(), proxy)
    }
}

async fn accepts(store: &PostgresStore, key: &str) {
    let receiver = Receiver::new(testing::secrets(), store.clone());
    let outcome = receiver.handle(TestCallback::saved(key, 1).delivery(), async |_| Ok::<_, HandlerError>(())).await;
    assert!(matches!(outcome, Ok(Outcome::Handled(()))), "{key}: {outcome:?}");
}

/// Leaves the pool full of connections that have just answered.
async fn fill_pool(store: &PostgresStore, proxy: &Proxy) {
    let inbox = Inbox::new(store.clone());
    for _ in 0..2 {
        try_join_all((0..8).map(|_| inbox.count())).await.unwrap();
    }
    assert!(proxy.accepted() >= 8);
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn the_next_callback_is_accepted_after_every_idle_connection_was_forgotten() {
    let database = Database::new("").await;
    let (store, proxy) = database.store_behind_proxy().await;
    let manager = deadpool_postgres::Manager::new(database.url(&[proxy.port]).parse().unwrap(), NoTls);
    let own_pool = deadpool_postgres::Pool::builder(manager).build().unwrap();
    for (index, store) in [store, PostgresStore::from_pool(own_pool).await.unwrap()].iter().enumerate() {
        for fate in [Fate::Reset, Fate::Silence] {
            fill_pool(store, &proxy).await;
            sleep(Duration::from_millis(1100)).await;
            proxy.forget(fate);
            accepts(store, &format!("{index} {fate:?}")).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_reset_in_the_middle_of_work_costs_no_try() {
    let (store, proxy) = Database::new("").await.store_behind_proxy().await;
    fill_pool(&store, &proxy).await;
    proxy.forget(Fate::Reset);
    accepts(&store, "k").await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_connection_that_goes_silent_is_given_up_and_replaced() {
    let (store, proxy) = Database::new("").await.store_behind_proxy().await;
    fill_pool(&store, &proxy).await;
    proxy.forget(Fate::Silence);
    assert!(matches!(Inbox::new(store.clone()).count().await, Err(StoreError::Timeout)));
    accepts(&store, "k").await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_cancelled_call_leaves_no_hung_connection_behind() {
    let (store, proxy) = Database::new("").await.store_behind_proxy().await;
    let inbox = Inbox::new(store);
    inbox.count().await.unwrap();
    proxy.forget(Fate::Silence);
    assert!(timeout(Duration::from_millis(50), inbox.count()).await.is_err());
    inbox.count().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn only_an_error_that_spoils_a_connection_costs_it() {
    let database = Database::new("").await;
    let (store, proxy) = database.store_behind_proxy().await;
    let fail = async |how: &str| {
        let policy = format!(
            "CREATE OR REPLACE FUNCTION fail() RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN {how}; END $$;
            ALTER TABLE o3o_inbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
            DROP POLICY IF EXISTS failing ON o3o_inbox; CREATE POLICY failing ON o3o_inbox USING (fail())"
        );
        database.admin.batch_execute(&policy).await.unwrap();
        let before = proxy.accepted();
        (crate::text(Inbox::new(store.clone()).count().await.unwrap_err()), proxy.accepted() - before)
    };
    let said = |what: &str| format!("the store failed: Postgres says: {what}");
    for _ in 0..2 {
        assert_eq!(fail("RAISE 'no' USING ERRCODE = '22012'").await, (said("no (22012)"), 0));
    }
    assert_eq!(fail("RAISE 'replica' USING ERRCODE = '25006'").await, (said("replica (25006)"), 1));
    assert_eq!(fail("RAISE 'pooler' USING ERRCODE = '08P01'").await, (said("pooler (08P01)"), 2));
    let ended = fail("PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(1)").await;
    assert_eq!(ended, (said("terminating connection due to administrator command (57P01)"), 2));
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs Postgres"]
async fn an_idle_connection_is_kept_alive() {
    let database = Database::new("").await;
    for (option, due) in [("", Some(15..=30)), ("keepalives_idle=100", Some(85..=100)), ("keepalives=0", None)] {
        let proxy = Proxy::start(database.port).await;
        let _store = PostgresStore::connect(&format!("{}?{option}", database.url(&[proxy.port]))).await.unwrap();
        sleep(Duration::from_millis(500)).await;
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let mut rows = sockets.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let ours = rows.find(|row| row[2].ends_with(&format!(":{:04X}", proxy.port)) && row[3] == "01").unwrap();
        // Timer 2 is keepalive, and is given in hundredths of a second.
        let seconds = ours[5].strip_prefix("02:").map(|ticks| u64::from_str_radix(ticks, 16).unwrap() / 100);
        assert!(
            due.map_or(seconds.is_none(), |due| seconds.is_some_and(|it| due.contains(&it))),
            "{option}: {seconds:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_silent_first_host_does_not_block_failover() {
    let (database, silent) = (Database::new("").await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let proxy = Proxy::start(database.port).await;
    let url = database.url(&[silent.local_addr().unwrap().port(), proxy.port]);
    let store = PostgresStore::connect(&format!("{url}?connect_timeout=60")).await.unwrap();
    proxy.forget(Fate::Reset);
    accepts(&store, "k").await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_read_only_host_is_passed_over() {
    let (database, standby) = (Database::new("").await, crate::cluster::Cluster::start("-").await);
    for sql in ["CREATE USER NAME", "CREATE DATABASE NAME", "ALTER USER NAME SET default_transaction_read_only = on"] {
        client(&standby.url()).await.batch_execute(&sql.replace("NAME", &database.name)).await.unwrap();
    }
    let url = database.url(&[standby.port, database.port]);
    accepts(&PostgresStore::connect(&url).await.unwrap(), "k").await;

    database.admin.batch_execute(&format!("ALTER USER {} NOLOGIN", database.name)).await.unwrap();
    let primary_first = database.url(&[database.port, standby.port]);
    let error = crate::text(PostgresStore::connect(&primary_first).await.unwrap_err());
    assert!(error.contains("is not permitted to log in"), "the standby's refusal must not hide this: {error}");
}

#[tokio::test]
async fn connect_timeout_covers_the_handshake() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://app@{}/app?connect_timeout=1", silent.local_addr().unwrap());
    let error = crate::text(PostgresStore::connect(&url).await.unwrap_err());
    assert_eq!(error, "the store failed: Postgres did not complete a connection within connect_timeout");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn with_a_limit_of_two_connections_calls_wait_for_those() {
    let (store, proxy) = Database::new("CONNECTION LIMIT 2").await.store_behind_proxy().await;
    let (inbox, start) = (Inbox::new(store.clone()), std::time::Instant::now());
    let call = async |number: u32| {
        accepts(&store, &number.to_string()).await;
        inbox.count().await.unwrap();
    };
    stream::iter(0..400).for_each_concurrent(16, call).await;
    let allowed = 20 + 8 * start.elapsed().as_secs() as usize;
    assert!(proxy.accepted() <= allowed, "the server was asked {} times", proxy.accepted());
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_connection_that_another_client_holds_is_waited_for() {
    let database = Database::new("CONNECTION LIMIT 1").await;
    let (url, proxy) = (database.url(&[database.port]), Proxy::start(database.port).await);
    let other = client(&url).await;
    let release = async {
        sleep(Duration::from_millis(500)).await;
        drop(other);
    };
    let through_proxy = database.url(&[proxy.port]);
    let inbox = Inbox::new(tokio::join!(PostgresStore::connect(&through_proxy), release).0.unwrap());

    // The server's end of a silent connection goes on filling the limit.
    proxy.forget(Fate::Silence);
    sleep(Duration::from_millis(1100)).await;
    let error = crate::text(inbox.count().await.unwrap_err());
    assert!(error.contains("too many connections for role"), "{error}");
}
