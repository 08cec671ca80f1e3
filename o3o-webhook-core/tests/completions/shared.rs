//! What holds on each database and in each mode.

use std::time::Duration;

use o3o_webhook_core::Event;
use o3o_webhook_core::testing::TestCallback;

use crate::rig::{End, Rig, until};
use crate::sql::Sql;

pub async fn a_commit_holds_however_the_call_ends(rig: Rig) {
    let mut rig = rig.with_time_limit().await;
    for (version, end) in (1..).zip([End::Ok, End::Err, End::Permanent, End::Panic, End::TimeLimit]) {
        let save = TestCallback::saved("k", version);
        let call = rig.call(&save).await;
        assert_eq!(call.delivery.event().document().unwrap().version, version, "the copy before was not run");
        rig.commit(&call.token).await;
        call.end(end).await;
        rig.assert_settles_at(version as i64).await;
        rig.send(&save).await;
    }
    rig.assert_no_call_for(Duration::from_millis(200)).await;
}

pub async fn a_commit_holds_when_its_process_never_comes_back(mut rig: Rig) {
    let save = TestCallback::saved("k", 1);
    let frozen = rig.frozen_call(&save).await;
    rig.commit(&frozen.token).await;
    rig.send(&save).await;
    rig.assert_settles_at(1).await;
}

pub async fn a_rollback_marks_nothing(mut rig: Rig) {
    let first = rig.call(&TestCallback::job_done("job")).await;
    rig.begin(&*first.token).await.unwrap();
    rig.sql.run("ROLLBACK").await.unwrap();
    first.end(End::Err).await;

    let second = rig.next_call().await;
    rig.begin(&*second.token).await.unwrap();
    rig.sql.run("ROLLBACK").await.unwrap();
    rig.commit(&second.token).await;
    second.end(End::Err).await;
    rig.assert_settles_at(1).await;
}

pub async fn a_token_works_once(mut rig: Rig) {
    let call = rig.call(&TestCallback::saved("k", 1)).await;
    let shown = format!("{:?} {:?}", call.delivery, call.delivery.completion());
    assert!(call.token.is_ascii() && !shown.contains(call.token.rsplit('_').next().unwrap()), "{shown}");

    rig.begin(&*call.token).await.unwrap();
    assert_eq!(rig.sql.complete(&*call.token).await, Err(rig.refusal()), "twice in one transaction");
    let _ = rig.sql.run("COMMIT").await;
    rig.commit(&call.token).await;
    rig.assert_refused(&*call.token).await;
    call.end(End::Ok).await;
    rig.assert_settles_at(1).await;
}

pub async fn made_up_tokens_are_refused(mut rig: Rig) {
    let call = rig.call(&TestCallback::saved("k", 1)).await;
    let (token, (entry, lease), huge) = (&call.token, call.token.split_once('_').unwrap(), "9".repeat(19));
    let odd = ["", "_", "0_0", "-1_-1", "1e0_1", "%", "'; DROP TABLE effects; --", "Kế hoạch", "１_１", entry, lease];
    let near = [
        format!("{entry}_"),
        format!("{entry}_1"),
        format!("{entry}0_{lease}"),
        format!("{entry}_0{lease}"),
        format!("{entry}_{huge}"),
        format!("{huge}_{lease}"),
        format!("0{token}"),
        format!("+{token}"),
        format!(" {token}"),
        format!("{token}\n"),
        format!("{token}_1"),
        huge.repeat(10_000),
    ];
    for made_up in odd.into_iter().chain(near.iter().map(String::as_str)) {
        rig.assert_refused(made_up).await;
    }
    rig.assert_refused(None).await;

    rig.commit(token).await;
    call.end(End::Ok).await;
    rig.assert_settles_at(1).await;
}

pub async fn a_token_dies_however_its_call_ends(rig: Rig) {
    let mut rig = rig.with_time_limit().await;
    let mut call = rig.call(&TestCallback::saved("k", 1)).await;
    for end in [End::Err, End::Panic, End::TimeLimit] {
        let token = call.end(end).await;
        call = rig.next_call().await;
        rig.assert_refused(&*token).await;
    }
    let token = call.end(End::Ok).await;
    rig.assert_settles_at(0).await;
    rig.assert_refused(&*token).await;

    // Here the entry stays, and no later call replaces the token.
    let token = rig.call(&TestCallback::saved("k", 2)).await.end(End::Permanent).await;
    until("a dead letter", async || rig.receiver.inbox().count().await.unwrap().dead == 1).await;
    rig.assert_refused(&*token).await;
}

pub async fn a_token_dies_in_a_takeover(mut rig: Rig) {
    let save = TestCallback::saved("k", 1);
    let frozen = rig.frozen_call(&save).await;
    let successor = rig.call(&save).await;
    rig.assert_refused(&*frozen.token).await;
    rig.commit(&successor.token).await;
    successor.end(End::Ok).await;
    rig.assert_settles_at(1).await;
    rig.assert_refused(&*frozen.token).await;
}

pub async fn ending_waits_for_a_transaction_that_has_the_token(rig: Rig) {
    let mut rig = rig.with_time_limit().await;
    for (version, end) in (1..).zip([End::Err, End::TimeLimit]) {
        let mut call = Some(rig.call(&TestCallback::saved("k", version)).await);
        for verdict in ["ROLLBACK", "COMMIT"] {
            let call = if let Some(call) = call.take() { call } else { rig.next_call().await };
            rig.begin(&*call.token).await.unwrap();
            call.end(end).await;
            rig.assert_no_call_for(Duration::from_millis(300)).await;
            rig.sql.run(verdict).await.unwrap();
        }
        rig.assert_settles_at(version as i64).await;
    }
}

pub async fn a_recovered_save_and_its_close_have_a_token_each(mut rig: Rig) {
    let close = TestCallback::closed("k", 3);
    let save = rig.call(&close).await;
    assert!(matches!(save.delivery.event(), Event::Saved(_)) && save.delivery.is_recovered());
    rig.commit(&save.token).await;
    let token = save.end(End::Err).await;

    let closed = rig.next_call().await;
    assert!(matches!(closed.delivery.event(), Event::Closed(_)), "the save's commit held, and spared the close");
    rig.assert_refused(&*token).await;
    closed.end(End::Err).await;
    let closed = rig.next_call().await;
    assert!(matches!(closed.delivery.event(), Event::Closed(_)));
    rig.commit(&closed.token).await;
    closed.end(End::Panic).await;
    rig.assert_settles_at(2).await;
}

pub async fn no_rows_pile_up(mut rig: Rig) {
    for version in 1..=30 {
        let call = rig.call(&TestCallback::saved("k", version)).await;
        rig.commit(&call.token).await;
        call.end(End::Ok).await;
    }
    rig.assert_settles_at(30).await;
    let subjects = match rig.sql {
        Sql::Sqlite(_) => "SELECT count(*) FROM (SELECT 1 FROM o3o_state UNION ALL SELECT 1 FROM o3o_subjects)",
        Sql::Postgres(_) => "SELECT count(*) FROM o3o_subjects",
    };
    until("only the document's state is left", async || rig.sql.number(subjects).await == Ok(1)).await;
    assert_eq!(rig.sql.number("SELECT count(*) FROM o3o_completions").await, Ok(0));
}
