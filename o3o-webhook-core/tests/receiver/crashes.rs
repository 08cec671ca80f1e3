//! Calls whose outcome nobody knows. Time is virtual.

use std::future::pending;
use std::sync::Arc;

use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Code, Delivery, HandlerError, NoCompletion, Outcome, Selection};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::rig::*;

/// Leaves a call for this event unfinished in the way that `how` names. Returns the process that goes on.
async fn leave_in_doubt(how: &str, callback: &TestCallback) -> Rig {
    let rig = Rig::new();
    match how {
        "crash" => drop(rig.send_slow(callback, seconds(100)).await),
        "panic" => drop(rig.send_to(callback, async |_| panic!("on purpose")).await),
        "time limit" => drop(rig.send_to(callback, |_| pending()).await),
        "no answer" => drop(rig.send_to(callback, async |_| Err(HandlerError::in_doubt("no answer"))).await),
        _ => drop((rig.send_slow(callback, seconds(100)).await, rig.receiver.shutdown().await)),
    }
    rig.crash()
}

const WAYS: [&str; 5] = ["crash", "panic", "time limit", "no answer", "shutdown"];

#[tokio::test(start_paused = true)]
async fn no_older_save_follows_a_call_in_doubt_even_if_its_rerun_fails() {
    for how in WAYS {
        let rig = leave_in_doubt(how, &saved(5, 0)).await;
        rig.enqueue(&saved(3, 0)).await;
        let only_older = async |event: Delivery| if version(&event) == 5 { Err("down".into()) } else { Ok(()) };
        rig.worker(only_older).run(sleep(seconds(60))).await;
        assert_eq!((rig.handled(), rig.kept().await), (String::new(), "saved 5, saved 3".to_owned()), "{how}");
        assert_eq!(rig.send(&saved(4, 0)).await, Err(Code::Deferred), "{how}");
        rig.worker(async |_| Ok(())).run(sleep(seconds(600))).await;
        assert_eq!((rig.handled(), rig.kept().await), ("saved 5".to_owned(), String::new()), "{how}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_the_handler_reported_shadows_nothing() {
    let rig = Rig::new();
    rig.fail(&saved(5, 0)).await;
    assert_eq!((rig.send(&saved(3, 0)).await, rig.kept().await), (HANDLED, "saved 5".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn what_a_dead_letter_shadows_is_dead_too_until_it_is_forced() {
    let rig = leave_in_doubt("crash", &saved(5, 0)).await;
    rig.enqueue(&saved(3, 0)).await;
    rig.worker(async |_| Err(HandlerError::permanent("gone"))).run(sleep(seconds(20))).await;
    assert_eq!(
        (rig.send(&saved(4, 0)).await, rig.kept().await),
        (STALE, "saved 5 dead, saved 3 dead, saved 4 dead".to_owned())
    );
    let shadowed = rig.entries().await.remove(1);
    assert!(shadowed.attempts == 0 && shadowed.last_error.unwrap().contains("a newer save may have taken effect"));
    rig.receiver.inbox().force(shadowed.id).await.unwrap();
    rig.work_off().await;
    assert_eq!(rig.handled(), "saved 3");
}

#[tokio::test(start_paused = true)]
async fn an_operator_who_steps_in_after_a_crash_does_not_lift_its_shadow() {
    let rig = Rig::new();
    rig.send_to(&saved(3, 0), async |_| Err(HandlerError::permanent("gone"))).await.unwrap();
    rig.send_slow(&saved(5, 0), seconds(100)).await;
    let rig = rig.crash();
    assert!(rig.receiver.inbox().retry(1).await.unwrap());
    rig.work_off().await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 5".to_owned(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_fails_is_retried_and_the_handler_is_not() {
    let rig = Rig::new();
    let running = rig.send_slow(&saved(1, 0), seconds(1)).await;
    *rig.store.health.lock() = Health::Failing;
    sleep(seconds(7)).await;
    *rig.store.health.lock() = Health::Well;
    assert_eq!(
        (running.await.unwrap(), rig.handled(), rig.kept().await),
        (HANDLED, "saved 1".to_owned(), String::new())
    );
}

/// Completes the call as an application's transaction would.
fn complete(rig: &Rig, event: &Delivery) -> bool {
    rig.store.inner.complete(event.completion().unwrap().expose())
}

#[tokio::test(start_paused = true)]
async fn a_completed_call_is_handled_whatever_follows() {
    for how in ["error", "permanent", "panic", "time limit", "crash"] {
        let (rig, calls) = (Rig::new(), Arc::new(Mutex::new(Vec::new())));
        let (application, noted) = (rig.clone(), calls.clone());
        let handler = async move |event: Delivery| {
            noted.lock().push((event.is_recovered(), complete(&application, &event), complete(&application, &event)));
            match how {
                "error" => Err("late".into()),
                "permanent" => Err(HandlerError::permanent("late")),
                "panic" => panic!("late"),
                _ => pending().await,
            }
        };
        if how == "crash" {
            rig.enqueue(&closed(1, 0)).await;
            for _ in 0..3 {
                _ = tokio::time::timeout(seconds(10), rig.worker(handler.clone()).run(pending::<()>())).await;
            }
        } else {
            assert_eq!(rig.send_to(&closed(1, 0), handler).await, Ok(Outcome::Duplicate), "{how}");
        }
        assert_eq!(*calls.lock(), [(true, true, false), (false, true, false)], "{how}");
        assert_eq!((rig.kept().await, rig.send(&saved(1, 0)).await), (String::new(), DUPLICATE), "{how}");
        let log = take_log();
        assert!(!log.contains("dead letter") && !log.contains("handler failed"), "{how}: {log}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_dies_with_its_call_and_never_shows() {
    let (rig, seen) = (Rig::new(), Arc::new(Mutex::new(Vec::new())));
    let noted = seen.clone();
    let failing = async move |event: Delivery| {
        noted.lock().push(event);
        Err("down".into())
    };
    rig.send_to(&saved(1, 0), failing).await.unwrap();
    let event = seen.lock().remove(0);
    let token = event.completion().unwrap();
    assert!(!complete(&rig, &event) && token.expose().is_ascii());
    assert!(!format!("{event:?} {token:?} {}", take_log()).contains(token.expose()));
    assert_eq!(saved(1, 0).delivery().completion(), Err(NoCompletion::NotInHandler));
}

#[tokio::test]
async fn the_memory_store_has_no_tokens() {
    let receiver =
        o3o_webhook_core::Receiver::new(o3o_webhook_core::testing::secrets(), o3o_webhook_core::MemoryStore::new());
    let asked = receiver.handle(saved(1, 0).delivery(), async |event| Ok::<_, HandlerError>(event.completion())).await;
    assert!(matches!(asked, Ok(Outcome::Handled(Err(NoCompletion::NoDatabase)))));
}

#[tokio::test(start_paused = true)]
async fn an_operator_who_comes_before_the_takeover_erases_neither_a_completion_nor_a_shadow() {
    let rig = Rig::new();
    rig.enqueue(&saved(1, 0)).await;
    let application = rig.clone();
    let dies = async move |event: Delivery| {
        assert!(complete(&application, &event));
        pending().await
    };
    _ = tokio::time::timeout(seconds(1), rig.worker(dies).run(pending::<()>())).await;
    rig.receiver.inbox().select(Selection::all()).await.unwrap().retry(|_| ()).await.unwrap();
    rig.work_off().await;
    assert_eq!((rig.handled(), rig.kept().await), (String::new(), String::new()));

    let rig = leave_in_doubt("crash", &saved(5, 0)).await;
    assert!(rig.receiver.inbox().discard(1).await.unwrap());
    assert_eq!((rig.send(&saved(3, 0)).await, rig.kept().await), (STALE, "saved 3 dead".to_owned()));
}
