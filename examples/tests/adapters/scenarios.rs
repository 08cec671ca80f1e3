//! One table of scenarios, which every framework must pass.

use std::time::Duration;

use futures_util::future::join_all;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Counts, Secrets, Sender, Timestamp};

use crate::client::Connection;
use crate::servers::{App, Framework};

macro_rules! table {
    ($($scenario:ident,)*) => {
        table!(@ on_axum Axum $($scenario)*);
        table!(@ on_actix Actix $($scenario)*);
        table!(@ on_hyper Hyper $($scenario)*);
    };
    (@ $module:ident $framework:ident $($scenario:ident)*) => {
        mod $module {
            $(#[tokio::test]
            async fn $scenario() {
                super::$scenario(super::App::start(super::Framework::$framework).await).await;
            })*
        }
    };
}

table![
    a_session_is_handled_once_and_in_order,
    bad_requests_get_their_status_and_reach_no_handler,
    oversized_and_slow_bodies_are_refused,
    chunks_that_split_characters_verify,
    the_handlers_own_status_is_the_answer,
    one_failure_in_three_attempts_makes_two_runs,
    panics_and_permanent_errors_are_kept,
    a_full_store_is_a_503_that_shows_nothing,
    copies_wait_for_the_outcome,
    tenants_have_their_own_secrets_and_state,
    a_failure_is_finished_with_no_sender_and_no_worker,
    a_hang_up_or_reset_has_one_effect,
    expect_100_continue_is_honoured,
    http2_works_and_a_cancelled_stream_has_one_effect,
];

const CHUNKED: &[(&str, &str)] = &[("content-length", ""), ("transfer-encoding", "chunked")];

fn saved(version: u64, title: &str) -> TestCallback {
    TestCallback::saved("k", version).field("title", title)
}

async fn counts(app: &App) -> (u64, u64) {
    let Counts { ready, retrying, dead, .. } = app.receiver.inbox().count().await.unwrap();
    (ready + retrying, dead)
}

async fn a_session_is_handled_once_and_in_order(app: App) {
    let (first, unknown) = (saved(2, ""), saved(2, "").field("status", "renamed"));
    let replay = first.clone().delivery_id("another");
    let close = TestCallback::closed("k", 3);
    for callback in [
        &first,
        &first,
        &replay,
        &saved(1, ""),
        &close,
        &saved(3, ""),
        &unknown,
        &unknown,
        &TestCallback::job_done("j"),
    ] {
        assert_eq!(app.post(callback).await, 204);
    }
    assert_eq!(app.script.calls(), "saved2 saved3 closed3 renamed0 job.done0");
}

async fn bad_requests_get_their_status_and_reach_no_handler(app: App) {
    let good = saved(1, "");
    let faults = [
        ("x-o3o-signature", "", 401),
        ("x-o3o-signature", "sha256=é", 401),
        ("x-o3o-timestamp", "", 401),
        ("x-o3o-timestamp", "99999999999999999999999", 401),
        ("x-o3o-event", "", 400),
        ("x-o3o-event", "document.closed", 400),
        ("x-o3o-delivery", "", 400),
    ];
    for (name, value, status) in faults {
        assert_eq!(
            Connection::start(app.address, &good, &[(name, value)]).await.send(good.body()).await.status().await,
            status
        );
    }
    let refused = [
        (good.clone().signed_with(Secrets::new(Sender::Gate, "wrong").unwrap()), 401, "signature_mismatch"),
        (good.clone().signed_at(Timestamp::now() - Duration::from_secs(400)), 401, "timestamp_out_of_range"),
        (good.clone().field("key", ()), 400, "body_unreadable"),
    ];
    for (callback, status, code) in refused {
        let answer = app.answer(&callback).await;
        assert!(answer.0 == status && answer.1.contains(code), "{answer:?}");
    }
    assert_eq!((app.script.calls(), counts(&app).await), (String::new(), (0, 2)), "the two that are signed are kept");
    assert_eq!((app.post(&good).await, app.script.calls()), (204, "saved1".to_owned()));
}

async fn oversized_and_slow_bodies_are_refused(app: App) {
    let huge = saved(1, &"x".repeat(1 << 20));
    assert_eq!(Connection::start(app.address, &huge, &[]).await.status().await, 413);
    assert_eq!(
        Connection::start(app.address, &huge, CHUNKED).await.send_chunked(&huge.body(), 50_000).await.status().await,
        413
    );
    assert_eq!(Connection::start(app.address, &saved(1, ""), &[]).await.send("{").await.status().await, 408);
    assert_eq!((app.post(&saved(2, &"x".repeat(900_000))).await, app.script.calls()), (204, "saved2".to_owned()));
}

async fn chunks_that_split_characters_verify(app: App) {
    let callback = saved(1, "合同 Hợp đồng");
    // The body is not gzip, so this passes only if nobody tries to decompress it.
    let mut connection =
        Connection::start(app.address, &callback, &[CHUNKED, &[("content-encoding", "gzip")]].concat()).await;
    assert_eq!(connection.send_chunked(&callback.body(), 2).await.status().await, 204);
}

async fn the_handlers_own_status_is_the_answer(app: App) {
    assert_eq!([app.post(&saved(1, "202")).await, app.post(&saved(1, "202")).await], [202, 204]);
    assert_eq!([app.post(&saved(2, "409")).await, app.post(&saved(2, "302")).await], [409, 302]);
    let entry = app.receiver.inbox().list(0, 9).await.unwrap().remove(0);
    assert_eq!((entry.attempts, entry.last_error.unwrap()), (2, "the handler answered 302 Found".to_owned()));
}

async fn one_failure_in_three_attempts_makes_two_runs(app: App) {
    let callback = saved(1, "fail once");
    let (status, body) = app.answer(&callback).await;
    assert!(status == 500 && body.contains("handler_failed") && !body.contains("hunter2"), "{body}");
    assert_eq!(counts(&app).await, (1, 0));
    assert_eq!([app.post(&callback).await, app.post(&callback).await], [204, 204]);
    assert_eq!((app.script.calls(), counts(&app).await), ("saved1 saved1".to_owned(), (0, 0)));
}

async fn panics_and_permanent_errors_are_kept(app: App) {
    assert_eq!([app.post(&saved(1, "panic")).await, app.post(&saved(2, "hopeless")).await], [500, 500]);
    assert_eq!(counts(&app).await, (1, 1));
    assert_eq!(app.post(&saved(3, "")).await, 204);
}

async fn a_full_store_is_a_503_that_shows_nothing(app: App) {
    let large = |version| saved(version, "500").field("padding", "x".repeat(600_000));
    assert_eq!(app.post(&large(1)).await, 500);
    let head = Connection::start(app.address, &large(2), &[]).await.send(large(2).body()).await.head().await;
    assert!(head.starts_with("HTTP/1.1 503") && head.contains("retry-after: 10"), "{head}");
    assert_eq!(app.answer(&large(3)).await.1, r#"{"error":{"code":"store_unavailable","message":"Try again later."}}"#);
}

async fn tenants_have_their_own_secrets_and_state(app: App) {
    let send = async |tenant: &str, secret: &str| {
        let callback = saved(1, "").signed_with(Secrets::new(Sender::Gate, secret).unwrap());
        callback.post(&format!("http://{}/o3o/callback?tenant={tenant}", app.address)).await.unwrap()
    };
    for tenant in ["t1", "t2", "t1"] {
        assert_eq!(send(tenant, tenant).await.0, 204);
    }
    let (wrong, down) = (send("t1", "t2").await, send("down", "down").await);
    assert!(wrong.0 == 401 && send("nobody", "nobody").await == wrong, "{wrong:?}");
    assert!(down.0 == 503 && !down.1.contains("hunter2"), "{down:?}");
    assert_eq!(app.script.calls(), "t1:saved1 t2:saved1");
}

async fn a_failure_is_finished_with_no_sender_and_no_worker(app: App) {
    assert_eq!(app.post(&saved(1, "fail once")).await, 500);
    let finished = async {
        while counts(&app).await != (0, 0) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), finished).await.unwrap();
    assert_eq!(app.script.calls(), "saved1 saved1");
}

async fn copies_wait_for_the_outcome(app: App) {
    let (callback, released) = (saved(1, "wait"), std::cell::Cell::new(false));
    let copies = join_all((0..32).map(async |_| (app.post(&callback).await, released.get())));
    let release = async {
        app.script.started.acquire().await.unwrap().forget();
        tokio::time::sleep(Duration::from_millis(200)).await;
        released.set(true);
        app.script.proceed.add_permits(32);
    };
    assert_eq!(tokio::join!(copies, release).0, [(204, true); 32]);
    assert_eq!(app.script.calls(), "saved1");
}

/// Once the handler has started: drops the sender, lets the handler end, and retries.
async fn abandon<T>(app: &App, callback: &TestCallback, sender: T) {
    app.script.started.acquire().await.unwrap().forget();
    drop(sender);
    tokio::time::sleep(Duration::from_millis(200)).await;
    app.script.proceed.add_permits(1);
    app.receiver.drain().await;
    assert_eq!(app.post(callback).await, 204);
}

async fn a_hang_up_or_reset_has_one_effect(app: App) {
    for (version, reset) in [(1, false), (2, true)] {
        let callback = saved(version, "wait");
        let mut connection = Connection::start(app.address, &callback, &[]).await;
        connection.send(callback.body()).await;
        if reset {
            connection.0.get_ref().set_zero_linger().unwrap();
        }
        abandon(&app, &callback, connection).await;
    }
    assert_eq!(app.script.calls(), "saved1 saved2");
}

async fn expect_100_continue_is_honoured(app: App) {
    let callback = saved(1, "");
    let mut connection = Connection::start(app.address, &callback, &[("expect", "100-continue")]).await;
    assert_eq!(connection.status().await, 100);
    assert_eq!(connection.send(callback.body()).await.status().await, 204);
}

async fn http2_works_and_a_cancelled_stream_has_one_effect(app: App) {
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
    let send =
        |callback: &TestCallback| client.request(callback.request(&format!("http://{}/o3o/callback", app.address)));
    assert_eq!(send(&saved(1, &"x".repeat(200_000))).await.unwrap().status(), 204);
    assert_eq!(send(&saved(1, "").signed_at(Timestamp::UNIX_EPOCH)).await.unwrap().status(), 401);
    let (callback, mut stream) = (saved(2, "wait"), tokio::task::JoinSet::new());
    stream.spawn(send(&callback));
    abandon(&app, &callback, stream).await;
    assert_eq!(app.script.calls(), "saved1 saved2");
}
