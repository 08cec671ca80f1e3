//! Inbox mode and its worker. Time is virtual.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Delivery, Due, HandlerError};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::rig::*;

fn start(rig: &Rig) {
    tokio::spawn(rig.worker(async |_| Ok(())).run(std::future::pending::<()>()));
}

#[tokio::test(start_paused = true)]
async fn a_backlog_is_worked_off_in_arrival_order_across_lives_of_a_key() {
    let rig = Rig::new();
    sleep(seconds(90_000)).await;
    let new_life = saved(1, 90_000).field("url", "http://o3o.invalid/new");
    for callback in [saved(1, 0), saved(2, 1), closed(2, 31), closed(2, 99), saved(4, 100), saved(3, 101), new_life] {
        rig.enqueue(&callback).await;
    }
    rig.work_off().await;
    assert_eq!(rig.handled(), "saved 1, saved 2, closed 2, closed 2, saved 4, saved 1");
    assert_eq!(rig.kept().await, "");
}

#[tokio::test(start_paused = true)]
async fn a_replay_does_not_grow_the_inbox() {
    let (rig, renamed) = (Rig::new(), saved(1, 0).field("status", "renamed"));
    for _ in 0..3 {
        for callback in [saved(1, 0), closed(1, 30), TestCallback::job_done("j"), renamed.clone()] {
            rig.enqueue(&callback).await;
        }
    }
    assert_eq!(rig.kept().await, "saved 1, closed 1, job.done, renamed");
}

#[tokio::test(start_paused = true)]
async fn a_local_enqueue_wakes_the_worker_and_a_neighbours_is_found_by_polling() {
    let rig = Rig::new();
    start(&rig);
    sleep(Duration::from_millis(10)).await;
    rig.enqueue(&saved(1, 0)).await;
    sleep(Duration::from_millis(1)).await;
    assert_eq!(rig.handled(), "saved 1");
    rig.neighbour().enqueue(&saved(2, 0)).await;
    sleep(Duration::from_millis(250)).await;
    assert_eq!(rig.handled(), "saved 1, saved 2");
}

#[tokio::test(start_paused = true)]
async fn concurrency_is_bounded_and_shutdown_waits_for_running_handlers() {
    let rig = Rig::new();
    for key in 0..10 {
        rig.enqueue(&TestCallback::saved(&key.to_string(), 1)).await;
    }
    let slow = async |_| {
        sleep(seconds(10)).await;
        Ok(())
    };
    rig.worker(slow).concurrency(3).run(sleep(seconds(15))).await;
    assert_eq!((rig.deliveries().len(), rig.entries().await.len(), rig.elapsed()), (6, 4, seconds(20)));
}

#[tokio::test(start_paused = true)]
async fn retries_back_off_with_jitter_for_a_day_and_an_operator_grants_another() {
    let (rig, calls) = (Rig::new(), Arc::new(Mutex::new(Vec::new())));
    rig.enqueue(&saved(1, 0)).await;
    let (clock, log) = (rig.clone(), calls.clone());
    let failing = move |_| {
        log.lock().push(clock.elapsed().as_secs_f64());
        async { Err("down".into()) }
    };
    rig.worker(failing.clone()).poll_interval(Duration::from_millis(10)).run(sleep(seconds(40))).await;
    rig.worker(failing.clone()).poll_interval(seconds(10)).run(sleep(seconds(26 * 3600))).await;

    let calls = calls.lock().clone();
    let pauses: Vec<_> = calls.windows(2).map(|pair| pair[1] - pair[0]).collect();
    for (pause, nominal) in pauses.iter().zip([1.0, 2.0, 4.0, 8.0]) {
        assert!((nominal * 0.75..=nominal * 1.25 + 0.011).contains(pause), "{pauses:?}");
    }
    assert!(pauses[10..].iter().all(|pause| (450.0..=760.0).contains(pause)), "{pauses:?}");
    assert!(pauses[10..].iter().any(|&pause| pause < 550.0) && pauses[10..].iter().any(|&pause| pause > 650.0));
    assert!(calls[calls.len() - 2] < 86_400.0 && calls[calls.len() - 1] >= 86_400.0);
    let entry = rig.entries().await.remove(0);
    assert_eq!((entry.due, entry.attempts as usize), (Due::Never, calls.len()));

    rig.receiver.inbox().retry(entry.id).await.unwrap();
    rig.worker(failing).run(testing::idle(&rig.receiver)).await;
    assert_eq!(rig.kept().await, "saved 1");
}

#[tokio::test(start_paused = true)]
async fn a_panic_or_a_permanent_error_holds_back_no_newer_event() {
    let rig = Rig::new();
    for version in 1..=3 {
        rig.enqueue(&saved(version, 0)).await;
    }
    let moody = async |event: Delivery| match version(&event) {
        1 => Err(HandlerError::permanent("gone")),
        2 => panic!("a bug"),
        _ => Ok(()),
    };
    rig.worker(moody).run(testing::idle(&rig.receiver)).await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 3".to_owned(), "saved 1 dead".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn slow_failures_cannot_starve_a_newer_event() {
    let (rig, tries) = (Rig::new(), Arc::new(AtomicUsize::new(0)));
    for version in 1..=5 {
        rig.enqueue(&saved(version, 0)).await;
    }
    let stalling = async move |event: Delivery| match version(&event) {
        5 if tries.fetch_add(1, SeqCst) > 0 => Ok(()),
        _ => std::future::pending().await,
    };
    rig.worker(stalling).run(sleep(seconds(13 * 300))).await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 5".to_owned(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn the_worker_outlives_a_store_failure() {
    let rig = Rig::new();
    rig.enqueue(&saved(1, 0)).await;
    *rig.store.health.lock() = Health::Failing;
    start(&rig);
    sleep(seconds(30)).await;
    assert!(rig.handled().is_empty() && take_log().contains("disk on fire"));
    *rig.store.health.lock() = Health::Well;
    sleep(seconds(1)).await;
    assert_eq!(rig.handled(), "saved 1");
}

#[tokio::test(start_paused = true)]
async fn idle_state_is_pruned_after_seven_days_unless_an_entry_refers_to_it() {
    let (rig, other) = (Rig::new(), || TestCallback::job_done("other"));
    assert_eq!((rig.send(&saved(2, 0)).await, rig.send(&other()).await), (HANDLED, HANDLED));
    rig.fail(&saved(3, 0)).await;
    sleep(seconds(7 * 24 * 3600 - 60)).await;
    assert_eq!(rig.send(&other()).await, DUPLICATE);
    sleep(seconds(2 * 3600)).await;
    assert_eq!((rig.send(&saved(1, 0)).await, rig.send(&other()).await), (STALE, HANDLED));
}

#[tokio::test(start_paused = true)]
async fn an_entry_costs_one_lease_and_one_commit() {
    let rig = Rig::new();
    rig.enqueue(&saved(1, 0)).await;
    rig.store.calls.store(0, SeqCst);
    rig.work_off().await;
    assert_eq!(rig.store.calls.load(SeqCst), 2);
}

#[tokio::test(start_paused = true)]
async fn overdue_entries_are_an_error_only_while_the_process_has_no_worker() {
    let rig = Rig::new();
    for key in 0..40 {
        rig.enqueue(&TestCallback::saved(&key.to_string(), 1)).await;
    }
    rig.worker(|_| std::future::pending()).run(sleep(seconds(200))).await;
    assert!(!take_log().contains("nothing attends to them"));
    sleep(seconds(120)).await;
    assert!(take_log().contains("nothing attends to them"));
}
