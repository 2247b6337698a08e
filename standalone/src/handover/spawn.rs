//! Starts a new podpick with our own command line.

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::time::{Instant, timeout_at};

use super::RestartRequest;
use crate::supervisor::own_program;

pub const TAKE_OVER_VARIABLE: &str = "PODPICK_TAKE_OVER";
/// A successor that is not ready by then is stopped, since it stands in the way of any other.
const LONGEST_START: Duration = Duration::from_secs(240);

/// A successor that is starting.
pub struct Spawned {
    /// The other end is its standard input, which it never uses. That closes when it exits.
    lifeline: pipe::Receiver,
    /// It has a process group of its own.
    group: Pid,
    deadline: Instant,
    pub askers: Vec<RestartRequest>,
}

impl Spawned {
    /// It is no child of ours, so systemd learns of its exit even while we still finish our streams.
    pub fn start() -> anyhow::Result<Self> {
        tracing::info!("starting a new podpick to take over");
        let (held_open, lifeline) = pipe::pipe()?;
        let mut command = tokio::process::Command::new(own_program()?);
        // Our name is looked up anew, so it is the upgraded program that starts.
        command.args(["detached", "--"]).args(std::env::args_os()).env(TAKE_OVER_VARIABLE, "true");
        let starter = command.stdin(Stdio::from(held_open.into_blocking_fd()?)).process_group(0).spawn()?;
        let group = Pid::from_raw(starter.id().context("it has no process id")? as i32);
        Ok(Self { lifeline, group, deadline: Instant::now() + LONGEST_START, askers: Vec::new() })
    }

    pub fn stop(&self) {
        let _ = killpg(self.group, Signal::SIGTERM);
    }

    pub async fn until_gone(&mut self) {
        while timeout_at(self.deadline, self.lifeline.read_u8()).await.is_err() {
            tracing::warn!("the new podpick is still not ready, so it is stopped");
            self.stop();
            self.deadline += LONGEST_START;
        }
    }
}

/// Starts `command`, and does not wait for it.
pub fn spawn_detached(command: &[OsString]) -> anyhow::Result<()> {
    let child = Command::new(&command[0]).args(&command[1..]).spawn();
    child.map(drop).with_context(|| format!("cannot run {}", command[0].display()))
}
