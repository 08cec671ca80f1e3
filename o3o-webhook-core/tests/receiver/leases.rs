//! One handler per subject, through hang-ups, stalls and crashes. Time is virtual.

use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{FutureExt, join_all};
use o3o_webhook_core::store::{Lease, LeaseRequest, Namespace, PageLimit, Store};
use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Code, Outcome};
use tokio::time::sleep;

use crate::rig::*;

/// Takes the lease on `k` as a process that then dies would.
pub async fn take_lease(rig: &Rig, ttl: Duration) -> bool {
    let (subject, page_limit) = (Namespace::default().document("k"), PageLimit { count: 1, bytes: 1 });
    rig.store
        .inner
        .acquire_lease(LeaseRequest::new(subject, Lease { token: 1, ttl }, page_limit))
        .await
        .unwrap()
        .is_some()
}

#[tokio::test(start_paused = true)]
async fn thirty_two_copies_run_once_and_none_is_answered_early() {
    let (rig, callback) = (Rig::new(), saved(1, 0));
    let first = rig.send_slow(&callback, seconds(3)).await;
    let processes = [rig.clone(), rig.neighbour()];
    let copy = async |index: usize| (processes[index % 2].send(&callback).await, rig.elapsed() >= seconds(3));
    assert_eq!(join_all((0..31).map(copy)).await, vec![(DUPLICATE, true); 31]);
    assert_eq!((first.await.unwrap(), rig.handled()), (HANDLED, "saved 1".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn waiting_requests_keep_their_order_and_other_keys_do_not_wait() {
    let rig = Rig::new();
    let mut last = None;
    for version in 1..=6 {
        last = Some(rig.send_slow(&saved(version, 0), seconds(7 - version)).await);
    }
    assert_eq!((rig.send(&TestCallback::saved("other", 9)).await, rig.elapsed()), (HANDLED, Duration::ZERO));
    last.unwrap().await.unwrap().unwrap();
    assert_eq!(rig.handled(), "saved 9, saved 1, saved 2, saved 3, saved 4, saved 5, saved 6");
    assert_eq!(rig.elapsed(), seconds(21), "nobody in this process polls for the lease");
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_overlaps_a_failing_attempt_runs_the_handler_itself() {
    let (rig, callback) = (Rig::new(), saved(1, 0));
    let failing = rig.send_to(&callback, async |_| {
        sleep(seconds(15)).await;
        Err("late".into())
    });
    let answers = tokio::join!(biased; failing, rig.send(&callback));
    assert_eq!(answers, (Ok(Outcome::Failed("late".to_owned())), HANDLED));
    assert_eq!(rig.kept().await, "");
}

#[tokio::test(start_paused = true)]
async fn a_slow_handler_keeps_its_lease_at_a_modest_cost() {
    let rig = Rig::new();
    let (slow, neighbour) = (rig.send_slow(&saved(2, 0), seconds(59)).await, rig.neighbour());
    assert_eq!((neighbour.send(&saved(3, 0)).await, slow.await.unwrap()), (HANDLED, HANDLED));
    assert_eq!(rig.handled(), "saved 2, saved 3");
    assert!(rig.elapsed() <= seconds(59) + Duration::from_millis(100), "{:?}", rig.elapsed());
    assert_eq!(rig.store.calls.load(SeqCst), 31, "a lease, a renewal every 2 s, and a commit");
    assert!(neighbour.store.calls.load(SeqCst) < 650, "the neighbour backs off to ten tries a second");
}

#[tokio::test(start_paused = true)]
async fn a_briefly_held_subject_is_taken_within_milliseconds() {
    let rig = Rig::new();
    assert!(take_lease(&rig, Duration::from_millis(5)).await);
    assert_eq!((rig.send(&saved(1, 0)).await, rig.elapsed()), (HANDLED, Duration::from_millis(6)));
}

#[tokio::test(start_paused = true)]
async fn the_subject_of_a_dead_process_is_free_before_o3o_retries() {
    let rig = Rig::new();
    rig.send_slow(&saved(1, 0), seconds(100)).await;
    *rig.store.health.lock() = Health::Hung;
    assert_eq!(rig.neighbour().send(&saved(1, 0)).await, HANDLED);
    assert!((seconds(8)..seconds(9)).contains(&rig.elapsed()), "{:?}", rig.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_cancelled_when_its_lease_runs_out() {
    let rig = Rig::new();
    let slow = rig.send_slow(&saved(1, 0), seconds(100)).await;
    sleep(seconds(5)).await;
    *rig.store.health.lock() = Health::Failing;
    assert_eq!(slow.await.unwrap(), Err(Code::StoreUnavailable));
    assert_eq!(rig.elapsed(), seconds(4 + 8), "the last renewal, and one lease");
    assert!(rig.store.calls.load(SeqCst) < 25, "it does not hammer the failing store");
    assert_eq!(rig.handled(), "");
}

#[tokio::test(start_paused = true)]
async fn a_handler_rides_out_a_store_failure_shorter_than_its_lease() {
    let rig = Rig::new();
    let slow = rig.send_slow(&saved(1, 0), seconds(20)).await;
    // The second outage begins just before the first lease would have run out.
    for (health, millis) in [(Health::Failing, 7000), (Health::Well, 900), (Health::Failing, 5000)] {
        *rig.store.health.lock() = health;
        sleep(Duration::from_millis(millis)).await;
    }
    *rig.store.health.lock() = Health::Well;
    assert_eq!(slow.await.unwrap(), HANDLED);
}

/// Lets time pass with no chance for any task to run, as under SIGSTOP.
fn pause_for(duration: Duration) {
    tokio::time::advance(duration).now_or_never();
}

#[tokio::test(start_paused = true)]
async fn a_paused_holder_neither_commits_nor_takes_another_step_and_its_event_is_kept() {
    for awaits_again in [false, true] {
        let (rig, callback) = (Rig::new(), saved(1, 0));
        let other = rig.clone();
        let answer = rig.send_to(&callback, async move |_| {
            pause_for(seconds(8));
            assert!(take_lease(&other, seconds(1)).await);
            if awaits_again {
                wake_at_once().await;
                panic!("went on under a lost lease");
            }
            Ok(())
        });
        assert_eq!(answer.await, Err(Code::StoreUnavailable));
        let log = take_log();
        assert!(log.contains("was not renewed within ttl=8s") && !log.contains("panicked"), "{log}");
        assert_eq!(rig.kept().await, "saved 1");
    }
}

/// Yields once, and is polled again before any timer fires.
async fn wake_at_once() {
    let mut first = true;
    std::future::poll_fn(|context| {
        context.waker().wake_by_ref();
        if std::mem::take(&mut first) { Poll::Pending } else { Poll::Ready(()) }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_paused_holder_with_no_successor_carries_on() {
    let paused = async |_| {
        sleep(seconds(1)).await;
        pause_for(seconds(10));
        sleep(seconds(20)).await;
        Ok(())
    };
    assert_eq!(Rig::new().send_to(&saved(1, 0), paused).await, HANDLED);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_workers_handler_that_blocks_past_the_lease_runs_once() {
    let rig = Rig::with(|builder| builder.lease(seconds(1)));
    rig.enqueue(&saved(1, 0)).await;
    let blocking = async |_| {
        tokio::task::block_in_place(|| std::thread::sleep(Duration::from_millis(1500)));
        Ok(())
    };
    rig.worker(blocking).poll_interval(Duration::from_millis(10)).run(sleep(Duration::from_millis(1400))).await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 1".to_owned(), String::new()));
}

#[test]
fn a_line_of_requests_that_dies_with_its_runtime_blocks_nobody() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    // Tasks are dropped in no fixed order, so several lengths of line are tried.
    for waiting in 1..6 {
        let rig = Rig::with(|builder| builder.lease(seconds(1)));
        runtime().block_on(async {
            for version in 0..=waiting {
                rig.send_slow(&saved(version + 1, 0), seconds(100)).await;
            }
        });
        let answer = runtime().block_on(async { tokio::time::timeout(seconds(60), rig.send(&saved(9, 0))).await });
        assert_eq!(answer, Ok(HANDLED));
    }
}

#[tokio::test(start_paused = true)]
async fn a_holder_stops_as_soon_as_it_learns_of_a_successor() {
    let rig = Rig::new();
    let slow = rig.send_slow(&saved(1, 0), seconds(100)).await;
    *rig.store.health.lock() = Health::Forgetful;
    assert_eq!((slow.await.unwrap(), rig.elapsed()), (Err(Code::StoreUnavailable), seconds(2)));
}

#[tokio::test(start_paused = true)]
async fn no_handler_starts_under_a_lease_that_was_granted_too_long_ago() {
    let rig = Rig::with(|builder| builder.lease(seconds(2)));
    *rig.store.health.lock() = Health::Slow(seconds(3));
    let late = rig.send_slow(&saved(1, 0), Duration::ZERO).await;
    *rig.store.health.lock() = Health::Well;
    assert_eq!(rig.neighbour().send(&saved(2, 0)).await, HANDLED);
    assert_eq!(late.await.unwrap(), Err(Code::StoreUnavailable));
    assert_eq!(rig.handled(), "saved 2");
}

#[tokio::test(start_paused = true)]
async fn a_lease_past_half_its_life_is_renewed_before_the_handler_starts() {
    for (delay, calls) in [(999, 2), (1000, 3)] {
        let rig = Rig::with(|builder| builder.lease(seconds(2)));
        *rig.store.health.lock() = Health::Slow(Duration::from_millis(delay));
        assert_eq!((rig.send(&saved(1, 0)).await, rig.store.calls.load(SeqCst)), (HANDLED, calls));
    }
}

#[tokio::test(start_paused = true)]
async fn work_goes_on_after_a_hang_up_and_drain_waits_for_it_alone() {
    let rig = Rig::new();
    rig.send_slow(&saved(1, 0), seconds(6)).await.abort();
    let later = async { drop(rig.send_slow(&TestCallback::saved("later", 7), seconds(50)).await) };
    tokio::join!(biased; rig.receiver.drain(), later);
    assert_eq!((rig.handled(), rig.elapsed()), ("saved 1".to_owned(), seconds(6)));
    assert_eq!(rig.send(&saved(1, 0)).await, DUPLICATE);
}

#[tokio::test(start_paused = true)]
async fn requests_over_the_limit_are_refused_until_there_is_room() {
    let rig = Rig::with(|builder| builder.max_in_flight(2));
    rig.send_slow(&saved(1, 0), seconds(1)).await;
    rig.send_slow(&saved(2, 0), seconds(1)).await;
    assert_eq!(rig.send(&saved(3, 0)).await, Err(Code::Overloaded));
    assert_eq!(rig.receiver.enqueue(saved(3, 0).delivery()).await.unwrap_err().code(), Code::Overloaded);
    rig.receiver.drain().await;
    assert_eq!(rig.send(&saved(3, 0)).await, HANDLED);
}
