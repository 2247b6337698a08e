//! What `run` is told apart from its pools, by flags and by files, and whether it can take a change to that.

use std::net::SocketAddr;

use anyhow::{Context, ensure};
use podpick_render::envoy::memory::buffer_limit;
use podpick_render::envoy::retries::Retries;
use podpick_render::envoy::telemetry::Telemetry;
use podpick_render::envoy::tls::Certificate;
use podpick_render::module::Version;
use podpick_render::plugin_config;
use podpick_wire::config::{FailureMode, PluginConfig};
use tokio::sync::watch;

use crate::pools::loaded::Loaded;

/// Before this, nothing keeps Envoy's admin port from showing its endpoints' keys to every user of the machine.
pub const HIDES_SERVER_KEYS_SINCE: Version = Version { major: 1, minor: 37 };

/// Each of these goes before what the pools file says.
#[derive(Default)]
pub struct Flags {
    pub listen: Vec<SocketAddr>,
    pub allow_any_client: bool,
    pub has_config: bool,
    pub has_certificate: bool,
    pub retries: Retries,
    pub telemetry: Telemetry,
}

impl Flags {
    pub fn read_config(&self, text: &str) -> anyhow::Result<PluginConfig> {
        let mut defaults = self.retries.config_defaults();
        self.telemetry.add_config_defaults(&mut defaults);
        defaults["exposeServed"] = true.into();
        plugin_config::parse(text, &defaults)
    }

    /// Puts into `settings` what a pools file says, where no flag does.
    pub fn apply_file(&self, loaded: &Loaded, settings: &mut Settings) -> anyhow::Result<()> {
        let file = &loaded.file;
        ensure!(
            !self.has_config || file.settings.is_none(),
            "the file has `settings`, so it cannot go with --config"
        );
        ensure!(
            !self.has_certificate || file.tls.is_none(),
            "the file has `tls`, so it cannot go with --tls-cert"
        );
        if !self.has_config {
            let text = file.settings.as_ref().map_or("{}".to_owned(), ToString::to_string);
            settings.config = self.read_config(&text).context("settings")?;
        }
        if !self.has_certificate {
            settings.certificate.clone_from(&loaded.certificate);
        }
        let default = SocketAddr::from(([127, 0, 0, 1], 8080));
        settings.listen =
            if self.listen.is_empty() { vec![file.listen.unwrap_or(default)] } else { self.listen.clone() };
        settings.allows_any_client = self.allow_any_client || file.allow_any_client;
        settings.has_client_keys = file.keys.is_some();
        settings.has_server_keys = !loaded.server_keys.is_empty();
        Ok(())
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Settings {
    pub listen: Vec<SocketAddr>,
    pub config: PluginConfig,
    pub certificate: Option<Certificate>,
    allows_any_client: bool,
    has_client_keys: bool,
    has_server_keys: bool,
}

impl Settings {
    pub fn check(&self) -> anyhow::Result<()> {
        if self.has_client_keys {
            return check_for_keys(&self.config);
        }
        for address in &self.listen {
            ensure!(
                address.ip().to_canonical().is_loopback() || self.allows_any_client,
                "anyone who can reach {address} could use your models. Give clients keys with `podpick key`. If that \
                 is meant, pass --allow-any-client, or write `allowAnyClient: true` in the pools file"
            );
        }
        Ok(())
    }

    /// Fails if these settings, in place of some with client keys, would let everyone in without saying so.
    pub fn check_after_keys(&self) -> anyhow::Result<()> {
        ensure!(
            self.has_client_keys || self.allows_any_client,
            "the running podpick has client keys, and this one would let every client in. If that is meant, write \
             `allowAnyClient: true` in the pools file"
        );
        Ok(())
    }

    pub fn check_envoy(&self, version: Version) -> anyhow::Result<()> {
        ensure!(
            !self.has_server_keys || version >= HIDES_SERVER_KEYS_SINCE,
            "apiKeyFile needs Envoy {HIDES_SERVER_KEYS_SINCE} or later. Envoy {version} would show the key on its admin port"
        );
        Ok(())
    }
}

/// Fails if a gateway with this plugin_config could not hold clients to their keys.
pub fn check_for_keys(config: &PluginConfig) -> anyhow::Result<()> {
    ensure!(
        config.failure_mode == FailureMode::FailClose,
        "client keys cannot go with `failureMode: FailOpen`, which lets anyone in while a gateway starts"
    );
    ensure!(
        !config.headers_only,
        "client keys cannot go with `headersOnly`, since their models and limits need the body"
    );
    Ok(())
}

/// The settings that are in force.
pub struct Live {
    pub flags: Flags,
    envoy_version: Version,
    at_start: Settings,
    current: watch::Sender<Settings>,
}

impl Live {
    pub fn new(flags: Flags, envoy_version: Version, settings: Settings) -> anyhow::Result<Self> {
        settings.check_envoy(envoy_version)?;
        Ok(Self { flags, envoy_version, at_start: settings.clone(), current: watch::Sender::new(settings) })
    }

    pub fn subscribe(&self) -> watch::Receiver<Settings> {
        self.current.subscribe()
    }

    /// If it fails, nothing has changed.
    pub fn change(&self, change: impl FnOnce(&mut Settings) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let mut outcome = Ok(());
        self.current.send_if_modified(|current| {
            let mut new = current.clone();
            outcome = change(&mut new).and_then(|()| self.check_change(&new));
            let is_changed = outcome.is_ok() && new != *current;
            if is_changed {
                *current = new;
            }
            is_changed
        });
        outcome
    }

    fn check_change(&self, new: &Settings) -> anyhow::Result<()> {
        new.check()?;
        new.check_envoy(self.envoy_version)?;
        let old = &self.at_start;
        for (is_kept, change) in [
            (buffer_limit(&new.config) <= buffer_limit(&old.config), "raising maxBodyBytes"),
            (new.config.controller == old.config.controller, "changing `controller`"),
            (new.listen == old.listen, "changing `listen`"),
            (new.certificate.is_some() == old.certificate.is_some(), "turning TLS on or off"),
        ] {
            ensure!(is_kept, "{change} needs a restart, as by `podpick restart`");
        }
        Ok(())
    }
}
