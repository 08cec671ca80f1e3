//! Shutdown ends in time and loses nothing. Time is virtual.

use std::future::pending;

use o3o_webhook_core::Code;
use o3o_webhook_core::testing::TestCallback;
use tokio::time::sleep;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn it_names_what_it_waits_for_and_leaves_the_rest_free_for_the_next_process() {
    let rig = Rig::new();
    rig.enqueue(&TestCallback::saved("of the worker", 7)).await;
    let worker = tokio::spawn(rig.worker(|_| pending()).run(pending::<()>()));
    let quick = rig.send_slow(&TestCallback::saved("quick", 9), seconds(5)).await;
    let (stalled, waiting) =
        (rig.send_slow(&saved(1, 0), seconds(200)).await, rig.send_slow(&saved(2, 0), seconds(0)).await);
    let late = async {
        sleep(seconds(1)).await;
        rig.send(&saved(3, 0)).await
    };
    assert_eq!(tokio::join!(rig.receiver.shutdown(), late).1, Err(Code::Deferred));
    assert_eq!((rig.elapsed(), worker.is_finished()), (std::time::Duration::from_millis(6750), true));
    let answers = [quick.await.unwrap(), stalled.await.unwrap(), waiting.await.unwrap()];
    assert_eq!(answers, [HANDLED, Err(Code::Deferred), Err(Code::Deferred)]);
    let log = take_log();
    for key in ["of the worker", "quick", "k"] {
        let is_named = |line: &str| line.contains("shutdown is waiting") && line.contains(&format!("subject={key:?}"));
        assert!(log.lines().any(is_named), "{key}: {log}");
    }

    assert_eq!(log.matches("the handler was cancelled").count(), 2, "{log}");

    let next = rig.neighbour();
    next.work_off().await;
    assert_eq!(next.handled(), "saved 9, saved 7, saved 1, saved 2, saved 3");
    assert!(next.elapsed() < seconds(7), "no lease had to run out");
}

#[tokio::test(start_paused = true)]
async fn it_is_never_counted_as_a_crash_or_a_failure() {
    let mut rig = Rig::new();
    rig.send_slow(&saved(1, 0), seconds(200)).await;
    rig = rig.crash();
    for _ in 0..5 {
        rig.worker(|_| pending()).run(sleep(seconds(10))).await;
    }
    let entry = rig.entries().await.remove(0);
    assert_eq!((entry.attempts, entry.crashes), (0, 0));
    assert_eq!(entry.last_error.as_deref(), Some("its invocation was cancelled by a shutdown"));
}

#[tokio::test(start_paused = true)]
async fn it_ends_in_time_when_the_store_hangs_too() {
    let rig = Rig::with(|builder| builder.shutdown_timeout(seconds(4)));
    rig.send_slow(&saved(1, 0), seconds(200)).await;
    *rig.store.health.lock() = Health::Hung;
    rig.receiver.shutdown().await;
    assert!(rig.elapsed() < seconds(4) && take_log().contains("leaves leases to expire"));
}

#[tokio::test(start_paused = true)]
async fn it_drops_the_kept_handlers_which_may_hold_the_receiver() {
    let (rig, held) = (Rig::new().at("/cb"), std::sync::Arc::new(()));
    let share = held.clone();
    rig.send_to(&saved(1, 0), async move |_| Err(format!("{share:?}").into())).await.unwrap();
    rig.receiver.shutdown().await;
    sleep(seconds(1)).await;
    assert_eq!(std::sync::Arc::strong_count(&held), 1);
}
