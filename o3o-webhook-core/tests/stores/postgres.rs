use std::env;

use futures_util::future::try_join_all;
use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Code, Outcome, PostgresStore, Receiver, StoreError, store};
use tokio_postgres::{self, Client, NoTls};

use crate::shared::{self, send};

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is unset: run this under .ci/postgres"))
}

pub async fn client(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// The URL of a new, empty database, by way of the server or pooler in this variable.
pub async fn database(way: &str) -> String {
    let name = format!("test_{}", fastrand::u64(..));
    client(&variable("O3O_TEST_POSTGRES")).await.batch_execute(&format!("CREATE DATABASE {name}")).await.unwrap();
    format!("{}/{name}", variable(way).rsplit_once('/').unwrap().0)
}

async fn conforms(url: &str) {
    let store = try_join_all((0..8).map(|_| PostgresStore::connect(url))).await.unwrap().remove(0);
    shared::check_database(url).await;
    shared::text_is_unchanged(store.clone()).await;
    shared::pruning_reaches_every_slice(store).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn it_conforms_after_eight_replicas_start_at_once() {
    conforms(&database("O3O_TEST_POSTGRES").await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres and pgbouncer"]
async fn it_conforms_through_pgbouncer_in_transaction_mode() {
    conforms(&database("O3O_TEST_PGBOUNCER").await).await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_team_can_migrate_for_itself_and_bring_its_own_pool() {
    let (url, role) = (database("O3O_TEST_POSTGRES").await, format!("app_{}", fastrand::u64(..)));
    assert!(matches!(store::open_existing(&url).await, Err(StoreError::Missing(_))));
    let rights = format!(
        "CREATE ROLE {role} LOGIN; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    );
    client(&url).await.batch_execute(&format!("{}; {rights}", PostgresStore::SCHEMA)).await.unwrap();

    let manager = deadpool_postgres::Manager::new(url.replace("o3o@", &format!("{role}@")).parse().unwrap(), NoTls);
    let store = PostgresStore::from_pool(deadpool_postgres::Pool::builder(manager).build().unwrap()).await.unwrap();
    shared::text_is_unchanged(store).await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_newer_format_is_refused() {
    let url = database("O3O_TEST_POSTGRES").await;
    client(&url).await.batch_execute("CREATE TABLE o3o_format AS SELECT 4::bigint AS version").await.unwrap();
    assert!(matches!(PostgresStore::connect(&url).await, Err(StoreError::NewerFormat { found: 4, supported: 3 })));
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_hung_database_is_a_refusal_and_service_resumes() {
    let url = database("O3O_TEST_POSTGRES").await;
    let (receiver, other) =
        (Receiver::new(testing::secrets(), PostgresStore::connect(&url).await.unwrap()), client(&url).await);
    other.batch_execute("BEGIN; LOCK o3o_subjects").await.unwrap();
    assert_eq!(send(&receiver, TestCallback::saved("k", 1)).await.unwrap_err().code(), Code::StoreUnavailable);
    other.batch_execute("ROLLBACK").await.unwrap();
    assert_eq!(send(&receiver, TestCallback::saved("k", 1)).await, Ok(Outcome::Handled(())));
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn commits_are_synced_even_where_the_database_says_otherwise() {
    let url = database("O3O_TEST_POSTGRES").await;
    let store = PostgresStore::connect(&format!("{url}?options=-c%20synchronous_commit%3Doff")).await.unwrap();
    let guard = "CREATE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN ASSERT current_setting('synchronous_commit') = 'on'; RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER guard AFTER INSERT OR DELETE ON o3o_inbox INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION guard()";
    client(&url).await.batch_execute(guard).await.unwrap();
    let receiver = Receiver::new(testing::secrets(), store);
    assert_eq!(receiver.enqueue(TestCallback::saved("k", 1).delivery()).await, Ok(()));
    assert!(receiver.inbox().discard(1).await.unwrap());
}
