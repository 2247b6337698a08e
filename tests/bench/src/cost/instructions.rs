//! The instructions that Envoy runs for each request, counted by valgrind. They hardly vary, and need no hardware
//! counters, which most virtual machines lack.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use podpick_harness::pods_with;
use podpick_sim::{Options, Pod};

use super::load::{self, CASES, Case, Pace};
use crate::contenders::{Contender, Kind, Programs, Variant};

/// With one worker, the count has no mail between threads, whose waits valgrind would stretch.
const WORKERS: usize = 1;

pub async fn run(programs: &Programs) -> anyhow::Result<()> {
    // The stream is left out: its chunks would pile up, and be read many at a time.
    let cases = &CASES[..3];
    println!(
        "\nThousands of instructions in Envoy's process for each request, outside the kernel, with simulated pods.\n"
    );
    println!(
        "| Contender | {} |\n|{}",
        cases.iter().map(|case| case.name).collect::<Vec<_>>().join(" | "),
        "---|".repeat(cases.len() + 1)
    );
    let pods = pods_with(8, Options { hollow: true, ..Options::default() });
    let without_gate = Programs { variant: Variant::without_gate(), ..programs.clone() };
    let bare = count(Kind::Bare, programs, &pods, cases).await?;
    print_row(Kind::Bare.name(), bare.iter().map(|count| format!("{count:.0}")));
    for kind in [Kind::Wasm, Kind::Native] {
        let filter = count(kind, &without_gate, &pods, cases).await?;
        print_row(kind.name(), differences(&filter, &bare));
        let with_gate = count(kind, programs, &pods, cases).await?;
        print_row("its gate", differences(&with_gate, &filter));
    }
    for kind in [Kind::Picker, Kind::ExtProc] {
        print_row(kind.name(), differences(&count(kind, programs, &pods, cases).await?, &bare));
    }
    Ok(())
}

fn differences(counts: &[f64], bases: &[f64]) -> impl Iterator<Item = String> {
    counts.iter().zip(bases).map(|(count, base)| format!("{:+.0}", count - base))
}

fn print_row(name: &str, cells: impl Iterator<Item = String>) {
    println!("| {name} | {} |", cells.collect::<Vec<_>>().join(" | "));
}

/// Thousands of instructions for a request of each case.
pub async fn count(
    kind: Kind,
    programs: &Programs,
    pods: &[Pod],
    cases: &[Case],
) -> anyhow::Result<Vec<f64>> {
    Command::new("valgrind").arg("--version").output().context("this needs valgrind on the PATH")?;
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("counts");
    let valgrind = [
        "valgrind",
        "--tool=callgrind",
        "--instr-atstart=no",
        "--fair-sched=yes",
        &format!("--callgrind-out-file={}", file.display()),
    ];
    let programs = Programs { wrapper: valgrind.map(String::from).into(), ..programs.clone() };
    let contender = Contender::start(kind, &programs, pods, 1, WORKERS).await?;
    let (pid, mut counts) = (contender.pids()[0], Vec::new());
    // This gets V8 to optimize, and fills the index.
    for case in cases.iter().cycle().take(4 * cases.len()) {
        load::measure(&contender, case, Pace::Busy).await?;
    }
    tell(pid, "instrumentation on").await?;
    for (case, dump) in cases.iter().zip(1..) {
        load::measure(&contender, case, Pace::Busy).await?;
        tell(pid, "zero").await?;
        let mut requests = 0;
        for _ in 0..3 {
            requests += load::measure(&contender, case, Pace::Busy).await?.latencies.len();
        }
        tell(pid, "dump").await?;
        counts.push(total(&file.with_extension(dump.to_string()))? / requests as f64 / 1e3);
    }
    contender.check_active().await?;
    Ok(counts)
}

async fn tell(pid: u32, order: &str) -> anyhow::Result<()> {
    let output = tokio::process::Command::new("vgdb").args([&format!("--pid={pid}"), order]).output().await?;
    ensure!(output.status.success(), "vgdb failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn total(dump: &Path) -> anyhow::Result<f64> {
    let text = String::from_utf8_lossy(&std::fs::read(dump)?).into_owned();
    Ok(text
        .lines()
        .find_map(|line| line.strip_prefix("totals: "))
        .context("the dump has no total")?
        .parse()?)
}
