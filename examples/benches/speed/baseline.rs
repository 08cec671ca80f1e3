//! The receiver that a careful person writes by hand: verify, parse, and one durable transaction per delivery.

use std::sync::{Arc, Mutex};

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::routing::{MethodRouter, post};
use axum::serve::ListenerExt;
use axum::{Router, body::Bytes};
use deadpool_postgres::{Manager, Pool, tokio_postgres::NoTls};
use hmac::{Hmac, KeyInit, Mac};
use o3o_webhook_core::{Timestamp, testing::GATE_SECRET};
use tokio::task::spawn_blocking;

const TABLES: &str = "
    CREATE TABLE seen (id text PRIMARY KEY);
    CREATE TABLE newest (key text PRIMARY KEY, version bigint);
    CREATE TABLE to_fetch (key text, version bigint, url text, sha256 text, PRIMARY KEY (key, version));";
const NOTE_ID: &str = "INSERT INTO seen VALUES ($1) ON CONFLICT DO NOTHING";
const RAISE: &str =
    "INSERT INTO newest VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET version = $2 WHERE newest.version < $2";
const QUEUE: &str = "INSERT INTO to_fetch VALUES ($1, $2, $3, $4)";

#[derive(serde::Deserialize)]
pub struct Save {
    pub key: String,
    pub version: i64,
    pub url: String,
    pub sha256: String,
}

#[derive(Clone)]
pub enum Database {
    Sqlite(Arc<Mutex<rusqlite::Connection>>),
    Postgres(Pool),
}

/// Is given each save once it is recorded.
type Then = Arc<dyn Fn(Save) + Send + Sync>;

/// For the store `memory` it is a bare route, which reads the body and does nothing.
pub async fn serve(store: &str) {
    let database = if store == "memory" {
        return listen(post(async |_: Bytes| StatusCode::NO_CONTENT)).await;
    } else if let Some(path) = store.strip_prefix("sqlite:") {
        Database::Sqlite(sqlite(path))
    } else {
        let pool = Pool::builder(Manager::new(store.parse().unwrap(), NoTls)).max_size(16).build().unwrap();
        pool.get().await.unwrap().batch_execute(TABLES).await.unwrap();
        Database::Postgres(pool)
    };
    listen(route(database, Arc::new(drop))).await;
}

pub fn sqlite(path: &str) -> Arc<Mutex<rusqlite::Connection>> {
    let connection = rusqlite::Connection::open(path).unwrap();
    connection.execute_batch(&format!("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {TABLES}")).unwrap();
    Arc::new(connection.into())
}

pub fn route(database: Database, then: Then) -> MethodRouter {
    post(receive).with_state((Hmac::new_from_slice(GATE_SECRET.as_bytes()).unwrap(), database, then))
}

pub async fn listen(route: MethodRouter) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    eprintln!("listening on {}", listener.local_addr().unwrap());
    let listener = listener.tap_io(|socket| socket.set_nodelay(true).unwrap());
    axum::serve(listener, Router::new().route("/o3o/callback", route)).await.unwrap();
}

async fn receive(
    State((key, database, then)): State<(Hmac<sha2::Sha256>, Database, Then)>,
    request: Request,
) -> StatusCode {
    let (parts, body) = request.into_parts();
    let (header, body) =
        (|name| parts.headers[name].to_str().unwrap(), axum::body::to_bytes(body, 1 << 20).await.unwrap());
    let (timestamp, tag) = (header("x-o3o-timestamp"), const_hex::decode(&header("x-o3o-signature")[7..]).unwrap());
    let is_fresh = Timestamp::now().as_second().abs_diff(timestamp.parse().unwrap()) <= 300;
    if !is_fresh || key.chain_update(timestamp).chain_update(".").chain_update(&body).verify_slice(&tag).is_err() {
        return StatusCode::UNAUTHORIZED;
    }
    let (id, save) = (header("x-o3o-delivery").to_owned(), serde_json::from_slice(&body).unwrap());
    let recorded = match database {
        Database::Sqlite(it) => {
            spawn_blocking(move || on_sqlite(&mut it.lock().unwrap(), &id, &save).map(|()| save)).await.unwrap()
        }
        Database::Postgres(pool) => on_postgres(&pool, &id, &save).await.map(|()| save),
    };
    then(recorded.unwrap());
    StatusCode::NO_CONTENT
}

fn on_sqlite(connection: &mut rusqlite::Connection, id: &str, save: &Save) -> anyhow::Result<()> {
    let transaction = connection.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?;
    if transaction.prepare_cached(NOTE_ID)?.execute([id])? > 0
        && transaction.prepare_cached(RAISE)?.execute((&save.key, save.version))? > 0
    {
        transaction.prepare_cached(QUEUE)?.execute((&save.key, save.version, &save.url, &save.sha256))?;
    }
    Ok(transaction.commit()?)
}

async fn on_postgres(pool: &Pool, id: &str, save: &Save) -> anyhow::Result<()> {
    let mut connection = pool.get().await?;
    let transaction = connection.transaction().await?;
    if transaction.execute(&transaction.prepare_cached(NOTE_ID).await?, &[&id]).await? > 0
        && transaction.execute(&transaction.prepare_cached(RAISE).await?, &[&save.key, &save.version]).await? > 0
    {
        transaction
            .execute(&transaction.prepare_cached(QUEUE).await?, &[&save.key, &save.version, &save.url, &save.sha256])
            .await?;
    }
    Ok(transaction.commit().await?)
}
