use std::path::{Path, PathBuf};
use std::time::Duration;

use o3o_webhook_core::auth::{ApiKey, Credentials, DocBuilderTokens};
use o3o_webhook_core::testing::{self, API_KEY, JWT_SECRET, StandIn, TestCallback};
use o3o_webhook_core::*;

use crate::wire::{Then, Wire, answer};

pub fn document(link: &str) -> Document {
    TestCallback::saved("k", 1).content("content").field("url", link).delivery().event().document().unwrap().clone()
}

fn output(callback: &TestCallback) -> Output {
    let Event::JobDone(job) = callback.delivery().event().clone() else { panic!() };
    job.outputs[0].clone()
}

pub fn downloader(base: &str) -> Downloader {
    Downloader::new(base).unwrap().credentials(ApiKey::new(API_KEY).unwrap())
}

fn files(folder: &Path) -> Vec<String> {
    folder.read_dir().unwrap().map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect()
}

/// Records the save, and runs a worker whose handler downloads it through `anyhow`, until `done`.
async fn work(callback: &TestCallback, downloader: Downloader, path: PathBuf, done: fn(Counts) -> bool) -> Inbox {
    let receiver = Receiver::builder(testing::secrets(), MemoryStore::new())
        .first_retry(Duration::from_millis(10))
        .build()
        .unwrap();
    receiver.enqueue(callback.delivery()).await.unwrap();
    let worker = Worker::new(receiver.clone(), |delivery| async move {
        let saved = downloader.to_path(delivery.event().document().unwrap(), path).await;
        Ok(anyhow::Context::context(saved, "saving")?)
    });
    let finished = async {
        while !done(receiver.inbox().count().await.unwrap()) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    worker.run(tokio::time::timeout(Duration::from_secs(30), finished)).await;
    receiver.inbox()
}

#[tokio::test]
async fn a_public_link_is_fetched_from_the_configured_address_byte_for_byte() {
    let wire = Wire::start([answer("200 OK", "content")]).await;
    let target = "/o3o/./embed/files/doc%2f_1?v=3&sig=a%2Bb+c'd=&x=%7e&next=/../";
    let cases = [
        ("http://localhost:8080", "http://localhost:8080", "", ""),
        (" https://Docs.Example:443/office/\r\n", "https://docs.example/office", "", ""),
        ("https://docs.example/office", "https://docs.example/office", "/office", "/inner"),
    ];
    for (public, written, again, inner) in cases {
        let downloader = downloader(&format!("{}{inner}", wire.url)).public_base(public).unwrap();
        assert_eq!(downloader.to_bytes(&document(&format!("{written}{again}{target}")), 7).await.unwrap(), b"content");
        let request = wire.requests().pop().unwrap();
        assert!(request.starts_with(&format!("GET {inner}{again}{target} HTTP/1.1\r\n")), "{request}");
        assert!(!request.contains("authorization"), "a document's link needs no credentials");
    }
}

#[tokio::test]
async fn no_request_goes_to_another_host_or_leaves_the_prefix() {
    let (other, o3o) =
        (Wire::start([answer("200 OK", "content")]).await, Wire::start([answer("200 OK", "content")]).await);
    let downloader = downloader(&format!("{}/in", o3o.url)).public_base("https://docs.example/office").unwrap();
    let foreign = [
        &format!("{}/in/file?sig=1", other.url),
        &format!("{}/file", o3o.url),
        &format!("{}@{}/in/file", o3o.url, &other.url[7..]),
        "https://docs.example/office2/file",
        "http://docs.example/office/file",
        "https://docs.example:8443/office/file",
        "https://docs.example/office/../admin",
        "https://docs.example/office/%2E%2e%2Fadmin",
        "/office/file",
        "not a link",
    ];
    for link in foreign {
        let error =
            downloader.to_bytes(&output(&TestCallback::job_done("j").file_field("url", link)), 99).await.unwrap_err();
        assert!(
            matches!(error, FetchError::ForeignLink(_)) && !format!("{error} {error:?}").contains("sig="),
            "{link}: {error}"
        );
    }
    assert_eq!((other.requests().len(), o3o.requests().len()), (0, 0));
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let other = Wire::start([answer("200 OK", "content")]).await;
    let o3o = Wire::start([answer(&format!("302 Found\r\nlocation: {}/file", other.url), "")]).await;
    let job = TestCallback::job_done("j").file_field("url", format!("{}/v1/files/1", o3o.url));
    let error = downloader(&o3o.url).to_bytes(&output(&job), 99).await.unwrap_err();
    assert!(error.to_string().contains("redirects are not followed"), "{error}");
    assert_eq!((other.requests().len(), o3o.requests().len()), (0, 1));
}

#[tokio::test]
async fn a_bad_download_says_how_and_leaves_only_the_old_file() {
    let unsized_answer = |body: &str, then| (format!("HTTP/1.1 200 OK\r\n\r\n{body}"), then);
    let cases = [
        (answer("200 OK", "contenT"), "the file's sha256 is"),
        (answer("200 OK", "cont"), "cut short at 4 of 7 bytes"),
        (("HTTP/1.1 200 OK\r\ncontent-length: 7\r\n\r\nco".to_owned(), Then::Close), "cut short at 2 of 7 bytes"),
        (unsized_answer("content", Then::Ramble), "longer than the declared 7 bytes"),
        (unsized_answer("con", Then::Stall), "sent nothing for 1s"),
        ((String::new(), Then::Stall), "sent nothing for 1s"),
        ((String::new(), Then::Close), "the connection failed"),
        (answer("502 Bad Gateway", "<html>"), "O3O answered 502 Bad Gateway"),
        (("HTTP/1.1 500 Oops\r\n\r\n".to_owned(), Then::Ramble), "O3O answered 500"),
    ];
    for (answer, cause) in cases {
        let (wire, folder) = (Wire::start([answer]).await, tempfile::tempdir().unwrap());
        std::fs::write(folder.path().join("file"), "old").unwrap();
        let impatient = downloader(&wire.url).stall_timeout(Duration::from_secs(1));
        let error = impatient
            .to_path(&document(&format!("{}/f?sig=1", wire.url)), folder.path().join("file"))
            .await
            .unwrap_err();
        let text = format!("{error} {error:?}");
        assert!(text.contains(cause) && !text.contains("sig=") && !error.is_permanent(), "{cause}: {text}");
        assert_eq!(files(folder.path()), ["old"]);
    }
}

#[tokio::test]
async fn a_cancelled_download_leaves_no_temporary_file() {
    let (wire, folder) = (Wire::start([(String::new(), Then::Stall)]).await, tempfile::tempdir().unwrap());
    let (downloader, document) = (downloader(&wire.url), document(&format!("{}/f", wire.url)));
    let asked = async {
        while wire.requests().is_empty() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        result = downloader.to_path(&document, folder.path().join("file")) => panic!("{result:?}"),
        () = asked => {}
    }
    assert_eq!(files(folder.path()), [""; 0]);
}

#[tokio::test]
async fn a_stalled_download_is_retried_by_the_worker() {
    let (wire, folder) =
        (Wire::start([(String::new(), Then::Stall), answer("200 OK", "new")]).await, tempfile::tempdir().unwrap());
    let callback = TestCallback::saved("k", 1).content("new").field("url", format!("{}/f", wire.url));
    let impatient = downloader(&wire.url).stall_timeout(Duration::from_millis(500));
    work(&callback, impatient, folder.path().join("file"), |counts| counts == Counts::default()).await;
    assert_eq!((files(folder.path()), wire.requests().len()), (vec!["new".to_owned()], 2));
}

#[tokio::test]
async fn an_expired_link_is_a_dead_letter_at_once() {
    let (o3o, folder) = (StandIn::start().await.unwrap(), tempfile::tempdir().unwrap());
    let (save, job) = (o3o.save("k", "text"), o3o.finish_job("j", "pdf"));
    o3o.advance(Duration::from_secs(24 * 3600 + 1));
    let inbox = work(&save, downloader(o3o.url()), folder.path().join("file"), |counts| counts.dead == 1).await;
    let entry = inbox.dead_letters(0, 1).await.unwrap().remove(0);
    assert!(entry.attempts == 1 && entry.last_error.unwrap().contains(r#"410 Gone, "link_expired""#));
    assert_eq!(files(folder.path()), [""; 0]);

    let error = downloader(o3o.url()).to_bytes(&output(&job), 9).await.unwrap_err();
    assert!(matches!(&error, FetchError::Refused { code: Some(code), .. } if code == "gone"), "{error}");
    assert!(HandlerError::from(error).is_permanent());
}

#[tokio::test]
async fn job_outputs_need_a_key_or_a_token() {
    let o3o = StandIn::start().await.unwrap();
    let (bare, output) = (Downloader::new(o3o.url()).unwrap(), output(&o3o.finish_job("j", "pdf")));
    let valid: [Credentials; 2] =
        [ApiKey::new(API_KEY).unwrap().into(), DocBuilderTokens::new(JWT_SECRET).unwrap().into()];
    for credentials in valid {
        assert_eq!(bare.clone().credentials(credentials).to_bytes(&output, 3).await.unwrap(), b"pdf");
    }
    assert!(matches!(bare.to_bytes(&output, 3).await, Err(FetchError::NoCredentials)));
    let error = bare.credentials(ApiKey::generate().unwrap()).to_bytes(&output, 3).await.unwrap_err();
    assert!(
        matches!(&error, FetchError::Refused { reason: Some(reason), .. } if reason == "invalid")
            && !error.is_permanent()
    );
}

#[tokio::test]
async fn nothing_is_fetched_without_a_file_or_over_the_cap() {
    let wire = Wire::start([answer("200 OK", "content")]).await;
    let (downloader, never_saved) = (downloader(&wire.url), TestCallback::closed("k", 0).delivery());
    let over = downloader.to_bytes(&document(&format!("{}/f", wire.url)), 6).await;
    assert!(matches!(over, Err(FetchError::OverCap { size: 7, cap: 6 })));
    assert!(matches!(downloader.to_bytes(never_saved.event().document().unwrap(), 6).await, Err(FetchError::NoFile)));
    assert_eq!(wire.requests().len(), 0);
}

#[cfg(unix)]
#[tokio::test]
async fn a_replaced_file_keeps_its_permissions() {
    use std::os::unix::fs::PermissionsExt;
    let (wire, file) = (Wire::start([answer("200 OK", "content")]).await, tempfile::NamedTempFile::new().unwrap());
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    downloader(&wire.url).to_path(&document(&format!("{}/f", wire.url)), &file).await.unwrap();
    assert_eq!(
        (std::fs::read(&file).unwrap(), file.path().metadata().unwrap().permissions().mode()),
        (b"content".into(), 0o100_640)
    );
}

#[test]
fn a_base_url_is_checked_at_start() {
    for base in ["", "o3o:8080", "localhost", "ftp://o3o", "http://user:pass@o3o", "http://o3o/?a=1", "http://o3o:80a"]
    {
        assert!(matches!(Downloader::new(base), Err(ConfigError::Invalid { setting: "O3O's base URL", .. })), "{base}");
    }
}
