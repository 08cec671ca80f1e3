//! Checks that run on more than one store.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use o3o_webhook_core::store::{self, Lease, LeaseGrant, LeaseRequest, Namespace, PageLimit, Store, StoreError};
use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{HandlerError, Outcome, Receiver, Refusal, Timestamp, Worker};
use parking_lot::Mutex;

pub async fn send(receiver: &Receiver, callback: TestCallback) -> Result<Outcome<(), ()>, Refusal> {
    Ok(match receiver.handle(callback.delivery(), async |_| Ok::<_, HandlerError>(())).await? {
        Outcome::Handled(()) => Outcome::Handled(()),
        Outcome::Failed(_) => Outcome::Failed(()),
        Outcome::Duplicate => Outcome::Duplicate,
        Outcome::Stale => Outcome::Stale,
    })
}

/// The message of a [`StoreError::Backend`].
pub fn cause(error: StoreError) -> String {
    let StoreError::Backend(cause) = error else { panic!("{error:?}") };
    cause.to_string()
}

pub async fn lease(store: &impl Store, key: &str, token: i64, ttl: Duration) -> Result<Vec<LeaseGrant>, StoreError> {
    let (subject, page_limit) = (Namespace::default().document(key), PageLimit { count: 1, bytes: 1 });
    store.acquire_lease(LeaseRequest::new(subject, Lease { token, ttl }, page_limit)).await.map(Vec::from_iter)
}

/// Commits a completion token through a connection of the application's own.
pub async fn commit_completion(location: String, token: String) -> bool {
    crate::sql::Sql::connect(&location).await.unwrap().complete(&*token).await.is_ok()
}

pub async fn check_database(location: &str) {
    let (open, owned) = (async || store::open(location).await.unwrap(), location.to_owned());
    testing::check_store(open, |token| commit_completion(owned, token)).await.unwrap();
}

pub async fn enqueue(receiver: &Receiver, keys: impl IntoIterator<Item = impl ToString>) {
    for key in keys {
        receiver.enqueue(TestCallback::saved(&key.to_string(), 1).delivery()).await.unwrap();
    }
}

/// Runs a worker until nothing is ready, and returns the sorted keys of its calls.
pub async fn work(receiver: &Receiver) -> Vec<String> {
    work_until(receiver, testing::idle(receiver)).await
}

pub async fn work_until(receiver: &Receiver, end: impl Future) -> Vec<String> {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let noted = calls.clone();
    let worker = Worker::new(receiver.clone(), async move |delivery| {
        noted.lock().push(delivery.event().subject().unwrap().to_owned());
        Ok(())
    });
    worker.run(end).await;
    let mut calls = calls.lock().clone();
    calls.sort();
    calls
}

/// Completes once this many entries are live.
pub async fn until_live(receiver: &Receiver, live: u64) {
    let wait = async {
        while receiver.inbox().count().await.map(|counts| counts.ready + counts.retrying).unwrap() != live {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(40), wait).await.expect("the inbox gets to that size");
}

pub async fn text_is_unchanged(store: impl Store) {
    let receiver = Receiver::builder(testing::secrets(), store).namespace("名\0'").build().unwrap();
    let (key, title, error) = (format!("合同\0'{}", "鍵".repeat(5000)), "Biên bản họp\0.docx", "lỗi\0'");
    let callback = TestCallback::saved(&key, 1).field("title", title);
    receiver.handle(callback.delivery(), async move |_| Err::<(), HandlerError>(error.into())).await.unwrap();
    let entry = receiver.inbox().list(0, 9).await.unwrap().remove(0);
    let document = entry.delivery.as_ref().unwrap().event().document().unwrap();
    assert_eq!((&document.key, document.title.as_str(), entry.last_error.as_deref()), (&key, title, Some(error)));
}

pub async fn pruning_reaches_every_slice(store: impl Store + Clone) {
    let receiver = Receiver::new(testing::secrets(), store.clone());
    let round =
        async || try_join_all((0..4500).map(|id| send(&receiver, TestCallback::job_failed(&id.to_string())))).await;
    round().await.unwrap();
    store.prune(Namespace::default(), Timestamp::now() + Duration::from_secs(1)).await.unwrap();
    assert!(round().await.unwrap().iter().all(|outcome| *outcome == Outcome::Handled(())));
}
