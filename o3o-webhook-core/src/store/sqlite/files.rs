//! Notices when the files that are open are no longer those that a restart would find.

use std::fs::Metadata;
use std::path::{Path, PathBuf};

use crate::store::StoreError;

/// The database and its two neighbours, each with the identity that it had when it was opened.
pub(super) struct Files(Vec<(PathBuf, (u64, u64))>);

impl Files {
    pub(super) fn note(database: &Path) -> Result<Self, StoreError> {
        let note = |ending| {
            let mut path = database.to_owned();
            path.as_mut_os_string().push(ending);
            inspect(&path).map(|(identity, _)| (path, identity))
        };
        ["", "-shm", "-wal"].into_iter().map(note).collect::<Result<_, _>>().map(Self)
    }

    /// Returns the size of the log. It opens nothing, as closing a file would drop SQLite's locks on it.
    pub(super) fn check(&self) -> Result<u64, StoreError> {
        self.0.iter().try_fold(0, |_, (path, opened)| match inspect(path)? {
            (identity, size) if identity == *opened => Ok(size),
            _ => Err(StoreError::backend(format!("{path:?} was replaced while in use: restart this process"))),
        })
    }
}

/// Returns the file's identity and size.
fn inspect(path: &Path) -> Result<((u64, u64), u64), StoreError> {
    // `metadata` asks for the file's times too, after which Linux writes its inode with the next sync.
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};
        if let Ok(it) = statx(CWD, path, AtFlags::empty(), StatxFlags::INO | StatxFlags::SIZE) {
            return Ok(((makedev(it.stx_dev_major, it.stx_dev_minor), it.stx_ino), it.stx_size));
        }
    }
    path.metadata().map(|found| (identity(&found), found.len())).map_err(|error| {
        StoreError::backend(match error.kind() {
            std::io::ErrorKind::NotFound => format!("{path:?} was deleted or moved while in use: restart this process"),
            _ => format!("cannot inspect {path:?}: {error}"),
        })
    })
}

#[cfg(unix)]
fn identity(file: &Metadata) -> (u64, u64) {
    use std::os::unix::fs::MetadataExt;
    (file.dev(), file.ino())
}

/// Windows lets nobody replace a file that SQLite has open.
#[cfg(not(unix))]
fn identity(_: &Metadata) -> (u64, u64) {
    (0, 0)
}
