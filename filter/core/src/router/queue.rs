//! The requests that wait for one pool: by priority, and within a priority shared among tenants by tokens.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::Micros;
use crate::event::{Pick, RequestId};

/// Tenants with nothing waiting are remembered for what they owe, up to this many for each priority.
const MAX_IDLE_TENANTS: usize = 1024;

pub(super) struct Waiting {
    pub id: RequestId,
    pub pick: Pick,
    pub tokens: u64,
    pub since: Micros,
    pub deadline: Micros,
}

/// Counts arrivals. All requests of a queue wait equally long, so it orders their deadlines too.
type Ticket = u64;

#[derive(Default)]
struct Tenant {
    /// The tokens it has had. The tenant with the fewest goes next.
    spent: u64,
    /// Each with its prompt's tokens.
    tickets: BTreeMap<Ticket, u64>,
}

#[derive(Default)]
struct Band {
    /// What the tenant that went last had spent. Nobody starts below it, so being idle earns nothing.
    clock: u64,
    /// Requests without a fairness id are one tenant.
    tenants: FxHashMap<Option<u64>, Tenant>,
    len: usize,
}

#[derive(Default)]
pub(super) struct Queue {
    bands: BTreeMap<i32, Band>,
    waiting: BTreeMap<Ticket, Waiting>,
    tickets: FxHashMap<RequestId, Ticket>,
    last_ticket: Ticket,
    bytes: u64,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn holds_at_least(&self, priority: i32) -> bool {
        self.bands.range(priority..).any(|(_, band)| band.len > 0)
    }

    /// Requests wait, and all have a lower priority.
    pub fn is_overtaken_by(&self, priority: i32) -> bool {
        self.len() > 0 && !self.holds_at_least(priority)
    }

    pub fn push(&mut self, request: Waiting) {
        self.last_ticket += 1;
        let band = self.bands.entry(request.pick.priority).or_default();
        let tenant = band.tenants.entry(request.pick.tenant).or_default();
        tenant.spent = tenant.spent.max(band.clock);
        tenant.tickets.insert(self.last_ticket, request.tokens);
        band.len += 1;
        self.bytes += u64::from(request.pick.body_bytes);
        self.tickets.insert(request.id, self.last_ticket);
        self.waiting.insert(self.last_ticket, request);
    }

    /// Takes the request whose turn it is, and charges its tenant for the prompt.
    pub fn pop(&mut self) -> Option<Waiting> {
        let band = self.bands.values_mut().rev().find(|band| band.len > 0)?;
        let heads = band.tenants.values_mut().filter_map(|tenant| {
            Some((tenant.tickets.first_key_value().map(|(&ticket, &tokens)| (ticket, tokens))?, tenant))
        });
        let ((ticket, tokens), tenant) = heads.min_by_key(|((ticket, _), tenant)| (tenant.spent, *ticket))?;
        band.clock = tenant.spent;
        tenant.spent += tokens.max(1);
        self.take(ticket)
    }

    /// Charges a tenant for output, which is known only afterwards.
    pub fn charge(&mut self, pick: &Pick, tokens: u64) {
        if let Some(tenant) =
            self.bands.get_mut(&pick.priority).and_then(|band| band.tenants.get_mut(&pick.tenant))
        {
            tenant.spent += tokens;
        }
    }

    /// If the queue is over either limit, gives up one request: of the lowest priority, the newest from the
    /// tenant with the most waiting. So a flood from one tenant cannot keep the others out.
    pub fn evict_over(&mut self, requests: usize, bytes: u64) -> Option<RequestId> {
        if self.len() <= requests && self.bytes <= bytes {
            return None;
        }
        let band = self.bands.values().find(|band| band.len > 0)?;
        let newest = band
            .tenants
            .values()
            .filter_map(|tenant| Some((tenant.tickets.len(), *tenant.tickets.last_key_value()?.0)));
        Some(self.take(newest.max()?.1)?.id)
    }

    /// Takes a request whose time is up.
    pub fn expire(&mut self, now: Micros) -> Option<RequestId> {
        let (&ticket, _) = self.waiting.first_key_value().filter(|(_, request)| request.deadline <= now)?;
        Some(self.take(ticket)?.id)
    }

    pub fn remove(&mut self, id: RequestId) {
        if let Some(&ticket) = self.tickets.get(&id) {
            self.take(ticket);
        }
    }

    /// Forgets idle tenants that owe nothing, and those that owe least if there are too many.
    pub fn tidy(&mut self) {
        self.bands.retain(|_, band| {
            let idle = band.tenants.values().filter(|tenant| tenant.tickets.is_empty());
            let mut debts: Vec<_> = idle.map(|tenant| Reverse(tenant.spent)).collect();
            debts.sort_unstable();
            let forgiven = debts.get(MAX_IDLE_TENANTS).map_or(0, |debt| debt.0).max(band.clock);
            band.tenants.retain(|_, tenant| !tenant.tickets.is_empty() || tenant.spent > forgiven);
            !band.tenants.is_empty()
        });
    }

    fn take(&mut self, ticket: Ticket) -> Option<Waiting> {
        let request = self.waiting.remove(&ticket)?;
        self.tickets.remove(&request.id);
        self.bytes -= u64::from(request.pick.body_bytes);
        let band = self.bands.get_mut(&request.pick.priority)?;
        band.len -= 1;
        band.tenants.get_mut(&request.pick.tenant)?.tickets.remove(&ticket);
        Some(request)
    }
}

#[cfg(test)]
impl Queue {
    pub fn tenants(&self) -> usize {
        self.bands.values().map(|band| band.tenants.len()).sum()
    }
}
