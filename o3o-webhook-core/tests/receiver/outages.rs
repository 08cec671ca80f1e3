//! The outage buffer and maintenance while the store fails. Time is virtual.

use std::sync::atomic::Ordering::SeqCst;

use o3o_webhook_core::Code;
use o3o_webhook_core::testing::TestCallback;
use tokio::time::sleep;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn events_outlast_a_store_that_is_down_for_longer_than_o3o_retries() {
    let rig = Rig::new();
    *rig.store.health.lock() = Health::Failing;
    for _ in 0..3 {
        assert_eq!(rig.send(&saved(1, 0)).await, Err(Code::StoreUnavailable));
        let refusal = rig.receiver.enqueue(TestCallback::job_done("j").delivery()).await.unwrap_err();
        assert_eq!(refusal.code(), Code::StoreUnavailable);
    }
    sleep(seconds(600)).await;
    *rig.store.health.lock() = Health::Well;
    sleep(seconds(5)).await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 1".to_owned(), "job.done".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn an_outage_keeps_64_mib_of_events_in_memory_each_time_and_copies_once() {
    let (rig, title) = (Rig::new(), "t".repeat(1 << 20));
    for outage in 0..2 {
        *rig.store.health.lock() = Health::Failing;
        for number in 0..70 {
            let save = TestCallback::saved(&format!("{outage} {}", number % 2), number + 1).field("title", &*title);
            let delivery = save.delivery();
            for _ in 0..2 {
                assert!(rig.receiver.enqueue(delivery.clone()).await.is_err());
            }
        }
        *rig.store.health.lock() = Health::Well;
        sleep(seconds(5)).await;
        assert_eq!(rig.receiver.inbox().count().await.unwrap().ready, 64 * (outage + 1));
        assert_eq!(count_dropped_events(&take_log(), "buffer is full"), 2 * 6);
    }
}

fn count_dropped_events(log: &str, cause: &str) -> usize {
    log.lines()
        .filter(|line| line.contains("ERROR") && line.contains("dropped from memory") && line.contains(cause))
        .count()
}

#[tokio::test(start_paused = true)]
async fn shutdown_retries_outage_buffer_until_deadline_and_logs_each_dropped_event() {
    for (outage_seconds, expected_entries, dropped_count) in [(7, "saved 1, saved 2", 0), (10, "", 2)] {
        let rig = Rig::new();
        *rig.store.health.lock() = Health::Failing;
        for version in 1..=2 {
            assert!(rig.receiver.enqueue(saved(version, 0).delivery()).await.is_err());
        }
        let end_outage = async {
            sleep(seconds(outage_seconds)).await;
            *rig.store.health.lock() = Health::Well;
        };
        let shut_down = async {
            rig.receiver.shutdown().await;
            assert!(rig.elapsed() < seconds(9), "{:?}", rig.elapsed());
        };
        tokio::join!(shut_down, end_outage);
        let log = take_log();
        assert_eq!(
            (&*rig.kept().await, count_dropped_events(&log, "shutting down")),
            (expected_entries, dropped_count)
        );
        assert_eq!(count_dropped_events(&log, r#"subject="k" version=2"#), dropped_count / 2, "{log}");
    }
}

#[tokio::test(start_paused = true)]
async fn prunes_while_gauge_query_fails() {
    let rig = Rig::with(|builder| builder.retention(seconds(3600)));
    rig.store.fails_counts.store(true, SeqCst);
    assert_eq!(rig.send(&saved(1, 0)).await, HANDLED);
    sleep(seconds(2 * 3600 + 60)).await;
    assert_eq!(rig.receiver.inbox().status("k").await.unwrap().version, None);
    let is_logged = |line: &str| line.contains("store maintenance failed") && line.contains("update_gauges");
    assert_eq!(take_log().lines().any(is_logged), cfg!(feature = "metrics"));
}
