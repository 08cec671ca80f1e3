//! How soon work continues after a crash, and what does not count as one. Time is virtual.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Code, Delivery, Due};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::rig::*;

/// Starts a worker whose handler takes `duration`, and returns the second at which each version starts.
fn start_worker(rig: &Rig, duration: fn(&Delivery) -> Duration) -> Arc<Mutex<Vec<(u64, u64)>>> {
    let (starts, clock) = (Arc::<Mutex<Vec<_>>>::default(), rig.clone());
    let shared = starts.clone();
    let handler = async move |event: Delivery| {
        shared.lock().push((version(&event), clock.elapsed().as_secs()));
        sleep(duration(&event)).await;
        Ok(())
    };
    tokio::spawn(rig.worker(handler).run(pending::<()>()));
    starts
}

#[tokio::test(start_paused = true)]
async fn reruns_all_interrupted_events_once_their_leases_expire() {
    let rig = Rig::new();
    for key in 0..32 {
        rig.enqueue(&TestCallback::saved(&key.to_string(), 1)).await;
    }
    start_worker(&rig, |_| seconds(100));
    sleep(Duration::from_millis(1)).await;
    let successor = rig.crash();
    let starts = start_worker(&successor, |event| seconds(if event.event().subject() == Some("0") { 200 } else { 5 }));
    sleep(seconds(1)).await;
    successor.enqueue(&saved(7, 0)).await;
    sleep(seconds(13)).await;
    assert_eq!(*starts.lock(), [&[(7, 1)][..], &[(1, 8); 32]].concat());
    assert_eq!(rig.deliveries().len(), 32, "only the hung one is left");
}

#[tokio::test(start_paused = true)]
async fn reruns_interrupted_inline_events_once_a_request_supplies_a_fallback() {
    let rig = Rig::new().at("/cb");
    for key in 0..32 {
        rig.send_slow(&TestCallback::saved(&key.to_string(), 1), seconds(100)).await;
    }
    let successor = rig.crash();
    successor.send_slow(&saved(7, 0), seconds(5)).await;
    sleep(seconds(8 + 2 + 5)).await;
    assert_eq!(successor.kept().await, "");
}

/// Restarts a worker each time that the save `poison` v1 kills it, until none has died for `quiet_period`.
/// Returns the last process, and the second of each crash.
async fn run_until_stable(
    mut rig: Rig,
    max_crashes: usize,
    neighbour_duration: Duration,
    quiet_period: Duration,
) -> (Rig, Vec<u64>) {
    let mut crashes = Vec::new();
    while crashes.len() < max_crashes {
        let died = Arc::new(Notify::new());
        let kill = died.clone();
        let handler = async move |event: Delivery| {
            if (event.event().subject(), version(&event)) == (Some("poison"), 1) {
                sleep(seconds(1)).await;
                kill.notify_one();
            }
            sleep(neighbour_duration).await;
            Ok(())
        };
        let worker = tokio::spawn(rig.worker(handler).poll_interval(seconds(2)).run(pending::<()>()));
        if timeout(quiet_period, died.notified()).await.is_err() {
            worker.abort();
            break;
        }
        crashes.push(rig.elapsed().as_secs());
        rig = rig.crash();
        worker.abort();
    }
    (rig, crashes)
}

#[tokio::test(start_paused = true)]
async fn dead_letters_poison_event_after_six_crashes_and_finishes_its_neighbours() {
    for (seed, neighbour_seconds) in (0..12).zip([2, 30].into_iter().cycle()) {
        fastrand::seed(seed);
        let rig = Rig::new();
        for key in (0..20).map(|key| key.to_string()).chain(["poison".to_owned()]) {
            rig.enqueue(&TestCallback::saved(&key, 1)).await;
        }
        rig.enqueue(&TestCallback::closed("poison", 1)).await;
        let (rig, crashes) = run_until_stable(rig, 99, seconds(neighbour_seconds), seconds(3700)).await;
        assert_eq!(
            (crashes.len(), rig.deliveries().len(), rig.kept().await),
            (6, 20, "saved 1 dead, closed 1 dead".to_owned()),
            "{seed}"
        );
        assert!(crashes[1] - crashes[0] <= 11 && crashes[2] - crashes[1] <= 11 + 50, "{crashes:?}");
        let entry = rig.entries().await.remove(0);
        assert_eq!((entry.attempts, entry.crashes), (0, 5));
        assert!(entry.last_error.unwrap().contains("died or lost its lease in 6 invocations"));

        assert_eq!(rig.send(&TestCallback::saved("poison", 1)).await, Err(Code::HandlerFailed), "O3O's retry");
        assert_eq!(rig.send(&TestCallback::closed("poison", 1)).await, Err(Code::HandlerFailed), "the same file");
        assert_eq!((rig.send(&TestCallback::saved("poison", 2)).await, rig.deliveries().len()), (HANDLED, 21));
        rig.receiver.inbox().force(entry.id).await.unwrap();
        rig.work_off().await;
        assert_eq!(rig.deliveries().len(), 22, "an operator revives it");
    }
}

#[tokio::test(start_paused = true)]
async fn only_operator_shortens_crash_delay_and_newer_save_overtakes_it() {
    for is_operator in [false, true] {
        let (rig, poison) = (Rig::new(), TestCallback::saved("poison", 1));
        rig.enqueue(&poison).await;
        let (rig, _) = run_until_stable(rig, 5, seconds(2), seconds(3700)).await;
        let starts = start_worker(&rig, |_| Duration::ZERO);
        sleep(seconds(10)).await;
        assert_eq!(rig.send(&poison).await, Err(Code::Deferred), "O3O's retry");
        rig.enqueue(&TestCallback::closed("poison", 1)).await;
        sleep(seconds(300)).await;
        let entry = rig.entries().await.remove(0);
        assert!(starts.lock().is_empty() && entry.due > Due::At(time(0) + rig.elapsed()), "{entry:?}");

        if is_operator {
            rig.receiver.inbox().retry(entry.id).await.unwrap();
        } else {
            rig.enqueue(&TestCallback::saved("poison", 2)).await;
        }
        sleep(Duration::from_millis(1)).await;
        let expected = if is_operator { "saved 1, closed 1" } else { "saved 2" };
        assert_eq!((&*rig.handled(), &*rig.kept().await), (expected, ""));
    }
}

#[tokio::test(start_paused = true)]
async fn closes_of_one_file_share_its_crash_count() {
    let (mut rig, invocation_count) = (Rig::new(), Arc::new(Mutex::new(0)));
    // With no route, each process has a handler only for the close that is sent to it.
    for second in [30, 60, 90].into_iter().cycle().take(18) {
        let (process, count) = (rig.clone(), invocation_count.clone());
        let crash = async move |_| {
            *count.lock() += 1;
            pending().await
        };
        tokio::spawn(async move { process.send_to(&closed(1, second), crash).await });
        sleep(Duration::from_millis(1)).await;
        rig = rig.crash();
        sleep(seconds(3700)).await;
    }
    assert_eq!(
        (rig.kept().await, *invocation_count.lock()),
        ("closed 1 dead, closed 1 dead, closed 1 dead".to_owned(), 6)
    );
}

#[tokio::test(start_paused = true)]
async fn surviving_process_counts_no_crash_for_store_outages() {
    let rig = Rig::new();
    rig.enqueue(&saved(1, 0)).await;
    let starts = start_worker(&rig, |_| seconds(15));
    for _ in 0..8 {
        sleep(seconds(1)).await;
        *rig.store.health.lock() = Health::Failing;
        sleep(seconds(10)).await;
        *rig.store.health.lock() = Health::Well;
    }
    sleep(seconds(1)).await;
    assert_eq!(rig.entries().await[0].crashes, 0);
    assert_eq!(starts.lock().len(), 9);
    sleep(seconds(15)).await;
    assert_eq!(rig.handled(), "saved 1");
}

#[tokio::test(start_paused = true)]
async fn suspended_process_does_not_take_over_its_own_leases() {
    let rig = Rig::new();
    rig.enqueue(&saved(1, 0)).await;
    let starts = start_worker(&rig, |_| seconds(200));
    // The renewal arrives after the dispatcher's listing, which shows the lease as expired.
    for _ in 0..8 {
        sleep(seconds(1)).await;
        tokio::time::advance(seconds(10)).now_or_never();
    }
    sleep(seconds(200)).await;
    assert_eq!((starts.lock().len(), rig.handled()), (1, "saved 1".to_owned()));
    assert!(!take_log().contains("interrupted"));
}
