//! What `to_path` leaves in its folder.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use crate::downloads::{document, downloader};
use crate::wire::{Then, Wire, answer};

async fn download(base: &str, path: impl AsRef<Path>) {
    downloader(base).to_path(&document(&format!("{base}/f")), path).await.unwrap();
}

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        folder.read_dir().unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[tokio::test]
async fn a_killed_downloads_file_is_removed_and_a_running_ones_is_not() {
    if let Ok(base) = env::var("CHILD_BASE") {
        return download(&base, "stalled").await;
    }
    let stalling = Wire::start([("HTTP/1.1 200 OK\r\n\r\ncon".to_owned(), Then::Stall)]).await;
    let folder = tempfile::tempdir().unwrap();
    let start_child = async |count| {
        let child = tokio::process::Command::new(env::current_exe().unwrap())
            .arg("a_killed_downloads_file")
            .env("CHILD_BASE", &stalling.url)
            .current_dir(&folder)
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn();
        let asked = async {
            while stalling.requests().len() < count {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(20), asked).await.unwrap();
        child.unwrap()
    };
    let _running = start_child(1).await;
    let in_use = names(folder.path()).remove(0);
    start_child(2).await.kill().await.unwrap();
    assert_eq!(names(folder.path()).len(), 2);

    fs::write(folder.path().join(".o3o-zzzzzzzz.tmp"), "not one of ours").unwrap();
    download(&Wire::start([answer("200 OK", "content")]).await.url, folder.path().join("file")).await;
    assert_eq!(names(folder.path()), [&in_use, ".o3o-zzzzzzzz.tmp", "file"]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_folder_that_cannot_be_synced_does_not_fail_a_file_that_is_in_place() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    use std::os::unix::process::CommandExt;

    let folder = tempfile::tempdir().unwrap();
    // Root may open any folder.
    if folder.path().metadata().unwrap().uid() == 0 {
        let mut child = Command::new("/proc/self/exe");
        child.arg("a_folder_that_cannot_be_synced").uid(65534).env_remove("TMPDIR");
        return crate::passes(child);
    }
    fs::write(folder.path().join("file"), "old").unwrap();
    fs::set_permissions(&folder, PermissionsExt::from_mode(0o300)).unwrap();
    download(&Wire::start([answer("200 OK", "content")]).await.url, folder.path().join("file")).await;
    fs::set_permissions(&folder, PermissionsExt::from_mode(0o700)).unwrap();
    assert_eq!(fs::read(folder.path().join("file")).unwrap(), b"content");
}
