//! One machine: crashes, a full disk and shutdown, on SQLite.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Inbox, store};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::application::Application;
use crate::server::Server;
use crate::{post, sqlite, until, until_inbox_is_empty};

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_lost_or_out_of_order_in_25_kills_under_load() {
    let ((app, forward), (_folder, store), mut random) =
        (Application::start().await, sqlite(), fastrand::Rng::with_seed(1));
    let start = |round: usize| {
        let relay = Server::relay(["axum", "actix"][round % 2], "inbox", &store, &["--forward", &forward]);
        *app.targets.lock().unwrap() = vec![relay.url()];
        relay
    };
    let (mut relay, traffic) = (start(0), app.traffic());
    for round in 1..=25 {
        let before = app.accepted();
        until("load", async || app.accepted() > before + 20).await;
        tokio::time::sleep(Duration::from_micros(random.u64(..200_000))).await;
        drop(relay);
        relay = start(round);
    }
    app.stop.store(true, SeqCst);
    traffic.join_all().await;
    until_inbox_is_empty(&store, "").await;
    app.assert_the_promise_was_kept();
    println!("{} events were accepted", app.accepted());
}

#[tokio::test]
async fn a_retry_takes_over_from_a_process_that_died_in_the_handler() {
    let ((app, forward), (_folder, store)) = (Application::start().await, sqlite());
    let start = || Server::relay("axum", "inline", &store, &["--forward", &forward]);
    let (relay, callback) = (start(), TestCallback::saved("k", 1));
    let (url, stuck) = (relay.url(), callback.clone().field("millis", 60_000));
    let kill = async {
        until("the handler", async || app.handled("k") == [1]).await;
        drop(relay);
    };
    assert_eq!(tokio::join!(post(&url, &stuck), kill).0, 0);
    let relay = start();
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert_eq!((post(&relay.url(), &callback).await, app.handled("k")), (204, vec![1, 1]));
}

#[tokio::test]
async fn a_full_disk_gives_503_loses_nothing_and_needs_no_restart() {
    for (framework, mode) in [("axum", "inbox"), ("actix", "inline")] {
        let ((app, forward), (_folder, store)) = (Application::start().await, sqlite());
        let relay = Server::relay(framework, mode, &store, &["--forward", &forward]);
        relay.limit("--fsize=1000000:");
        let mut statuses = Vec::new();
        while !statuses.ends_with(&[503; 5]) {
            statuses.push(post(&relay.url(), &TestCallback::saved(&statuses.len().to_string(), 1)).await);
            assert!(statuses.len() < 1000 && [204, 503].contains(statuses.last().unwrap()), "{statuses:?}");
        }
        relay.limit("--fsize=unlimited:");
        assert_eq!(post(&relay.url(), &TestCallback::saved("afterwards", 1)).await, 204);
        let accepted: Vec<_> =
            (0..statuses.len()).filter(|&key| statuses[key] == 204).map(|key| key.to_string()).collect();
        assert!(accepted.len() > 5);
        until("the handler", async || accepted.iter().all(|key| !app.handled(key).is_empty())).await;
    }
}

#[tokio::test]
async fn a_graceful_shutdown_finishes_work_whose_sender_has_gone() {
    for framework in ["axum", "actix"] {
        let ((app, forward), (_folder, store)) = (Application::start().await, sqlite());
        let start = || Server::relay(framework, "inline", &store, &["--forward", &forward]);
        let (mut relay, callback) = (start(), TestCallback::saved("k", 1).field("millis", 2500));
        let mut socket = TcpStream::connect(relay.address).await.unwrap();
        let request = crate::server::wire(&callback);
        socket.write_all(&request).await.unwrap();
        until("the handler", async || app.handled("k") == [1]).await;
        socket.set_zero_linger().unwrap();
        drop(socket);

        relay.signal("TERM");
        until("the exit", async || relay.child.try_wait().unwrap().is_some()).await;
        assert!(relay.child.wait().unwrap().success());
        assert_eq!((post(&start().url(), &callback).await, app.handled("k")), (204, vec![1]), "{framework}");
    }
}

#[tokio::test]
async fn a_shutdown_names_a_hung_handler_ends_in_time_and_keeps_its_event() {
    let stop = async |framework, mode| {
        let ((app, forward), (_folder, store)) = (Application::start().await, sqlite());
        let mut relay = Server::relay(framework, mode, &store, &["--forward", &forward]);
        let (mut socket, mut stranger) =
            tokio::try_join!(TcpStream::connect(relay.address), TcpStream::connect(relay.address)).unwrap();
        socket.write_all(&crate::server::wire(&TestCallback::saved("hung", 1).field("millis", 600_000))).await.unwrap();
        stranger.write_all(b"POST /o3o/callback HTTP/1.1\r\nhost:").await.unwrap();
        until("the handler", async || app.handled("hung") == [1]).await;

        relay.signal("TERM");
        let exit = until("the exit", async || relay.child.try_wait().unwrap().is_some());
        tokio::time::timeout(Duration::from_secs(10), exit).await.unwrap();
        let log = relay.log.lock().unwrap().clone();
        assert!(log.lines().any(|line| line.contains("shutdown is waiting") && line.contains("hung")), "{log}");
        let kept = Inbox::new(store::open_existing(&store).await.unwrap()).list(0, 9).await.unwrap();
        assert_eq!(
            kept[0].last_error.as_deref(),
            Some("its invocation was cancelled by a shutdown"),
            "{framework} {mode}"
        );
    };
    tokio::join!(stop("axum", "inline"), stop("axum", "inbox"), stop("actix", "inline"), stop("actix", "inbox"));
}

/// The later delays take up to an hour, so the dead letter after six crashes is tested in virtual time.
#[tokio::test]
async fn counts_each_kill_and_lets_newer_save_overtake_delayed_one() {
    let ((app, forward), (_directory, store)) = (Application::start().await, sqlite());
    let start = || Server::relay("axum", "inbox", &store, &["--forward", &forward]);
    let mut relay = start();
    for key in ["a", "b"] {
        assert_eq!(post(&relay.url(), &TestCallback::saved(key, 1).field("millis", 600_000)).await, 204);
    }
    for count in 1..=2 {
        until("both invocations", async || ["a", "b"].map(|key| app.handled(key).len()) == [count; 2]).await;
        drop(relay);
        relay = start();
    }
    assert_eq!(post(&relay.url(), &TestCallback::saved("a", 2)).await, 204);
    let inbox = Inbox::new(store::open_existing(&store).await.unwrap());
    let list_crashes = async || Vec::from_iter(inbox.list(0, 9).await.unwrap().iter().map(|entry| entry.crashes));
    // `crashes` counts those of reruns.
    until("only the save of b", async || list_crashes().await == [1]).await;
    assert_eq!(app.handled("a"), [1, 1, 2]);
}
