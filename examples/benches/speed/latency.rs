//! Postgres at a distance, as in a cloud.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::requests::{Kind, compare_through, rotating};

pub async fn run() {
    for millis in [1, 5, 20] {
        for (connections, title) in [(64, "64 connections"), (1, "one connection")] {
            let delayed = |location: &str| behind_proxy(location, Duration::from_millis(millis));
            let title = format!("{millis} ms more for a round trip, {title}");
            compare_through(&title, Kind::Postgres, &rotating(connections, 0), &["axum"], delayed).await;
        }
    }
}

/// Threads, as Tokio's timers count whole milliseconds.
fn behind_proxy(location: &str, delay: Duration) -> String {
    let server = location.split(['@', '/']).nth(3).unwrap().to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let location = location.replace(&server, &listener.local_addr().unwrap().to_string());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(&server).unwrap();
            pipe(client.try_clone().unwrap(), server.try_clone().unwrap(), delay);
            thread::spawn(move || {
                client.set_nodelay(true).unwrap();
                std::io::copy(&mut &server, &mut &client)
            });
        }
    });
    location
}

fn pipe(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (sender, chunks) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        to.set_nodelay(true)?;
        for (due, chunk) in chunks {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&chunk)?;
        }
        to.shutdown(Shutdown::Both)
    });
}
