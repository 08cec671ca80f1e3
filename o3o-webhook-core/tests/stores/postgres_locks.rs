//! Another transaction holds one document's row.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Delivery, HandlerError, PostgresStore, Receiver, Worker};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::postgres::{client, database};
use crate::shared::until_live;

const OTHERS: u64 = 400;
const LOCKS: [&str; 4] = [
    "SELECT FROM o3o_subjects FOR UPDATE",
    "UPDATE o3o_subjects SET written_at = written_at",
    "SELECT FROM o3o_inbox FOR UPDATE",
    "UPDATE o3o_inbox SET received_at = received_at",
];

/// The row is locked in mid-call, so that the document's commit, renewals and later saves all meet the lock.
async fn only_its_document_waits(lock: &str, is_inline: bool) {
    let url = database("O3O_TEST_POSTGRES").await;
    let receiver = Receiver::new(testing::secrets(), PostgresStore::connect(&url).await.unwrap());
    let (calls, (locked, is_locked)) = (Arc::new(Mutex::new(Vec::new())), watch::channel(false));
    let noted = calls.clone();
    let handler = move |delivery: Delivery| {
        let document = delivery.event().document().unwrap();
        noted.lock().push((document.key.clone(), document.version));
        let mut is_locked = is_locked.clone();
        async move { is_locked.wait_for(|it| *it).await.map(drop).map_err(HandlerError::from) }
    };
    let post = async |key: &str, version| {
        let delivery = TestCallback::saved(key, version).delivery();
        if is_inline {
            receiver.handle(delivery, handler.clone()).await.map(drop)
        } else {
            receiver.enqueue(delivery).await
        }
    };
    let worker = (!is_inline).then(|| Worker::new(receiver.clone(), handler.clone()));
    let worker = worker.map(|worker| tokio::spawn(worker.run(std::future::pending::<()>())));
    let others_run = || calls.lock().iter().filter(|(key, _)| key != "locked").count() as u64;

    let rest = async {
        while calls.lock().is_empty() {
            sleep(Duration::from_millis(5)).await;
        }
        let holder = client(&url).await;
        holder.batch_execute(&format!("BEGIN; {lock}")).await.unwrap();
        locked.send_replace(true);
        let paced = async |number: u64, key: String, version| {
            sleep(Duration::from_millis(number * 5)).await;
            // A sender hangs up in the end.
            timeout(Duration::from_secs(6), post(&key, version)).await
        };
        let (others, _) = tokio::join!(
            join_all((0..OTHERS).map(|number| paced(number, number.to_string(), 1))),
            join_all((0..40).map(|number| paced(number * 10, "locked".to_owned(), number + 2))),
        );
        assert_eq!(others.iter().filter(|answer| !matches!(answer, Ok(Ok(())))).count(), 0, "{lock}");
        let left = format!("SELECT FROM o3o_inbox WHERE position('locked' IN subject) = 0 LIMIT {OTHERS}");
        for _ in 0..500 {
            if !holder.query(&left, &[]).await.unwrap().is_empty() {
                sleep(Duration::from_millis(20)).await;
            }
        }
        assert_eq!((holder.query(&left, &[]).await.unwrap().len(), others_run()), (0, OTHERS), "{lock}");
        holder.batch_execute("ROLLBACK").await.unwrap();
    };
    let _ = tokio::join!(post("locked", 1), rest);

    post("locked", 99).await.unwrap();
    until_live(&receiver, 0).await;
    let versions: Vec<_> = calls.lock().iter().filter(|(key, _)| key == "locked").map(|(_, it)| *it).collect();
    assert!(versions.is_sorted() && versions.last() == Some(&99), "{lock}: {versions:?}");
    assert_eq!(others_run(), OTHERS, "{lock}");
    worker.inspect(|worker| worker.abort());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn in_inbox_mode_only_its_document_waits() {
    for lock in LOCKS {
        only_its_document_waits(lock, false).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn in_inline_mode_only_its_document_waits() {
    for lock in LOCKS {
        only_its_document_waits(lock, true).await;
    }
}
