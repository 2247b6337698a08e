//! What to compare, and on which servers.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use podpick_common::reach::Tls;
use podpick_common::text::one_line;
use podpick_render::address::Server;
use podpick_render::module::Module;

use crate::workloads::Name;

const LONGEST_NAME: usize = 24;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The model servers, as HOST:PORT or URLs. They should have no other traffic
    #[arg(long, value_name = "HOST:PORT", num_args = 1.., value_delimiter = ',', required = true)]
    pub endpoint: Vec<Server>,
    /// Another router that you have started in front of the same servers. Several URLs are replicas of it
    #[arg(long, value_name = "NAME=URL[,URL]")]
    pub url: Vec<OtherRouter>,
    /// What to send [default: all, or none with --trace]
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    pub workload: Vec<Name>,
    /// Send the requests of a trace in Mooncake's format
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// The model to ask for [default: the only one that all servers list]
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// A file with the servers' API key. Other routers get it too
    #[arg(long, value_name = "FILE")]
    pub api_key_file: Option<PathBuf>,
    /// From 3 to 100. More rounds give narrower intervals
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(3..=100))]
    pub rounds: u32,
    /// How long a contender gets load in each trial. Longer trials have longer prompts [default: 5s, and up to 15s on slow servers]
    #[arg(long, value_name = "TIME", value_parser = trial_time)]
    pub trial_time: Option<Duration>,
    /// The rate of requests, in percent of what least request can serve. Agents set their own pace
    #[arg(long, value_name = "PERCENT", default_value_t = 75, value_parser = clap::value_parser!(u32).range(5..=200))]
    pub load: u32,
    /// Chooses the workload's lengths and times
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,
    /// The cache of each server [default: from its metrics, or else four times its context]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(256..))]
    pub cache_tokens: Option<u64>,
    /// The longest request that the servers take [default: from their lists of models, or else 4096]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(256..))]
    pub context_tokens: Option<u64>,
    /// podpick's plugin_config, as JSON or YAML
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Run podpick as this many gateways, and spread the requests over them at random
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=16))]
    pub gateways: u32,
    /// The build of the filter to run
    #[arg(long, default_value = "wasm")]
    pub module: Module,
    /// The Envoy binary [default: as for `podpick run`]
    #[arg(long, value_name = "PATH")]
    pub envoy: Option<PathBuf>,
    #[arg(skip)]
    pub tls: Option<Tls>,
}

#[derive(Clone)]
pub struct OtherRouter {
    pub name: String,
    pub replicas: Vec<Server>,
}

impl FromStr for OtherRouter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((name, urls)) = text.split_once('=').filter(|(name, _)| !name.trim().is_empty()) else {
            return Err("it needs a name, as in nginx=http://127.0.0.1:8080".to_owned());
        };
        if name.chars().count() > LONGEST_NAME {
            return Err(format!("its name can have at most {LONGEST_NAME} characters"));
        }
        let replicas: Vec<Server> = urls.split(',').map(str::parse).collect::<Result<_, _>>()?;
        if replicas.iter().any(Server::is_https) {
            return Err("give it a port without TLS, whose handshakes would count against it".to_owned());
        }
        Ok(Self { name: one_line(name.trim()), replicas })
    }
}

fn trial_time(text: &str) -> Result<Duration, String> {
    let time = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => humantime::parse_duration(text).map_err(|error| error.to_string())?,
    };
    let allowed = Duration::from_millis(200)..=Duration::from_secs(3600);
    if allowed.contains(&time) { Ok(time) } else { Err("it must be from 200ms to 1h".to_owned()) }
}
