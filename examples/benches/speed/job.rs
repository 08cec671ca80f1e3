//! The whole job: from a callback to a verified, synced file and its revision row, on SQLite.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use o3o_webhook_core::testing::{self, JWT_SECRET, StandIn};
use o3o_webhook_core::{Checksum, Receiver, store};
use rusqlite::Connection;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::baseline::{self, Database, Save};
use crate::load::Load;
use crate::requests::{Kind, Place};
use crate::server::Server;

/// As many as a worker runs.
const AT_ONCE: usize = 32;

pub async fn run() {
    for (size, count) in [(50 << 10, 3000), (20 << 20, 12)] {
        // All are kept, as ext4 is slow to create files just after many were removed.
        let (mut rounds, mut places) = (vec![Vec::new(); 5], Vec::new());
        for round in &mut rounds {
            let apps = [env!("CARGO_BIN_EXE_axum-app"), env!("CARGO_BIN_EXE_actix-app")].map(Command::new);
            for program in [crate::own_program(&["serve-job"])].into_iter().chain(apps) {
                let place = Place::new(Kind::Sqlite).await;
                round.push(rate(program, &place, size, count).await);
                places.push(place);
            }
            let place = Place::new(Kind::Sqlite).await;
            round.push(files_alone(place.folder.path(), size, count));
            places.push(place);
        }
        crate::report(
            &format!("Documents of {} KiB", size >> 10),
            "/s",
            &["by hand", "axum", "actix", "the files alone"],
            &rounds,
        );
    }
}

/// One save for each of `count` documents.
async fn rate(mut program: Command, place: &Place, size: usize, count: usize) -> f64 {
    let o3o = StandIn::start().await.unwrap();
    let documents = Receiver::new(testing::secrets(), store::open(&place.location).await.unwrap()).documents();
    let keys = try_join_all((0..count).map(async |id| documents.open(&id.to_string()).await)).await.unwrap();
    drop(documents);
    let load = Load::new(count, count.min(64), |index| {
        let mut content = vec![0; size];
        fastrand::fill(&mut content);
        o3o.save(&keys[index], content)
    });
    let variables = [("O3O_URL", o3o.url()), ("O3O_EMBED_JWT_SECRET", JWT_SECRET), ("APP_LISTEN", "127.0.0.1:0")];
    let server = Server::start(program.envs(variables).current_dir(&place.folder));
    let database = Connection::open(place.folder.path().join("o3o.db")).unwrap();
    let (answered, start) = load.send(server.address);
    while database.query_row("SELECT count(*) FROM revisions", [], |row| row.get::<_, f64>(0)).unwrap() < answered {
        assert!(start.elapsed() < Duration::from_secs(60), "{}", server.log.lock().unwrap());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    answered / start.elapsed().as_secs_f64()
}

/// What the disk allows, with no request, download, hash or database.
fn files_alone(folder: &Path, size: usize, count: usize) -> f64 {
    let (content, start) = (&vec![1; size], Instant::now());
    std::thread::scope(|scope| {
        for first in 0..AT_ONCE {
            let write = |index: usize| write_durably(folder, &index.to_string(), content).unwrap();
            scope.spawn(move || (first..count).step_by(AT_ONCE).for_each(write));
        }
    });
    count as f64 / start.elapsed().as_secs_f64()
}

fn write_durably(folder: &Path, name: &str, content: &[u8]) -> std::io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(folder.join(name))?;
    std::fs::File::open(folder)?.sync_all()
}

/// The baseline, with a download after each save.
pub async fn serve_by_hand() {
    std::fs::create_dir("files").unwrap();
    let (database, slots) = (baseline::sqlite("o3o.db"), Arc::new(Semaphore::new(AT_ONCE)));
    database.lock().unwrap().execute_batch("CREATE TABLE revisions (key text, version bigint, sha256 text)").unwrap();
    let (client, shared) = (Client::builder(TokioExecutor::new()).build_http(), database.clone());
    let fetch_later = move |save| {
        let (client, database, slots) = (client.clone(), shared.clone(), slots.clone());
        tokio::spawn(async move {
            let _slot = slots.acquire().await;
            fetch(&client, database, save).await.unwrap();
        });
    };
    baseline::listen(baseline::route(Database::Sqlite(database), Arc::new(fetch_later))).await;
}

async fn fetch(
    client: &Client<HttpConnector, Empty<Bytes>>,
    database: Arc<Mutex<Connection>>,
    save: Save,
) -> anyhow::Result<()> {
    let content = client.get(save.url.parse()?).await?.into_body().collect().await?.to_bytes();
    let store = move || {
        anyhow::ensure!(Checksum::of(&content).to_string() == save.sha256);
        write_durably(Path::new("files"), &save.sha256, &content)?;

        let mut database = database.lock().unwrap();
        let (transaction, row) = (database.transaction()?, (&save.key, save.version, &save.sha256));
        transaction.prepare_cached("INSERT INTO revisions VALUES (?, ?, ?)")?.execute(row)?;
        transaction.prepare_cached("DELETE FROM to_fetch WHERE key = ? AND version = ?")?.execute((row.0, row.1))?;
        Ok(transaction.commit()?)
    };
    spawn_blocking(store).await?
}
