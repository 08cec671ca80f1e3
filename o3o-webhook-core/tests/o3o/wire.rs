//! A server that says exactly what a test tells it to, however wrong.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

#[derive(Clone, Copy, PartialEq)]
pub enum Then {
    Close,
    Stall,
    Ramble,
}

pub struct Wire {
    pub url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

pub fn answer(status: &str, body: &str) -> (String, Then) {
    (format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()), Then::Close)
}

impl Wire {
    /// Gives these answers in turn, then the last one for ever.
    pub async fn start(answers: impl Into<Vec<(String, Then)>>) -> Self {
        let (listener, answers) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), answers.into());
        let wire = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = wire.requests.clone();
        tokio::spawn(async move {
            for (text, then) in answers.iter().chain(answers.last().into_iter().cycle()).cloned() {
                let (mut socket, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
                while socket.read_line(&mut head).await.unwrap() > 2 {}
                let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                socket.read_exact(&mut vec![0; length.unwrap_or(0)]).await.unwrap();
                requests.lock().push(head);
                tokio::spawn(async move {
                    socket.write_all(text.as_bytes()).await.unwrap();
                    while then == Then::Ramble && socket.write_all(&[b'x'; 4096]).await.is_ok() {}
                    if then == Then::Stall {
                        std::future::pending::<()>().await;
                    }
                });
            }
        });
        wire
    }

    /// The head of each request so far.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().clone()
    }
}
