//! Whether a pod is there, as far as the controller's scrapes tell.

use podpick_wire::state::{Absence, Load, Scrape};

use crate::Micros;

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    /// No scrape of it has come yet.
    New,
    /// The controller has yet to get an answer from it.
    Untried,
    Present,
    Absent {
        why: Absence,
        since: Micros,
    },
    /// Scrapes have ended, so only requests can show how it is.
    Unknown {
        was_absent: bool,
    },
}

impl Presence {
    pub fn after_scrape(self, now: Micros, load: &Load) -> Self {
        match self {
            _ if load.scrape() != Scrape::Silent && load.is_untried => Self::Untried,
            _ if load.scrape() != Scrape::Silent => Self::Present,
            Self::Absent { why, .. } if why == load.absence() => self,
            _ => Self::Absent { why: load.absence(), since: now },
        }
    }

    pub fn was_last_seen_absent(self) -> bool {
        matches!(self, Self::Absent { .. } | Self::Unknown { was_absent: true })
    }
}
