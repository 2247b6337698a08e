//! A rank's last scraped gauges, corrected by what the ledger has seen since.
//!
//! Counts here are of sequences, as engines count. A request for several answers is several of them.

use podpick_wire::state::RankLoad;

/// A reading may show the load of up to this many readings ago, as when a busy server is slow to update its page.
const READINGS_OF_LAG: usize = 6;

#[derive(Default)]
pub struct Gauges {
    /// The controller's number for the reading.
    reading: Option<u32>,
    waiting: u32,
    /// Those that wait and those that run.
    total: u32,
    kv_usage: f64,
    /// Those that passed through no gateway that we hear of.
    foreign: u32,
    /// Those that were ours, and so are known to have left once the ledger has fewer.
    ours: u32,
    /// What the ledger has on the pod now.
    in_ledger: u32,
    /// The most that it has had since the last reading, and between each two before that.
    peaks: [u32; READINGS_OF_LAG],
}

impl Gauges {
    pub fn add_to_ledger(&mut self, sequences: u32) {
        self.in_ledger = self.in_ledger.saturating_add(sequences);
        self.peaks[0] = self.peaks[0].max(self.in_ledger);
    }

    pub fn remove_from_ledger(&mut self, sequences: u32) {
        self.in_ledger = self.in_ledger.saturating_sub(sequences);
    }

    /// Returns whether `load` is a new reading. The controller repeats the last one whenever another pod's changes.
    pub fn set(&mut self, reading: u32, load: Option<&RankLoad>) -> bool {
        let Some(load) = load else {
            self.forget();
            self.begin_peak();
            return false;
        };
        if self.reading.replace(reading) == Some(reading) {
            return false;
        }
        // The reading is a little old, and may show requests of ours that have since ended.
        let recently_ours = self.peaks.into_iter().max().unwrap_or(0);
        self.begin_peak();

        let total = load.waiting.saturating_add(load.running);
        let kv_usage = if load.kv_usage > 0.0 { f64::from(load.kv_usage.min(1.0)) } else { 0.0 };
        let is_unchanged = (load.waiting, total, kv_usage) == (self.waiting, self.total, self.kv_usage);
        // Gauges that showed only our requests, and have not moved since those ended, are left over.
        if is_unchanged && total > 0 && self.foreign == 0 {
            return true;
        }
        self.waiting = load.waiting;
        self.total = total;
        self.kv_usage = kv_usage;
        self.foreign = total.saturating_sub(recently_ours);
        self.ours = if self.foreign == 0 { total } else { self.in_ledger };
        true
    }

    pub fn forget(&mut self) {
        *self = Self { in_ledger: self.in_ledger, peaks: self.peaks, ..Self::default() };
    }

    pub fn are_known(&self) -> bool {
        self.reading.is_some()
    }

    /// Those that the rank has now, ours and others'.
    pub fn sequences(&self) -> u32 {
        self.in_ledger.saturating_add(self.foreign)
    }

    pub fn waiting(&self) -> u32 {
        self.waiting.saturating_sub(self.departed())
    }

    pub fn kv_usage(&self) -> f64 {
        match self.departed() {
            0 => self.kv_usage,
            departed => self.kv_usage * (1.0 - f64::from(departed) / f64::from(self.total)),
        }
    }

    pub fn foreign(&self) -> u32 {
        self.foreign
    }

    pub fn foreign_waiting(&self) -> u32 {
        self.waiting.min(self.foreign)
    }

    /// The share of the KV cache that others' requests use.
    pub fn foreign_kv_usage(&self) -> f64 {
        self.kv_usage * f64::from(self.foreign) / f64::from(self.total.max(1))
    }

    fn begin_peak(&mut self) {
        self.peaks.rotate_right(1);
        self.peaks[0] = self.in_ledger;
    }

    /// How many fewer the pod has now than at the reading.
    fn departed(&self) -> u32 {
        self.ours.saturating_sub(self.in_ledger)
    }
}
