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

/// Whether a pod can run all of its adapters at once.
#[derive(Clone, Copy, PartialEq)]
pub enum Room {
    Enough,
    Scarce,
    /// It is scarce and all in use, so some adapters would have to wait for it.
    Contested,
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

    /// `listed` is the number of adapters in its list of models.
    pub fn room(&self, listed: usize, has_gauges: bool) -> Room {
        match &self.scraped {
            // vLLM runs one adapter at a time unless it is told otherwise, and nothing would show that.
            None if !has_gauges && listed > 1 => Room::Contested,
            None => Room::Enough,
            Some(lora) if listed.max(lora.active.len()) <= room_of(lora) => Room::Enough,
            Some(lora) if lora.active.len() < room_of(lora) => Room::Scarce,
            Some(_) => Room::Contested,
        }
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
