//! The request half of an exchange: find the pool, hold and read the body, and ask for a list.

use podpick_wire::config::{FailureMode, MIB};
use podpick_wire::names::{DESTINATION_HEADER, POOL_HEADER, UNBUFFERED_HEADER};

use super::{Exchange, Phase, Step, number};
use crate::directory::Route;
use crate::host::{Site, Stream};
use crate::parser::{self, Api, Request};
use crate::prompt::Prompt;
use crate::refusal::Refusal;

/// Envoy gives any connection a buffer of this size, so bodies up to it are not charged to the budget.
const FREE_BYTES: usize = MIB;
/// A body of unknown length is charged in steps of this size.
const RESERVE_STEP: usize = 4 * MIB;
/// An unread body counts as a prompt of its size, up to this. Larger ones are mostly media.
const MAX_OPAQUE_BYTES: usize = 64 << 10;

impl Exchange {
    pub fn handle_request_headers(&mut self, site: &mut Site, stream: &mut dyn Stream, end: bool) -> Step {
        let cluster = stream.cluster();
        let Some(route) = cluster.as_deref().and_then(|cluster| Route::of(site.config, cluster)) else {
            return Step::Continue;
        };
        self.any_pool = route == Route::AnyPool;
        match site.directory.ok_or(Refusal::NoState).and_then(|directory| directory.resolve(route)) {
            Ok(pool) => self.pick.pool = pool.unwrap_or_default().to_owned(),
            Err(_) if site.config.failure_mode == FailureMode::FailOpen => {
                stream.set_request_header(DESTINATION_HEADER, None);
                return Step::Continue;
            }
            Err(refusal) => return self.refuse(stream, refusal),
        }
        if end {
            return self.ask(site, stream, None, 0);
        }
        let length: Option<usize> = number::<u64>(stream.request_header("content-length"))
            .map(|length| length.try_into().unwrap_or(usize::MAX));
        let Some(api) = self.api(site, stream) else {
            if !length.is_some_and(|length| self.reserve(site, length)) {
                stream.set_request_header(UNBUFFERED_HEADER, Some("1"));
            }
            return self.ask(site, stream, None, length.unwrap_or(0));
        };
        let length = length.unwrap_or(0);
        if length > site.config.max_body_bytes {
            return self.refuse(stream, Refusal::BodyTooLarge { cap: site.config.max_body_bytes });
        }
        if !self.reserve(site, length) {
            return self.give_up_reading(site, stream, length);
        }
        self.phase = Phase::Reading(api);
        Step::Hold
    }

    /// `size` counts all the bytes held so far.
    pub fn handle_request_body(
        &mut self,
        site: &mut Site,
        stream: &mut dyn Stream,
        size: usize,
        end: bool,
    ) -> Step {
        match self.phase {
            Phase::Reading(_) if size > site.config.max_body_bytes => {
                self.refuse(stream, Refusal::BodyTooLarge { cap: site.config.max_body_bytes })
            }
            Phase::Reading(api) if end => {
                let request = api.read(stream).ok();
                self.ask(site, stream, request, size)
            }
            Phase::Reading(_) => {
                self.pick.prompt = Prompt::opaque(size);
                let covered = size <= FREE_BYTES.max(self.reserved as usize);
                if covered || self.reserve(site, size.next_multiple_of(RESERVE_STEP)) {
                    return Step::Hold;
                }
                match self.give_up_reading(site, stream, size) {
                    Step::Ask => Step::DecideNow,
                    step => step,
                }
            }
            Phase::Asking if !end => Step::DecideNow,
            Phase::Asking | Phase::Refused => Step::Hold,
            _ => Step::Continue,
        }
    }

    /// With trailers, no body callback says that the body has ended.
    pub fn handle_request_trailers(&mut self, site: &mut Site, stream: &mut dyn Stream) -> Step {
        self.handle_request_body(site, stream, self.pick.prompt.bytes as usize, true)
    }

    fn api(&self, site: &Site, stream: &dyn Stream) -> Option<&'static dyn Api> {
        let path = stream.request_header(":path")?;
        let api = if self.pick.pool.is_empty() {
            site.directory?.pools().find_map(|(id, _)| parser::select(site.config.parsers_of(id), &path))
        } else {
            parser::select(site.config.parsers_of(&self.pick.pool), &path)
        };
        // A WebSocket upgrade to the same path is a GET whose body never ends.
        api.filter(|_| stream.request_header(":method").is_some_and(|method| method == b"POST"))
    }

    /// Makes sure that the budget covers a body of `size` bytes.
    fn reserve(&mut self, site: &mut Site, size: usize) -> bool {
        let more = if size > FREE_BYTES { (size as u64).saturating_sub(self.reserved) } else { 0 };
        let covered =
            more == 0 || (size <= site.config.max_body_bytes + RESERVE_STEP && site.budget.reserve(more));
        self.reserved += if covered { more } else { 0 };
        covered
    }

    fn give_up_reading(&mut self, site: &Site, stream: &mut dyn Stream, size: usize) -> Step {
        if self.pick.pool.is_empty() {
            return self.refuse(stream, Refusal::OverBudget);
        }
        stream.set_request_header(UNBUFFERED_HEADER, Some("1"));
        self.ask(site, stream, None, size)
    }

    fn ask(&mut self, site: &Site, stream: &mut dyn Stream, request: Option<Request>, size: usize) -> Step {
        let Some(directory) = site.directory else { return self.refuse(stream, Refusal::NoState) };
        let model = request.as_ref().and_then(|request| request.model.as_deref());
        if self.pick.pool.is_empty() {
            match directory.serving(model) {
                Ok(pool) => self.pick.pool = pool.to_owned(),
                Err(refusal) => return self.refuse(stream, refusal),
            }
        }
        if self.any_pool {
            stream.set_request_header(POOL_HEADER, Some(&self.pick.pool));
        }
        self.pick.max_endpoints = site.config.max_endpoints_of(&self.pick.pool);
        self.pick.stream = request.as_ref().is_some_and(|request| request.stream);
        self.pick.prompt = match &request {
            Some(request) => request.prompt(directory.state().hash_key, model.unwrap_or_default()),
            None => Prompt::opaque(size.min(MAX_OPAQUE_BYTES)),
        };
        self.phase = Phase::Asking;
        Step::Ask
    }
}
