//! An EndpointPickerConfig.

use anyhow::ensure;
use podpick_wire::lenient;
use serde::Deserialize;
use serde_json::{Map, Value};

pub const KIND: &str = "EndpointPickerConfig";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EppConfig {
    pub plugins: Vec<Plugin>,
    pub scheduling_profiles: Vec<Profile>,
    pub feature_gates: Vec<String>,
    pub flow_control: Map<String, Value>,
    /// A reference to a plugin, or in older releases the thresholds themselves.
    pub saturation_detector: Map<String, Value>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Deserialize)]
pub struct Plugin {
    #[serde(rename = "type")]
    pub kind: String,
    name: Option<String>,
    parameters: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
pub struct Profile {
    pub name: String,
    #[serde(default)]
    plugins: Vec<Reference>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reference {
    plugin_ref: String,
    weight: Option<Weight>,
}

#[derive(Clone, Copy, Deserialize)]
struct Weight(#[serde(with = "lenient::Decimal::<1_000_000>")] f64);

/// A plugin's parameters. Each is taken out as it is used, so that the rest can be named.
pub struct Parameters(pub Map<String, Value>);

impl Parameters {
    pub fn number(&mut self, key: &str) -> Option<f64> {
        let value = self.0.get(key)?;
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
        self.0.remove(key);
        Some(number)
    }
}

impl Plugin {
    pub fn name(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.kind)
    }

    pub fn parameters(&self) -> Parameters {
        Parameters(self.parameters.clone().unwrap_or_default())
    }
}

impl Profile {
    /// `None` if it does not use the plugin.
    pub fn weight_of(&self, plugin: &Plugin) -> Option<f64> {
        let used = self.plugins.iter().find(|used| used.plugin_ref == plugin.name())?;
        Some(used.weight.map_or(1.0, |weight| weight.0))
    }
}

impl EppConfig {
    pub fn plugin(&self, name: &str) -> Option<&Plugin> {
        self.plugins.iter().find(|plugin| plugin.name() == name)
    }

    pub fn check_references(&self) -> anyhow::Result<()> {
        for Profile { name, plugins } in &self.scheduling_profiles {
            for Reference { plugin_ref, .. } in plugins {
                ensure!(
                    self.plugin(plugin_ref).is_some(),
                    "the profile {name} refers to the plugin {plugin_ref}, which is not defined"
                );
            }
        }
        Ok(())
    }

    /// The profile that chooses the pod which answers.
    pub fn main_profile(&self) -> Option<&Profile> {
        let named = |name: &&str| self.scheduling_profiles.iter().find(|profile| profile.name == *name);
        ["decode", "default"].iter().find_map(named).or(self.scheduling_profiles.first())
    }

    /// Its weight in the main profile. Without profiles, every plugin is in the one that the EPP makes.
    pub fn main_weight(&self, plugin: &Plugin) -> Option<f64> {
        self.main_profile().map_or(Some(1.0), |main| main.weight_of(plugin))
    }

    pub fn is_in_a_profile(&self, plugin: &Plugin) -> bool {
        let profiles = &self.scheduling_profiles;
        profiles.is_empty() || profiles.iter().any(|profile| profile.weight_of(plugin).is_some())
    }
}
