//! What only Postgres has: transactions side by side, isolation levels and roles.

use o3o_webhook_core::testing::TestCallback;

use crate::rig::{Database, EFFECT, End, LEASE, Mode, Rig, until};
use crate::sql::Sql;

const LEVELS: [&str; 3] = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"];
const TOO_OLD: &str = "could not serialize access due to concurrent update (40001)";

async fn rig() -> Rig {
    Rig::new(Database::Postgres, Mode::Worker).await
}

/// A transaction that has made its effect, and so has its snapshot.
async fn begin(rig: &Rig, level: &str) -> Sql {
    let sql = Sql::connect(&rig.location).await.unwrap();
    sql.run(&format!("BEGIN ISOLATION LEVEL {level}; {EFFECT}")).await.unwrap();
    sql
}

/// How a token is refused that died after the snapshot.
fn late_refusal(rig: &Rig, level: &str) -> Result<(), String> {
    Err(if level == LEVELS[0] { rig.refusal() } else { TOO_OLD.to_owned() })
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_takeover_kills_the_token_for_snapshots_before_and_after_it() {
    for level in LEVELS {
        let (mut rig, save) = (rig().await, TestCallback::saved("k", 1));
        let frozen = rig.frozen_call(&save).await;
        let before = begin(&rig, level).await;
        let successor = rig.call(&save).await;
        assert_eq!(before.complete(&*frozen.token).await, late_refusal(&rig, level), "{level}");
        assert_eq!(begin(&rig, level).await.complete(&*frozen.token).await, Err(rig.refusal()), "{level}");
        before.run("COMMIT").await.unwrap();

        let after = begin(&rig, level).await;
        after.complete(&*successor.token).await.unwrap();
        after.run("COMMIT").await.unwrap();
        successor.end(End::Err).await;
        rig.assert_settles_at(1).await;
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn the_end_of_a_call_kills_the_token_for_an_earlier_snapshot() {
    for level in LEVELS {
        let mut rig = rig().await;
        let call = rig.call(&TestCallback::saved("k", 1)).await;
        let before = begin(&rig, level).await;
        let token = call.end(End::Permanent).await;
        until("a dead letter", async || rig.receiver.inbox().count().await.unwrap().dead == 1).await;
        assert_eq!(before.complete(&*token).await, late_refusal(&rig, level), "{level}");
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_takeover_waits_for_a_transaction_that_has_the_token() {
    for (level, verdict) in LEVELS.into_iter().flat_map(|level| [(level, "COMMIT"), (level, "ROLLBACK")]) {
        let (mut rig, save) = (rig().await, TestCallback::saved("k", 1));
        let frozen = rig.frozen_call(&save).await;
        let open = begin(&rig, level).await;
        open.complete(&*frozen.token).await.unwrap();
        rig.send(&save).await;
        rig.assert_no_call_for(LEASE * 3 / 2).await;
        rig.call(&TestCallback::saved("another", 1)).await.end(End::Ok).await;

        open.run(verdict).await.unwrap();
        if verdict == "ROLLBACK" {
            let successor = rig.next_call().await;
            rig.commit(&successor.token).await;
            successor.end(End::Ok).await;
        }
        rig.assert_settles_at(1).await;
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn of_two_transactions_with_one_token_the_second_waits_and_fails() {
    const WAITING: &str =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    for level in LEVELS {
        let mut rig = rig().await;
        let call = rig.call(&TestCallback::saved("k", 1)).await;
        let (first, second) = (begin(&rig, level).await, begin(&rig, level).await);
        first.complete(&*call.token).await.unwrap();
        let commit = async {
            until("the second waits", async || rig.sql.number(WAITING).await == Ok(1)).await;
            first.run("COMMIT").await.unwrap();
        };
        assert_eq!(tokio::join!(second.complete(&*call.token), commit).0, late_refusal(&rig, level), "{level}");
        second.run("COMMIT").await.unwrap();
        call.end(End::Ok).await;
        rig.assert_settles_at(1).await;
    }
}

/// Returns once a copy of the first save and this later one are recorded, and the lease is renewed.
async fn record_and_renew(rig: &mut Rig, first: &TestCallback, version: u64) {
    rig.send(first).await;
    rig.send(&TestCallback::saved("k", version)).await;
    let lease_end = async || rig.sql.number("SELECT max(leased_until) FROM o3o_subjects").await.unwrap();
    let before = lease_end().await;
    until("a renewal", async || lease_end().await > before).await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn records_and_renewals_neither_wait_for_a_transaction_nor_fail_it() {
    for level in LEVELS {
        let (mut rig, save) = (rig().await.with(|builder| builder.lease(LEASE * 2)).await, TestCallback::saved("k", 1));
        let call = rig.call(&save).await;
        let open = begin(&rig, level).await;
        record_and_renew(&mut rig, &save, 2).await;
        assert_eq!(open.complete(&*call.token).await, Ok(()), "{level}");
        record_and_renew(&mut rig, &save, 3).await;
        assert_eq!(open.run("COMMIT").await, Ok(()), "{level}");
        call.end(End::Err).await;
        assert_eq!(rig.next_call().await.delivery.event().document().unwrap().version, 2);
        assert_eq!(rig.effects().await, 1);
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn transactions_of_different_documents_do_not_fail_each_other() {
    for level in LEVELS {
        let (mut rig, mut open) = (rig().await, Vec::new());
        for key in ["a", "b", "c"] {
            open.push((rig.call(&TestCallback::saved(key, 1)).await, begin(&rig, level).await));
        }
        for (call, sql) in &open {
            assert_eq!(sql.complete(&*call.token).await, Ok(()), "{level}");
        }
        for (call, sql) in open {
            assert_eq!(sql.run("COMMIT").await, Ok(()), "{level}");
            call.end(End::Err).await;
        }
        rig.assert_settles_at(3).await;
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_role_needs_insert_on_the_view_and_nothing_else() {
    let (mut rig, role) = (rig().await, format!("app_{}", fastrand::u64(..)));
    rig.sql.run(&format!("CREATE ROLE {role} LOGIN")).await.unwrap();
    let app = Sql::connect(&rig.location.replace("o3o@", &format!("{role}@"))).await.unwrap();
    let call = rig.call(&TestCallback::saved("k", 1)).await;
    let denied = |what| Err(format!("permission denied for {what} (42501)"));
    assert_eq!(app.complete(&*call.token).await, denied("view o3o_completions"));

    rig.sql.run(&format!("GRANT INSERT ON o3o_completions TO {role}")).await.unwrap();
    assert_eq!(app.run("SELECT FROM o3o_inbox").await, denied("table o3o_inbox"));
    // The trigger has its owner's rights, so it must not follow the caller's search path.
    app.run("CREATE TEMPORARY TABLE o3o_inbox ()").await.unwrap();
    app.complete(&*call.token).await.unwrap();
    call.end(End::Err).await;
    rig.assert_settles_at(0).await;
}
