//! `podpick key`: makes a client key, and stores only its hash.

use std::path::PathBuf;

use podpick_common::access::new_secret;
use podpick_standalone::pools::edit;
use podpick_standalone::pools::keys::{KeyEntry, hash};

use crate::output::emit;

#[derive(clap::Args)]
pub struct Args {
    /// The pools file
    #[arg(long, short, value_name = "FILE")]
    file: PathBuf,
    /// The team whose key it is
    #[arg(long, value_name = "NAME")]
    team: String,
    /// The models and aliases that it may ask for [default: any]
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    models: Option<Vec<String>>,
    /// Higher goes first under flowControl. Below 0, its requests are refused while the servers are full [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// The most requests that it may have at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    max_requests: Option<u32>,
    /// The most prompt and output tokens that it may use in a minute
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1 << 40))]
    tokens_per_minute: Option<u64>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let Args { file, team, models, priority, max_requests, tokens_per_minute } = args;
    let key = format!("pp-{}", new_secret()?);
    let entry = KeyEntry { team, sha256: hash(&key), models, priority, max_requests, tokens_per_minute };
    entry.check()?;
    edit::add_key(&file, &entry)?;
    eprintln!("{} now has the hash of this key. The key itself is shown only this once:", file.display());
    emit(key + "\n")
}
