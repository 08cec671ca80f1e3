//! What the `metrics` feature reports. It is a program of its own, because a recorder is global.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::time::Duration;

use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use o3o_webhook_core::testing::{self, ManualClock, TestCallback};
use o3o_webhook_core::{HandlerError, Headers, MemoryStore, Receiver};

#[tokio::test(start_paused = true)]
async fn outcomes_refusals_handler_time_and_the_inbox_are_reported() {
    let recorder = DebuggingRecorder::new();
    let snapshots = recorder.snapshotter();
    recorder.install().unwrap();
    let clock = ManualClock::default();
    let builder = Receiver::builder(testing::secrets(), MemoryStore::new()).namespace("shop").clock(clock.clone());
    let receiver = builder.build().unwrap();

    let hopeless = Err(HandlerError::permanent("no"));
    let calls = [(2, Ok(())), (2, Ok(())), (1, Ok(())), (3, Err("later".into())), (4, hopeless)];
    for (version, result) in calls {
        receiver
            .handle(TestCallback::saved("k", version).delivery(), move |_| std::future::ready(result.clone()))
            .await
            .unwrap();
    }
    receiver.enqueue(TestCallback::job_done("j").delivery()).await.unwrap();
    receiver.receive(Headers::default(), futures_util::stream::empty::<Result<_, ()>>()).await.unwrap_err();
    // Version 3 has failed twice, and this brings its next round.
    clock.advance(Duration::from_secs(90));
    tokio::time::sleep(Duration::from_secs(16)).await;

    let line = |(key, _, description, value): (metrics_util::CompositeKey, _, Option<_>, _)| {
        assert!(description.is_some(), "{key:?}");
        assert!(key.key().labels().all(|label| ["event", "outcome", "reason", "o3o_namespace"].contains(&label.key())));
        let labels: Vec<_> = key.key().labels().map(|label| label.value()).collect();
        let value = match value {
            DebugValue::Counter(count) => count as f64,
            DebugValue::Gauge(level) => level.0,
            DebugValue::Histogram(samples) => samples.len() as f64,
        };
        format!("{} {} {value}", key.key().name(), labels.join(","))
    };
    let expected = [
        "o3o_webhook_events_total document.saved,handled 1",
        "o3o_webhook_events_total document.saved,duplicate 1",
        "o3o_webhook_events_total document.saved,stale 1",
        "o3o_webhook_events_total document.saved,failed 3",
        "o3o_webhook_events_total document.saved,dead 1",
        "o3o_webhook_events_total job.done,recorded 1",
        "o3o_webhook_refusals_total signature_missing 1",
        "o3o_webhook_handler_seconds document.saved 5",
        "o3o_webhook_inbox_depth shop 2",
        "o3o_webhook_inbox_oldest_seconds shop 90",
        "o3o_webhook_dead_letters shop 1",
    ];
    assert_eq!(
        snapshots.snapshot().into_vec().into_iter().map(line).collect::<BTreeSet<_>>(),
        expected.map(String::from).into()
    );
}
