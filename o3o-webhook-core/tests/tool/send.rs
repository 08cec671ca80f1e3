use o3o_webhook_core::auth::ApiKey;
use o3o_webhook_core::{Downloader, Event, MemoryStore, Receiver, Worker, testing};

use crate::{app, tool, tool_with};

fn receiver() -> Receiver {
    Receiver::new(testing::secrets(), MemoryStore::new())
}

#[tokio::test]
async fn send_delivers_each_kind_of_event() {
    let (url, seen) = app::start(receiver(), true).await;
    for kind in ["saved", "closed", "job-done", "job-failed"] {
        assert!(tool(&["send", kind, "--to", &url, "--key", "鍵", "--version", "4"]).await.ok().contains("200 OK"));
    }
    let names: Vec<_> =
        seen.lock().iter().map(|it| format!("{} {}", it.event().name(), it.event().subject().unwrap())).collect();
    assert_eq!(names, ["document.saved 鍵", "document.closed 鍵", "job.done 鍵", "job.failed 鍵"]);
}

#[tokio::test]
async fn send_fails_with_the_cause() {
    let (url, seen) = app::start(receiver(), true).await;
    let send = async |kind, secret| {
        tool_with(&["send", kind, "--to", &url], "", &[("O3O_EMBED_CALLBACK_SECRET", secret)]).await
    };
    assert!(send("saved", "wrong").await.fails_with("2xx").contains("401 Unauthorized"));
    send("saved", "").await.fails_with("set O3O_EMBED_CALLBACK_SECRET");
    send("job-done", "CHANGE_ME").await.fails_with("O3O_EMBED_CALLBACK_SECRET still contains CHANGE_ME");
    tool(&["send", "saved", "--to", &url, "--file", "/no/such/file"]).await.fails_with("cannot read /no/such/file");
    assert_eq!(seen.lock().len(), 0);
}

#[tokio::test]
async fn the_link_serves_the_file_until_a_worker_has_fetched_it() {
    for kind in ["saved", "job-done"] {
        let (receiver, file) = (receiver(), tempfile::NamedTempFile::new().unwrap());
        let content = vec![7; 20 << 20];
        std::fs::write(&file, &content).unwrap();
        let (url, _) = app::start(receiver.clone(), false).await;
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        let downloader =
            Downloader::new(&format!("http://127.0.0.1:{port}")).unwrap().credentials(ApiKey::generate().unwrap());
        let (fetched, mut results) = tokio::sync::mpsc::unbounded_channel();
        let worker = Worker::new(receiver, |delivery| async move {
            let what = match delivery.event() {
                Event::JobDone(job) => o3o_webhook_core::Downloadable::from(&job.outputs[0]),
                event => event.document().unwrap().into(),
            };
            Ok(fetched.send(downloader.to_bytes(what, usize::MAX).await)?)
        });
        tokio::spawn(worker.run(std::future::pending::<()>()));
        let arguments =
            ["send", kind, "--to", &url, "--port", &port, "--wait", "60", "--file", file.path().to_str().unwrap()];
        assert!(tool(&arguments).await.ok().contains("the file was fetched"));
        assert!(results.recv().await.unwrap().unwrap() == content);
    }
}

#[tokio::test]
async fn simulate_plays_a_session_and_fails_if_it_is_refused() {
    let (url, seen) = app::start(receiver(), true).await;
    let arguments = ["simulate", "--to", &url, "--seed", "3", "--wait", "0"];
    let printed = tool(&arguments).await.ok();
    assert!(printed.contains("lost on the way") && printed.contains("a forged save: 401"), "{printed}");
    let last = seen.lock().pop().unwrap();
    assert!(matches!(last.event(), Event::Closed(document) if document.version == 6));
    tool_with(&arguments, "", &[("O3O_EMBED_CALLBACK_SECRET", "wrong")]).await.fails_with("never accepted");
}
