//! The application holds the file's write lock for longer than a lease lasts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use o3o_webhook_core::store::{Lease, Namespace, Store};
use o3o_webhook_core::{Delivery, Receiver, SqliteStore, StoreError, Worker, testing};
use rusqlite::Connection;
use tokio::time::sleep;

use crate::shared::{enqueue, lease, until_live};
use crate::sqlite::place;

const LOCK: Duration = Duration::from_secs(12);

fn lock(path: &std::path::Path) -> Connection {
    let application = Connection::open(path).unwrap();
    application.execute_batch("BEGIN IMMEDIATE").unwrap();
    application
}

/// One handler holds the lock, one runs throughout, and one ends in the middle and has to wait for its commit.
#[tokio::test(flavor = "multi_thread")]
async fn a_long_lock_from_inside_a_handler_ends_no_call_and_repeats_none() {
    let (_folder, path) = place();
    let receivers = [(); 2].map(|()| Receiver::new(testing::secrets(), SqliteStore::open(&path).unwrap()));
    enqueue(&receivers[0], ["locks", "outlasts", "ends"]).await;
    let calls = Arc::new([AtomicU32::new(0), AtomicU32::new(0)]);
    let counted = calls.clone();
    let handler = async move |delivery: Delivery| {
        counted[0].fetch_add(1, SeqCst);
        match delivery.event().subject() {
            Some("locks") => {
                let application = lock(&path);
                sleep(LOCK).await;
                application.execute_batch("COMMIT")?;
            }
            Some("outlasts") => sleep(LOCK + Duration::from_secs(2)).await,
            _ => sleep(Duration::from_millis(1900)).await,
        }
        counted[1].fetch_add(1, SeqCst);
        Ok(())
    };
    let run = |index: usize| Worker::new(receivers[index].clone(), handler.clone()).run(until_live(&receivers[0], 0));
    tokio::join!(run(0), run(1));
    assert_eq!(calls.each_ref().map(|count| count.load(SeqCst)), [3, 3]);
}

#[tokio::test]
async fn a_renewal_is_answered_during_a_lock_and_written_after_it() {
    let (_folder, path) = place();
    let (store, ttl) = (SqliteStore::open(&path).unwrap(), Duration::from_secs(60));
    assert_eq!(lease(&store, "k", 1, Duration::ZERO).await.unwrap().len(), 1);
    let application = lock(&path);
    let renew = |token| store.renew_lease(Namespace::default().document("k"), Lease { token, ttl });
    let (ours, another) = tokio::join!(renew(1), renew(2));
    assert_eq!((ours.unwrap(), another.unwrap()), (true, false));
    drop(application);
    sleep(Duration::from_secs(1)).await;
    assert!(lease(&SqliteStore::open(&path).unwrap(), "k", 3, ttl).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_writer_that_was_locked_out_spares_lapsed_leases_for_one_ttl() {
    let (_folder, path) = place();
    let ([holder, rival], ttl) = ([(); 2].map(|()| SqliteStore::open(&path).unwrap()), Duration::from_secs(2));
    assert_eq!(lease(&holder, "k", 1, ttl).await.unwrap().len(), 1);
    let application = lock(&path);
    assert!(matches!(lease(&rival, "k", 2, ttl).await, Err(StoreError::Busy)));
    drop(application);
    assert!(lease(&rival, "k", 2, ttl).await.unwrap().is_empty());
    assert_eq!(lease(&rival, "never leased", 2, ttl).await.unwrap().len(), 1);
    sleep(ttl).await;
    assert_eq!(lease(&rival, "k", 2, ttl).await.unwrap().len(), 1);
}
