//! A verified download, beside `curl` and `sha256sum`.

use std::process::Command;
use std::time::Instant;

use o3o_webhook_core::Downloader;
use o3o_webhook_core::testing::{StandIn, TestCallback};

pub async fn run() {
    let (o3o, folder) = (StandIn::start().await.unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("file").display().to_string();
    for size in [48 << 10, 256 << 20, 1 << 30] {
        let mut content = vec![0; size];
        fastrand::fill(&mut content);
        let save = o3o.save("k", content);
        let link = save.delivery().event().document().unwrap().file().unwrap().url.expose().to_owned();
        let mut by_hand = Command::new("sh");
        by_hand.args(["-c", r#"curl -sf --noproxy '*' -o "$1" "$0" && sha256sum "$1""#, &link, &path]);
        let mut ours = crate::own_program(&["fetch", o3o.url(), str::from_utf8(&save.body()).unwrap(), &path]);
        let mut printed = Vec::new();
        let mut time = |command: &mut Command| {
            let (start, output) = (Instant::now(), tokio::task::block_in_place(|| command.output().unwrap()));
            let elapsed = start.elapsed().as_secs_f64() * 1000.0;
            assert!(output.status.success());
            std::fs::remove_file(&path).unwrap();
            printed = output.stdout;
            elapsed
        };
        let rounds: Vec<_> = (0..5).map(|_| vec![time(&mut by_hand), time(&mut ours)]).collect();
        crate::report(
            &format!("Download {} KiB", size >> 10),
            "ms",
            &["curl, then sha256sum", "to_path, with a sync"],
            &rounds,
        );
        print!("  {}", String::from_utf8_lossy(&printed));
    }
}

pub async fn fetch(base: &str, event: &str, path: &str) {
    let delivery = TestCallback::raw("document.saved", event.to_owned()).delivery();
    Downloader::new(base).unwrap().to_path(delivery.event().document().unwrap(), path).await.unwrap();
    println!("peak memory {:.1} MiB", crate::server::memory(std::process::id(), "VmHWM"));
}
