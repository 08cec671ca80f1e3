//! Input and output.

use std::io::{self, Read, Write};
use std::path::Path;

use comfy_table::{Table, presets};
use serde_json::Value;

use crate::Result;

/// Prints a line in which nobody's text can steer the terminal.
pub fn say(line: impl AsRef<str>) -> Result {
    match writeln!(io::stdout(), "{}", plain(line.as_ref())) {
        // The reader has seen enough, as `head` does.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// Spells control and direction characters as JSON does, so JSON stays valid. Other text is unchanged.
pub fn plain(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if steers(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() }).collect()
}

/// A file's bytes, or standard input's for `-`.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = match path == Path::new("-") {
        true => io::stdin().read_to_end(&mut bytes),
        false => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(bytes)
}

pub fn read_text(path: &Path) -> Result<String> {
    let text = String::from_utf8(read(path)?).map_err(|_| "the input is not UTF-8: save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{FEFF}').to_owned())
}

/// Creates a file that only its owner can read. An existing one is left alone.
pub fn write_private(path: &Path, bytes: &[u8]) -> Result {
    let mut options = std::fs::OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let written = options.write(true).create_new(true).open(path).and_then(|mut file| file.write_all(bytes));
    Ok(written.map_err(|error| format!("cannot write {}: {error}", path.display()))?)
}

pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => plain(text),
        other => other.to_string(),
    }
}

/// Prints these members of each row.
pub fn table(columns: &[&str], rows: &[Value]) -> Result {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(columns.iter().map(|column| column.to_uppercase()));
    table.add_rows(rows.iter().map(|row| columns.iter().map(|column| cell(&row[column]))));
    table.trim_fmt().lines().try_for_each(say)
}
