//! What happens as the store, the backlog and the running time grow.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use o3o_webhook_core::testing;
use o3o_webhook_core::{HandlerError, Receiver, Selection, Worker, store};

use crate::load::{Load, save, scattered};
use crate::requests::{Kind, Place, rotating};
use crate::server::Server;

async fn receiver(place: &Place) -> Receiver {
    Receiver::new(testing::secrets(), store::open(&place.location).await.unwrap())
}

pub async fn keys() {
    let mut stores = Vec::new();
    for keys in [100_000, 1_000_000] {
        let place = Place::new(Kind::Sqlite).await;
        let receiver = receiver(&place).await;
        let handle =
            |index| receiver.handle(save(&scattered(index), 1).delivery(), async |_| Ok::<_, HandlerError>(()));
        stream::iter(0..keys).map(handle).buffered(500).for_each(async |outcome| drop(outcome.unwrap())).await;
        stores.push((keys, place));
    }
    for (series, mode) in ["inline", "inbox"].into_iter().enumerate() {
        let relays: Vec<_> =
            stores.iter().map(|(_, place)| Server::relay("axum", mode, &place.location, &[])).collect();
        let mut rounds = vec![Vec::new(); 7];
        for (number, round) in rounds.iter_mut().enumerate() {
            for ((keys, place), relay) in stores.iter().zip(&relays) {
                // Distinct keys from all over the store, so that every request is a commit.
                let load = Load::new(50_000, 64, |index| {
                    save(&scattered((number * 50_000 + index) % keys), 2 + series * 7 + number)
                });
                round.push(load.rate(relay.address));
                place.until_inbox_is_empty().await;
            }
        }
        crate::report(&format!("Saves of scattered keys, {mode}"), "/s", &["100,000 keys", "1,000,000 keys"], &rounds);
    }
}

pub async fn backlogs() {
    let postgres = std::env::var_os("O3O_TEST_POSTGRES").map(|_| ("Postgres", Kind::Postgres));
    for (name, kind) in [("memory", Kind::Memory), ("SQLite", Kind::Sqlite)].into_iter().chain(postgres) {
        let mut rounds = Vec::new();
        for _ in 0..3 {
            rounds.push(vec![backlog(kind, 1000).await, backlog(kind, 10_000).await]);
        }
        crate::report(&format!("A backlog under one key, {name}"), "ms", &["1,000 saves", "10,000 saves"], &rounds);
    }
}

async fn backlog(kind: Kind, saves: usize) -> f64 {
    let place = Place::new(kind).await;
    let receiver = receiver(&place).await;
    // One by one, as concurrent calls have no order and would make some saves stale.
    for version in 1..=saves {
        receiver.enqueue(save("hot", version).delivery()).await.unwrap();
    }
    let ((handled, mut events), start) = (tokio::sync::mpsc::unbounded_channel(), Instant::now());
    let all_handled = async {
        for _ in 0..saves {
            tokio::time::timeout(Duration::from_secs(10), events.recv()).await.unwrap();
        }
    };
    Worker::new(receiver, async move |_| Ok(handled.send(())?)).run(all_handled).await;
    start.elapsed().as_secs_f64() * 1000.0
}

pub async fn drain() {
    let place = Place::new(Kind::Sqlite).await;
    let receiver = receiver(&place).await;
    let enqueue = |index: usize| receiver.enqueue(save(&scattered(index % 250_000), index / 250_000 + 1).delivery());
    stream::iter(0..1_000_000).map(enqueue).buffered(500).for_each(async |recorded| recorded.unwrap()).await;
    let (relay, start) = (Server::relay("axum", "inbox", &place.location, &[]), Instant::now());
    place.until_inbox_is_empty().await;
    println!("1,000,000 entries drained in {:.0?}, with a peak of {:.1} MiB", start.elapsed(), relay.memory("VmHWM"));
}

/// What `o3o-webhook inbox retry --all` does, for a backlog that is spread out and for one that is not.
pub async fn retry() {
    for (entries, documents) in [(100_000_usize, 100_000_usize), (100_000, 1), (10_000, 1)] {
        let place = Place::new(Kind::Sqlite).await;
        let receiver = receiver(&place).await;
        let enqueue =
            |index: usize| receiver.enqueue(save(&scattered(index % documents), index / documents + 1).delivery());
        stream::iter(0..entries).map(enqueue).buffered(500).for_each(async |recorded| recorded.unwrap()).await;
        let start = Instant::now();
        let tally = receiver.inbox().select(Selection::all()).await.unwrap().retry(drop).await.unwrap();
        println!("{} entries of {documents} documents retried in {:.1?}", tally.changed, start.elapsed());
    }
}

/// Five minutes of load on one server for each mode at once, with short pauses to sign the next requests.
pub async fn soak() {
    let places = [Place::new(Kind::Sqlite).await, Place::new(Kind::Sqlite).await];
    let relays = [("inbox", &places[0]), ("inline", &places[1])];
    let relays = relays.map(|(mode, place)| (mode, place, Server::relay("axum", mode, &place.location, &[])));
    let (start, mut first) = (Instant::now(), 0);
    for minute in 1..=5 {
        while start.elapsed() < Duration::from_secs(60 * minute) {
            let load = rotating(64, first);
            std::thread::scope(|scope| {
                relays.iter().for_each(|(_, _, relay)| drop(scope.spawn(|| load.send(relay.address))))
            });
            first += 100_000;
        }
        for (mode, place, relay) in &relays {
            let wal = place.folder.path().join("o3o.db-wal").metadata().unwrap().len() >> 20;
            let (now, peak) = (relay.memory("VmRSS"), relay.memory("VmHWM"));
            println!("{mode}, minute {minute}: memory {now:.1} MiB (peak {peak:.1}), WAL {wal} MiB");
        }
    }
}
