//! The request half of an exchange: find the pool, hold and read the body, and ask for a list.

use podpick_wire::config::{ControlHeader, FailureMode, MIB};
use podpick_wire::names::{POOL_HEADER, UNBUFFERED_HEADER};
use podpick_wire::state::Pool;
use serde_json::{Value, json};

use super::{Exchange, Head, Phase, Step};
use crate::directory::{Directory, Route};
use crate::eligibility::Subset;
use crate::host::{Site, Stream};
use crate::parser::{self, Api, ModelPlace, Request};
use crate::prompt::{Prompt, mix};
use crate::refusal::{Refusal, Reply};
use crate::response::id_hash;
use crate::rewrite;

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
        self.annotates = site.config.access_log;
        self.head = Head::take(site.config, stream);
        match site.directory.ok_or(Refusal::NoState).and_then(|directory| directory.resolve(route)) {
            Ok(pool) => self.pick.pool = pool.unwrap_or_default().to_owned(),
            Err(_) if site.config.failure_mode == FailureMode::FailOpen => return Step::Continue,
            Err(refusal) => return self.refuse(stream, refusal),
        }
        if end {
            if let Some(models) = site.directory.and_then(|directory| self.model_list(directory)) {
                stream.reply(Reply::json(200, &models));
                self.phase = Phase::Refused;
                return Step::Hold;
            }
            return self.ask(site, stream, None, 0);
        }
        let length = self.head.length;
        self.api = self.choose_api(site);
        if self.api.is_none() || site.config.headers_only {
            if !length.is_some_and(|length| self.reserve(site, length)) {
                stream.set_request_header(UNBUFFERED_HEADER, Some("1"));
            }
            return self.ask(site, stream, None, length.unwrap_or(0));
        }
        let length = length.unwrap_or(0);
        if length > site.config.max_body_bytes {
            return self.refuse(stream, Refusal::BodyTooLarge { cap: site.config.max_body_bytes });
        }
        if !self.reserve(site, length) {
            return self.give_up_reading(site, stream, length);
        }
        self.phase = Phase::Reading;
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
            Phase::Reading if size > site.config.max_body_bytes => {
                self.refuse(stream, Refusal::BodyTooLarge { cap: site.config.max_body_bytes })
            }
            Phase::Reading if end => {
                let request = self.api.and_then(|api| api.read(stream).ok());
                self.pick.waits_with = Some(size as u32);
                self.ask(site, stream, request, size)
            }
            Phase::Reading => {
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
            Phase::Asking | Phase::Queued if !end => Step::DecideNow,
            Phase::Asking | Phase::Queued | Phase::Refused => Step::Hold,
            _ => Step::Continue,
        }
    }

    /// With trailers, no body callback says that the body has ended.
    pub fn handle_request_trailers(&mut self, site: &mut Site, stream: &mut dyn Stream) -> Step {
        self.handle_request_body(site, stream, self.pick.prompt.bytes as usize, true)
    }

    /// The answer to `GET /v1/models`, where no one pod knows all the models.
    fn model_list(&self, directory: &Directory) -> Option<Value> {
        if !self.head.is_get || !parser::bare_path(&self.head.path).ends_with(b"/v1/models") {
            return None;
        }
        let models = match directory.pool(&self.pick.pool) {
            None => directory.models(),
            Some((id, pool)) if pool.catalogs.len() > 1 => {
                let names = pool.catalogs.iter().flat_map(|own| own.models.iter().chain(&own.adapters));
                names.map(|name| (name.as_str(), id)).collect()
            }
            Some(_) => return None,
        };
        let entry = |(model, pool)| json!({"id": model, "object": "model", "created": 0, "owned_by": pool});
        Some(json!({"object": "list", "data": models.into_iter().map(entry).collect::<Vec<_>>()}))
    }

    fn choose_api(&self, site: &Site) -> Option<&'static dyn Api> {
        let path = &self.head.path;
        let api = if self.pick.pool.is_empty() {
            site.directory?.pools().find_map(|(id, _)| parser::select(site.config.parsers_of(id), path))
        } else {
            parser::select(site.config.parsers_of(&self.pick.pool), path)
        };
        // A WebSocket upgrade to the same path is a GET whose body never ends.
        api.filter(|_| self.head.is_post)
    }

    /// Makes sure that the budget covers a body of `size` bytes.
    fn reserve(&mut self, site: &mut Site, size: usize) -> bool {
        let more = if size > FREE_BYTES { (size as u64).saturating_sub(self.reserved) } else { 0 };
        let covered =
            more == 0 || (size <= site.config.max_body_bytes + RESERVE_STEP && site.budget.reserve(more));
        self.reserved += if covered { more } else { 0 };
        covered
    }

    fn give_up_reading(&mut self, site: &mut Site, stream: &mut dyn Stream, size: usize) -> Step {
        if self.pick.pool.is_empty() {
            return self.refuse(stream, Refusal::OverBudget);
        }
        stream.set_request_header(UNBUFFERED_HEADER, Some("1"));
        self.ask(site, stream, None, size)
    }

    fn ask(
        &mut self,
        site: &mut Site,
        stream: &mut dyn Stream,
        request: Option<Request>,
        size: usize,
    ) -> Step {
        let Some(directory) = site.directory else { return self.refuse(stream, Refusal::NoState) };
        let in_path =
            after_segment(&self.head.path, b"/v1/models/").and_then(|name| str::from_utf8(name).ok());
        self.pick.model = in_path.unwrap_or_default().to_owned();
        if self.pick.pool.is_empty() {
            match directory.serving(request.as_ref().and_then(|request| request.model.as_deref()).or(in_path))
            {
                Ok(pool) => self.pick.pool = pool.to_owned(),
                Err(refusal) => return self.refuse(stream, refusal),
            }
        }
        let Some((_, pool)) = directory.pool(&self.pick.pool) else {
            return self.refuse(stream, Refusal::UnknownPool(self.pick.pool.clone()));
        };
        if self.any_pool {
            stream.set_request_header(POOL_HEADER, Some(&self.pick.pool));
        }
        self.sets_retries = !site.config.retry_on.is_empty();
        if self.sets_retries {
            stream.set_request_header("x-envoy-retry-on", Some(&site.config.retry_on));
            stream.set_request_header("x-envoy-retriable-status-codes", Some("503"));
        }
        let hash_key = directory.state().hash_key;
        self.hash_key = hash_key;
        let stored_id = after_segment(&self.head.path, b"/responses/")
            .and_then(|rest| rest.split(|&byte| byte == b'/').next());
        let (mut session, mut continues) = (self.head.session(), stored_id.and_then(id_hash));
        self.pick.prompt = Prompt::opaque(size.min(MAX_OPAQUE_BYTES));
        if let Some(request) = request {
            let model = self.rewrite_model(site, stream, pool, &request, size);
            let prompt = request.prompt(hash_key, &model);
            // A body in which no prompt was found goes on counting by its size.
            if prompt.bytes > 0 {
                self.pick.prompt = prompt;
            }
            self.pick.batch = request.batch;
            self.pick.choices = request.choices;
            self.pick.stream = request.stream;
            self.pick.model = request.adapter.filter(|adapter| !adapter.is_empty()).unwrap_or(model);
            (session, continues) = (session.or(request.session), continues.or(request.continues));
        } else if site.config.headers_only && self.api.is_some() {
            self.pick.waits_with = Some(size.min(FREE_BYTES) as u32);
        }
        let tenant = self.head.control(ControlHeader::Fairness).and_then(|name| id_hash(name.as_bytes()));
        let objective =
            self.head.control(ControlHeader::Objective).and_then(|name| pool.objectives.get(name));
        let pick = &mut self.pick;
        [pick.session, pick.continues, pick.tenant] =
            [session, continues, tenant].map(|hash| hash.map_or(0, |hash| mix(hash_key, hash)));
        pick.is_auxiliary = self.api.is_none();
        if self.head.credentials != 0 || pick.tenant != 0 {
            pick.client = u32::from(mix(self.head.credentials, pick.tenant) as u16) + 1;
        }
        pick.priority = objective.copied().unwrap_or(0);
        pick.subset = stream.subset_hint().map(|entries| Subset::new(&entries));
        pick.max_endpoints = site.config.max_endpoints_of(&pick.pool);
        self.phase = Phase::Asking;
        Step::Ask
    }

    /// Returns the model that the pod is asked for. No other byte of the body changes.
    fn rewrite_model(
        &mut self,
        site: &mut Site,
        stream: &mut dyn Stream,
        pool: &Pool,
        request: &Request,
        size: usize,
    ) -> String {
        let asked = request.model.as_deref();
        let target =
            rewrite::target(&pool.rewrites, asked, site.rng).or(self.head.control(ControlHeader::Rewrite));
        let (Some(target), Some(place)) =
            (target.filter(|&target| Some(target) != asked), &request.model_place)
        else {
            return asked.unwrap_or_default().to_owned();
        };
        let (part, text) = match place {
            ModelPlace::Value(part) => (part.clone(), Value::from(target).to_string()),
            ModelPlace::Missing(at) => (*at..*at, format!("\"model\":{},", Value::from(target))),
        };
        if self.head.length.is_some() {
            stream.set_request_header(
                "content-length",
                Some(&(size.saturating_sub(part.len()) + text.len()).to_string()),
            );
        }
        stream.splice_request_body(size, part, text.as_bytes());
        // The name could not be changed back in a compressed response.
        stream.set_request_header("accept-encoding", None);
        self.client_model.clone_from(&request.model);
        target.to_owned()
    }
}

/// What follows `segment` in a path.
fn after_segment<'a>(path: &'a [u8], segment: &[u8]) -> Option<&'a [u8]> {
    let path = parser::bare_path(path);
    path.get(path.windows(segment.len()).position(|window| window == segment)? + segment.len()..)
}
