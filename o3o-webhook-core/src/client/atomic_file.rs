//! A file that appears whole or not at all.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempPath;
use tokio::task::spawn_blocking;

use super::folder::Folder;
use super::temporary;

/// Dropping it uncommitted removes the temporary file.
pub(super) struct AtomicFile {
    file: tokio::fs::File,
    temporary: TempPath,
    target: PathBuf,
    folder: Arc<Folder>,
    is_replacing: bool,
}

impl AtomicFile {
    pub(super) async fn create(target: &Path) -> io::Result<Self> {
        let target = std::path::absolute(target)?;
        spawn_blocking(move || {
            // The same folder, because a rename cannot cross file systems.
            let folder = target.parent().ok_or(ErrorKind::IsADirectory)?;
            temporary::sweep(folder);
            let ((file, temporary), old) = (temporary::create(folder)?, fs::metadata(&target).ok());
            let (folder, is_replacing) = (Folder::at(folder), old.is_some());
            old.map(|old| file.set_permissions(old.permissions())).transpose()?;
            Ok(Self { file: file.into(), temporary, target, folder, is_replacing })
        })
        .await?
    }

    pub(super) fn writer(&mut self) -> &mut tokio::fs::File {
        &mut self.file
    }

    /// An error means that an old file was not touched.
    pub(super) async fn commit(self) -> io::Result<()> {
        let Self { file, temporary, target, folder, is_replacing } = self;
        // Awaited on their own, so that a handler cancelled during a slow sync does not rename later.
        file.sync_all().await?;
        if is_replacing {
            // On trial, so that a fault shows while the old file is still there.
            let folder = folder.clone();
            spawn_blocking(move || folder.sync()).await??;
        }
        spawn_blocking(move || {
            temporary.persist(target)?;
            // Its lock has kept sweeps away until now.
            drop(file);
            match folder.sync() {
                Err(error) if is_replacing => {
                    tracing::error!(%error, "a download is in place, but a power cut may undo it: its folder was not synced");
                    Ok(())
                }
                synced => synced,
            }
        })
        .await?
    }
}
