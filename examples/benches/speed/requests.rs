//! Both adapters in both modes, beside the baseline, for several shapes of traffic.

use std::time::Duration;

use deadpool_postgres::tokio_postgres::{self, NoTls};
use o3o_webhook_core::testing::TestCallback;
use o3o_webhook_core::{Inbox, Secrets, Sender, store};

use crate::load::{Load, padded, save, scattered};
use crate::server::Server;

const COUNT: usize = 100_000;
const ROUNDS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Memory,
    Sqlite,
    Postgres,
}

/// A new, empty store.
pub struct Place {
    pub location: String,
    pub folder: tempfile::TempDir,
}

impl Place {
    pub async fn new(kind: Kind) -> Self {
        Self::named(kind, "").await
    }

    /// On Postgres, it replaces the last one with that name.
    pub async fn named(kind: Kind, name: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let location = match kind {
            Kind::Memory => "memory".to_owned(),
            Kind::Sqlite => format!("sqlite:{}/o3o.db", folder.path().display()),
            Kind::Postgres => {
                let url = std::env::var("O3O_TEST_POSTGRES").expect("run this under .ci/postgres");
                let (client, connection) = tokio_postgres::connect(&url, NoTls).await.unwrap();
                tokio::spawn(connection);
                for sql in [
                    format!("DROP DATABASE IF EXISTS bench{name} WITH (FORCE)"),
                    format!("CREATE DATABASE bench{name}"),
                ] {
                    client.batch_execute(&sql).await.unwrap();
                }
                format!("{}/bench{name}?sslmode=disable", url.rsplit_once('/').unwrap().0)
            }
        };
        Self { location, folder }
    }

    pub async fn until_inbox_is_empty(&self) {
        let inbox = Inbox::new(store::open_existing(&self.location).await.unwrap());
        let emptied = async {
            while !inbox.list(0, 1).await.unwrap().is_empty() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(300), emptied).await.unwrap();
    }
}

pub fn rotating(connections: usize, first: usize) -> Load {
    Load::new(COUNT, connections, |index| save(&format!("report-{:05}", index % 10_000), (first + index) / 10_000 + 1))
}

pub async fn memory() {
    compare("10,000 documents in turn", Kind::Memory, &rotating(64, 0)).await;
    let stranger = Secrets::new(Sender::Gate, "a guess").unwrap();
    let (place, forged) = (
        Place::new(Kind::Memory).await,
        Load::new(COUNT, 64, |_| save("k", 1).signed_with(stranger.clone())).refused(),
    );
    // The bare route refuses nothing, so here the rival is the hand-written receiver.
    let by_hand = Place::new(Kind::Sqlite).await;
    let relay = |framework| Server::relay(framework, "inline", &place.location, &[]);
    let servers = [baseline(&by_hand.location), relay("axum"), relay("actix")];
    let rounds: Vec<_> =
        (0..ROUNDS).map(|_| servers.iter().map(|server| forged.rate(server.address)).collect()).collect();
    crate::report("A flood of forged requests", "/s", &["baseline", "axum", "actix"], &rounds);
}

/// With `words`, only the shapes whose title has one of them.
pub async fn shapes(kind: Kind, words: &[&str]) {
    let compare = async |title: &str, kind, load: &Load| {
        if words.is_empty() || words.iter().any(|word| title.contains(word)) {
            compare(title, kind, load).await;
        }
    };
    compare("10,000 documents in turn", kind, &rotating(64, 0)).await;
    compare("The same, on one connection", kind, &rotating(1, 0)).await;
    compare("Every key new and scattered", kind, &Load::new(COUNT, 64, |index| save(&scattered(index), 1))).await;
    compare("One hot key", kind, &Load::new(10_000, 64, |index| save("hot", index + 1))).await;
    let repeated = |index| {
        save(&scattered(index / 10_000 * 1000 + index % 1000), 1)
            .delivery_id(scattered(index / 10_000 * 1000 + index % 1000))
    };
    compare("Nine in ten are duplicates", kind, &Load::new(COUNT, 64, repeated)).await;
    compare(
        "Bodies of 16 KiB",
        kind,
        &Load::new(20_000, 64, |index| padded(TestCallback::saved(&scattered(index), 1), 16 << 10)),
    )
    .await;
}

fn baseline(location: &str) -> Server {
    Server::start(&mut crate::own_program(&["serve-baseline", location]))
}

async fn compare(title: &str, kind: Kind, load: &Load) {
    compare_through(title, kind, load, &["axum", "actix"], str::to_owned).await;
}

/// `reach` gives the location by which a server reaches its store.
pub async fn compare_through(
    title: &str,
    kind: Kind,
    load: &Load,
    frameworks: &[&str],
    reach: impl Fn(&str) -> String,
) {
    let mut names = vec!["baseline".to_owned()];
    let mut rounds = Vec::new();
    for round in 0..ROUNDS {
        let place = Place::new(kind).await;
        let mut rates = vec![load.rate(baseline(&reach(&place.location)).address)];
        for (framework, mode) in
            ["inline", "inbox"].into_iter().flat_map(|mode| frameworks.iter().map(move |it| (it, mode)))
        {
            let place = Place::new(kind).await;
            let relay = Server::relay(framework, mode, &reach(&place.location), &[]);
            let (answered, start) = load.send(relay.address);
            let mut note = |suffix| {
                rates.push(answered / start.elapsed().as_secs_f64());
                names.extend((round == 0).then(|| format!("{framework} {mode}{suffix}")));
            };
            note("");
            if mode == "inbox" && kind != Kind::Memory {
                place.until_inbox_is_empty().await;
                note(", until handled");
            }
        }
        rounds.push(rates);
    }
    crate::report(title, "/s", &names.iter().map(String::as_str).collect::<Vec<_>>(), &rounds);
}
