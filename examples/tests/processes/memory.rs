//! The relay's peak memory while the application is down and every body is close to the limit of 1 MiB.

use axum::http::StatusCode;
use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Inbox, store};
use tokio::task::JoinSet;

use crate::replicas::POSTGRES;
use crate::server::Server;
use crate::{post, sqlite, until_inbox_is_empty};

/// 200 MB.
const MAX_PEAK_MIB: f64 = 190.7;
/// Their bodies alone exceed `MAX_PEAK_MIB`.
const EVENT_COUNT: usize = 240;
const CONNECTION_COUNT: usize = 8;

/// Returns the URL of an application that answers every request with `status`.
async fn start_application(status: StatusCode) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let router = axum::Router::new().fallback(async move |_: axum::body::Bytes| status);
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

/// Half of the events are one document's, and each of the others has its own.
async fn send_events(url: &str) {
    let mut connections = JoinSet::new();
    for first_index in 0..CONNECTION_COUNT {
        let url = url.to_owned();
        connections.spawn(async move {
            for index in (first_index..EVENT_COUNT).step_by(CONNECTION_COUNT) {
                let key = if first_index % 2 == 0 { "shared".to_owned() } else { format!("key-{index}") };
                let callback = TestCallback::saved(&key, index as u64 + 1).field("padding", "x".repeat(1_040_000));
                // Like O3O, it makes up to three attempts to get a response.
                for _ in 0..3 {
                    if post(&url, &callback).await != 0 {
                        break;
                    }
                }
            }
        });
    }
    connections.join_all().await;
}

async fn check_peak_memory(framework: &str, mode: &str, store: &str) {
    let namespace = fastrand::u64(..).to_string();
    let start_relay =
        |url: String| Server::relay(framework, mode, store, &["--forward", &url, "--namespace", &namespace]);
    let check_peak = |relay: Server, phase| {
        let peak = relay.memory("VmHWM");
        println!("{framework}, {mode}, {phase}: {peak:.0} MiB");
        assert!(peak <= MAX_PEAK_MIB, "{framework}, {mode}, {phase}: {peak:.0} MiB");
    };
    let relay = start_relay(start_application(StatusCode::SERVICE_UNAVAILABLE).await);
    send_events(&relay.url()).await;
    check_peak(relay, "outage");
    let inbox = Inbox::new(store::open_existing(store).await.unwrap()).namespace(&namespace);
    let counts = inbox.count().await.unwrap();
    assert_eq!(counts.ready + counts.retrying, EVENT_COUNT as u64);

    if mode == "inbox" {
        let relay = start_relay(start_application(StatusCode::OK).await);
        until_inbox_is_empty(store, &namespace).await;
        check_peak(relay, "backlog");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn inbox_backlog_stays_within_memory_limit_on_sqlite() {
    let (_directory, store) = sqlite();
    check_peak_memory("axum", "inbox", &store).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn inline_failures_stay_within_memory_limit_on_sqlite() {
    for framework in ["axum", "actix"] {
        let (_directory, store) = sqlite();
        check_peak_memory(framework, "inline", &store).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres"]
async fn both_modes_stay_within_memory_limit_on_postgres() {
    let _exclusive = POSTGRES.lock().await;
    for mode in ["inbox", "inline"] {
        check_peak_memory("axum", mode, &std::env::var("O3O_TEST_POSTGRES").unwrap()).await;
    }
}
