//! The ordering rules, one at a time.

use o3o_webhook_core::testing::{ManualClock, TestCallback};
use o3o_webhook_core::{Code, Delivery, Event, Outcome};
use serde_json::Value;

use crate::rig::*;

const WINDOW: i64 = 30 * 60;

/// Sends each event to a fresh receiver, checks each answer, and returns the rig. Its clock is past them all.
async fn play(steps: &[(TestCallback, Answer)]) -> Rig {
    let rig = Rig::with(|builder| builder.clock(ManualClock::new(time(3 * WINDOW))));
    for (index, (callback, answer)) in steps.iter().enumerate() {
        assert_eq!(&rig.send(callback).await, answer, "step {index}: {callback:?}");
    }
    rig
}

/// A save of the life that follows O3O's restart.
fn after_restart(version: u64, second: i64) -> TestCallback {
    saved(version, second).content(format!("version {version} after the restart"))
}

#[tokio::test]
async fn saves_rise_and_copies_and_latecomers_are_dropped() {
    let steps = [(saved(1, 0), HANDLED), (saved(3, 9), HANDLED), (saved(3, 9), DUPLICATE), (saved(2, 20), STALE)];
    assert_eq!(play(&steps).await.handled(), "saved 1, saved 3");
}

#[tokio::test]
async fn a_close_that_overtakes_its_save_stores_it_once_and_stays_closed() {
    let rig = play(&[(closed(3, 30), HANDLED), (saved(3, 60), DUPLICATE), (closed(3, 30), DUPLICATE)]).await;
    assert_eq!(rig.handled(), "saved 3, closed 3");
}

#[tokio::test]
async fn a_recovered_save_is_shaped_like_a_save_and_has_the_closes_link() {
    let close = closed(3, 0)
        .field("savedBy", serde_json::json!({ "id": "x" }))
        .field("modifiedByUser", false)
        .field("new", 1e300)
        .delivery_id("d-1");
    let [save, own] = &play(&[(close.clone(), HANDLED)]).await.deliveries()[..] else { panic!() };
    assert_eq!((save.is_recovered(), own.is_recovered(), own.id()), (true, false, "d-1"));
    assert!(matches!(save.event(), Event::Saved(doc) if Some(doc.file()) == own.event().document().unwrap().file()));
    let mut expected: Value = own.json().unwrap();
    (expected["status"], expected["savedBy"], expected["modifiedByUser"]) = ("saved".into(), Value::Null, true.into());
    expected["final"] = true.into();
    assert_eq!(save.json::<Value>().unwrap(), expected);

    assert_eq!(save.id().split('-').map(str::len).collect::<Vec<_>>(), [8, 4, 4, 4, 12]);
    assert_eq!(play(&[(close.clone(), HANDLED)]).await.deliveries()[0].id(), save.id());
    assert_ne!(play(&[(close.delivery_id("d-2"), HANDLED)]).await.deliveries()[0].id(), save.id());
}

#[tokio::test]
async fn a_recovered_save_is_not_repeated_when_only_the_close_failed() {
    let (rig, close) = (Rig::new(), closed(2, 0));
    let answer = rig.send_to(&close, async |event| if event.is_recovered() { Ok(()) } else { Err("no".into()) }).await;
    assert_eq!(answer, Ok(Outcome::Failed("no".to_owned())));
    assert_eq!(rig.send(&close).await, HANDLED);
    assert_eq!(rig.handled(), "saved 2, closed 2");
}

#[tokio::test]
async fn a_close_never_comes_before_its_failed_save() {
    let rig = Rig::new();
    rig.fail(&saved(2, 0)).await;
    assert_eq!(rig.send(&closed(2, 30)).await, Err(Code::Deferred));
    assert_eq!((rig.handled(), rig.kept().await), (String::new(), "saved 2, closed 2".to_owned()));
}

#[tokio::test]
async fn closes_follow_the_held_version_and_time() {
    let first = closed(1, 30);
    let steps = [
        (closed(0, -50), HANDLED),
        (saved(1, 40), HANDLED),
        (first.clone(), HANDLED),
        (first.happened_at(time(90)), DUPLICATE),
        (closed(1, 30), DUPLICATE),
        (closed(1, 29), DUPLICATE),
        (closed(1, 31), HANDLED),
        (saved(2, 40), HANDLED),
        (closed(1, 160), STALE),
    ];
    assert_eq!(play(&steps).await.handled(), "closed 0, saved 1, closed 1, closed 1, saved 2");
}

#[tokio::test]
async fn a_delivery_id_seen_with_another_event_means_nothing() {
    let events = [saved(1, 0), saved(2, 0), closed(2, 0), saved(2, 2 * WINDOW).content("another life")];
    play(&events.map(|callback| (callback.delivery_id("same"), HANDLED))).await;
}

#[tokio::test]
async fn the_last_saves_are_recognised_even_across_a_reset() {
    let saves = [1, 2, 3, 4, 5].map(|version| saved(version, 0));
    let rig = play(&saves.clone().map(|save| (save, HANDLED))).await;
    assert_eq!(rig.send(&saves[0]).await, STALE);
    assert_eq!(rig.send(&saves[1]).await, DUPLICATE);
    assert_eq!(rig.send(&saved(1, 2 * WINDOW)).await, HANDLED);
    assert_eq!(rig.send(&saves[4]).await, DUPLICATE);
    assert_eq!(rig.kept().await, "");
}

#[tokio::test]
async fn a_reused_key_keeps_its_saves_with_a_warning() {
    for (version, warns) in [(1, true), (5, true), (6, false)] {
        let rig = play(&[(saved(5, 0), HANDLED), (saved(version, WINDOW + 1), HANDLED)]).await;
        assert_eq!(rig.handled(), format!("saved 5, saved {version}"));
        assert_eq!(
            take_log().lines().any(|line| line.contains("WARN") && line.contains("key reuse")),
            warns,
            "{version}"
        );
    }
}

#[tokio::test]
async fn a_much_later_close_starts_a_new_life_unless_it_names_the_held_file() {
    let cases = [
        (closed(2, 2 * WINDOW), "saved 2, closed 2"),
        (closed(2, 2 * WINDOW).content("other"), "saved 2, saved 2, closed 2"),
        (closed(1, 2 * WINDOW), "saved 2, saved 1, closed 1"),
        (closed(0, 2 * WINDOW), "saved 2, closed 0"),
    ];
    for (close, expected) in cases {
        assert_eq!(play(&[(saved(2, 0), HANDLED), (close, HANDLED)]).await.handled(), expected);
    }
}

#[tokio::test]
async fn a_known_version_with_another_file_starts_a_new_life_at_once() {
    let old = [(saved(1, 0), HANDLED), (saved(2, 5), HANDLED), (saved(3, 9), HANDLED)];
    let new = [(after_restart(1, 20), HANDLED), (after_restart(2, 25), HANDLED)];
    let replays = [(saved(3, 9), STALE), (saved(2, 15), STALE), (saved(4, 12), STALE)];
    let rig = play(&[&old[..], &new, &replays].concat()).await;
    assert_eq!(rig.handled(), "saved 1, saved 2, saved 3, saved 1, saved 2");
    assert_eq!(rig.kept().await, "saved 4 dead");
    assert!(rig.deliveries().iter().map(Delivery::revision).is_sorted_by(|a, b| a < b));
}

#[tokio::test]
async fn a_close_with_no_save_from_before_a_restart_is_stale_even_while_the_new_life_waits() {
    let rig = play(&[(saved(1, 10), HANDLED)]).await;
    rig.fail(&after_restart(1, 40)).await;
    assert_eq!(rig.send(&closed(0, 20)).await, STALE);
}

#[tokio::test]
async fn an_event_that_is_too_late_to_be_a_retry_starts_a_new_life() {
    let cases = [
        (saved(2, 120), STALE),
        (saved(2, 121), HANDLED),
        (saved(3, 120), DUPLICATE),
        (saved(3, 121), HANDLED),
        (closed(2, 120), STALE),
        (closed(2, 121), HANDLED),
        (saved(1, 300), HANDLED),
    ];
    for step in cases {
        play(&[(saved(3, 0), HANDLED), step]).await;
    }
    assert_eq!(play(&[(saved(3, 0), HANDLED), (closed(3, 999), HANDLED)]).await.handled(), "saved 3, closed 3");
}

#[tokio::test]
async fn detects_restart_at_any_version_of_last_31_saves() {
    for (version, expected) in [(1, HANDLED), (9, STALE), (10, HANDLED), (33, HANDLED), (40, HANDLED)] {
        let epoch = (1..=40).map(|version| (saved(version, 0), HANDLED));
        play(&epoch.chain([(after_restart(version, 10), expected)]).collect::<Vec<_>>()).await;
    }
}

#[tokio::test]
async fn a_waiting_save_is_known_and_is_a_dead_letter_once_a_later_life_is_handled() {
    let rig = play(&[]).await;
    for version in 1..=4 {
        rig.fail(&saved(version, 0)).await;
    }
    assert_eq!(rig.send(&after_restart(1, 10).field("url", "/new")).await, HANDLED);
    assert_eq!(rig.kept().await, "saved 1 dead, saved 2 dead, saved 3 dead, saved 4 dead");
}

#[tokio::test]
async fn other_content_that_is_not_dated_later_is_kept() {
    let rig = play(&[(saved(1, 10), HANDLED), (after_restart(1, 10), STALE)]).await;
    assert_eq!(rig.kept().await, "saved 1 dead");
}

#[tokio::test]
async fn dates_from_a_clock_that_ran_ahead_block_nothing_and_start_nothing() {
    let (now, ahead) = (3 * WINDOW, 3 * WINDOW + 7200);
    let steps =
        [(saved(2, ahead), HANDLED), (saved(3, now), HANDLED), (saved(1, ahead), STALE), (closed(3, now), HANDLED)];
    assert_eq!(play(&steps).await.kept().await, "");
    play(&[(closed(0, ahead), HANDLED), (closed(0, ahead), DUPLICATE), (closed(0, now), HANDLED)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_revision_is_the_same_on_a_rerun_and_rises_after_pruning() {
    let (rig, tries) = (Rig::new(), std::sync::Arc::new(parking_lot::Mutex::new(Vec::new())));
    let noted = tries.clone();
    let fail_once = async move |event: Delivery| {
        noted.lock().push(event.revision());
        if noted.lock().len() == 1 { Err("once".into()) } else { Ok(()) }
    };
    rig.send_to(&saved(900, 0), fail_once).await.unwrap();
    tokio::time::sleep(seconds(8 * 24 * 3600)).await;
    assert_eq!(rig.send(&saved(1, 8 * 24 * 3600)).await, HANDLED);
    let [before, after] = [0, 1].map(|index| rig.deliveries()[index].revision());
    assert!(*tries.lock() == [before; 2] && before < after && !take_log().contains("key reuse"));
}

#[tokio::test]
async fn no_captured_request_runs_again_under_a_new_delivery_id() {
    let (close, renamed) = (closed(0, 0), saved(1, 0).field("status", "renamed"));
    let undated = TestCallback::raw("batch.done", r#"{"event":"batch.done"}"#).signed_at(time(0));
    for first in [close, renamed, undated.clone()] {
        let retry = first.clone().at(time(10));
        let replays = [&first, &retry].map(|captured| (captured.clone().delivery_id("new"), DUPLICATE));
        play(&[&[(first.clone(), HANDLED), (retry, DUPLICATE)][..], &replays].concat()).await;

        let (rig, retry) = (play(&[]).await, first.clone().at(time(10)));
        for callback in [&first, &retry, &retry.clone().delivery_id("new")] {
            rig.enqueue(callback).await;
        }
        rig.work_off().await;
        assert_eq!((rig.send(&retry.delivery_id("newer")).await, rig.deliveries().len()), (DUPLICATE, 1));
    }
    play(&[(undated.clone(), HANDLED), (undated.signed_at(time(1)).delivery_id("a second event"), HANDLED)]).await;
}

#[tokio::test]
async fn a_higher_version_from_an_earlier_life_becomes_a_dead_letter() {
    let rig = play(&[(saved(2, 0), HANDLED), (saved(2, -WINDOW - 1), STALE), (saved(9, -WINDOW - 1), STALE)]).await;
    assert_eq!(rig.kept().await, "saved 9 dead");
    assert!(take_log().lines().any(|line| line.contains("ERROR") && line.contains("before the key was reused")));
    assert_eq!(rig.send(&saved(3, -WINDOW)).await, HANDLED);
}

#[tokio::test]
async fn the_reuse_rules_can_be_narrowed_or_switched_off() {
    for (window, much_later, much_earlier) in [(None, STALE, HANDLED), (Some(seconds(120)), HANDLED, STALE)] {
        let rig = Rig::with(|builder| builder.key_reuse_window(window).clock(ManualClock::new(time(WINDOW))));
        assert_eq!(rig.send(&saved(5, 0)).await, HANDLED);
        assert_eq!(rig.send(&saved(1, 121)).await, much_later);
        assert_eq!(rig.send(&saved(9, -2 * WINDOW)).await, much_earlier);
    }
}

#[tokio::test]
async fn extreme_versions_and_times_are_just_values() {
    let at = |version, text: &str| saved(version, 0).field("timestamp", text);
    play(&[
        (at(1, "-009999-01-02T02:00:00Z"), HANDLED),
        (at(u64::MAX, "9999-12-30T21:59:59Z"), HANDLED),
        (saved(1, 0), STALE),
    ])
    .await;
}

#[tokio::test]
async fn a_job_has_each_outcome_once_and_shares_nothing_with_a_document() {
    let (done, failed) = (TestCallback::job_done, TestCallback::job_failed);
    let steps = [
        (done("k"), HANDLED),
        (done("k"), DUPLICATE),
        (failed("k"), HANDLED),
        (done("j"), HANDLED),
        (done("k"), DUPLICATE),
    ];
    assert_eq!(play(&steps).await.send(&saved(1, 0)).await, HANDLED);
}

#[tokio::test]
async fn an_unknown_event_comes_once_and_leaves_the_order_alone() {
    let renamed = || saved(7, 0).field("status", "renamed");
    let (first, bare) = (renamed(), TestCallback::raw("batch.done", r#"{"event":"batch.done"}"#));
    let rig =
        play(&[(first.clone(), HANDLED), (bare.clone(), HANDLED), (bare, DUPLICATE), (saved(1, 0), HANDLED)]).await;
    for second in 1..=200 {
        assert_eq!(rig.send(&renamed().happened_at(time(second * 1000))).await, HANDLED);
    }
    assert_eq!(rig.send(&first.clone().happened_at(time(60))).await, DUPLICATE);
    assert_eq!(rig.send(&first.field("title", "another event under that id")).await, HANDLED);
}

#[tokio::test(start_paused = true)]
async fn a_close_has_the_revision_of_its_save() {
    let rig = play(&[(saved(1, 0), HANDLED), (closed(1, 30), HANDLED), (closed(2, 60), HANDLED)]).await;
    let revisions: Vec<_> = rig.deliveries().iter().map(|it| it.revision()).collect();
    assert_eq!(revisions, [0, 0, 1, 1].map(|step| revisions[0] + step));
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_of_an_earlier_life_is_stale_only_if_that_life_went_further() {
    let rig = Rig::new();
    for version in [1, 3] {
        rig.send_to(&saved(version, 0), async |_| Err(o3o_webhook_core::HandlerError::permanent("gone")))
            .await
            .unwrap();
    }
    for callback in [saved(2, 0), after_restart(1, 10), after_restart(2, 20)] {
        assert_eq!(rig.send(&callback).await, HANDLED);
    }
    for entry in rig.entries().await {
        rig.receiver.inbox().retry(entry.id).await.unwrap();
    }
    rig.work_off().await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 2, saved 1, saved 2".to_owned(), "saved 3 dead".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn content_that_no_life_has_a_place_for_can_be_forced() {
    let rig = play(&[(saved(1, 10), HANDLED), (after_restart(1, 0), STALE)]).await;
    rig.receiver.inbox().force(rig.entries().await[0].id).await.unwrap();
    rig.work_off().await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 1, saved 1".to_owned(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn a_late_replay_of_a_retry_that_a_wrong_clock_dated_starts_nothing() {
    let rig = Rig::new();
    assert_eq!(rig.send(&saved(4, 0)).await, HANDLED);
    tokio::time::sleep(seconds(200)).await;
    assert_eq!(rig.send(&saved(3, 7200).signed_at(time(70))).await, STALE);
    assert_eq!(rig.handled(), "saved 4");
}
