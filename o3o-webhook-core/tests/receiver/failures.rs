//! Handlers and stores that fail, and what an operator can do afterwards.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use o3o_webhook_core::store::{Bytes, Commit, Entry, Insertion, Namespace, Queue, Schedule, SortKey, Store};
use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Code, Counts, Delivery, Due, HandlerError, MemoryStore, Outcome, Receiver};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::rig::*;

async fn kill(rig: &Rig, callback: &TestCallback) -> u64 {
    rig.send_to(callback, async |_| Err(HandlerError::permanent("hopeless"))).await.unwrap();
    rig.entries().await.last().unwrap().id
}

#[tokio::test(start_paused = true)]
async fn o3os_three_attempts_share_one_entry_which_a_worker_finishes() {
    let (rig, callback) = (Rig::new(), saved(1, 0));
    for second in [0, 10, 70] {
        rig.fail(&callback.clone().happened_at(time(second))).await;
    }
    let [entry] = &rig.entries().await[..] else { panic!() };
    assert_eq!((entry.attempts, entry.last_error.as_deref(), entry.received_at), (3, Some("broken"), time(0)));
    assert!(take_log().contains(r#"version=1 attempts=3 cause="broken""#));
    let rig = rig.restart().await;
    sleep(seconds(5)).await;
    rig.work_off().await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 1".to_owned(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn a_panic_and_the_time_limit_are_failures() {
    let (rig, other) = (Rig::new(), |key| TestCallback::saved(key, 1));
    assert_eq!(rig.send_to(&other("a"), async |_| panic!("at {}", 3)).await, Err(Code::HandlerFailed));
    assert_eq!(rig.send_to(&other("b"), async |_| panic!("plain")).await, Err(Code::HandlerFailed));
    assert_eq!(rig.send_slow(&saved(3, 0), seconds(301)).await.await.unwrap(), Err(Code::HandlerFailed));
    let errors: Vec<_> = rig.entries().await.into_iter().filter_map(|entry| entry.last_error).collect();
    assert_eq!(
        errors,
        ["the handler panicked: at 3", "the handler panicked: plain", "the handler exceeded handler_timeout=300s"]
    );
    assert_eq!(rig.send_slow(&saved(3, 0), seconds(299)).await.await.unwrap(), HANDLED);
}

#[tokio::test(start_paused = true)]
async fn a_newer_save_sweeps_out_the_failures_that_it_supersedes_and_no_others() {
    let rig = Rig::new();
    kill(&rig, &saved(1, 0)).await;
    for version in (2..=200).chain([500]) {
        rig.enqueue(&saved(version, 0)).await;
    }
    rig.enqueue(&saved(1, 0).field("status", "renamed")).await;
    assert_eq!(rig.send(&saved(200, 0)).await, HANDLED);
    assert_eq!(rig.kept().await, "saved 1 dead, saved 500, renamed");
    assert_eq!((rig.send(&saved(201, 0)).await, rig.elapsed()), (HANDLED, seconds(0)), "the sweep released the lease");
}

#[tokio::test(start_paused = true)]
async fn an_event_costs_the_store_no_more_for_the_failures_before_it() {
    let mut costs = Vec::new();
    for backlog in [40, 400] {
        let rig = Rig::new();
        for version in 1..=backlog {
            rig.fail(&saved(version, 0)).await;
        }
        rig.store.calls.store(0, SeqCst);
        rig.fail(&saved(backlog + 1, 0)).await;
        costs.push(rig.store.calls.load(SeqCst));
    }
    assert!(costs[0] == costs[1] && costs[0] < 30, "{costs:?}");
}

#[tokio::test(start_paused = true)]
async fn a_success_clears_what_it_supersedes_by_the_page() {
    let rig = Rig::new();
    for version in 1..=400 {
        rig.send_to(&saved(version, 0), async |_| Err("broken".into())).await.unwrap();
    }
    rig.store.calls.store(0, SeqCst);
    assert_eq!((rig.send(&saved(401, 0)).await, rig.kept().await), (HANDLED, String::new()));
    let calls = rig.store.calls.load(SeqCst);
    assert!(calls < 80, "{calls}");
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_leaves_when_o3os_retry_succeeds() {
    let rig = Rig::new();
    kill(&rig, &saved(1, 0)).await;
    assert_eq!((rig.send(&saved(1, 0)).await, rig.kept().await), (HANDLED, String::new()));
}

#[tokio::test(start_paused = true)]
async fn a_retried_dead_letter_goes_through_the_rules_again() {
    let (rig, other) = (Rig::new(), TestCallback::saved("other", 8));
    let (superseded, wanted, inbox) = (kill(&rig, &saved(1, 0)).await, kill(&rig, &other).await, rig.receiver.inbox());
    assert_eq!(rig.send(&saved(2, 0)).await, HANDLED);
    assert!(inbox.retry(superseded).await.unwrap() && inbox.retry(wanted).await.unwrap());
    rig.work_off().await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 2, saved 8".to_owned(), String::new()));
    assert!(!inbox.retry(wanted).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn an_operator_counts_pages_inspects_and_discards() {
    let (rig, job) = (Rig::new(), TestCallback::job_done("j").delivery_id("d-7"));
    let (dead, inbox) = (kill(&rig, &job).await, rig.receiver.inbox());
    sleep(seconds(5)).await;
    rig.fail(&saved(1, 0)).await;
    rig.enqueue(&TestCallback::saved("other", 2)).await;
    assert_eq!(inbox.count().await.unwrap(), Counts { ready: 1, retrying: 1, dead: 1, oldest: Some(time(5)) });
    assert_eq!(inbox.dead_letters(0, 9).await.unwrap().iter().map(|entry| entry.id).collect::<Vec<_>>(), [dead]);
    assert_eq!(inbox.list(dead, 1).await.unwrap().iter().map(|entry| entry.attempts).collect::<Vec<_>>(), [1]);
    let shown = inbox.get(dead).await.unwrap().unwrap().delivery.unwrap();
    assert_eq!((shown.id(), shown.body()), ("d-7", &job.body()));

    assert!(!inbox.clone().namespace("elsewhere").discard(dead).await.unwrap());
    assert!(inbox.discard(dead).await.unwrap());
    assert!(!inbox.discard(dead).await.unwrap() && inbox.get(dead).await.unwrap().is_none());
    assert_eq!(rig.kept().await, "saved 1, saved 2");
}

#[tokio::test(start_paused = true)]
async fn an_operators_retry_does_not_revive_an_entry_that_was_handled_meanwhile() {
    let rig = Rig::new();
    let id = kill(&rig, &saved(1, 0)).await;
    rig.send_slow(&saved(1, 0), seconds(3)).await;
    assert!(!rig.receiver.inbox().retry(id).await.unwrap());
    assert_eq!(rig.kept().await, "");
}

#[tokio::test(start_paused = true)]
async fn a_failing_or_hung_store_is_a_prompt_refusal_and_runs_no_handler() {
    for (health, wait, cause) in [(Health::Failing, 0, "disk on fire"), (Health::Hung, 10, "did not answer in time")] {
        let rig = Rig::new();
        *rig.store.health.lock() = health;
        assert_eq!(rig.send(&saved(1, 0)).await, Err(Code::StoreUnavailable));
        assert_eq!(rig.receiver.enqueue(saved(1, 0).delivery()).await.unwrap_err().code(), Code::StoreUnavailable);
        assert_eq!((rig.elapsed(), rig.handled()), (seconds(wait), String::new()));
        assert!(take_log().lines().any(|line| line.contains("ERROR") && line.contains(cause)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_hangs_at_the_commit_is_refused_within_o3os_patience() {
    let rig = Rig::new();
    let running = rig.send_slow(&saved(1, 0), seconds(1)).await;
    *rig.store.health.lock() = Health::Hung;
    assert_eq!((running.await.unwrap(), rig.elapsed()), (Err(Code::StoreUnavailable), seconds(8)));
}

#[tokio::test]
async fn a_full_memory_store_refuses_and_recovers() {
    let receiver = Receiver::new(testing::secrets(), MemoryStore::with_capacity(8000));
    let mut accepted = 0;
    while receiver.enqueue(saved(accepted + 1, 0).delivery()).await.is_ok() {
        accepted += 1;
        assert!(accepted < 20, "the store is bounded");
    }
    assert!(accepted > 3 && receiver.inbox().count().await.unwrap().ready == accepted);
    receiver.inbox().discard(1).await.unwrap();
    assert_eq!(receiver.enqueue(saved(accepted + 1, 0).delivery()).await, Ok(()));
}

async fn set_state(rig: &Rig, state: &'static [u8]) {
    assert!(crate::leases::take_lease(rig, seconds(1)).await);
    let commit = Commit::new(Namespace::default().document("k"), 1, time(0));
    rig.store.inner.commit(Commit { state: Some(state.into()), ..commit }).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn stored_bytes_that_are_damaged_or_newer_are_refused_and_left_alone() {
    for (bytes, cause) in [(&b""[..], "empty"), (b"\x01\xff", "corrupt"), (b"\x04new", "format version 4")] {
        let (rig, subject) = (Rig::new(), Namespace::default().document("k"));
        let (received_at, payload) = (time(0), bytes.into());
        let (sort_key, metadata) = (SortKey::NEW, Bytes::new());
        let entry = Entry { subject, fingerprint: [0; 16], received_at, sort_key, route: None, payload, metadata };
        let schedule = Some(Schedule { queue: Queue::New, scheduled_at: received_at });
        rig.store.inner.insert_entry(Insertion { entry, schedule }).await.unwrap();
        set_state(&rig, bytes).await;

        rig.worker(async |_| Ok(())).run(sleep(seconds(20))).await;
        let entry = rig.entries().await.remove(0);
        assert_eq!(
            entry.due,
            if bytes.starts_with(b"\x04") { Due::Now } else { Due::Never },
            "a newer release can read it"
        );
        assert!(entry.delivery.is_none() && entry.last_error.unwrap().contains(cause));
        assert_eq!(rig.send(&saved(1, 0)).await, Err(Code::StoreUnavailable));
        assert!(take_log().contains(cause) && rig.handled().is_empty());
        assert_eq!(rig.entries().await.len(), 2, "the event is kept all the same");
    }
}

#[tokio::test(start_paused = true)]
async fn logs_and_entries_hold_no_link_query_and_no_raw_control_character() {
    let (rig, callback) = (Rig::new(), TestCallback::saved("a\nb\x1b[2J", 1));
    let leaky = async |event: o3o_webhook_core::Delivery| {
        let link = event.event().document().unwrap().file().unwrap().url.expose().to_owned();
        Err(anyhow::anyhow!("sending to ({link})\nfailed").context("is it down?").into())
    };
    rig.send_to(&callback, leaky).await.unwrap();
    let (log, error) = (take_log(), rig.entries().await.remove(0).last_error.unwrap());
    assert_eq!(error, "is it down?: sending to (http://o3o.invalid/o3o/embed/files/doc_1?… failed");
    assert!(log.contains(r#"subject="a\nb\u{1b}[2J""#) && !log.contains("sig=") && !log.contains('\x1b'), "{log}");
}

#[tokio::test(start_paused = true)]
async fn a_handler_cannot_defer_its_event_to_the_inbox_where_it_would_be_dropped() {
    let rig = Rig::new();
    let receiver = rig.receiver.clone();
    let answer = rig.send_to(&saved(1, 0), async move |event| Ok(receiver.enqueue(event).await?)).await;
    assert!(matches!(answer, Ok(Outcome::Failed(error)) if error.contains("use inbox mode")));
}

#[tokio::test(start_paused = true)]
async fn retrying_a_waiting_entry_keeps_its_place() {
    let rig = Rig::new();
    rig.enqueue(&saved(1, 0)).await;
    rig.enqueue(&saved(2, 0)).await;
    assert!(rig.receiver.inbox().retry(1).await.unwrap());
    rig.work_off().await;
    assert_eq!(rig.handled(), "saved 1, saved 2");
}

#[tokio::test(start_paused = true)]
async fn an_operator_is_told_when_a_subject_stays_busy() {
    let rig = Rig::new();
    let id = kill(&rig, &saved(1, 0)).await;
    rig.send_slow(&saved(2, 0), seconds(200)).await;
    assert!(rig.receiver.inbox().discard(id).await.unwrap_err().to_string().contains("busy"));
}

#[tokio::test(start_paused = true)]
async fn an_event_whose_state_is_damaged_is_a_dead_letter_that_can_be_forced() {
    let rig = Rig::new();
    set_state(&rig, b"\x02\xff").await;
    rig.enqueue(&saved(1, 0)).await;
    rig.work_off().await;
    let entry = rig.entries().await.remove(0);
    assert!(entry.due == Due::Never && entry.last_error.unwrap().contains("state of its subject is unreadable"));
    rig.receiver.inbox().retry(entry.id).await.unwrap();
    rig.work_off().await;
    assert_eq!((rig.handled(), rig.kept().await), (String::new(), "saved 1 dead".to_owned()));
    rig.receiver.inbox().force(entry.id).await.unwrap();
    rig.work_off().await;
    assert_eq!((rig.send(&saved(2, 0)).await, rig.handled()), (HANDLED, "saved 1, saved 2".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_signed_body_that_is_refused_is_kept_once_and_swallows_no_proper_copy() {
    let (rig, good) = (Rig::new(), saved(1, 0));
    let receive = async |callback: TestCallback| {
        let (request, body) = (callback.request("/"), futures_util::stream::iter([Ok::<_, ()>(callback.body())]));
        rig.receiver.receive(request.headers(), body).await.unwrap_err().code()
    };
    let (broken, mislabelled) =
        (TestCallback::raw("document.saved", &b"{\xff"[..]), TestCallback::raw("document.closed", good.body()));
    for _ in 0..2 {
        assert_eq!(receive(broken.clone().signed_at(time(0))).await, Code::BodyUnreadable);
        assert_eq!(receive(mislabelled.clone().signed_at(time(0))).await, Code::EventMismatch);
    }
    let [unreadable, readable] = &rig.entries().await[..] else { panic!() };
    assert_eq!((unreadable.due, &unreadable.body()[..], readable.due), (Due::Never, &b"{\xff"[..], Due::Never));
    assert_eq!(unreadable.last_error.as_deref(), Some("body_unreadable: the body is not UTF-8"));
    assert!(format!("{:?}", rig.receiver.inbox().retry(unreadable.id).await.unwrap_err()).contains("not UTF-8"));

    assert!(rig.receiver.inbox().retry(readable.id).await.unwrap());
    rig.work_off().await;
    assert_eq!((rig.handled(), rig.send(&good).await, rig.entries().await.len()), ("saved 1".to_owned(), DUPLICATE, 1));
}

#[tokio::test(start_paused = true)]
async fn a_forced_save_gets_a_revision_between_those_before_and_after_it() {
    let rig = Rig::new();
    let id = kill(&rig, &saved(1, 0)).await;
    assert_eq!(rig.send(&saved(2, 0)).await, HANDLED);
    assert!(rig.receiver.inbox().force(id).await.unwrap());
    let tries = Arc::new(Mutex::new(Vec::new()));
    let noted = tries.clone();
    let fail_once = async move |event: Delivery| {
        noted.lock().push(event.revision());
        if noted.lock().len() == 1 { Err("once".into()) } else { Ok(()) }
    };
    rig.worker(fail_once).run(sleep(seconds(5))).await;
    assert_eq!((rig.send(&saved(3, 0)).await, rig.handled()), (HANDLED, "saved 2, saved 1, saved 3".to_owned()));
    let revisions: Vec<_> = rig.deliveries().iter().map(Delivery::revision).collect();
    assert!(revisions.is_sorted_by(|a, b| a < b) && *tries.lock() == [revisions[1]; 2], "{revisions:?} {tries:?}");
}

#[tokio::test(start_paused = true)]
async fn a_close_whose_file_is_gone_can_be_forced_through_without_its_save() {
    let rig = Rig::new();
    let id = kill(&rig, &closed(3, 0)).await;
    assert!(rig.receiver.inbox().force(id).await.unwrap());
    rig.work_off().await;
    assert_eq!((rig.handled(), rig.kept().await), ("closed 3".to_owned(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn the_dead_letter_of_a_close_leaves_when_its_restamped_retry_succeeds() {
    let (rig, close) = (Rig::new(), closed(0, 0));
    kill(&rig, &close).await;
    assert_eq!((rig.send(&close.happened_at(time(10))).await, rig.kept().await), (HANDLED, String::new()));
}

#[tokio::test(start_paused = true)]
async fn force_ends_with_the_dead_letter_and_forced_saves_keep_their_order() {
    let (rig, dead) = (Rig::new(), o3o_webhook_core::Selection::dead);
    for version in [1, 2] {
        kill(&rig, &saved(version, 0)).await;
    }
    assert_eq!(rig.send(&saved(9, 0)).await, HANDLED);
    let inbox = rig.receiver.inbox();
    inbox.select(dead()).await.unwrap().force(|_| ()).await.unwrap();
    let clock = rig.clone();
    let first_fails_for_a_while = async move |event: Delivery| {
        if version(&event) == 1 && clock.elapsed() < seconds(20) { Err("down".into()) } else { Ok(()) }
    };
    rig.worker(first_fails_for_a_while).run(sleep(seconds(90))).await;
    assert_eq!(rig.handled(), "saved 9, saved 1, saved 2");

    let id = kill(&rig, &saved(10, 0)).await;
    assert_eq!(rig.send(&saved(11, 0)).await, HANDLED);
    inbox.force(id).await.unwrap();
    rig.worker(async |_| Err(HandlerError::permanent("gone"))).run(testing::idle(&rig.receiver)).await;
    inbox.retry(id).await.unwrap();
    rig.work_off().await;
    assert_eq!((version(&rig.deliveries().pop().unwrap()), rig.kept().await), (11, String::new()));
}

#[tokio::test(start_paused = true)]
async fn discarding_one_failing_entry_leaves_the_others_to_be_retried() {
    let rig = Rig::new();
    for version in 1..=2 {
        rig.fail(&saved(version, 0)).await;
    }
    let rig = rig.restart().await;
    assert!(rig.receiver.inbox().discard(2).await.unwrap());
    sleep(seconds(5)).await;
    rig.work_off().await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 1".to_owned(), String::new()));
}
