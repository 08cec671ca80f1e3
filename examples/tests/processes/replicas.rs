//! Several processes on one store.

use std::sync::atomic::Ordering::SeqCst;

use o3o_webhook_core::testing::TestCallback;

use crate::application::Application;
use crate::server::Server;
use crate::{post, sqlite, until, until_inbox_is_empty};

/// The other tests' connections would not survive a restart.
pub static POSTGRES: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is unset: run this under .ci/postgres"))
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn three_replicas_keep_the_promise_while_one_is_killed_and_postgres_crashes() {
    let (_alone, store, (app, forward)) =
        (POSTGRES.lock().await, variable("O3O_TEST_POSTGRES"), Application::start().await);
    let namespace = fastrand::u64(..).to_string();
    let start =
        |(framework, mode)| Server::relay(framework, mode, &store, &["--forward", &forward, "--namespace", &namespace]);
    let mut relays = Vec::from([("axum", "inbox"), ("actix", "inline"), ("actix", "inbox")].map(start));
    *app.targets.lock().unwrap() = relays.iter().map(Server::url).collect();
    let traffic = app.traffic();
    let more_load = async || {
        let before = app.accepted();
        until("load", async || app.accepted() > before + 500).await;
    };

    more_load().await;
    app.targets.lock().unwrap().pop();
    relays.pop();
    more_load().await;
    let restart =
        tokio::process::Command::new(variable("O3O_TEST_POSTGRES_CTL")).args(["restart", "-m", "immediate"]).status();
    assert!(restart.await.unwrap().success());
    more_load().await;
    app.stop.store(true, SeqCst);
    traffic.join_all().await;

    for relay in &relays {
        assert_eq!(post(&relay.url(), &TestCallback::saved(&relay.url(), 1)).await, 204, "each survivor serves again");
    }
    until_inbox_is_empty(&store, &namespace).await;
    app.assert_the_promise_was_kept();
    println!("{} events were accepted", app.accepted());
}

async fn a_paused_holder_cannot_commit_over_its_successor(store: &str) {
    let ((app, forward), key) = (Application::start().await, fastrand::u64(..).to_string());
    let [paused, successor] =
        ["axum", "actix"].map(|framework| Server::relay(framework, "inline", store, &["--forward", &forward]));
    let (v1, url) = (TestCallback::saved(&key, 1).field("millis", 1000), paused.url());
    let holder = tokio::spawn(async move { post(&url, &v1).await });
    until("the handler", async || app.handled(&key) == [1]).await;
    paused.signal("STOP");
    until("the takeover", async || post(&successor.url(), &TestCallback::saved(&key, 3)).await == 204).await;
    paused.signal("CONT");

    assert!([503, 0].contains(&holder.await.unwrap()));
    until("the refused commit", async || paused.log.lock().unwrap().contains("was not renewed within ttl=8s")).await;
    assert_eq!(post(&paused.url(), &TestCallback::saved(&key, 2)).await, 204);
    assert_eq!(app.handled(&key), [1, 1, 3], "the successor ran version 1 again, and 3 is still the one held");
}

#[tokio::test]
async fn a_paused_holder_cannot_commit_on_sqlite() {
    let (_folder, store) = sqlite();
    a_paused_holder_cannot_commit_over_its_successor(&store).await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_paused_holder_cannot_commit_on_postgres() {
    let _alone = POSTGRES.lock().await;
    a_paused_holder_cannot_commit_over_its_successor(&variable("O3O_TEST_POSTGRES")).await;
}
