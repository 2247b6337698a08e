//! The commands that do their work and exit.

pub mod check;
pub mod client;
pub mod explain;
pub mod import;
pub mod status;
pub mod versions;

use std::io::{ErrorKind, Write};

/// Like `print!`, but a reader that has gone, such as `head`, is no error.
pub fn emit(output: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(output.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
