//! Plays the life of a document at the axum example, over real HTTP and on SQLite, and checks each outcome.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use o3o_webhook_axum::auth::EmbedTokens;
use o3o_webhook_axum::testing::{self, StandIn, TestCallback};
use o3o_webhook_axum::{Delivery, Downloader, Receiver, Secrets, Sender, SqliteStore, Worker};
use o3o_webhook_examples::{axum_app, library::Library, shelf::Shelf};
use tokio::task::JoinHandle;

const NAME: &str = "Kế hoạch 2027.docx";

#[derive(Clone)]
struct Demo {
    o3o: Arc<StandIn>,
    library: Library,
    callback_url: String,
    seen: Arc<Mutex<Vec<String>>>,
    /// Makes the handler wait before it stores anything, as if a download had stalled.
    is_stuck: Arc<AtomicBool>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let demo = Demo::start(folder.path()).await?;
    let (o3o, library, worker) = (&demo.o3o, &demo.library, demo.start_worker());
    library.upload(NAME, "empty").await?;

    let key = demo.open().await?;
    println!("Somebody opens {NAME:?}, and gets the key {key}.\n{:<28}{:<8}The handler saw", "O3O sent", "Answer");
    let [v1, v2, v3] = ["outline", "draft", "second draft"].map(|text| o3o.save(&key, text));
    let [v4, closed] = o3o.leave(&key, "final text");
    let forged = TestCallback::saved(&key, 9).signed_with(Secrets::new(Sender::Gate, "a stranger's guess")?);
    demo.send("save 1", &v1, 204, "saved 1").await?;
    demo.send("save 1 again (a retry)", &v1, 204, "nothing").await?;
    demo.send("save 3", &v3, 204, "saved 3").await?;
    demo.send("save 2, late", &v2, 204, "nothing").await?;
    demo.send("a forged save 9", &forged, 401, "nothing").await?;
    demo.send("closed, ahead of save 4", &closed, 204, "saved 4 (recovered), closed 4").await?;
    demo.send("save 4, at last", &v4, 204, "nothing").await?;
    demo.holds("final text").await?;

    let (first, key) = (key, demo.open().await?);
    ensure!(key != first, "a closed key is retired");
    println!("\nThe next person gets a new key, edits and leaves. The download of that save is stuck.");
    demo.is_stuck.store(true, SeqCst);
    for callback in o3o.leave(&key, "with a summary") {
        callback.post(&demo.callback_url).await?;
    }
    ensure!(demo.open().await? == key, "a new key would open the old content");
    println!("Whoever opens it now gets the same key, and so O3O's working copy. Then the worker crashes.");
    worker.abort();
    let _ = worker.await;
    demo.is_stuck.store(false, SeqCst);
    let _worker = demo.start_worker();
    demo.settle("(nothing: a new worker)", "", "saved 1, closed 1").await?;
    demo.holds("with a summary").await?;
    ensure!(demo.open().await? == key, "somebody is editing under it");

    println!("\nA file is uploaded over the document, while that person goes on typing.");
    library.upload(NAME, "the uploaded file").await?;
    demo.send("save 2", &o3o.save(&key, "typed meanwhile"), 204, "nothing").await?;
    demo.holds("the uploaded file").await?;
    let conflict = library.shelf.conflicts(NAME).await?.pop().context("the save is kept as a conflict")?;
    ensure!(library.shelf.read(&conflict).await?.as_deref() == Some(b"typed meanwhile"), "it has its file");
    println!("Kept as a conflict: \"typed meanwhile\".\n\nEvery outcome was right.");
    Ok(())
}

impl Demo {
    async fn start(folder: &std::path::Path) -> anyhow::Result<Self> {
        let (o3o, listener) = (StandIn::start().await?, tokio::net::TcpListener::bind("127.0.0.1:0").await?);
        let own_url = format!("http://{}", listener.local_addr()?);
        let receiver = Receiver::builder(testing::secrets(), SqliteStore::open(folder.join("o3o.db"))?);
        // A short lease, so that nobody has to watch a crashed worker's run out.
        let receiver = receiver.clock(o3o.clock()).lease(Duration::from_secs(2));
        let shelf = Shelf::open(folder.to_owned(), Downloader::new(o3o.url())?)?;
        let library = Library::new(receiver, shelf, EmbedTokens::new(testing::JWT_SECRET)?, &own_url)?;
        tokio::spawn(axum::serve(listener, axum_app::app(library.clone())).into_future());
        let (seen, is_stuck) = Default::default();
        Ok(Self { o3o: Arc::new(o3o), library, callback_url: own_url + "/o3o/callback", seen, is_stuck })
    }

    fn start_worker(&self) -> JoinHandle<()> {
        let demo = self.clone();
        let handler = async move |delivery: Delivery| {
            if demo.is_stuck.load(SeqCst) {
                pending::<()>().await;
            }
            demo.library.shelf.apply(delivery.0.clone()).await?;
            demo.seen.lock().expect("no panic under the lock").push(label(&delivery));
            Ok(())
        };
        tokio::spawn(Worker::new(self.library.receiver.clone(), handler).run(pending::<()>()))
    }

    async fn open(&self) -> anyhow::Result<String> {
        let token = self.library.editor_token(NAME).await?.context("the document exists")?;
        Ok(self.o3o.open_editor(token.expose())?.document.key)
    }

    async fn send(&self, what: &str, callback: &TestCallback, right_status: u16, effect: &str) -> anyhow::Result<()> {
        let (status, _) = callback.post(&self.callback_url).await?;
        ensure!(status == right_status, "{what} was answered {status}, not {right_status}");
        self.settle(what, status.as_str(), effect).await
    }

    async fn settle(&self, what: &str, status: &str, right_effect: &str) -> anyhow::Result<()> {
        testing::idle(&self.library.receiver).await;
        let events = std::mem::take(&mut *self.seen.lock().expect("no panic under the lock"));
        let effect = if events.is_empty() { "nothing".to_owned() } else { events.join(", ") };
        println!("{what:<28}{status:<8}{effect}");
        ensure!(effect == right_effect, "expected {right_effect}");
        Ok(())
    }

    async fn holds(&self, right: &str) -> anyhow::Result<()> {
        let content = String::from_utf8(self.library.content(NAME).await?.unwrap_or_default())?;
        println!("On disk, verified: {content:?}.");
        ensure!(content == right, "expected {right:?}");
        Ok(())
    }
}

fn label(delivery: &Delivery) -> String {
    let name = delivery.event().name().trim_start_matches("document.");
    let version = delivery.event().document().map(|document| format!(" {}", document.version)).unwrap_or_default();
    format!("{name}{version}{}", if delivery.is_recovered() { " (recovered)" } else { "" })
}
