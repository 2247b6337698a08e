//! What commands print: plain output, and tables.

use std::io::{ErrorKind, Write};

use podpick_common::text::one_line;

/// One long cell does not push the other rows' columns further than this.
const WIDEST_COLUMN: usize = 200;

/// Like `print!`, but a reader that has gone, such as `head`, is no error.
pub fn emit(output: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(output.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// The lines of a table with aligned columns.
pub fn table<const N: usize>(
    indent: &str,
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    let rows: Vec<_> = [heading.map(String::from)]
        .into_iter()
        .chain(rows.map(|row| row.map(|cell| one_line(&cell))))
        .collect();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}", width = width.min(WIDEST_COLUMN)))
            .collect();
        format!("{indent}{}", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}
