use std::sync::Arc;
use std::time::Duration;

use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Delivery, HandlerError, MemoryStore, Receiver, Selection, Timestamp, Worker, store};
use parking_lot::Mutex;

use crate::{postgres, receiver};

async fn bury(receiver: &Receiver, callback: TestCallback, cause: &'static str) {
    let refuse = move |_| std::future::ready(Err::<(), _>(HandlerError::permanent(cause)));
    receiver.handle(callback.delivery(), refuse).await.unwrap();
}

/// The versions that a worker is given, while `action` runs and afterwards.
async fn handled(receiver: &Receiver, action: impl Future) -> Vec<u64> {
    let versions = Arc::new(Mutex::new(Vec::new()));
    let shared = versions.clone();
    let handler = async move |delivery: Delivery| {
        shared.lock().push(delivery.event().document().unwrap().version);
        Ok(())
    };
    let done = async {
        action.await;
        testing::all_handled(receiver).await;
    };
    Worker::new(receiver.clone(), handler).poll_interval(Duration::from_millis(1)).run(done).await;
    versions.lock().clone()
}

async fn a_running_worker_gets_them_in_order(location: &str) {
    let receiver = receiver(store::open(location).await.unwrap());
    // More than a page, and the first to arrive is the last in order.
    for version in [150].into_iter().chain(1..150) {
        bury(&receiver, TestCallback::saved("k", version), "no").await;
    }
    let retry = async {
        let (selected, mut progress) = (receiver.inbox().select(Selection::dead()).await.unwrap(), Vec::new());
        selected.retry(|tally| progress.push(tally.changed)).await.unwrap();
        assert_eq!(progress, [128, 150]);
    };
    assert_eq!(handled(&receiver, retry).await, Vec::from_iter(1..=150));
}

#[tokio::test]
async fn a_running_worker_gets_them_in_order_from_memory_and_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    a_running_worker_gets_them_in_order("memory").await;
    a_running_worker_gets_them_in_order(&format!("sqlite:{}/o3o.db", folder.path().display())).await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_running_worker_gets_them_in_order_from_postgres() {
    a_running_worker_gets_them_in_order(&postgres()).await;
}

#[tokio::test]
async fn forced_saves_keep_their_order_whatever_their_attempts() {
    let (receiver, now) = (receiver(MemoryStore::new()), Timestamp::now());
    let save = |version| TestCallback::saved("k", version).happened_at(now).delivery_id(format!("{version}"));
    for version in [1, 1, 1, 2] {
        bury(&receiver, save(version), "no").await;
    }
    receiver.handle(save(3).delivery(), async |_| Ok::<_, HandlerError>(())).await.unwrap();
    bury(&receiver, save(4), "no").await;
    let force = async { receiver.inbox().select(Selection::all()).await.unwrap().force(drop).await.unwrap() };
    assert_eq!(handled(&receiver, force).await, [1, 2, 4]);
}

#[tokio::test]
async fn an_entry_that_has_left_the_selection_is_not_discarded() {
    let receiver = receiver(MemoryStore::new());
    for version in [1, 2] {
        bury(&receiver, TestCallback::saved("k", version), "no").await;
    }
    let selected = receiver.inbox().select(Selection::dead()).await.unwrap();
    receiver.inbox().retry(selected.ids()[0]).await.unwrap();
    let tally = tokio::spawn(selected.discard(drop)).await.unwrap().unwrap();
    assert_eq!((tally.changed, tally.gone), (1, 1));
    assert_eq!(handled(&receiver, async {}).await, [1]);
}

#[tokio::test(start_paused = true)]
async fn a_busy_document_does_not_stop_the_others() {
    let receiver = receiver(MemoryStore::new());
    bury(&receiver, TestCallback::saved("other", 1), "no").await;
    let hang = |_| std::future::pending::<Result<(), HandlerError>>();
    let discard = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        receiver.inbox().select(Selection::all()).await.unwrap().discard(drop).await.unwrap()
    };
    tokio::select! {
        _ = receiver.handle(TestCallback::saved("busy", 1).delivery(), hang) => unreachable!(),
        tally = discard => assert_eq!((tally.changed, tally.busy), (1, 1)),
    }
}
