//! The temporary files of downloads. Each is locked while it is in use, so an unlocked one was left by a dead process.

use std::collections::BTreeMap;
use std::fs::{self, DirEntry, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tempfile::TempPath;

const PREFIX: &str = ".o3o-";
const RANDOM: usize = 6;
const SUFFIX: &str = ".tmp";
/// A folder can be far too large to list for each download.
const SWEEP_EVERY: Duration = Duration::from_secs(3600);
/// Bounds the memory of an application that has a folder for each document.
const REMEMBERED_FOLDERS: usize = 4096;

static SWEPT_AT: Mutex<BTreeMap<PathBuf, Instant>> = Mutex::new(BTreeMap::new());

pub(super) fn create(folder: &Path) -> io::Result<(File, TempPath)> {
    let locked = |path: &Path| {
        let file = File::create_new(path)?;
        // Where the file system has no locks, a sweep gets none either and removes nothing.
        _ = file.lock();
        // A sweep may have come before the lock. This error makes the builder try another name.
        if path.try_exists()? { Ok(file) } else { Err(io::ErrorKind::AlreadyExists.into()) }
    };
    Ok(tempfile::Builder::new().prefix(PREFIX).rand_bytes(RANDOM).suffix(SUFFIX).make_in(folder, locked)?.into_parts())
}

/// Removes what dead processes left in `folder`. What cannot be removed is no reason to fail a download.
pub(super) fn sweep(folder: &Path) {
    if !take_turn(folder) {
        return;
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten().filter(is_temporary) {
        if let Ok(file) = File::open(entry.path())
            && file.try_lock_shared().is_ok()
        {
            _ = fs::remove_file(entry.path());
        }
    }
}

fn take_turn(folder: &Path) -> bool {
    let mut swept_at = SWEPT_AT.lock();
    let is_due = swept_at.get(folder).is_none_or(|time| time.elapsed() >= SWEEP_EVERY);
    if is_due {
        if swept_at.len() >= REMEMBERED_FOLDERS {
            swept_at.clear();
        }
        swept_at.insert(folder.to_owned(), Instant::now());
    }
    is_due
}

fn is_temporary(entry: &DirEntry) -> bool {
    let name = entry.file_name();
    let random = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.strip_suffix(SUFFIX));
    random.is_some_and(|random| random.len() == RANDOM) && entry.file_type().is_ok_and(|kind| kind.is_file())
}
