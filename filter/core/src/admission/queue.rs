//! The requests that wait for one pool: by priority, and within a priority shared among tenants by tokens.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use rustc_hash::FxHashMap;

use crate::Micros;
use crate::client::{Client, largest_client, largest_holder};
use crate::event::{Pick, RequestId};

/// Tenants with nothing waiting are remembered for what they owe, up to this many for each priority.
const MAX_IDLE_TENANTS: usize = 1024;

pub struct Waiting {
    pub id: RequestId,
    pub pick: Pick,
    pub tokens: u64,
    pub since: Micros,
    pub deadline: Micros,
}

/// The request that a full queue gives up, where `size` is what each takes of the limit that has been passed.
///
/// It has the lowest priority. Among those, it is the largest and newest of the client that holds the most, and of that
/// client's tenant that holds the most. So a flood cannot keep the others out.
pub fn first_to_go<'a>(
    waiting: impl Iterator<Item = &'a Waiting>,
    size: fn(&Waiting) -> u64,
) -> Option<RequestId> {
    let mut requests: Vec<_> = waiting.collect();
    let lowest = requests.iter().map(|request| request.pick.priority).min()?;
    requests.retain(|request| request.pick.priority == lowest);
    let client = largest_client(requests.iter().map(|request| (request.pick.client, size(request))))?;
    requests.retain(|request| request.pick.client == client);
    let tenant = largest_holder(requests.iter().map(|request| (request.pick.tenant, size(request))))?;
    requests.retain(|request| request.pick.tenant == tenant);
    Some(requests.into_iter().max_by_key(|request| size(request))?.id)
}

/// Who gets a share of the pool.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum TenantId {
    /// The hash of a fairness id.
    Named(u64),
    Unnamed(Client),
}

impl TenantId {
    fn of(pick: &Pick) -> Self {
        pick.tenant.map_or(Self::Unnamed(pick.client), Self::Named)
    }
}

/// When a request began to wait, and a count of arrivals for those that began together.
type Ticket = (Micros, u64);

#[derive(Default)]
struct Tenant {
    /// The tokens it has had. The tenant with the fewest goes next.
    spent: u64,
    tickets: BTreeSet<Ticket>,
}

#[derive(Default)]
struct Band {
    /// At least what the tenant that went last had spent. Nobody starts below it, so being idle earns nothing.
    clock: u64,
    /// Each tenant's share of the request that went last. The clock moves on by this much even if only new tenants go,
    /// which would otherwise keep everyone else waiting.
    last_share: u64,
    tenants: FxHashMap<TenantId, Tenant>,
    len: usize,
}

#[derive(Default)]
pub struct Queue {
    bands: BTreeMap<i32, Band>,
    waiting: BTreeMap<Ticket, Waiting>,
    tickets: FxHashMap<RequestId, Ticket>,
    deadlines: BTreeSet<(Micros, Ticket)>,
    arrivals: u64,
    bytes: u64,
    tokens: u64,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    /// The size of the requests' bodies.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    pub fn holds_at_least(&self, priority: i32) -> bool {
        self.bands.range(priority..).any(|(_, band)| band.len > 0)
    }

    /// Requests wait, and all have a lower priority.
    pub fn is_overtaken_by(&self, priority: i32) -> bool {
        self.len() > 0 && !self.holds_at_least(priority)
    }

    pub fn push(&mut self, request: Waiting) {
        self.arrivals += 1;
        let ticket = (request.since, self.arrivals);
        let band = self.bands.entry(request.pick.priority).or_default();
        let tenant = band.tenants.entry(TenantId::of(&request.pick)).or_default();
        if tenant.tickets.is_empty() {
            tenant.spent = tenant.spent.max(band.clock);
        }
        tenant.tickets.insert(ticket);
        band.len += 1;
        self.bytes += u64::from(request.pick.body_bytes);
        self.tokens += request.tokens;
        self.deadlines.insert((request.deadline, ticket));
        self.tickets.insert(request.id, ticket);
        self.waiting.insert(ticket, request);
    }

    pub fn highest_priority(&self) -> Option<i32> {
        self.bands.iter().rev().find(|(_, band)| band.len > 0).map(|(&priority, _)| priority)
    }

    /// The request whose turn it is, among those that may go.
    pub fn peek_where(&self, mut may_go: impl FnMut(&Pick) -> bool) -> Option<&Waiting> {
        self.bands.values().rev().find_map(|band| {
            let turn = |tenant: &'_ Tenant| Some((tenant.spent, *tenant.tickets.first()?));
            let mut turns: BinaryHeap<_> = band.tenants.values().filter_map(turn).map(Reverse).collect();
            let heads = std::iter::from_fn(|| self.waiting.get(&turns.pop()?.0.1));
            let tenants = heads.filter_map(|head| band.tenants.get(&TenantId::of(&head.pick)));
            let mut in_turn =
                tenants.flat_map(|tenant| &tenant.tickets).filter_map(|ticket| self.waiting.get(ticket));
            in_turn.find(|request| may_go(&request.pick))
        })
    }

    /// Takes a request, and charges its tenant for the prompt.
    pub fn let_go(&mut self, id: RequestId) -> Option<Waiting> {
        let request = self.remove(id)?;
        let band = self.bands.get_mut(&request.pick.priority)?;
        let id = TenantId::of(&request.pick);
        let others =
            band.tenants.iter().filter(|(other, tenant)| **other != id && !tenant.tickets.is_empty());
        let share = request.tokens.max(1).div_ceil(others.count() as u64 + 1);
        let tenant = band.tenants.get_mut(&id)?;
        band.clock = tenant.spent.max(band.clock + band.last_share);
        band.last_share = share;
        tenant.spent += request.tokens.max(1);
        Some(request)
    }

    /// Charges a tenant for tokens that did not pass through the queue, such as output.
    pub fn charge(&mut self, pick: &Pick, tokens: u64) {
        if let Some(tenant) =
            self.bands.get_mut(&pick.priority).and_then(|band| band.tenants.get_mut(&TenantId::of(pick)))
        {
            tenant.spent += tokens;
        }
    }

    /// Takes a request whose time is up.
    pub fn expire(&mut self, now: Micros) -> Option<Waiting> {
        let &(_, ticket) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now)?;
        self.take(ticket)
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Waiting> {
        self.take(*self.tickets.get(&id)?)
    }

    pub fn requests(&self) -> impl Iterator<Item = &Waiting> {
        self.waiting.values()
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
        self.deadlines.remove(&(request.deadline, ticket));
        self.tokens -= request.tokens;
        self.bytes -= u64::from(request.pick.body_bytes);
        let band = self.bands.get_mut(&request.pick.priority)?;
        band.len -= 1;
        band.tenants.get_mut(&TenantId::of(&request.pick))?.tickets.remove(&ticket);
        Some(request)
    }
}

#[cfg(test)]
impl Queue {
    pub fn tenants(&self) -> usize {
        self.bands.values().map(|band| band.tenants.len()).sum()
    }
}
