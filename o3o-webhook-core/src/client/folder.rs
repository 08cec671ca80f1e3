//! Makes renames durable. Downloads into one folder share its syncs.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// How a folder fails that can never be synced: on Windows, on some network mounts, or without the right to read it.
const NEVER: [ErrorKind; 3] = [ErrorKind::PermissionDenied, ErrorKind::InvalidInput, ErrorKind::Unsupported];

static IN_USE: Mutex<Vec<Weak<Folder>>> = Mutex::new(Vec::new());

pub(super) struct Folder {
    path: PathBuf,
    /// How many syncs have begun.
    begun: AtomicU64,
    /// The number of the last that succeeded. It is locked during a sync.
    succeeded: Mutex<u64>,
}

impl Folder {
    pub(super) fn at(path: &Path) -> Arc<Self> {
        let mut in_use = IN_USE.lock();
        in_use.iter().filter_map(Weak::upgrade).find(|it| it.path.as_os_str() == path).unwrap_or_else(|| {
            let folder = Arc::new(Self { path: path.to_owned(), begun: 0.into(), succeeded: 0.into() });
            in_use.retain(|other| other.strong_count() > 0);
            in_use.push(Arc::downgrade(&folder));
            folder
        })
    }

    /// Blocks until a sync that began after this call has succeeded.
    pub(super) fn sync(&self) -> io::Result<()> {
        let (before, mut succeeded) = (self.begun.load(SeqCst), self.succeeded.lock());
        if *succeeded <= before {
            let number = self.begun.fetch_add(1, SeqCst) + 1;
            match File::open(&self.path).and_then(|folder| folder.sync_all()) {
                Err(error) if !NEVER.contains(&error.kind()) => return Err(error),
                _ => *succeeded = number,
            }
        }
        Ok(())
    }
}
