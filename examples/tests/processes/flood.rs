//! Thousands of unsigned requests at once, against a relay with a cap on its memory.

use std::sync::Arc;
use std::time::Duration;

use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Secrets, Sender};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::server::{Server, head};
use crate::{post, sqlite};

const STRANGERS: usize = 4000;
const CAP_MIB: usize = 512;

/// Requests with well-formed headers and the wrong secret. Unchecked, these would hold 2 GiB.
fn forgeries() -> [Arc<[u8]>; 4] {
    let request = |declared: usize, sent: usize, chunked: bool| {
        let forged = TestCallback::raw("document.saved", vec![b' '; declared])
            .signed_with(Secrets::new(Sender::Gate, "?").unwrap());
        let mut head = head(&forged);
        if chunked {
            head = head.replace(&format!("content-length: {declared}"), "transfer-encoding: chunked")
                + &format!("{declared:x}\r\n");
        }
        [head.as_bytes(), &forged.body()[..sent]].concat().into()
    };
    const MIB: usize = 1 << 20;
    [
        request(700, 10, false),
        request(MIB, MIB - 1, false),
        request(2 * MIB, MIB, false),
        request(2 * MIB, MIB + 1, true),
    ]
}

#[tokio::test(flavor = "multi_thread")]
async fn strangers_take_bounded_memory_and_log_and_shut_out_nobody() {
    let own_limit = std::process::Command::new("prlimit")
        .args(["--pid", &std::process::id().to_string(), "--nofile=8192:"])
        .status();
    assert!(own_limit.unwrap().success(), "this test needs 8,192 open files");
    for framework in ["axum", "actix"] {
        let (_folder, store) = sqlite();
        let relay = Server::relay(framework, "inline", &store, &[]);
        relay.limit(&format!("--data={}:", CAP_MIB << 20));
        let mut strangers = JoinSet::new();
        for request in forgeries().into_iter().cycle().take(STRANGERS) {
            let mut socket = tokio::net::TcpStream::connect(relay.address).await.unwrap();
            strangers.spawn(tokio::time::timeout(Duration::from_secs(60), async move {
                // The relay may refuse and reset at any point.
                let mut status = [0; 12];
                let _ = socket.write_all(&request).await;
                let _ = socket.read_exact(&mut status).await;
                assert_ne!(status[9], b'2');
            }));
        }
        let mut honest = 0;
        while !strangers.is_empty() {
            honest += 1;
            let status = post(&relay.url(), &TestCallback::saved("k", honest)).await;
            assert!((200..300).contains(&status), "{framework}: {status}\n{}", relay.log.lock().unwrap());
            tokio::time::sleep(Duration::from_millis(100)).await;
            std::iter::from_fn(|| strangers.try_join_next()).for_each(|stranger| stranger.unwrap().unwrap());
        }
        let (peak, lines) = (relay.memory("VmHWM"), relay.log.lock().unwrap().lines().count());
        println!("{framework}: {honest} honest callbacks, peak {peak:.0} MiB, {lines} log lines");
        assert!((1..200).contains(&lines), "{lines} log lines");
    }
}
