//! One request: Envoy's hooks on one side, and its [`Exchange`] and the shared Router on the other.

use std::sync::Arc;

use fastrand::Rng;
use podpick_core::event::{Pick, Progress, RequestId};
use podpick_core::exchange::{Exchange, Step};
use podpick_core::host::Site;

use crate::config::Context;
use crate::envoy::{Current, Waker};
use crate::lock;

pub struct Request {
    context: Arc<Context>,
    id: RequestId,
    exchange: Exchange,
    rng: Rng,
    /// The Router has heard of it, and not of its end.
    is_open: bool,
    /// It is among the gateway's `uploads`.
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

    pub fn handle_headers(&mut self, stream: &mut Current, end: bool) -> Step {
        #[cfg(feature = "faults")]
        crate::faults::obey(&self.context.gateway, stream);
        let step =
            self.step(stream, |exchange, site, stream| exchange.handle_request_headers(site, stream, end));
        if !end && !self.exchange.is_idle() {
            lock(&self.context.gateway.uploads).insert(self.id, Waker::of_request(stream.handle));
            self.is_watched = true;
        }
        step
    }

    pub fn handle_body(&mut self, stream: &mut Current, end: bool) -> Step {
        if self.exchange.is_idle() {
            return Step::Continue;
        }
        if end {
            self.stop_being_watched();
        }
        let size = if self.exchange.holds_body() { stream.request_body_size() } else { stream.newest_size() };
        self.step(stream, |exchange, site, stream| exchange.handle_request_body(site, stream, size, end))
    }

    pub fn handle_trailers(&mut self, stream: &mut Current) -> Step {
        self.step(stream, |exchange, site, stream| exchange.handle_request_trailers(site, stream))
    }

    /// The Router has let it out of a queue, or it is time to check its upload.
    pub fn handle_wake(&mut self, stream: &mut Current) -> Step {
        if self.exchange.awaits_body() {
            let now = self.context.gateway.now();
            return self.step(stream, |exchange, site, stream| {
                exchange.check_upload(now, site, stream);
                Step::Hold
            });
        }
        let Some(pick) = self.exchange.pick() else { return Step::Hold };
        let (decision, now) =
            self.context.gateway.with(|shared, now| (shared.take_decision(self.id, &pick.pool), now));
        let step =
            decision.map_or(Step::Hold, |decision| self.exchange.handle_decision(now, stream, decision));
        self.report();
        step
    }

    pub fn handle_response_headers(&mut self, stream: &mut Current, end: bool) {
        self.stop_being_watched();
        self.step(stream, |exchange, site, stream| {
            exchange.handle_response_headers(site, stream, end);
            Step::Continue
        });
    }

    pub fn handle_response_body(&mut self, stream: &mut Current, end: bool) {
        let now = || self.context.gateway.now();
        if self.exchange.wants_response_body() {
            stream.filter_response(|piece| self.exchange.handle_response_body(piece, false, now));
        }
        if end {
            self.exchange.handle_response_body(&[], true, now);
        }
        self.report();
    }

    pub fn handle_response_trailers(&mut self, stream: &Current) {
        self.exchange.handle_response_trailers(stream, || self.context.gateway.now());
        self.report();
    }

    pub fn handle_end(&mut self, stream: &Current) {
        self.stop_being_watched();
        self.exchange.handle_end(&mut self.context.gateway.budget(), stream);
        self.report();
    }

    fn step(
        &mut self,
        stream: &mut Current,
        callback: impl FnOnce(&mut Exchange, &mut Site, &mut Current) -> Step,
    ) -> Step {
        let Context { config, gateway, .. } = &*self.context;
        let (directory, budget) = (gateway.directory(), &mut gateway.budget());
        let site = &mut Site { config, directory: directory.as_deref(), budget, rng: &mut self.rng };
        let mut step = callback(&mut self.exchange, site, stream);
        if let (Step::Ask | Step::DecideNow, Some(pick)) = (step, self.exchange.pick()) {
            let impatient = (step == Step::DecideNow).then(|| Pick { waits_with: None, ..pick.clone() });
            let pick = impatient.as_ref().unwrap_or(pick);
            self.is_open = true;
            let (decision, now) = gateway.with(|shared, now| {
                (shared.pick(&self.context, now, self.id, pick, || Waker::of_request(stream.handle)), now)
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
                shared.stop_waiting(self.id);
            }
            shared.router.handle_progress(now, self.id, progress);
        });
    }
}

impl Drop for Request {
    /// Even after a panic, nothing stays charged to it.
    fn drop(&mut self) {
        self.stop_being_watched();
        self.exchange.release_budget(&mut self.context.gateway.budget());
        if self.is_open {
            self.tell(&Progress { finished: true, ..Progress::default() });
        }
    }
}
