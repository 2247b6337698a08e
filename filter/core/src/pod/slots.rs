//! How many requests one engine runs at once. Engines do not tell, but their queues show it.

use crate::Micros;
use crate::learned::MEMORY;

/// What an engine has shown. The greater one is the better guide to other engines.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shown {
    /// The most requests that it has run at once.
    pub most: u32,
    /// With that many, it has left others waiting.
    pub is_limit: bool,
}

/// The greatest that has been shown lately.
#[derive(Default)]
struct Peak {
    shown: Shown,
    at: Micros,
}

#[derive(Default)]
pub struct Slots {
    by_gauges: Peak,
    /// It comes sooner, but is too high where an engine serves out of order.
    by_order: Peak,
    of_pool: PoolShown,
}

/// What the engines of a pool have shown.
#[derive(Clone, Copy, Default)]
pub struct PoolShown {
    greatest: Shown,
    /// The fewest requests with which one of them has left others waiting.
    least_limit: Option<u32>,
}

impl PoolShown {
    pub fn of<'a>(engines: impl Iterator<Item = &'a Slots>) -> Self {
        let mut pool = Self::default();
        for shown in engines.map(Slots::own) {
            pool.greatest = pool.greatest.max(shown);
            if shown.is_limit && pool.least_limit.is_none_or(|least| shown.most < least) {
                pool.least_limit = Some(shown.most);
            }
        }
        pool
    }
}

impl Peak {
    fn observe(&mut self, now: Micros, shown: Shown) {
        if shown.most > 0 && shown.most >= self.shown.most {
            *self = Self { shown: self.shown.max(shown), at: now };
        }
    }
}

impl Slots {
    /// `makes_others_wait` is false if a prefill or a full KV cache could explain the engine's queue.
    pub fn observe_gauges(&mut self, now: Micros, running: u32, makes_others_wait: bool) {
        self.by_gauges.observe(now, Shown { most: running, is_limit: makes_others_wait });
    }

    /// The order of its answers shows that the engine is running this many.
    pub fn observe_order(&mut self, now: Micros, running: u32) {
        self.by_order.observe(now, Shown { most: running, is_limit: false });
    }

    pub fn own(&self) -> Shown {
        let by_gauges = self.by_gauges.shown;
        if by_gauges.is_limit { by_gauges } else { by_gauges.max(self.by_order.shown) }
    }

    /// Until an engine has shown its own limit, it is taken to be like the others. Where those differ, it may be like
    /// the smallest, until it has run more than that.
    pub fn believed(&self) -> Shown {
        let (own, PoolShown { greatest, least_limit }) = (self.own(), self.of_pool);
        match least_limit {
            _ if own.is_limit => own,
            Some(most) if own.most <= most => Shown { most, is_limit: most == greatest.most },
            _ => own.max(greatest),
        }
    }

    pub fn refresh(&mut self, now: Micros, of_pool: PoolShown) {
        for peak in [&mut self.by_gauges, &mut self.by_order] {
            if now >= peak.at + MEMORY {
                *peak = Peak::default();
            }
        }
        self.of_pool = of_pool;
    }
}
