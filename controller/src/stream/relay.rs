//! Passes each gateway's events to the others, and keeps the latest for gateways that are new or have been away.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::future::OptionFuture;
use parking_lot::Mutex;
use podpick_wire::stream::Relayed;
use tokio::sync::{broadcast, watch};

/// What is kept for new gateways: enough for some ten thousand requests.
const HISTORY_BYTES: usize = 8 << 20;
/// With many tenants, each keeps an equal share of this.
const ALL_HISTORIES_BYTES: usize = 64 << 20;
/// A gateway that falls this many batches behind loses the oldest.
const BACKLOG: usize = 256;
/// Twice what a gateway gathers before it drops events.
const MAX_BATCH_BYTES: usize = 2 << 20;
/// Taking in more at once would hold up the gateway's picks.
const MESSAGE_BYTES: usize = 128 << 10;
/// What a batch takes besides its events, roughly.
const OVERHEAD_BYTES: usize = 96;

/// Events tell of clients and their prompts, so each tenant's pickers hear only each other.
#[derive(Default)]
pub struct Relays(Mutex<HashMap<Option<String>, Arc<Relay>>>);

impl Relays {
    /// `None` stands for the gateways that have all pools.
    pub fn of(&self, tenant: Option<&str>) -> Arc<Relay> {
        let relays = &mut *self.0.lock();
        let own = relays.entry(tenant.map(str::to_owned)).or_default().clone();
        for relay in relays.values() {
            relay.most_bytes.store(HISTORY_BYTES.min(ALL_HISTORIES_BYTES / relays.len()), Relaxed);
        }
        own
    }
}

/// What a picker has kept from before this controller. `None` until one has told, and empty once the history is full.
type Inherited = Option<Vec<Arc<Relayed>>>;

pub struct Relay {
    /// For the history, and as much again for what is inherited.
    most_bytes: AtomicUsize,
    inherited: watch::Sender<Inherited>,
    live: broadcast::Sender<Arc<Relayed>>,
    /// Oldest first, and their size.
    history: Mutex<(VecDeque<Arc<Relayed>>, usize)>,
}

impl Default for Relay {
    fn default() -> Self {
        Self {
            most_bytes: HISTORY_BYTES.into(),
            inherited: watch::Sender::new(None),
            live: broadcast::Sender::new(BACKLOG),
            history: Mutex::default(),
        }
    }
}

impl Relay {
    pub fn publish(&self, origin: u64, events: Vec<u8>) {
        if !(1..=MAX_BATCH_BYTES).contains(&events.len()) {
            return;
        }
        let (history, bytes) = &mut *self.history.lock();
        *bytes += events.len() + OVERHEAD_BYTES;
        let batch = Arc::new(Relayed { origin, events, id: fastrand::u64(1..), is_past: false });
        history.push_back(batch.clone());
        while let Some(oldest) = history.pop_front_if(|_| *bytes > self.most_bytes.load(Relaxed)) {
            *bytes -= oldest.events.len() + OVERHEAD_BYTES;
            self.inherited.send_replace(Some(Vec::new()));
        }
        // It fails only if no gateway is connected.
        let _ = self.live.send(batch);
    }

    /// Takes what the picker `sender` has kept, unless another has been first.
    pub fn inherit(&self, sender: u64, batches: Vec<Relayed>) {
        if batches.is_empty() || self.inherited.borrow().is_some() {
            return;
        }
        let mut bytes = 0;
        let too_old = batches.iter().rposition(|batch| {
            bytes += batch.events.len() + OVERHEAD_BYTES;
            bytes > self.most_bytes.load(Relaxed)
        });
        let newest = batches.into_iter().skip(too_old.map_or(0, |place| place + 1));
        let as_ours = |Relayed { origin, events, .. }| {
            let origin = if origin == 0 { sender } else { origin };
            Arc::new(Relayed { origin, events, id: fastrand::u64(1..), is_past: true })
        };
        self.inherited.send_replace(Some(newest.map(as_ours).collect()));
    }

    /// The events of all gateways but `origin`, after the batch with the id `last`. If the history does not have that
    /// batch, they start with its oldest. A gateway that has had none also gets what was inherited.
    pub fn subscribe(&self, origin: u64, last: u64) -> Subscription {
        let (history, _) = &*self.history.lock();
        let first = history.iter().rposition(|batch| batch.id == last).map_or(0, |place| place + 1);
        let pending: VecDeque<_> =
            history.range(first..).filter(|batch| batch.origin != origin).cloned().collect();
        let past = if first == 0 { pending.len() } else { 0 };
        let inherited = (last == 0).then(|| self.inherited.subscribe());
        Subscription { origin, pending, past, inherited, live: self.live.subscribe() }
    }

    /// For another controller to start from. Oldest first.
    pub fn history(&self) -> Vec<Relayed> {
        self.history.lock().0.iter().map(|batch| Relayed::clone(batch)).collect()
    }
}

pub struct Subscription {
    origin: u64,
    pending: VecDeque<Arc<Relayed>>,
    /// This many of the pending batches may be very old.
    past: usize,
    /// While the gateway is yet to get those.
    inherited: Option<watch::Receiver<Inherited>>,
    live: broadcast::Receiver<Arc<Relayed>>,
}

impl Subscription {
    /// Waits for events, and returns a message's worth of them.
    pub async fn next(&mut self) -> Vec<Relayed> {
        loop {
            self.put_inherited_first();
            if !self.pending.is_empty() {
                break;
            }
            let first = tokio::select! {
                // An error means that some were lost, which gateways make up for.
                first = self.live.recv() => first.ok(),
                Some(Ok(())) = OptionFuture::from(self.inherited.as_mut().map(watch::Receiver::changed)) => None,
            };
            let batches =
                first.into_iter().chain(std::iter::from_fn(|| self.live.try_recv().ok())).take(BACKLOG);
            self.pending.extend(batches.filter(|batch| batch.origin != self.origin));
        }
        let (mut batches, mut bytes) = (Vec::new(), 0);
        while let Some(batch) = self.pending.pop_front_if(|_| bytes < MESSAGE_BYTES) {
            bytes += batch.events.len();
            batches.push(Relayed { is_past: self.past > 0, ..Arc::unwrap_or_clone(batch) });
            self.past = self.past.saturating_sub(1);
        }
        batches
    }

    fn put_inherited_first(&mut self) {
        let Some(batches) = self.inherited.as_ref().and_then(|inherited| inherited.borrow().clone()) else {
            return;
        };
        self.inherited = None;
        for batch in batches.into_iter().rev().filter(|batch| batch.origin != self.origin) {
            self.pending.push_front(batch);
            self.past += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn received(subscription: &mut Subscription) -> Vec<Relayed> {
        std::iter::from_fn(|| tokio::task::unconstrained(subscription.next()).now_or_never())
            .flatten()
            .collect()
    }

    #[test]
    fn history_and_a_slow_gateways_backlog_are_bounded_and_keep_the_newest() {
        let relay = Relay::default();
        let (mut sender, mut slow) = (relay.subscribe(1, 0), relay.subscribe(2, 0));
        (0..1000_u16).for_each(|n| relay.publish(1, n.to_le_bytes().repeat(10_000)));
        let [backlog, history] = [&mut slow, &mut relay.subscribe(3, 0)].map(received);
        assert_eq!((backlog.len(), history.len()), (BACKLOG, HISTORY_BYTES / (20_000 + OVERHEAD_BYTES)));
        assert!(
            [backlog, history].iter().all(|batches| batches
                .last()
                .unwrap()
                .events
                .starts_with(&999_u16.to_le_bytes()))
        );
        assert!(received(&mut sender).is_empty());
    }

    #[test]
    fn the_last_events_of_a_stream_that_has_closed_reach_the_only_other_gateway() {
        let relay = Relay::default();
        let (sender, mut other) = (relay.subscribe(1, 0), relay.subscribe(2, 0));
        // A stream's sending half is dropped as soon as it is reset, and what came before the reset is read afterwards.
        drop(sender);
        relay.publish(1, vec![7]);
        assert!(matches!(&received(&mut other)[..], [Relayed { origin: 1, events, .. }] if events == &[7]));
    }

    #[test]
    fn what_a_picker_has_kept_goes_to_new_gateways_whenever_they_came_and_to_no_others() {
        let relay = Relay::default();
        let (mut early, mut veteran) = (relay.subscribe(2, 0), relay.subscribe(3, 7));
        assert!(received(&mut early).is_empty());
        for sender in [1, 3] {
            relay.inherit(sender, vec![Relayed { events: vec![9], ..Relayed::default() }]);
        }
        for new in [&mut early, &mut relay.subscribe(4, 0)] {
            assert!(matches!(received(new)[..], [Relayed { origin: 1, is_past: true, .. }]));
        }
        assert!(received(&mut veteran).is_empty());
    }

    #[test]
    fn a_gateway_that_comes_back_gets_what_it_has_missed_and_nothing_twice() {
        let relay = Relay::default();
        for number in 1..=3 {
            relay.publish(1, vec![number]);
        }
        let all = received(&mut relay.subscribe(2, 0));
        assert!(all.len() == 3 && all.iter().all(|batch| batch.is_past));
        for (place, batch) in all.iter().enumerate() {
            let missed = all[place + 1..].iter().map(|batch| Relayed { is_past: false, ..batch.clone() });
            assert_eq!(received(&mut relay.subscribe(2, batch.id)), Vec::from_iter(missed));
        }
    }
}
