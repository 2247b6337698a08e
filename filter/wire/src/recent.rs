//! The latest requests to have ended, as a gateway gathers them and as the controller keeps them.

use std::collections::VecDeque;

pub use crate::proto::RequestRecord;

impl RequestRecord {
    pub fn went_well(&self) -> bool {
        self.problem.is_empty() && self.failed.is_empty()
    }
}

/// It keeps up to `MOST` that went well and as many that did not, so that a busy pool does not hide its few failures.
pub struct Recent<T, const MOST: usize> {
    good: VecDeque<T>,
    bad: VecDeque<T>,
}

impl<T, const MOST: usize> Default for Recent<T, MOST> {
    fn default() -> Self {
        Self { good: VecDeque::new(), bad: VecDeque::new() }
    }
}

impl<T, const MOST: usize> Recent<T, MOST> {
    pub fn push(&mut self, went_well: bool, item: T) {
        let list = if went_well { &mut self.good } else { &mut self.bad };
        if list.len() == MOST {
            list.pop_front();
        }
        list.push_back(item);
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.good.iter().chain(&self.bad)
    }

    pub fn take(&mut self) -> Vec<T> {
        self.good.drain(..).chain(self.bad.drain(..)).collect()
    }
}
