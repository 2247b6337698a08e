//! The LoRA adapters that one pod has in GPU memory.

use podpick_wire::state::Lora;

/// No GPU runs more at once, and each pick looks through them.
const MAX_ADAPTERS: usize = 256;

/// How a pod stands with a request's model or LoRA adapter. Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// It has the adapter, or none is needed.
    Ready,
    Room,
    Full,
    /// The whole model is not in memory.
    Unloaded,
}

#[derive(Default)]
pub struct Adapters {
    scraped: Option<Lora>,
    /// vLLM lists only adapters that have requests. It keeps the last ones used, and so do we, newest last.
    loaded: Vec<u64>,
}

impl Adapters {
    pub fn are_known(&self) -> bool {
        self.scraped.is_some()
    }

    /// Whether it has less room than its `listed` adapters need.
    pub fn may_compete(&self, listed: usize) -> bool {
        self.scraped.as_ref().is_some_and(|lora| listed.max(lora.active.len()) > room_of(lora))
    }

    /// Whether all its room is in use, and some of the `listed` adapters would have to wait for it.
    pub fn are_competing(&self, listed: usize) -> bool {
        self.may_compete(listed)
            && self.scraped.as_ref().is_some_and(|lora| lora.active.len() >= room_of(lora))
    }

    /// `model` is the hash of the name.
    pub fn fit(&self, model: u64) -> Fit {
        match &self.scraped {
            Some(lora) if lora.base_model == model || self.loaded.contains(&model) => Fit::Ready,
            Some(lora) if lora.active.len() >= room_of(lora) => Fit::Full,
            _ => Fit::Room,
        }
    }

    pub fn set(&mut self, lora: Option<&Lora>) {
        if self.scraped.as_ref() == lora {
            return;
        }
        self.scraped = lora.cloned();
        let Some(lora) = lora else { return self.loaded.clear() };
        let active = lora.active.get(..MAX_ADAPTERS).unwrap_or(&lora.active);
        self.loaded.retain(|adapter| !active.contains(adapter));
        self.loaded.extend(active);
        let kept = (lora.slots as usize).min(MAX_ADAPTERS).max(active.len());
        self.loaded.drain(..self.loaded.len().saturating_sub(kept));
    }
}

/// How many adapters the pod can run at once.
fn room_of(lora: &Lora) -> usize {
    lora.slots.max(1) as usize
}
