//! `podpick compare`: prints the result, and writes it to two files.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail};
use podpick_compare::report::{HEADING, LEGEND, Report};
use podpick_compare::{Options, compare};
use tokio::signal::unix::{SignalKind, signal};

use crate::flags::EndpointTls;
use crate::output::{emit, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Write NAME.json and NAME.html [default: podpick-compare- and the time]
    #[arg(long, value_name = "NAME")]
    out: Option<PathBuf>,
    #[command(flatten)]
    tls: EndpointTls,
}

pub async fn run(Args { mut options, out, tls }: Args) -> anyhow::Result<()> {
    options.tls = tls.settings();
    let out = match out {
        Some(folder) if folder.is_dir() => folder.join(default_name()),
        given => given.unwrap_or_else(default_name),
    };
    check_writable(&out)?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let interrupt = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    };
    let report = compare(&options, interrupt).await?;
    // Each of the two must not be lost because the other cannot be written.
    let written = write_files(&out, &report);
    emit(text(&report))?;
    emit(written?)?;
    match report.stopped {
        Some(cause) => bail!("it stopped early, and reports the rounds that were finished: {cause}"),
        None => Ok(()),
    }
}

fn default_name() -> PathBuf {
    format!("podpick-compare-{}", humantime::format_rfc3339_seconds(SystemTime::now()))
        .replace(':', "")
        .into()
}

/// Better to find out now than after minutes of load.
fn check_writable(out: &Path) -> anyhow::Result<()> {
    let file = std::path::absolute(file_of(out, "json"))?;
    let folder = file.parent().unwrap_or(&file);
    tempfile::tempfile_in(folder).with_context(|| format!("cannot write to {} (--out)", folder.display()))?;
    Ok(())
}

/// Users may well give the name of one of the two files.
fn file_of(out: &Path, extension: &str) -> PathBuf {
    if out.extension().is_some_and(|given| given == "json" || given == "html") {
        out.with_extension(extension)
    } else {
        out.with_added_extension(extension)
    }
}

/// Returns a line that names them.
fn write_files(out: &Path, report: &Report) -> anyhow::Result<String> {
    let (json, page) = (file_of(out, "json"), file_of(out, "html"));
    for (path, content) in [(&json, serde_json::to_string_pretty(report)? + "\n"), (&page, report.page()?)] {
        std::fs::write(path, content).with_context(|| path.display().to_string())?;
    }
    Ok(format!("Wrote {} and {}.\n", json.display(), page.display()))
}

fn text(report: &Report) -> String {
    let mut lines = Vec::new();
    for workload in &report.workloads {
        lines.extend([String::new(), workload.title()]);
        lines.extend(table("  ", HEADING, workload.rows()));
        lines.extend(workload.findings().iter().map(|finding| format!("  {finding}")));
    }
    lines.extend([String::new(), LEGEND.to_owned()]);
    lines.extend(report.notes.iter().cloned());
    lines.join("\n") + "\n"
}
