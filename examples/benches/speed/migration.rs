//! The upgrade from format 1, and how long it keeps a running replica from writing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use deadpool_postgres::tokio_postgres::{self, NoTls};
use o3o_webhook_core::{Inbox, store};
use tokio::task::block_in_place;

use crate::requests::{Kind, Place};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../o3o-webhook-core/tests/stores/fixtures");

/// Copies of the fixture's first state and first entry, for `{subjects}` scattered keys and `{entries}` of them.
const FILL_SQLITE: &str = "
    CREATE TEMP TABLE keys AS WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT {subjects})
        SELECT n + 100 AS id, CAST(x'0064' || hex(randomblob(16)) AS BLOB) AS subject FROM numbers;
    INSERT INTO o3o_state SELECT subject, state, written_at
        FROM keys, (SELECT state, written_at FROM o3o_state LIMIT 1) ORDER BY subject;
    INSERT INTO o3o_active SELECT id, subject, x'00', NULL, 0, id FROM keys LIMIT {entries};
    INSERT INTO o3o_inbox SELECT NULL, keys.id, keys.subject, digest, 0, received_at, payload
        FROM keys, (SELECT * FROM o3o_inbox LIMIT 1) LIMIT {entries};
    PRAGMA wal_checkpoint(TRUNCATE);";
const FILL_POSTGRES: &str = r"
    SET search_path = public;
    INSERT INTO o3o_subjects
        SELECT '\x0064'::bytea || md5(n::text)::bytea, '\x00', state, written_at, NULL, 0, CASE WHEN n <= {entries} THEN n END
        FROM generate_series(1, {subjects}) n, (SELECT * FROM o3o_subjects LIMIT 1) first;
    INSERT INTO o3o_inbox (subject, digest, due, received_at, payload)
        SELECT '\x0064'::bytea || md5(n::text)::bytea, digest, 0, received_at, payload
        FROM generate_series(1, {entries}) n, (SELECT * FROM o3o_inbox LIMIT 1) first;";
/// It takes the locks that recording a callback does.
const WRITE: &str = "UPDATE o3o_inbox SET received_at = received_at WHERE id = 1";

pub async fn run(kind: Kind) {
    for (subjects, entries) in [(100_000, 100_000), (1_000_000, 1000), (1_000_000, 1_000_000)] {
        let sized =
            |sql: &str| sql.replace("{subjects}", &subjects.to_string()).replace("{entries}", &entries.to_string());
        let place = Place::new(kind).await;
        let (took, waited) = match place.location.strip_prefix("sqlite:") {
            Some(path) => {
                std::fs::copy(format!("{FIXTURES}/format-1.sqlite"), path).unwrap();
                let connection = rusqlite::Connection::open(path).unwrap();
                connection.execute_batch(&format!("PRAGMA cache_size = -500000; {}", sized(FILL_SQLITE))).unwrap();
                connection.busy_timeout(Duration::from_secs(100)).unwrap();
                upgrade(&place, entries, async move || block_in_place(|| connection.execute_batch(WRITE).unwrap()))
                    .await
            }
            None => {
                let (client, connection) = tokio_postgres::connect(&place.location, NoTls).await.unwrap();
                tokio::spawn(connection);
                let dump = std::fs::read_to_string(format!("{FIXTURES}/format-1.sql")).unwrap();
                for sql in [&dump, &sized(FILL_POSTGRES), "VACUUM ANALYZE", "CHECKPOINT"] {
                    client.batch_execute(sql).await.unwrap();
                }
                upgrade(&place, entries, async move || client.batch_execute(WRITE).await.unwrap()).await
            }
        };
        println!("{subjects} subjects, {entries} entries: {took:.2?}, and a write waited up to {waited:.2?}");
    }
}

/// Returns how long it takes, and the longest `write` meanwhile.
async fn upgrade(place: &Place, entries: u64, mut write: impl AsyncFnMut()) -> (Duration, Duration) {
    let (location, is_done) = (place.location.clone(), Arc::new(AtomicBool::new(false)));
    let done = is_done.clone();
    let upgrading = tokio::spawn(async move {
        let (start, store) = (Instant::now(), store::open(&location).await);
        done.store(true, Relaxed);
        (start.elapsed(), store.unwrap())
    });
    let mut longest = Duration::ZERO;
    while !is_done.load(Relaxed) {
        let start = Instant::now();
        write().await;
        longest = longest.max(start.elapsed());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let (took, store) = upgrading.await.unwrap();
    assert_eq!(Inbox::new(store).list(entries, 1).await.unwrap().len(), 1);
    (took, longest)
}
