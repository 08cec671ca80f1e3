//! Starting, probing and watching it.

use std::fmt::Display;

use o3o_webhook_core::testing::{GATE_SECRET, TestCallback};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::application::Application;
use crate::server::Server;
use crate::{Relay, command, logged, until};

async fn get(address: impl Display, path: &str) -> (u16, String) {
    let (mut socket, mut answer) = (tokio::net::TcpStream::connect(address.to_string()).await.unwrap(), String::new());
    socket
        .write_all(format!("GET {path} HTTP/1.1\r\nhost: relay\r\nconnection: close\r\n\r\n").as_bytes())
        .await
        .unwrap();
    socket.read_to_string(&mut answer).await.unwrap();
    (answer[9..12].parse().unwrap(), answer)
}

#[test]
fn a_wrong_setting_stops_it_and_names_the_cause() {
    let (url, secret) = ("http://127.0.0.1:1/", "O3O_RELAY_FORWARD_SECRET");
    let cases: [(&[&str], _, _); 9] = [
        (&[], None, "<--forward <URL>|--discard>"),
        (&["--discard", "--forward", url], None, "cannot be used with"),
        (&["--forward", "ftp://127.0.0.1/hunter2"], None, "needs an http:// or https:// URL"),
        (&["--forward", "http://me:hunter2@127.0.0.1/"], None, "cannot hold a user or password"),
        (&["--forward", url], Some(""), "at least 24 bytes"),
        (&["--forward", url], Some("\"whsec_hunter2\""), "base64, with no quotes"),
        (&["--discard", "--timeout", "0"], None, "would be zero"),
        (&["--discard", "--concurrency", "2", "--mode", "inline"], None, "needs --mode inbox"),
        (&["--discard", "--metrics-listen", "127.0.0.1"], None, "cannot serve metrics"),
    ];
    for (arguments, value, cause) in cases {
        let mut command = command(arguments, &[("O3O_EMBED_CALLBACK_SECRET", GATE_SECRET)]);
        let output = command.args(["--store", "memory"]).envs(value.map(|value| (secret, value))).output().unwrap();
        let printed = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && printed.contains(cause) && !printed.contains("hunter2"), "{printed}");
    }
}

#[tokio::test]
async fn it_is_healthy_but_not_ready_while_the_disk_is_full() {
    for framework in ["axum", "actix"] {
        let folder = tempfile::tempdir().unwrap();
        let relay = Server::relay(framework, "inbox", &format!("sqlite:{}/o3o.db", folder.path().display()), &[]);
        for (limit, status) in [("--fsize=unlimited:", 200), ("--fsize=1:", 503), ("--fsize=unlimited:", 200)] {
            relay.limit(limit);
            until(async || (get(relay.address, "/readyz").await.0 == status).then_some(())).await;
            assert_eq!(get(relay.address, "/healthz").await.0, 200);
        }
        logged(&relay, "not ready: the store takes no writes").await;
    }
}

#[tokio::test]
async fn a_signed_request_to_a_wrong_path_is_logged_without_its_query() {
    for framework in ["axum", "actix"] {
        let relay = Server::relay(framework, "inbox", "memory", &[]);
        assert_eq!(get(relay.address, "/unsigned").await.0, 404);
        let answer = TestCallback::saved("k", 1).post(&format!("{}/?token=hunter2", relay.url())).await.unwrap();
        assert_eq!(answer.0, 404);
        assert!(logged(&relay, "a signed request missed").await.ends_with(r#"request="POST /o3o/callback/""#));
    }
}

#[tokio::test]
async fn outcomes_are_logged_and_metrics_have_an_address_of_their_own() {
    let app = Application::start(None).await;
    app.answer(204, "");
    let relay = Relay::start(&["--forward", &app.url(), "--metrics-listen", "127.0.0.1:0"], &[]);
    relay.post(&TestCallback::saved("k", 1)).await;
    logged(&relay.server, r#"subject="k" version=1 outcome="handled""#).await;
    let address = logged(&relay.server, "metrics on ").await.replace("metrics on ", "");
    let wanted = [
        r#"o3o_webhook_events_total{event="document.saved",outcome="handled"} 1"#,
        "# HELP o3o_webhook_dead_letters Inbox entries that wait for an operator.",
        r#"o3o_webhook_dead_letters{o3o_namespace=""} 0"#,
        "o3o_webhook_handler_seconds_bucket",
    ];
    until(async || Some(get(&address, "/metrics").await.1).filter(|page| wanted.iter().all(|it| page.contains(it))))
        .await;
    assert_eq!(get(relay.server.address, "/metrics").await.0, 404);
}
