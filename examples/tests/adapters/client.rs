//! HTTP by hand, for requests that a well-behaved client would not send.

use std::net::SocketAddr;

use o3o_webhook_core::testing::TestCallback;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

pub struct Connection(pub BufReader<TcpStream>);

impl Connection {
    /// Sends the callback's headers, after `changes`. An empty value removes a header.
    pub async fn start(address: SocketAddr, callback: &TestCallback, changes: &[(&'static str, &str)]) -> Self {
        let mut headers = callback.headers();
        headers.retain(|(name, _)| changes.iter().all(|(changed, _)| changed != name));
        headers.extend(
            changes.iter().filter(|(_, value)| !value.is_empty()).map(|&(name, value)| (name, value.to_owned())),
        );
        let lines: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let mut connection = Self(BufReader::new(TcpStream::connect(address).await.unwrap()));
        connection.0.get_ref().set_nodelay(true).unwrap();
        connection.send(format!("POST /o3o/callback HTTP/1.1\r\nhost: app\r\n{lines}\r\n")).await;
        connection
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        // The server may already have refused and closed.
        let _ = self.0.write_all(bytes.as_ref()).await;
        self
    }

    pub async fn send_chunked(&mut self, body: &[u8], size: usize) -> &mut Self {
        for chunk in body.chunks(size).chain([&[][..]]) {
            self.send([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat()).await;
        }
        self
    }

    pub async fn head(&mut self) -> String {
        let mut head = String::new();
        while self.0.read_line(&mut head).await.unwrap() > 2 {}
        head
    }

    pub async fn status(&mut self) -> u16 {
        self.head().await[9..12].parse().unwrap()
    }
}
