//! Documents whose keys the library manages. Time is virtual.

use std::collections::BTreeSet;
use std::sync::Arc;

use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Code, Conflict, Delivery, HandlerError, Outcome, StoreError};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::rig::*;

const ID: &str = "../hợp đồng\0 42";

async fn open(rig: &Rig) -> String {
    rig.receiver.documents().open(ID).await.unwrap()
}

async fn replace(rig: &Rig) -> i64 {
    rig.receiver.documents().replace(ID, async |revision| Ok::<_, StoreError>(revision)).await.unwrap()
}

fn now(rig: &Rig) -> i64 {
    rig.elapsed().as_secs() as i64
}

fn save(rig: &Rig, key: &str, version: u64) -> TestCallback {
    TestCallback::saved(key, version).at(time(now(rig)))
}

/// Edits for a minute and leaves. Returns the final save and, 30 s later, its `closed`, both unsent.
async fn leave(rig: &Rig, key: &str, version: u64) -> (TestCallback, TestCallback) {
    sleep(seconds(60)).await;
    let save = save(rig, key, version).field("final", true);
    sleep(seconds(30)).await;
    (save.signed_at(time(now(rig))), TestCallback::closed(key, version).at(time(now(rig))))
}

async fn whole_session(rig: &Rig) -> String {
    let key = open(rig).await;
    let (save, close) = leave(rig, &key, 1).await;
    assert_eq!((rig.send(&save).await, rig.send(&close).await), (HANDLED, HANDLED));
    key
}

/// The document and the version of each.
type Conflicts = Arc<Mutex<Vec<(String, u64)>>>;

/// A rig that asks for conflicts, with the document and version of each.
fn with_conflicts() -> (Rig, Conflicts) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = seen.clone();
    let handler = async move |conflict: Conflict| {
        noted.lock().push((conflict.document_id().to_owned(), conflict.save().version));
        if conflict.save().title == "fails" { Err(HandlerError::from("down")) } else { Ok(()) }
    };
    (Rig::with(|builder| builder.on_conflict(handler)), seen)
}

#[tokio::test(start_paused = true)]
async fn everybody_gets_one_key_until_its_close_is_handled_however_long_that_takes() {
    let rig = Rig::new();
    let key = open(&rig).await;
    assert!(key.len() <= 50 && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'), "{key}");
    assert_eq!((rig.send(&save(&rig, &key, 1)).await, open(&rig.neighbour()).await), (HANDLED, key.clone()));
    sleep(seconds(9 * 24 * 3600)).await;
    assert_eq!(open(&rig).await, key, "a session that is idle for longer than state is kept");

    assert_eq!(rig.send(&leave(&rig, &key, 2).await.1).await, HANDLED);
    let next = open(&rig).await;
    assert_eq!((rig.send(&save(&rig, &next, 1)).await, next != key), (HANDLED, true));
    let saves: Vec<_> = rig.deliveries().into_iter().filter(|it| it.event().name() == "document.saved").collect();
    assert!(saves.iter().map(Delivery::revision).is_sorted_by(|a, b| a < b) && saves.len() == 3);
    assert!(rig.deliveries().iter().all(|delivery| delivery.document_id() == Some(ID)));
}

#[tokio::test(start_paused = true)]
async fn no_key_is_issued_twice_and_an_applications_own_keys_are_left_alone() {
    let (rig, elsewhere) = (Rig::new(), Rig::with(|builder| builder.namespace("elsewhere")));
    let mut keys = BTreeSet::from([whole_session(&rig).await, open(&elsewhere).await]);
    sleep(seconds(9 * 24 * 3600)).await;
    keys.extend([whole_session(&rig).await, rig.receiver.documents().open("").await.unwrap()]);
    assert_eq!(keys.len(), 4);

    let foreign = open(&elsewhere).await;
    let look_alike = format!("{}{}", &foreign[..foreign.len() - 1], if foreign.ends_with('0') { 1 } else { 0 });
    assert_eq!(rig.send(&save(&rig, &look_alike, 1)).await, HANDLED);
    assert_eq!(rig.deliveries().pop().unwrap().document_id(), None);
    assert_eq!((rig.send(&save(&rig, &foreign, 1)).await, rig.kept().await), (STALE, "saved 1 dead".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn an_opening_gives_a_waiting_close_a_few_seconds() {
    let rig = Rig::new();
    let key = open(&rig).await;
    rig.send_slow(&leave(&rig, &key, 1).await.1, seconds(1)).await;
    assert_ne!(open(&rig).await, key);
    assert_eq!(rig.handled(), "saved 1, closed 1");
}

#[tokio::test(start_paused = true)]
async fn two_people_who_open_while_the_last_save_is_being_fetched_share_a_key_and_lose_nothing() {
    let rig = Rig::new();
    let key = open(&rig).await;
    let (last, close) = leave(&rig, &key, 1).await;
    rig.send_slow(&last, seconds(40)).await;
    rig.enqueue(&close).await;
    assert_eq!((open(&rig).await, now(&rig)), (key.clone(), 93));
    rig.work_off().await;
    assert_eq!((rig.handled(), open(&rig).await), ("saved 1, closed 1".to_owned(), key.clone()));
    assert_eq!(rig.send(&leave(&rig, &key, 2).await.1).await, HANDLED);
    assert_ne!(open(&rig).await, key);
}

#[tokio::test(start_paused = true)]
async fn a_late_close_retires_only_a_key_that_was_not_given_out_after_the_end_by_either_clock() {
    for (o3o_ahead, has_final_save) in [(0, true), (0, false), (250, true), (-250, true), (250, false), (-250, false)] {
        for (opened_at, is_retired) in [(55, true), (61, false), (120, false)] {
            let rig = Rig::new();
            let (key, date) = (open(&rig).await, |second: i64| time(second + o3o_ahead));
            sleep(seconds(opened_at)).await;
            open(&rig).await;
            sleep(seconds(160 - opened_at)).await;
            if has_final_save {
                rig.send(&TestCallback::saved(&key, 1).field("final", true).at(date(60))).await.unwrap();
            }
            rig.send(&TestCallback::closed(&key, 1).happened_at(date(90)).signed_at(date(160))).await.unwrap();
            assert_eq!(open(&rig).await != key, is_retired, "{o3o_ahead} {has_final_save} {opened_at}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_tab_revives_its_key_unless_a_newer_one_was_given_out() {
    let (rig, conflicts) = with_conflicts();
    let key = whole_session(&rig).await;
    assert_eq!((rig.send(&save(&rig, &key, 2)).await, open(&rig).await), (HANDLED, key.clone()));
    assert_eq!(rig.send(&leave(&rig, &key, 2).await.1).await, HANDLED);
    rig.enqueue(&save(&rig, &key, 3)).await;
    assert_eq!(open(&rig).await, key, "the save is in the inbox");
    rig.work_off().await;

    assert_eq!(rig.send(&leave(&rig, &key, 3).await.1).await, HANDLED);
    let (next, before) = (open(&rig).await, rig.handled());
    let (last, close) = leave(&rig, &key, 5).await;
    for callback in [save(&rig, &key, 4), close, last] {
        assert!(matches!(rig.send(&callback).await, Ok(Outcome::Duplicate | Outcome::Stale)));
    }
    assert_eq!(*conflicts.lock(), [(ID.to_owned(), 4), (ID.to_owned(), 5)]);
    assert_eq!((rig.handled(), rig.kept().await, open(&rig).await), (before, String::new(), next));
}

#[tokio::test(start_paused = true)]
async fn an_upload_waits_for_the_handler_retires_the_key_first_and_turns_later_saves_into_conflicts() {
    let (rig, conflicts) = with_conflicts();
    let (key, documents) = (open(&rig).await, rig.receiver.documents());
    rig.send_slow(&save(&rig, &key, 1), seconds(5)).await;
    let upload = documents.replace(ID, async |revision| {
        assert_eq!(rig.handled(), "saved 1");
        sleep(seconds(12)).await;
        Ok::<_, StoreError>(revision)
    });
    let meanwhile = async {
        sleep(seconds(6)).await;
        (open(&rig).await, now(&rig))
    };
    let (uploaded, (next, opened_at)) = tokio::join!(upload, meanwhile);
    assert!(next != key && opened_at == 17, "a new key must not open the old content");

    assert_eq!(rig.send(&save(&rig, &key, 2).field("title", "fails")).await, Err(Code::HandlerFailed));
    assert_eq!((rig.send(&save(&rig, &next, 1)).await, rig.kept().await), (HANDLED, "saved 2".to_owned()));
    let revisions = [rig.deliveries()[0].revision(), uploaded.unwrap(), rig.deliveries()[1].revision()];
    assert!(revisions.is_sorted_by(|a, b| a < b) && conflicts.lock().iter().all(|(_, version)| *version == 2));
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_fails_or_dies_still_retires_the_key_and_blocks_nobody() {
    let rig = Rig::new();
    let (first, documents) = (open(&rig).await, rig.receiver.documents());
    assert!(matches!(documents.replace(ID, async |_| Err::<(), _>(StoreError::Full)).await, Err(StoreError::Full)));
    let second = open(&rig).await;
    let stalled = documents.replace(ID, |_| std::future::pending::<Result<(), StoreError>>());
    tokio::time::timeout(seconds(1), stalled).await.unwrap_err();
    assert_eq!(BTreeSet::from([first, second, open(&rig).await]).len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_conflict_that_nobody_asked_for_is_a_dead_letter_until_it_is_forced() {
    let rig = Rig::new();
    let key = whole_session(&rig).await;
    let uploaded = replace(&rig).await;
    assert_eq!((rig.send(&save(&rig, &key, 2)).await, rig.handled()), (STALE, "saved 1, closed 1".to_owned()));
    let entry = rig.entries().await.remove(0);
    assert!(rig.kept().await == "saved 2 dead" && entry.last_error.unwrap().starts_with("a conflict"));

    rig.receiver.inbox().force(entry.id).await.unwrap();
    rig.work_off().await;
    let forced = rig.deliveries().pop().unwrap();
    assert!(version(&forced) == 2 && forced.revision() > uploaded && forced.document_id() == Some(ID));
}

#[tokio::test(start_paused = true)]
async fn the_keys_of_one_document_are_handled_one_at_a_time() {
    let (rig, conflicts) = with_conflicts();
    let old = open(&rig).await;
    replace(&rig).await;
    rig.send_slow(&save(&rig, &open(&rig).await, 1), seconds(5)).await;
    rig.send(&save(&rig, &old, 1)).await.unwrap();
    assert_eq!((conflicts.lock().len(), now(&rig)), (1, 5));
}

#[tokio::test(start_paused = true)]
async fn revisions_rise_through_force_and_pruning_and_a_conflict_outlives_its_keys() {
    let (rig, conflicts) = with_conflicts();
    let (inbox, week) = (rig.receiver.inbox(), seconds(8 * 24 * 3600));
    whole_session(&rig).await;
    sleep(week).await;
    let key = open(&rig).await;
    rig.send_to(&save(&rig, &key, 1), async |_| panic!("on purpose")).await.unwrap_err();
    sleep(seconds(25 * 3600)).await;
    rig.send_to(&save(&rig, &key, 2), async |_| Err(HandlerError::permanent("gone"))).await.unwrap();
    let [first, second] = &rig.entries().await[..] else { panic!() };
    inbox.force(second.id).await.unwrap();
    rig.work_off().await;
    inbox.retry(first.id).await.unwrap();
    rig.work_off().await;
    assert_eq!(rig.send(&leave(&rig, &key, 3).await.1).await, HANDLED);
    sleep(week).await;
    let old = whole_session(&rig).await;
    let saves: Vec<_> = rig.deliveries().into_iter().filter(|it| it.event().name() == "document.saved").collect();
    assert_eq!(saves.iter().map(version).collect::<Vec<_>>(), [1, 2, 3, 1]);
    assert!(saves.iter().map(Delivery::revision).is_sorted_by(|a, b| a < b));

    replace(&rig).await;
    assert_eq!(rig.neighbour().send(&save(&rig, &old, 2)).await, STALE, "that process has not asked for conflicts");
    sleep(week).await;
    inbox.retry(rig.entries().await[0].id).await.unwrap();
    rig.work_off().await;
    assert_eq!(*conflicts.lock(), [(ID.to_owned(), 2)]);
}

#[tokio::test(start_paused = true)]
async fn an_opening_that_is_abandoned_holds_up_nobody() {
    let rig = Rig::new();
    *rig.store.health.lock() = Health::Slow(std::time::Duration::from_millis(100));
    tokio::time::timeout(std::time::Duration::from_millis(150), open(&rig)).await.unwrap_err();
    open(&rig).await;
    assert!(rig.elapsed() < seconds(1));
}

#[tokio::test(start_paused = true)]
async fn two_sessions_that_close_in_one_second_are_told_apart() {
    let rig = Rig::new();
    let old = open(&rig).await;
    replace(&rig).await;
    let key = open(&rig).await;
    sleep(seconds(90)).await;
    for key in [&old, &key] {
        rig.enqueue(&TestCallback::closed(key, 0).at(time(90))).await;
    }
    rig.work_off().await;
    assert_eq!((rig.handled(), open(&rig).await != key), ("closed 0".to_owned(), true));
}

#[tokio::test(start_paused = true)]
async fn a_forced_conflict_retires_the_key_of_the_session_that_lacks_it() {
    let rig = Rig::new();
    let (old, running) = (whole_session(&rig).await, open(&rig).await);
    assert_eq!(rig.send(&save(&rig, &old, 2)).await, STALE);
    rig.receiver.inbox().force(rig.entries().await[0].id).await.unwrap();
    rig.worker(async |_| Err("down".into())).run(sleep(seconds(5))).await;
    assert_eq!(open(&rig).await, running, "the content is as it was");
    sleep(seconds(60)).await;
    rig.work_off().await;
    assert_eq!((rig.send(&save(&rig, &running, 1)).await, rig.kept().await), (STALE, "saved 1 dead".to_owned()));
    assert_eq!(BTreeSet::from([old, running, open(&rig).await]).len(), 3);
    assert_eq!(rig.handled(), "saved 1, closed 1, saved 2");
}

#[tokio::test(start_paused = true)]
async fn old_sessions_cannot_push_out_the_order_of_the_current_one() {
    let (rig, mut old_keys) = (with_conflicts().0, Vec::new());
    for _ in 0..6 {
        old_keys.push(open(&rig).await);
        replace(&rig).await;
    }
    let key = open(&rig).await;
    rig.send(&save(&rig, &old_keys[0], 1)).await.unwrap();
    assert_eq!(rig.send(&save(&rig, &key, 3)).await, HANDLED);
    for old in &old_keys {
        rig.send(&save(&rig, old, 2)).await.unwrap();
    }
    assert_eq!((rig.send(&save(&rig, &key, 2)).await, rig.handled()), (STALE, "saved 3".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn the_last_four_sessions_are_remembered() {
    let ((rig, conflicts), mut keys) = (with_conflicts(), Vec::new());
    for _ in 0..6 {
        keys.push(whole_session(&rig).await);
    }
    for key in &keys[2..] {
        assert_eq!(rig.send(&TestCallback::saved(key, 1).at(time(0))).await, DUPLICATE);
    }
    assert_eq!(*conflicts.lock(), []);
}

#[tokio::test(start_paused = true)]
async fn a_close_that_succeeds_on_o3os_retry_retires_its_key() {
    let rig = Rig::new();
    let key = open(&rig).await;
    sleep(seconds(40)).await;
    let close = TestCallback::closed(&key, 0).at(time(40));
    rig.fail(&close).await;
    sleep(seconds(70)).await;
    assert_eq!(rig.send(&close.signed_at(time(110))).await, HANDLED);
    assert_ne!(open(&rig).await, key);
}

#[tokio::test(start_paused = true)]
async fn a_conflict_whose_handler_gave_up_outlives_its_keys() {
    let rig = Rig::with(|builder| builder.on_conflict(async |_| Err(HandlerError::permanent("no room"))));
    let key = whole_session(&rig).await;
    replace(&rig).await;
    assert_eq!(rig.send(&save(&rig, &key, 2)).await, Err(Code::HandlerFailed));
    sleep(seconds(8 * 24 * 3600)).await;
    rig.receiver.inbox().force(rig.entries().await[0].id).await.unwrap();
    rig.work_off().await;
    assert_eq!((rig.handled(), rig.kept().await), ("saved 1, closed 1, saved 2".to_owned(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn a_crowd_that_opens_one_document_takes_turns_without_polling() {
    let rig = Rig::new();
    *rig.store.health.lock() = Health::Slow(std::time::Duration::from_millis(1));
    let keys = BTreeSet::from_iter(futures_util::future::join_all((0..100).map(|_| open(&rig))).await);
    assert_eq!((keys.len(), rig.store.calls.load(std::sync::atomic::Ordering::SeqCst)), (1, 300));
}

#[tokio::test(start_paused = true)]
async fn the_final_save_dates_the_end_of_a_session_whose_close_was_dated_anew() {
    let rig = Rig::new();
    let key = open(&rig).await;
    rig.send(&leave(&rig, &key, 1).await.0).await.unwrap();
    open(&rig).await;
    sleep(seconds(70)).await;
    assert_eq!(rig.send(&TestCallback::closed(&key, 1).at(time(160))).await, HANDLED);
    assert_eq!(open(&rig).await, key);
}

#[tokio::test(start_paused = true)]
async fn an_opening_minds_only_what_waits_of_the_latest_session() {
    let rig = Rig::new();
    let (old, key) = (whole_session(&rig).await, open(&rig).await);
    for callback in [save(&rig, &key, 1), TestCallback::closed(&old, 1)] {
        rig.enqueue(&callback).await;
    }
    assert_eq!((open(&rig).await, now(&rig)), (key.clone(), 90));
    rig.work_off().await;
    rig.send(&leave(&rig, &key, 1).await.1).await.unwrap();
    for callback in [save(&rig, &key, 1), save(&rig, &old, 9)] {
        rig.enqueue(&callback).await;
    }
    assert_ne!(open(&rig).await, key);
}
