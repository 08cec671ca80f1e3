//! Opens a file, and checks its format before changing anything in it.

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};

use super::error::to_store_error;
use super::files::Files;
use super::lockout::RETRY;
use super::session::LOG_LIMIT;
use super::writer::Writer;
use crate::base::clock::Clock;
use crate::store::error::{FORMAT, StoreError};

/// The script at index `n` migrates from format `n`, where 0 is an empty file.
const MIGRATIONS: [&str; FORMAT as usize] =
    [include_str!("format-1.sql"), include_str!("format-2.sql"), include_str!("format-3.sql")];

pub(super) fn create_file(path: &Path) -> Result<(), StoreError> {
    if path == Path::new(":memory:") {
        return Err(StoreError::backend("SQLite's :memory: is not durable: use MemoryStore, or give a path"));
    }
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    match options.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            Err(StoreError::backend(format!("cannot create {path:?}: {error}")))
        }
        _ => Ok(()),
    }
}

/// Returns the writer and two connections for reading.
pub(super) fn start(path: &Path, create: bool, clock: Arc<dyn Clock>) -> Result<(Writer, [Connection; 2]), StoreError> {
    // The bundled SQLite reads a name that starts with `file:` as a URI, but never an absolute one.
    let file = path.canonicalize().ok().filter(|file| file.is_file()).ok_or_else(|| missing(path))?;
    let mut connection = connect(&file)?;
    let format = stored_format(&connection)?;
    if format.is_none() && !create {
        return Err(missing(path));
    }
    switch_to_wal(&connection)?;
    configure(&connection)?;
    // Read again, as that opens the log of a file that has only now been switched.
    if stored_format(&connection)? != Some(FORMAT.into()) {
        migrate(&mut connection)?;
    }
    let (files, helper) = (Files::note(&file)?, connect(&file)?);
    configure(&helper)?;
    // The writer comes back between short waits, to answer the calls that have waited long enough.
    connection.busy_handler(Some(|tries| tries < 100 && wait_for_lock(tries))).map_err(to_store_error)?;
    let readers = [connect(&file)?, connect(&file)?];
    // A connection opens the log on its first read, and would create it if it had been moved by then.
    readers.iter().try_for_each(|reader| stored_format(reader).map(drop))?;
    Ok((Writer::start(connection, helper, files, clock)?, readers))
}

fn connect(file: &Path) -> Result<Connection, StoreError> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    #[allow(unused_mut, reason = "only newer versions of rusqlite need it")]
    let mut connection = Connection::open_with_flags(file, flags).map_err(to_store_error)?;
    connection.busy_handler(Some(wait_for_lock)).map_err(to_store_error)?;
    Ok(connection)
}

fn configure(connection: &Connection) -> Result<(), StoreError> {
    connection.execute_batch(&format!("{SETTINGS} PRAGMA journal_size_limit = {LOG_LIMIT};")).map_err(to_store_error)
}

fn migrate(connection: &mut Connection) -> Result<(), StoreError> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(to_store_error)?;
    // Another process may have got here first.
    let format = stored_format(&transaction)?.unwrap_or_default();
    let mut scripts = MIGRATIONS.iter().skip(format.try_into().unwrap_or_default());
    scripts.try_for_each(|script| transaction.execute_batch(script)).map_err(to_store_error)?;
    transaction.commit().map_err(to_store_error)
}

/// `fullfsync` is for macOS, where a plain sync stops at the drive's cache. The writer makes its own checkpoints.
const SETTINGS: &str = "
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA temp_store = MEMORY;
    PRAGMA cache_size = -16384;
    PRAGMA wal_autocheckpoint = 0;";

fn stored_format(connection: &Connection) -> Result<Option<i64>, StoreError> {
    let number = |sql| connection.query_row(sql, [], |row| row.get::<_, i64>(0)).map_err(to_store_error);
    if number("SELECT count(*) FROM sqlite_master WHERE name = 'o3o_format'")? == 0 {
        return Ok(None);
    }
    let format = number("SELECT version FROM o3o_format")?;
    StoreError::check_format(format).map(|()| Some(format))
}

/// This switch can fail at once, without consulting the busy handler, when two processes race for it.
fn switch_to_wal(connection: &Connection) -> Result<(), StoreError> {
    let mut tries = 0;
    loop {
        match connection.query_row("PRAGMA journal_mode = WAL", [], |row| row.get::<_, String>(0)) {
            Ok(mode) if mode == "wal" => return Ok(()),
            Ok(_) => return Err(StoreError::backend("this file system does not support SQLite's WAL mode")),
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) && tries < 20 => tries += 1,
            Err(error) => return Err(to_store_error(error)),
        }
        sleep(Duration::from_millis(fastrand::u64(1..50)));
    }
}

/// Tries for about 3 s.
fn wait_for_lock(tries: i32) -> bool {
    sleep(RETRY);
    tries < 10_000
}

fn missing(path: &Path) -> StoreError {
    StoreError::Missing(format!("{path:?}"))
}
