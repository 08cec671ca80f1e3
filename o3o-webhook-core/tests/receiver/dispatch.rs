//! What a worker that has caught up spares the store, and that it is still fair. Time is virtual.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use o3o_webhook_core::HandlerError;
use o3o_webhook_core::testing::TestCallback;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::rig::*;

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A worker that has found nothing to do, and does not poll.
async fn start(rig: &Rig, concurrency: usize, each_takes: Duration) -> JoinHandle<()> {
    let handler = async move |_| {
        sleep(each_takes).await;
        Ok(())
    };
    let worker = rig.worker(handler).concurrency(concurrency).poll_interval(seconds(3600));
    let task = tokio::spawn(worker.run(std::future::pending::<()>()));
    sleep(millis(1)).await;
    task
}

fn save_of(key: u64) -> TestCallback {
    TestCallback::saved(&key.to_string(), key)
}

#[tokio::test(start_paused = true)]
async fn an_event_for_an_idle_worker_costs_two_store_calls() {
    let rig = Rig::new();
    start(&rig, 1, millis(5)).await;
    rig.store.calls.store(0, SeqCst);
    for version in 1..=3 {
        rig.enqueue(&saved(version, 0)).await;
        sleep(millis(200)).await;
    }
    assert_eq!((rig.handled(), rig.store.calls.load(SeqCst)), ("saved 1, saved 2, saved 3".to_owned(), 6));
}

#[tokio::test(start_paused = true)]
async fn an_event_that_comes_during_the_call_before_it_needs_no_poll() {
    let rig = Rig::new();
    start(&rig, 4, millis(50)).await;
    rig.enqueue(&saved(1, 0)).await;
    sleep(millis(10)).await;
    rig.enqueue(&saved(2, 0)).await;
    sleep(millis(95)).await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 1, saved 2".to_owned(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn leaves_event_with_no_permit_to_other_workers() {
    let rig = Rig::new();
    start(&rig, 1, seconds(60)).await;
    for key in 1..=3 {
        rig.enqueue(&save_of(key)).await;
    }
    sleep(millis(101)).await;
    rig.enqueue(&save_of(4)).await;
    start(&rig.neighbour(), 4, Duration::ZERO).await;
    assert_eq!(BTreeSet::from_iter(rig.deliveries().iter().map(version)), [2, 3, 4].into());
    assert!(!take_log().contains("interrupted"));
}

#[tokio::test(start_paused = true)]
async fn crash_in_burst_interrupts_only_started_events() {
    let rig = Rig::new();
    start(&rig, 32, seconds(60)).await;
    futures_util::future::join_all((1..=200).map(async |key| rig.enqueue(&save_of(key)).await)).await;
    start(&rig.crash(), 8, Duration::ZERO).await;
    assert_eq!(rig.deliveries().len(), 200 - 32);
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_new_events_does_not_starve_one_that_waits_in_the_store() {
    let rig = Rig::new();
    start(&rig, 1, millis(20)).await;
    for key in 10..60 {
        rig.enqueue(&save_of(key)).await;
        if key == 11 {
            rig.enqueue(&TestCallback::saved("10", 99)).await;
        }
        sleep(millis(if key < 12 { 1 } else { 20 })).await;
    }
    let place = rig.deliveries().iter().position(|it| version(it) == 99);
    assert!(place.is_some_and(|place| place < 12), "{}", rig.handled());
}

#[tokio::test(start_paused = true)]
async fn an_event_that_is_recorded_as_its_worker_ends_is_free_at_once() {
    let rig = Rig::new();
    let (worker, callback) = (start(&rig, 1, Duration::ZERO).await, saved(1, 0));
    *rig.store.health.lock() = Health::Slow(millis(10));
    tokio::join!(biased; rig.enqueue(&callback), async { worker.abort() });
    start(&rig.neighbour(), 1, Duration::ZERO).await;
    assert_eq!(rig.handled(), "saved 1");
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_frees_the_events_that_were_waiting_for_a_slot() {
    let rig = Rig::new();
    start(&rig, 1, seconds(1)).await;
    for key in 1..=3 {
        rig.enqueue(&save_of(key)).await;
    }
    start(&rig.restart().await, 4, Duration::ZERO).await;
    assert_eq!((rig.deliveries().len(), rig.kept().await), (3, String::new()));
    assert!(!take_log().contains("interrupted"));
}

async fn with_backlog(callbacks: impl IntoIterator<Item = TestCallback>) -> Rig {
    let rig = Rig::new();
    for callback in callbacks {
        rig.enqueue(&callback).await;
    }
    rig.store.calls.store(0, SeqCst);
    rig
}

#[tokio::test(start_paused = true)]
async fn each_commit_starts_the_next_event_of_a_busy_document() {
    let rig = with_backlog([1, 3, 2].into_iter().chain(4..=160).map(|version| saved(version, 0))).await;
    start(&rig, 4, Duration::ZERO).await;
    let calls = rig.store.calls.load(SeqCst);
    assert!(calls < 200, "{calls}");
    assert!(rig.deliveries().iter().map(version).eq([1].into_iter().chain(3..=160)), "{}", rig.handled());
    assert_eq!(rig.kept().await, "");
}

#[tokio::test(start_paused = true)]
async fn a_crash_among_those_events_is_known_of_the_one_that_was_running() {
    let rig = with_backlog([1, 2, 4, 3].map(|version| saved(version, 0))).await;
    start(&rig, 4, seconds(1)).await;
    sleep(millis(2500)).await;
    let successor = rig.crash();
    sleep(millis(10)).await;
    let rows = successor.entries().await;
    assert_eq!((rig.handled(), rows.len()), ("saved 1, saved 2".to_owned(), 2));
    sleep(seconds(9)).await;
    start(&successor, 4, Duration::ZERO).await;
    assert!(!rig.handled().contains("saved 3") && successor.kept().await.is_empty(), "{}", rig.handled());
    assert!(take_log().lines().any(|line| line.contains("process died") && line.contains("version=4")));
}

#[tokio::test(start_paused = true)]
async fn a_busy_document_gives_way_when_others_wait_and_at_shutdown() {
    let rig = with_backlog((1..=9).map(|version| saved(version, 0))).await;
    start(&rig, 2, seconds(1)).await;
    for key in [20, 30] {
        rig.enqueue(&save_of(key)).await;
    }
    sleep(millis(2500)).await;
    assert_eq!(rig.deliveries().iter().filter(|it| version(it) >= 20).count(), 2, "{}", rig.handled());

    sleep(seconds(2)).await;
    let successor = rig.restart().await;
    assert_eq!(successor.kept().await, "saved 6, saved 7, saved 8, saved 9");
}

#[tokio::test(start_paused = true)]
async fn leases_ahead_of_permits_while_handlers_are_fast() {
    let rig = Rig::new();
    start(&rig, 1, millis(5)).await;
    for key in 1..=3 {
        rig.enqueue(&save_of(key)).await;
    }
    sleep(millis(20)).await;
    rig.store.calls.store(0, SeqCst);
    for key in 4..=6 {
        rig.enqueue(&save_of(key)).await;
    }
    sleep(millis(200)).await;
    assert_eq!((rig.deliveries().len(), rig.store.calls.load(SeqCst)), (6, 6));
}

#[tokio::test(start_paused = true)]
async fn releases_subjects_leased_ahead_when_handlers_become_slow() {
    let rig = Rig::new();
    let handler = async |event: o3o_webhook_core::Delivery| {
        if version(&event) == 20 { std::future::pending().await } else { Ok(()) }
    };
    tokio::spawn(rig.worker(handler).concurrency(1).run(std::future::pending::<()>()));
    for key in 1..=25 {
        rig.enqueue(&save_of(key)).await;
        sleep(millis(1)).await;
    }
    sleep(millis(101)).await;
    start(&rig.neighbour(), 4, Duration::ZERO).await;
    assert_eq!((rig.deliveries().len(), rig.kept().await), (24, "saved 20".to_owned()));
    assert!(!take_log().contains("interrupted"));
}

#[tokio::test(start_paused = true)]
async fn busy_documents_that_hold_every_slot_let_another_in() {
    let rig = Rig::new();
    start(&rig, 2, seconds(1)).await;
    for version in 1..=9 {
        for key in ["a", "b"] {
            rig.enqueue(&TestCallback::saved(key, version)).await;
        }
    }
    sleep(millis(1500)).await;
    rig.enqueue(&save_of(50)).await;
    sleep(seconds(3)).await;
    assert!(rig.handled().contains("saved 50"), "{}", rig.handled());
}

#[tokio::test(start_paused = true)]
async fn an_operators_retry_needs_no_poll() {
    let rig = Rig::new();
    rig.send_to(&saved(1, 0), async |_| Err(HandlerError::permanent("gone"))).await.unwrap();
    start(&rig, 1, Duration::ZERO).await;
    rig.receiver.inbox().retry(1).await.unwrap();
    sleep(millis(1)).await;
    assert_eq!(rig.handled(), "saved 1");
}
