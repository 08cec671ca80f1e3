//! A worker with nothing to do: what it costs, and how soon it starts on what another store handle records.

use std::time::{Duration, Instant};

use futures_util::stream;
use o3o_webhook_core::testing::{self, TestCallback};
use o3o_webhook_core::{Address, Receiver, Tenants, Worker, store};
use tokio::time::sleep;

use crate::load::save;
use crate::requests::{Kind, Place};

/// The time that this process's threads have spent on a processor.
fn busy() -> Duration {
    let of_thread = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    };
    Duration::from_nanos(std::fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(of_thread).sum())
}

/// Each tenant has had a callback handled.
pub async fn idle() {
    for count in [1, 1000] {
        let place = Place::new(Kind::Sqlite).await;
        let tenants =
            Tenants::new(|it| Some(it.segment(0)?.to_owned()), async |_| anyhow::Ok(Some(testing::secrets())));
        let receiver = Receiver::for_tenants(tenants, store::open(&place.location).await.unwrap()).build().unwrap();
        let measure = async {
            for tenant in 0..count {
                send(&receiver, &format!("/{tenant}"), save("k", 1)).await;
            }
            testing::idle(&receiver).await;
            // Until the runtime's spare threads have ended, as their time ends with them.
            sleep(Duration::from_secs(11)).await;
            let before = busy();
            sleep(Duration::from_secs(15)).await;
            println!("{count} tenants: {:.2}% of a core", busy().abs_diff(before).as_secs_f64() / 15.0 * 100.0);
        };
        Worker::new(receiver.clone(), async |_| Ok(())).run(measure).await;
    }
}

pub async fn send(receiver: &Receiver, path: &str, callback: TestCallback) {
    let (request, body) = (callback.request(path), stream::iter([anyhow::Ok(callback.body())]));
    let delivery = receiver.receive_at(Address::new("app", path), request.headers(), body).await.unwrap();
    receiver.enqueue(delivery).await.unwrap();
}

/// Two handles on one file share nothing else, as with two processes.
pub async fn handover() {
    let place = Place::new(Kind::Sqlite).await;
    let open = async || Receiver::new(testing::secrets(), store::open(&place.location).await.unwrap());
    let (recorder, (started, mut starts)) = (open().await, tokio::sync::mpsc::unbounded_channel());
    let measure = async {
        let mut waits = Vec::new();
        for version in 1..=200 {
            sleep(Duration::from_micros(fastrand::u64(10_000..30_000))).await;
            recorder.enqueue(save("k", version).delivery()).await.unwrap();
            let (recorded, start): (_, Instant) = (Instant::now(), starts.recv().await.unwrap());
            waits.push(start.duration_since(recorded).as_secs_f64() * 1000.0);
        }
        println!("from recorded to started: a median of {:.1} ms", crate::median(waits));
    };
    Worker::new(open().await, async move |_| Ok(started.send(Instant::now())?)).run(measure).await;
}
