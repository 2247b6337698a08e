//! Starts a new podpick with our own command line.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use anyhow::Context;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::RestartRequest;
use crate::supervisor::own_program;

pub const TAKE_OVER_VARIABLE: &str = "PODPICK_TAKE_OVER";

/// A successor that is starting.
pub struct Spawned {
    /// The other end is its standard input, which it never uses. That closes when it exits.
    lifeline: pipe::Receiver,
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
        command.stdin(Stdio::from(held_open.into_blocking_fd()?)).spawn()?;
        Ok(Self { lifeline, askers: Vec::new() })
    }

    pub async fn until_gone(&mut self) {
        while self.lifeline.read_u8().await.is_ok() {}
    }
}

/// Starts `command`, and does not wait for it.
pub fn spawn_detached(command: &[OsString]) -> anyhow::Result<()> {
    let child = Command::new(&command[0]).args(&command[1..]).spawn();
    child.map(drop).with_context(|| format!("cannot run {}", command[0].display()))
}
