use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::try_join_all;
use o3o_webhook_core::{Clock, Counts, HandlerError, MemoryStore, Receiver, Timestamp, store, testing};

use crate::{postgres, receiver};

/// Each write reads the clock once.
#[derive(Debug, Clone, Default)]
struct Readings(Arc<AtomicUsize>);

impl Clock for Readings {
    fn now(&self) -> Timestamp {
        self.0.fetch_add(1, Relaxed);
        Timestamp::now()
    }
}

#[tokio::test(start_paused = true)]
async fn callers_share_one_write_a_second_which_leaves_the_inbox_empty() {
    let readings = Readings::default();
    let receiver = Receiver::builder(testing::secrets(), MemoryStore::new()).clock(readings.clone()).build().unwrap();
    for _ in 0..2 {
        tokio::time::sleep(Duration::from_millis(1100)).await;
        readings.0.store(0, Relaxed);
        try_join_all((0..100).map(|_| receiver.ready())).await.unwrap();
        assert_eq!(readings.0.load(Relaxed), 1);
    }
    assert_eq!(receiver.inbox().count().await.unwrap(), Counts::default());
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_read_only_database_counts_but_is_not_ready() {
    receiver(store::open(&postgres()).await.unwrap()).ready().await.unwrap();
    let mark = if postgres().contains('?') { '&' } else { '?' };
    let url = format!("{}{mark}options=-c%20default_transaction_read_only%3Don", postgres());
    let receiver = receiver(store::open_existing(&url).await.unwrap());
    receiver.inbox().count().await.unwrap();
    let cause = HandlerError::from(receiver.ready().await.unwrap_err()).to_string();
    assert!(cause.contains("read-only transaction"), "{cause}");
}
