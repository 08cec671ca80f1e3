//! Retries go by document, in rounds. Time is virtual.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Clock, Delivery, HandlerError, Timestamp};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::rig::*;

type Calls = Arc<Mutex<Vec<u64>>>;

/// Runs a worker whose handler fails where `fails` says, and returns the versions that it is called with.
fn start(rig: &Rig, fails: impl Fn(&Rig, &Delivery) -> bool + Clone + Send + 'static) -> Calls {
    let (calls, clock) = (Calls::default(), rig.clone());
    let noted = calls.clone();
    let handler = move |event: Delivery| {
        noted.lock().push(version(&event));
        std::future::ready(if fails(&clock, &event) { Err(HandlerError::from("down")) } else { Ok(()) })
    };
    tokio::spawn(rig.worker(handler).run(std::future::pending::<()>()));
    calls
}

#[tokio::test(start_paused = true)]
async fn a_round_calls_the_two_oldest_and_the_newest_also_when_an_arrival_sets_it_off() {
    let rig = Rig::new();
    for version in [1, 2, 40].into_iter().chain(3..40) {
        rig.enqueue(&saved(version, 0)).await;
    }
    let calls = start(&rig, |_, _| true);
    sleep(Duration::from_millis(500)).await;
    rig.enqueue(&saved(41, 0)).await;
    rig.enqueue(&closed(41, 0)).await;
    sleep(Duration::from_millis(1)).await;
    assert_eq!(*calls.lock(), [1, 2, 40, 1, 2, 41]);
}

#[tokio::test(start_paused = true)]
async fn two_hours_of_outage_cost_few_calls_and_every_save_is_then_handed_over_in_order() {
    let rig = Rig::new();
    let calls = start(&rig, |rig, _| rig.elapsed() < seconds(7200));
    for version in 1..=10 {
        rig.enqueue(&saved(version, rig.elapsed().as_secs() as i64)).await;
        sleep(seconds(60)).await;
    }
    rig.enqueue(&closed(10, 600)).await;
    sleep(seconds(7200 + 750)).await;
    let expected: String = (1..=10).map(|version| format!("saved {version}, ")).collect();
    assert_eq!((rig.handled(), rig.deliveries().iter().any(Delivery::is_recovered)), (expected + "closed 10", false));
    let wasted = calls.lock().len() - 11;
    println!("{wasted} calls failed");
    assert!(wasted <= 90, "{wasted}");
}

#[tokio::test(start_paused = true)]
async fn a_close_uses_the_real_save_wherever_the_inbox_has_it() {
    let rig = Rig::new();
    for callback in [closed(1, 30), saved(2, 40), saved(1, 0)] {
        rig.enqueue(&callback).await;
    }
    rig.work_off().await;
    rig.send_to(&saved(3, 50), async |_| Err(HandlerError::permanent("gone"))).await.unwrap();
    assert_eq!((rig.send(&closed(3, 80)).await, rig.kept().await), (HANDLED, String::new()));
    assert_eq!(rig.handled(), "saved 1, closed 1, saved 2, saved 3, closed 3");
    assert!(!rig.deliveries().iter().any(Delivery::is_recovered));
}

#[tokio::test(start_paused = true)]
async fn unknown_events_that_fail_hold_back_neither_saves_nor_each_other() {
    let rig = Rig::new();
    for version in 101..=105 {
        rig.enqueue(&saved(version, 0).field("status", "renamed")).await;
    }
    rig.enqueue(&saved(1, 0)).await;
    rig.enqueue(&saved(2, 0)).await;
    start(&rig, |_, event| {
        event.json::<serde_json::Value>().unwrap()["version"].as_u64().is_some_and(|it| it > 100 && it != 104)
    });
    sleep(seconds(10)).await;
    assert_eq!(rig.handled(), "saved 1, saved 2, renamed");
}

#[tokio::test(start_paused = true)]
async fn stalled_retries_leave_slots_to_new_events_and_are_logged() {
    let rig = Rig::new();
    for key in 0..20 {
        rig.fail(&TestCallback::saved(&key.to_string(), 1)).await;
    }
    let rig = rig.restart().await;
    let stalling = async |event: Delivery| if version(&event) == 1 { std::future::pending().await } else { Ok(()) };
    tokio::spawn(rig.worker(stalling).concurrency(8).run(std::future::pending::<()>()));
    sleep(seconds(40)).await;
    rig.enqueue(&saved(2, 0)).await;
    sleep(Duration::from_millis(1)).await;
    assert_eq!(rig.handled(), "saved 2");
    assert_eq!(take_log().lines().filter(|line| line.contains("has been running for 30s")).count(), 6);
}

#[derive(Debug)]
struct WrongClock(Arc<AtomicI64>, tokio::time::Instant);

impl Clock for WrongClock {
    fn now(&self) -> Timestamp {
        time(self.0.load(SeqCst)) + self.1.elapsed()
    }
}

#[tokio::test(start_paused = true)]
async fn what_our_own_clock_put_off_by_running_ahead_is_not_left_waiting() {
    let error = Arc::new(AtomicI64::new(7200));
    let rig = Rig::with(|builder| builder.clock(WrongClock(error.clone(), tokio::time::Instant::now())));
    rig.enqueue(&saved(1, 7200)).await;
    let clock_error = error.clone();
    let fail_while_wrong = async move |_| if clock_error.load(SeqCst) > 0 { Err("down".into()) } else { Ok(()) };
    rig.send_to(&TestCallback::saved("retrying", 2), fail_while_wrong).await.unwrap();
    error.store(0, SeqCst);
    start(&rig, |_, _| false);
    sleep(seconds(60)).await;
    assert_eq!(rig.kept().await, "");
}
