//! One request: Envoy's hooks on one side, and its [`Exchange`] and the shared coordinator on the other.

pub mod listing;

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use fastrand::Rng;
use podpick_core::event::{Progress, RequestId};
use podpick_core::exchange::{AttemptId, BodyStep, Exchange, Order, Step};
use podpick_core::host::WorkerContext;

use self::listing::Listing;
use crate::context::Context;
use crate::envoy::abi::FilterHandle;
use crate::envoy::{HttpStream, Waker};
use crate::gate_config;
use crate::gateway::Waiter;
use crate::lock::lock;

pub struct Request {
    itself: Weak<RefCell<Self>>,
    /// Envoy's filter, which lasts as long as this does.
    handle: FilterHandle<'static>,
    context: Arc<Context>,
    id: RequestId,
    exchange: Exchange,
    rng: Rng,
    /// The coordinator has heard of the request, and not of its end.
    is_open: bool,
    /// The request is among the gateway's `watched`.
    is_watched: bool,
    listing: Option<Listing>,
    /// Envoy's filter for the gate of each open attempt. A gate leaves before Envoy destroys that.
    gates: Vec<(AttemptId, FilterHandle<'static>)>,
    attempts: AttemptId,
}

impl Request {
    pub fn new(context: Arc<Context>, handle: FilterHandle<'static>) -> Rc<RefCell<Self>> {
        let id = context.gateway.next_serial();
        Rc::new_cyclic(|itself| {
            RefCell::new(Self {
                itself: itself.clone(),
                handle,
                context,
                id,
                exchange: Exchange::default(),
                rng: Rng::with_seed(id),
                is_open: false,
                is_watched: false,
                listing: None,
                gates: Vec::new(),
                attempts: 0,
            })
        })
    }

    pub fn exchange(&mut self) -> &mut Exchange {
        &mut self.exchange
    }

    pub fn handle_headers(&mut self, stream: &mut HttpStream, end: bool) -> Step {
        #[cfg(feature = "faults")]
        crate::faults::obey(&self.context.gateway, stream);
        let step = self
            .step(stream, |exchange, worker, stream| exchange.handle_request_headers(worker, stream, end));
        if (!end && !self.exchange.is_idle()) || self.exchange.awaits_gate() {
            lock(&self.context.gateway.watched).insert(self.id, Waker::of_request(stream.handle));
            self.is_watched = true;
        }
        step
    }

    pub fn handle_body(&mut self, stream: &mut HttpStream, end: bool) -> Step {
        if self.exchange.is_idle() {
            return Step::Continue;
        }
        let size = if self.exchange.holds_body() { stream.request_body_size() } else { stream.newest_size() };
        let step = self
            .step(stream, |exchange, worker, stream| exchange.handle_request_body(worker, stream, size, end));
        if end
            && !self.exchange.needs_checks()
            && !self.exchange.awaits_gate()
            && self.exchange.pick().is_none()
        {
            self.stop_being_watched();
        }
        step
    }

    pub fn handle_trailers(&mut self, stream: &mut HttpStream) -> Step {
        self.step(stream, |exchange, worker, stream| exchange.handle_request_trailers(worker, stream))
    }

    /// The Router has let it out of a queue, or it is time to check its upload.
    pub fn handle_wake(&mut self, stream: &mut HttpStream) -> Step {
        if self.exchange.needs_checks() {
            let now = self.context.gateway.now();
            self.step(stream, |exchange, worker, stream| {
                exchange.check_upload(now, worker, stream);
                Step::Hold
            });
        }
        let Some(pick) = self.exchange.pick() else { return Step::Hold };
        let (decision, now) = self.context.gateway.with(|shared, now| {
            let decision = shared.decided.remove(&self.id);
            if let Some(decision) = &decision {
                shared.picks.add(&pick.pool, decision);
            }
            (decision, now)
        });
        let Some(decision) = decision else { return Step::Hold };
        self.step(stream, |exchange, worker, stream| exchange.handle_decision(now, worker, stream, decision))
    }

    /// What one of its gates has due, with Envoy's filter for that gate.
    pub fn poll_order(&mut self) -> Option<(FilterHandle<'static>, Order)> {
        if !self.exchange.awaits_gate() {
            return None;
        }
        let (hung, now) = self.context.gateway.with(|shared, now| (shared.hung.remove(&self.id), now));
        if let Some(address) = hung {
            self.exchange.handle_hang(&address);
        }
        let (id, order) = self.exchange.poll_order(now)?;
        self.report();
        self.gates.iter().find(|(known, _)| *known == id).map(|&(_, handle)| (handle, order))
    }

    /// `handle` is Envoy's filter for the attempt's gate. Returns the attempt's id, too.
    pub fn handle_attempt(
        &mut self,
        handle: FilterHandle<'static>,
        stream: &mut HttpStream,
    ) -> (AttemptId, Option<BodyStep>) {
        self.attempts += 1;
        let (id, mut body_step) = (self.attempts, None);
        self.gates.push((id, handle));
        self.step(stream, |exchange, worker, stream| {
            body_step = exchange.handle_attempt(id, worker, stream);
            Step::Hold
        });
        (id, body_step)
    }

    /// By now, Envoy answers no questions from the gate's own filter.
    pub fn handle_attempt_end(&mut self, id: AttemptId) {
        self.gates.retain(|(known, _)| *known != id);
        self.exchange.handle_attempt_end(id, &HttpStream::new(self.handle));
    }

    pub fn handle_response_headers(&mut self, stream: &mut HttpStream, end: bool) {
        self.stop_being_watched();
        self.step(stream, |exchange, worker, stream| {
            exchange.handle_response_headers(worker, stream, end);
            Step::Continue
        });
    }

    pub fn handle_response_body(&mut self, stream: &mut HttpStream, end: bool) {
        let now = || self.context.gateway.now();
        if self.exchange.wants_response_body() {
            stream.filter_response(|piece| self.exchange.handle_response_body(piece, false, now));
            self.exchange.handle_flow(now());
        }
        if end {
            self.exchange.handle_response_body(&[], true, now);
            // Envoy finishes its span before it tells us that the stream is complete.
            self.exchange.annotate_usage(stream);
        }
        self.report();
    }

    pub fn handle_response_trailers(&mut self, stream: &mut HttpStream) {
        self.exchange.handle_response_trailers(stream, || self.context.gateway.now());
        self.exchange.annotate_usage(stream);
        self.report();
    }

    pub fn handle_end(&mut self, stream: &mut HttpStream) {
        self.stop_being_watched();
        self.exchange.handle_end(&mut self.context.gateway.budget(), stream);
        self.exchange.annotate_usage(stream);
        self.report();
    }

    fn step(
        &mut self,
        stream: &mut HttpStream,
        callback: impl FnOnce(&mut Exchange, &mut WorkerContext, &mut HttpStream) -> Step,
    ) -> Step {
        let Context { serial, config, gateway } = &*self.context;
        let (directory, budget) = (gateway.directory(), &mut gateway.budget());
        let worker = &mut WorkerContext {
            config,
            directory: directory.as_deref(),
            budget,
            rng: &mut self.rng,
            gate: gate_config::support(),
        };
        let mut step = callback(&mut self.exchange, worker, stream);
        while matches!(step, Step::Ask | Step::DecideNow)
            && let Some(pick) = self.exchange.pick()
        {
            self.is_open = true;
            let (decision, now) = gateway.with(|shared, now| {
                let other_config = (shared.leader != Some(*serial)).then_some(config);
                let waiter = || Waiter { id: self.id, waker: Waker::of_request(stream.handle) };
                shared.decided.remove(&self.id);
                let decision =
                    shared.coordinator.handle_pick(now, self.id, pick.clone(), other_config, waiter);
                shared.picks.add(&pick.pool, &decision);
                (decision, now)
            });
            step = self.exchange.handle_decision(now, worker, stream, decision);
        }
        if self.listing.is_none() && self.exchange.awaits_gate() {
            self.listing = Some(Listing::new(self.itself.clone(), stream));
        }
        self.report();
        step
    }

    fn stop_being_watched(&mut self) {
        if std::mem::take(&mut self.is_watched) {
            lock(&self.context.gateway.watched).remove(&self.id);
        }
    }

    fn report(&mut self) {
        if let Some(progress) = self.exchange.poll_progress() {
            self.tell(&progress);
        }
    }

    fn tell(&mut self, progress: &Progress) {
        self.is_open &= !progress.finished;
        self.context.gateway.with(|shared, now| {
            if progress.finished {
                shared.decided.remove(&self.id);
                shared.hung.remove(&self.id);
            }
            shared.coordinator.handle_progress(now, self.id, progress);
        });
    }
}

impl Drop for Request {
    /// Even after a panic, nothing stays charged to it.
    fn drop(&mut self) {
        self.stop_being_watched();
        self.exchange.release_budget(&mut self.context.gateway.budget());
        if self.is_open {
            self.tell(&Progress::finished());
        }
    }
}
