//! One request: Envoy's hooks on one side, and its [`Exchange`] and the shared coordinator on the other.

use std::sync::Arc;

use fastrand::Rng;
use podpick_core::event::{Progress, RequestId};
use podpick_core::exchange::{Exchange, Step};
use podpick_core::host::WorkerContext;

use crate::context::Context;
use crate::envoy::{HttpStream, Waker};
use crate::gateway::Waiter;
use crate::lock::lock;

pub struct Request {
    context: Arc<Context>,
    id: RequestId,
    exchange: Exchange,
    rng: Rng,
    /// The coordinator has heard of the request, and not of its end.
    is_open: bool,
    /// The request is among the gateway's `uploads`.
    is_watched: bool,
}

impl Request {
    pub fn new(context: Arc<Context>) -> Self {
        let id = context.gateway.next_serial();
        Self {
            context,
            id,
            exchange: Exchange::default(),
            rng: Rng::with_seed(id),
            is_open: false,
            is_watched: false,
        }
    }

    pub fn handle_headers(&mut self, stream: &mut HttpStream, end: bool) -> Step {
        #[cfg(feature = "faults")]
        crate::faults::obey(&self.context.gateway, stream);
        let step = self
            .step(stream, |exchange, worker, stream| exchange.handle_request_headers(worker, stream, end));
        if !end && !self.exchange.is_idle() {
            lock(&self.context.gateway.uploads).insert(self.id, Waker::of_request(stream.handle));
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
        if end && !self.exchange.needs_checks() {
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
        let step =
            decision.map_or(Step::Hold, |decision| self.exchange.handle_decision(now, stream, decision));
        self.report();
        step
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
        let worker =
            &mut WorkerContext { config, directory: directory.as_deref(), budget, rng: &mut self.rng };
        let mut step = callback(&mut self.exchange, worker, stream);
        if matches!(step, Step::Ask | Step::DecideNow)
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
            step = self.exchange.handle_decision(now, stream, decision);
        }
        self.report();
        step
    }

    fn stop_being_watched(&mut self) {
        if std::mem::take(&mut self.is_watched) {
            lock(&self.context.gateway.uploads).remove(&self.id);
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
