//! Closed-loop HTTP load on 127.0.0.1, from one thread, of requests that are signed beforehand.

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use o3o_webhook_core::Checksum;
use o3o_webhook_core::testing::TestCallback;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Adds users until the body is about `size` bytes, and pads the title for the rest.
pub fn padded(callback: TestCallback, size: usize) -> TestCallback {
    let users = vec![json!({ "id": "u-1000", "name": "Phạm Thu Hà" }); (size - 550) / 41];
    let callback = callback.field("users", users).field("title", "");
    let missing = size.saturating_sub(callback.body().len());
    callback.field("title", "t".repeat(missing))
}

/// A key that falls anywhere in an index, as a UUID does.
pub fn scattered(number: usize) -> String {
    format!("{:.32}", Checksum::of(number.to_string()))
}

pub fn save(key: &str, version: usize) -> TestCallback {
    // From a template, as building millions of JSON values would take longer than sending them.
    static TEMPLATE: LazyLock<String> =
        LazyLock::new(|| String::from_utf8(padded(TestCallback::saved("@", 1), 690).body().into()).unwrap());
    let body = TEMPLATE.replacen('@', key, 1).replacen(r#""version":1"#, &format!(r#""version":{version}"#), 1);
    TestCallback::raw("document.saved", body)
}

pub struct Load {
    requests: Vec<Vec<u8>>,
    connections: usize,
    /// The first digit of the status that each must get.
    expected: u8,
}

impl Load {
    pub fn new(count: usize, connections: usize, callback: impl Fn(usize) -> TestCallback) -> Self {
        Self {
            requests: (0..count).map(|index| crate::server::wire(&callback(index))).collect(),
            connections,
            expected: b'2',
        }
    }

    pub fn refused(self) -> Self {
        Self { expected: b'4', ..self }
    }

    /// Sends for two seconds, or until the requests run out. Returns how many were answered, and when it began.
    pub fn send(&self, address: SocketAddr) -> (f64, Instant) {
        let drive = async {
            let sockets = join_all((0..self.connections).map(|_| TcpStream::connect(address))).await;
            let (start, next) = (Instant::now(), Cell::new(0));
            let drivers =
                sockets.into_iter().map(|socket| self.drive(socket.unwrap(), &next, start + Duration::from_secs(2)));
            tokio::time::timeout(Duration::from_secs(30), join_all(drivers)).await.unwrap();
            (next.get() as f64, start)
        };
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        tokio::task::block_in_place(|| runtime().block_on(tokio::task::unconstrained(drive)))
    }

    /// Requests a second.
    pub fn rate(&self, address: SocketAddr) -> f64 {
        let (answered, start) = self.send(address);
        answered / start.elapsed().as_secs_f64()
    }

    async fn drive(&self, mut socket: TcpStream, next: &Cell<usize>, stop: Instant) {
        socket.set_nodelay(true).unwrap();
        let mut answer = Vec::with_capacity(1024);
        while let Some(request) = self.requests.get(next.get()).filter(|_| Instant::now() < stop) {
            next.set(next.get() + 1);
            socket.write_all(request).await.unwrap();
            answer.clear();
            // An answer is either a bare head or ends in our JSON.
            while !(answer.ends_with(b"}}")
                || answer.ends_with(b"\r\n\r\n") && !answer.windows(4).any(|it| it == b"json"))
            {
                assert!(socket.read_buf(&mut answer).await.unwrap() > 0);
            }
            assert_eq!(answer[9], self.expected, "{}", String::from_utf8_lossy(&answer));
        }
    }
}
