//! Inline mode with no worker finishes what it keeps. Time is virtual.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Code, Delivery, Due, HandlerError, Selection};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::rig::*;

/// Which request's handler finished which event.
#[derive(Clone, Default)]
struct Heads(Arc<Mutex<Vec<String>>>);

impl Heads {
    /// Sends to a handler that fails until the virtual clock reads `well_at`.
    async fn send(&self, rig: &Rig, callback: &TestCallback, head: &'static str, well_at: u64) -> Answer {
        let (heads, clock) = (self.clone(), rig.clone());
        let handler = async move |event: Delivery| {
            if clock.elapsed() < seconds(well_at) {
                return Err(HandlerError::from("down"));
            }
            heads.0.lock().push(format!("{head}: {}", version(&event)));
            Ok(())
        };
        rig.send_to(callback, handler).await
    }

    fn used(&self) -> String {
        self.0.lock().join(", ")
    }
}

#[tokio::test(start_paused = true)]
async fn each_kept_event_is_retried_in_order_with_its_own_requests_handler() {
    let (rig, heads) = (Rig::new().at("/cb"), Heads::default());
    for (version, head) in [(1, "first"), (2, "second"), (3, "third")] {
        heads.send(&rig, &saved(version, 0), head, 3600).await.unwrap();
    }
    sleep(seconds(3600 + 750)).await;
    assert_eq!((heads.used(), rig.kept().await), ("first: 1, second: 2, third: 3".to_owned(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_only_a_new_request_to_the_same_url_lends_its_handler() {
    let (rig, heads, done) = (Rig::new().at("/cb?tenant=a"), Heads::default(), TestCallback::saved("done", 7));
    assert_eq!(rig.send(&done).await, HANDLED);
    rig.fail(&saved(1, 0)).await;
    let rig = rig.restart().await;

    assert_eq!(heads.send(&rig, &done, "duplicate", 0).await, DUPLICATE);
    assert_eq!(heads.send(&rig.at("/cb?tenant=b"), &TestCallback::saved("b", 8), "elsewhere", 0).await, HANDLED);
    sleep(seconds(600)).await;
    assert_eq!((heads.used(), rig.kept().await), ("elsewhere: 8".to_owned(), "saved 1".to_owned()));
    assert!(take_log().lines().any(|line| line.contains("ERROR") && line.contains("nothing attends to them")));

    assert_eq!(heads.send(&rig, &TestCallback::saved("a", 9), "lender", 0).await, HANDLED);
    sleep(seconds(1)).await;
    assert_eq!((heads.used(), rig.kept().await), ("elsewhere: 8, lender: 1, lender: 9".to_owned(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn a_replay_of_a_waiting_event_to_another_url_leaves_no_handler_behind() {
    let (rig, heads, save) = (Rig::new().at("/cb"), Heads::default(), saved(1, 0));
    rig.fail(&save).await;
    let rig = rig.restart().await;
    sleep(seconds(1)).await;
    heads.send(&rig.at("/elsewhere"), &save, "stranger", 5).await.unwrap();
    sleep(seconds(600)).await;
    assert_eq!((heads.used(), rig.kept().await), (String::new(), "saved 1".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_host_name_counts_without_its_port_or_case() {
    let pairs = [("app:80/", "APP:81/", true), ("[::1]:80/", "[::1]/", true), ("a.example/", "b.example/", false)];
    for (first, second, lends) in pairs {
        let rig = Rig::new().at(first);
        rig.fail(&saved(1, 0)).await;
        let rig = rig.restart().await.at(second);
        assert_eq!(rig.send(&TestCallback::job_done("j")).await, HANDLED);
        sleep(seconds(10)).await;
        assert_eq!(rig.entries().await.is_empty(), lends, "{first} {second}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_event_that_nothing_attends_to_is_a_dead_letter_after_a_day() {
    let rig = Rig::new().at("/cb");
    rig.fail(&saved(1, 0)).await;
    rig.enqueue(&TestCallback::saved("for a worker", 2)).await;
    let rig = rig.restart().await;
    sleep(seconds(24 * 3600 - 60)).await;
    assert_eq!(rig.kept().await, "saved 1, saved 2");
    sleep(seconds(180)).await;
    assert_eq!(rig.kept().await, "saved 1 dead, saved 2");
    assert!(rig.entries().await[0].last_error.as_ref().unwrap().contains("no request for its route and no worker"));
}

#[tokio::test(start_paused = true)]
async fn an_event_that_keeps_failing_is_a_dead_letter_after_a_day_and_its_handler_is_let_go() {
    let (rig, alive) = (Rig::new(), Arc::new(()));
    let held = alive.clone();
    rig.send_to(&saved(1, 0), async move |_| Err(format!("{held:?}").into())).await.unwrap();
    sleep(seconds(25 * 3600)).await;
    assert_eq!((rig.entries().await[0].due, Arc::strong_count(&alive)), (Due::Never, 1));
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_let_go_when_another_process_has_finished_its_event() {
    let (rig, alive) = (Rig::new(), Arc::new(()));
    let held = alive.clone();
    rig.send_to(&saved(1, 0), async move |_| Err(format!("{held:?}").into())).await.unwrap();
    assert_eq!((rig.neighbour().send(&saved(2, 0)).await, Arc::strong_count(&alive)), (HANDLED, 2));
    sleep(seconds(900)).await;
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_event_is_stored_after_two_seconds_and_leaves_the_limit_with_its_sender() {
    let rig = Rig::with(|builder| builder.max_in_flight(2));
    rig.send_slow(&saved(1, 0), seconds(100)).await;
    let (waiting, other) = (rig.send_slow(&saved(2, 0), seconds(0)).await, TestCallback::saved("other", 9));
    sleep(std::time::Duration::from_millis(2001)).await;
    assert_eq!((rig.kept().await, rig.send(&other).await), ("saved 1, saved 2".to_owned(), Err(Code::Overloaded)));
    waiting.abort();
    sleep(seconds(1)).await;
    assert_eq!(rig.send(&other).await, HANDLED);

    // A server that never notices the hang-up.
    let unnoticed = rig.send_slow(&saved(3, 0), seconds(0)).await;
    sleep(seconds(11)).await;
    assert_eq!((rig.send(&other).await, unnoticed.await.unwrap()), (DUPLICATE, Err(Code::Deferred)));
    sleep(seconds(40)).await;
    assert_eq!(rig.handled(), "saved 9, saved 1, saved 2, saved 3");
}

#[tokio::test(start_paused = true)]
async fn an_event_that_must_wait_for_one_with_no_handler_costs_little() {
    let rig = Rig::new().at("/old");
    rig.send_slow(&saved(5, 0), seconds(100)).await;
    let rig = rig.crash().at("/new");
    assert_eq!(rig.send(&saved(3, 0)).await, Err(Code::Deferred));
    let before = rig.store.calls.load(SeqCst);
    sleep(seconds(400)).await;
    assert!(rig.store.calls.load(SeqCst) - before <= 600);
}

#[tokio::test(start_paused = true)]
async fn what_an_outage_left_in_memory_is_recorded_while_retries_stall() {
    let (rig, stalls) = (Rig::new(), Arc::new(AtomicBool::new(false)));
    for key in 0..40 {
        let stalls = stalls.clone();
        let handler = async move |_| {
            sleep(seconds(if stalls.load(std::sync::atomic::Ordering::SeqCst) { 200 } else { 0 })).await;
            Err("down".into())
        };
        rig.send_to(&TestCallback::saved(&key.to_string(), 1), handler).await.unwrap();
    }
    stalls.store(true, std::sync::atomic::Ordering::SeqCst);
    sleep(seconds(10)).await;
    *rig.store.health.lock() = Health::Failing;
    assert!(rig.receiver.enqueue(saved(7, 0).delivery()).await.is_err());
    *rig.store.health.lock() = Health::Well;
    sleep(seconds(5)).await;
    assert!(rig.kept().await.ends_with("saved 7"));
}

#[tokio::test(start_paused = true)]
async fn a_long_line_of_another_route_does_not_hide_what_can_be_finished() {
    let rig = Rig::new();
    for key in 0..300 {
        rig.at("/other").fail(&TestCallback::saved(&key.to_string(), 1)).await;
    }
    sleep(seconds(1)).await;
    rig.at("/cb").fail(&saved(2, 0)).await;
    let rig = rig.restart().await.at("/cb");
    rig.receiver.inbox().select(Selection::all()).await.unwrap().retry(drop).await.unwrap();
    sleep(seconds(1)).await;
    rig.receiver.inbox().retry(301).await.unwrap();
    assert_eq!(rig.send(&TestCallback::saved("lender", 9)).await, HANDLED);
    sleep(seconds(8)).await;
    assert_eq!(rig.deliveries().len(), 2, "{}", rig.handled());
}

#[tokio::test(start_paused = true)]
async fn o3os_retry_is_handled_as_the_request_that_it_is() {
    let rig = Rig::new();
    rig.fail(&saved(1, 0).delivery_id("first")).await;
    assert_eq!(rig.send(&saved(1, 0).delivery_id("second")).await, HANDLED);
    assert_eq!(rig.deliveries()[0].id(), "second");
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_has_only_a_retry_leaves_the_first_turn_to_the_one_with_the_earlier_save() {
    let rig = Rig::new().at("/cb");
    for version in 1..=2 {
        rig.fail(&saved(version, 0)).await;
    }
    let rig = rig.restart().await.at("/cb");
    sleep(seconds(1)).await;
    let (retry, during_grace) = (saved(2, 0), async {
        sleep(seconds(4)).await;
        rig.handled()
    });
    assert_eq!(tokio::join!(rig.send(&retry), during_grace), (HANDLED, String::new()));
    assert_eq!((rig.handled(), rig.kept().await), ("saved 2".to_owned(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn what_was_recorded_for_a_worker_does_not_expire_with_the_inline_entries_beside_it() {
    let rig = Rig::new().at("/cb");
    rig.fail(&saved(1, 0)).await;
    let rig = rig.restart().await.at("/cb");
    rig.enqueue(&saved(2, 0)).await;
    sleep(seconds(25 * 3600)).await;
    assert_eq!(rig.kept().await, "saved 1 dead, saved 2");
}
