//! Several O3O servers behind one receiver. Time is virtual.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Code, Conflict, Delivery, HandlerError, Receiver, Secrets, Sender, StoreError, Tenants};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::rig::*;

/// The application's table of tenants. Each secret is the tenant's name and the `suffix`.
#[derive(Default)]
struct Table {
    suffix: &'static str,
    is_down: bool,
    hangs: bool,
    asked: Vec<String>,
}

fn secret(text: &str) -> Secrets {
    Secrets::new(Sender::Gate, text).unwrap()
}

/// Names that start with `t` exist, and looking up any other takes a second.
fn set_up() -> (Rig, Arc<Mutex<Table>>) {
    let table = Arc::new(Mutex::new(Table::default()));
    let shared = table.clone();
    let look_up = async move |name: String| {
        shared.lock().asked.push(name.clone());
        if !name.starts_with('t') {
            sleep(seconds(1)).await;
        }
        if shared.lock().hangs {
            std::future::pending::<()>().await;
        }
        let table = shared.lock();
        if table.is_down { Err("down") } else { Ok(name.starts_with('t').then(|| secret(&(name + table.suffix)))) }
    };
    let tenants = Tenants::new(|address| Some(address.query("tenant")?.to_owned()), look_up);
    (Rig::build(|store| Receiver::for_tenants(tenants, store)), table)
}

fn at(rig: &Rig, tenant: &str) -> Rig {
    rig.at(format!("/cb?x=1&tenant={tenant}").leak())
}

async fn send(rig: &Rig, tenant: &str, callback: TestCallback) -> Answer {
    at(rig, tenant).send(&callback.signed_with(secret(tenant))).await
}

#[tokio::test(start_paused = true)]
async fn tenants_share_no_state_no_secret_and_no_document() {
    let ((rig, _), long) = (set_up(), "t".repeat(200));
    for tenant in ["t1", "t2", &long] {
        assert_eq!((send(&rig, tenant, closed(2, 0)).await, send(&rig, tenant, saved(1, 0)).await), (HANDLED, STALE));
    }
    let tenants: Vec<_> = rig.deliveries().iter().map(|it| it.tenant().unwrap().to_owned()).collect();
    assert_eq!(tenants, ["t1", "t1", "t2", "t2", &long, &long]);
    assert_eq!(at(&rig, "t1").send(&saved(3, 0).signed_with(secret("t2"))).await, Err(Code::SignatureMismatch));

    let key = rig.receiver.documents().tenant("t1").open("plan").await.unwrap();
    assert_ne!(rig.receiver.documents().tenant("t2").open("plan").await.unwrap(), key);
    let save = || TestCallback::saved(&key, 1);
    assert_eq!((send(&rig, "t2", save()).await, send(&rig, "t1", save()).await), (STALE, HANDLED));
    assert_eq!(rig.entries().await[0].delivery.as_ref().unwrap().tenant(), Some("t2"));
}

#[tokio::test(start_paused = true)]
async fn an_unknown_tenant_looks_like_a_wrong_signature_and_a_failing_look_up_is_a_503() {
    let (rig, table) = set_up();
    assert_eq!(send(&rig, "nobody", saved(1, 0)).await, Err(Code::SignatureMismatch));
    assert_eq!(rig.at("/cb").send(&saved(1, 0)).await, Err(Code::SignatureMismatch));
    assert_eq!(send(&rig, &"t".repeat(257), saved(1, 0)).await, Err(Code::SignatureMismatch));
    assert!(take_log().contains(r#"there is no tenant "nobody""#));
    table.lock().is_down = true;
    assert_eq!(send(&rig, "t1", saved(1, 0)).await, Err(Code::TenantUnavailable));
    table.lock().is_down = false;
    sleep(seconds(10)).await;
    assert_eq!(send(&rig, "t1", saved(1, 0)).await, HANDLED);
}

#[tokio::test(start_paused = true)]
async fn a_changed_secret_works_by_o3os_next_try_and_a_removed_one_stops_within_a_minute() {
    let (rig, table) = set_up();
    assert_eq!(send(&rig, "t1", saved(1, 0)).await, HANDLED);
    table.lock().suffix = "-new";
    sleep(seconds(10)).await;
    assert_eq!(at(&rig, "t1").send(&saved(2, 0).signed_with(secret("t1-new"))).await, HANDLED);
    table.lock().suffix = "-newer";
    sleep(seconds(60)).await;
    assert_eq!(at(&rig, "t1").send(&saved(3, 0).signed_with(secret("t1-new"))).await, Err(Code::SignatureMismatch));
}

#[tokio::test(start_paused = true)]
async fn a_tenants_last_secret_serves_for_15_minutes_while_look_ups_fail_or_hang() {
    for hangs in [false, true] {
        let (rig, table) = set_up();
        assert_eq!(send(&rig, "t1", saved(1, 0)).await, HANDLED);
        *table.lock() = Table { is_down: true, hangs, ..Table::default() };
        sleep(seconds(14 * 60)).await;
        assert_eq!(send(&rig, "t1", saved(2, 0)).await, HANDLED);
        assert_eq!(at(&rig, "t1").send(&saved(9, 0)).await, Err(Code::TenantUnavailable), "it may be a new secret");
        assert_eq!((send(&rig, "t1", saved(3, 0)).await, table.lock().asked.len()), (HANDLED, 1));
        sleep(seconds(60)).await;
        assert_eq!(send(&rig, "t1", saved(4, 0)).await, Err(Code::TenantUnavailable));
    }
}

#[tokio::test(start_paused = true)]
async fn strangers_cause_few_look_ups_and_shut_out_no_known_tenant() {
    let (rig, table) = set_up();
    assert_eq!(send(&rig, "t1", saved(1, 0)).await, HANDLED);
    sleep(seconds(60)).await;
    let guesses = join_all((0..5000).map(async |guess| send(&rig, &guess.to_string(), saved(1, 0)).await));
    let forgeries = join_all((0..100).map(async |_| at(&rig, "t1").send(&saved(9, 0)).await));
    assert_eq!(tokio::join!(biased; guesses, forgeries, send(&rig, "t1", saved(2, 0))).2, HANDLED);
    let asked = &table.lock().asked;
    assert!(asked.len() <= 20 && asked.iter().filter(|name| *name == "t1").count() == 2, "{asked:?}");
}

#[tokio::test(start_paused = true)]
async fn no_tenant_holds_over_half_of_a_workers_slots_however_long_its_backlog() {
    let (rig, _) = set_up();
    let enqueue = async |tenant, key: usize| {
        at(&rig, tenant).enqueue(&TestCallback::saved(&key.to_string(), 1).signed_with(secret(tenant))).await;
    };
    for key in 0..2000 {
        enqueue("t-stalled", key).await;
        sleep(Duration::from_millis(1)).await;
    }
    let started = Arc::new(Mutex::new(Vec::new()));
    let noted = started.clone();
    let handler = async move |event: Delivery| {
        noted.lock().push(event.tenant().unwrap().to_owned());
        sleep(seconds(if event.tenant() == Some("t-stalled") { 200 } else { 1 })).await;
        Ok(())
    };
    tokio::spawn(rig.worker(handler).concurrency(8).run(std::future::pending::<()>()));
    sleep(seconds(1)).await;
    let before = rig.store.reads.load(SeqCst);
    for key in 0..12 {
        enqueue("t-other", key).await;
    }
    sleep(Duration::from_millis(3010)).await;
    assert_eq!((rig.deliveries().len(), started.lock().iter().filter(|it| *it == "t-stalled").count()), (12, 4));
    let rows = rig.store.reads.load(SeqCst) - before;
    assert!(rows < 2000, "the backlog is not read again for each slot: {rows} rows");
}

#[tokio::test(start_paused = true)]
async fn an_idle_worker_keeps_to_that_half_and_starts_the_rest_as_slots_come_free() {
    let (rig, _) = set_up();
    let slow = async |_| {
        sleep(seconds(1)).await;
        Ok(())
    };
    tokio::spawn(rig.worker(slow).concurrency(4).poll_interval(seconds(3600)).run(std::future::pending::<()>()));
    sleep(seconds(1)).await;
    for (tenant, key) in [("t1", "a"), ("t1", "b"), ("t1", "c"), ("t2", "d")] {
        at(&rig, tenant).enqueue(&TestCallback::saved(key, 1).signed_with(secret(tenant))).await;
    }
    let keys = || rig.deliveries().iter().filter_map(|it| it.event().subject()).collect::<String>();
    sleep(Duration::from_millis(1010)).await;
    assert!(keys().len() == 3 && !keys().contains('c'), "{}", keys());
    sleep(seconds(1)).await;
    assert!(keys().ends_with('c'));
}

#[tokio::test(start_paused = true)]
async fn one_tenants_stalled_inline_retries_do_not_delay_anothers() {
    let (rig, _) = set_up();
    for (tenant, count) in [("t-stalled", 100), ("t-other", 20)] {
        for key in 0..count {
            let clock = rig.clone();
            let handler = async move |event: Delivery| match (clock.elapsed().as_secs(), event.tenant()) {
                (0, _) | (..5, Some("t-other")) => Err("down".into()),
                (_, Some("t-other")) => Ok(()),
                _ => std::future::pending().await,
            };
            at(&rig, tenant)
                .send_to(&TestCallback::saved(&key.to_string(), 1).signed_with(secret(tenant)), handler)
                .await
                .unwrap();
        }
    }
    sleep(seconds(20)).await;
    assert_eq!(rig.deliveries().len(), 20);
}

#[tokio::test(start_paused = true)]
async fn one_tenants_interrupted_events_do_not_delay_anothers() {
    let (rig, _) = set_up();
    for (tenant, count) in [("t-stalled", 100), ("t-z", 20)] {
        for key in 0..count {
            at(&rig, tenant)
                .send_slow(&TestCallback::saved(&key.to_string(), 1).signed_with(secret(tenant)), seconds(100))
                .await;
        }
    }
    let handler =
        async |event: Delivery| if event.tenant() == Some("t-z") { Ok(()) } else { std::future::pending().await };
    tokio::spawn(rig.crash().worker(handler).run(std::future::pending::<()>()));
    sleep(seconds(9)).await;
    assert_eq!(rig.deliveries().len(), 20);
}

#[tokio::test(start_paused = true)]
async fn tenants_with_backlogs_take_turns() {
    let ((rig, _), tenants) = (set_up(), Vec::from_iter((0..100).map(|index| format!("t{index}"))));
    for (tenant, key) in tenants.iter().flat_map(|tenant| (0..20).map(move |key| (tenant, key))) {
        at(&rig, tenant).enqueue(&TestCallback::saved(&key.to_string(), 1).signed_with(secret(tenant))).await;
    }
    let handler = async |_| {
        sleep(seconds(1)).await;
        Ok(())
    };
    rig.worker(handler).concurrency(4).run(sleep(seconds(60))).await;
    let served =
        std::collections::BTreeSet::from_iter(rig.deliveries().iter().map(|it| it.tenant().unwrap().to_owned()));
    assert_eq!((served.len(), rig.deliveries().len()), (100, 240));
}

#[tokio::test(start_paused = true)]
async fn a_conflict_names_its_tenant() {
    let tenants = Tenants::new(|_| Some("t1".to_owned()), async |name| Ok::<_, &str>(Some(secret(&name))));
    let tell = async |conflict: Conflict| Err(HandlerError::permanent(format!("{:?}", conflict.tenant())));
    let rig = Rig::build(|store| Receiver::for_tenants(tenants, store).on_conflict(tell));
    let documents = rig.receiver.documents().tenant("t1");
    let key = documents.open("plan").await.unwrap();
    documents.replace("plan", async |_| Ok::<_, StoreError>(())).await.unwrap();
    assert_eq!(send(&rig, "t1", TestCallback::saved(&key, 1)).await, Err(Code::HandlerFailed));
    assert_eq!(rig.entries().await[0].last_error.as_deref(), Some(r#"Some("t1")"#));
}
