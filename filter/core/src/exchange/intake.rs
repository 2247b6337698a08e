//! From a request to its [`Pick`]: read the body, find the pool, and note what bears on the pod.

use std::sync::Arc;

use podpick_wire::config::{ControlHeader, PluginConfig};
use podpick_wire::names::{FALLBACK_HEADER, POOL_HEADER};
use podpick_wire::routing::{Fallback, PromptOrder};
use podpick_wire::state::Pool;

use super::head::{Head, KEY_HEADERS, OTHER_CREDENTIALS};
use super::rewrite::rewrite_body;
use super::route::BodyUse;
use super::upload::Upload;
use crate::directory::{Directory, Route};
use crate::eligibility::Subset;
use crate::event::{FallsBack, Pick, Sender};
use crate::host::{GateSupport, Stream, WorkerContext};
use crate::keys::Grant;
use crate::refusal::Refusal;
use crate::request::body::{self, Body, Undecodable};
use crate::request::parser::{self, Api, Request};
use crate::request::prompt::{Prompt, mix};
use crate::request::url::Url;
use crate::request::{paths, rewrite};
use crate::response::id_hash;

/// A prompt that was not read counts by the bytes that have come, up to this. Larger bodies are mostly media.
const MAX_OPAQUE_BYTES: usize = 64 << 10;

/// A longer fairness id is cut short in metrics.
const LONGEST_TENANT_NAME: usize = 64;

/// What we have of a request's body.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Content {
    None,
    /// It passes through.
    Unread,
    Whole,
}

/// A body that has been read.
#[derive(Default)]
struct Read {
    request: Request,
    /// What the places in `request` refer to, if the body came compressed.
    decompressed: Option<Vec<u8>>,
}

/// What the client has sent, and what has been made of it.
#[derive(Default)]
pub(super) struct Intake {
    pub head: Head,
    pub upload: Upload,
    /// What its client key allows. `None` where clients need none.
    pub grant: Option<Arc<Grant>>,
    /// Its pool is empty while that depends on the body's model.
    pub pick: Pick,
    /// The route leaves the choice of pool to us.
    pub any_pool: bool,
    /// `None` for a path that no parser claims.
    pub api: Option<&'static dyn Api>,
    pub body_use: BodyUse,
    /// The model that the client asked for, if the pod was given another.
    pub client_model: Option<String>,
    /// The pools that have passed it on to a fallback pool, in order.
    pub left_pools: Vec<String>,
    /// The model to ask the fallback pool for.
    fallback_model: Option<String>,
    pub hash_key: u64,
    /// The `:path` that a rewrite has set. The picker's gateway shows only the client's.
    pub rewritten_path: Option<String>,
    /// How far before the end of the body a member that names a rank can go, if the server needs one.
    pub rank_place_from_end: Option<usize>,
}

impl Intake {
    pub fn make_pick(
        &mut self,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
        content: Content,
    ) -> Result<(), Refusal> {
        let directory = worker.directory.ok_or(Refusal::NoState)?;
        let mut read = match (content == Content::Whole).then(|| self.read(worker.config, stream)) {
            Some(Ok(read)) => read,
            Some(Err(refusal)) if self.body_use == BodyUse::Model => return Err(refusal),
            // Nothing depends on it but the choice of a pod, and that pod will judge it.
            _ => Read::default(),
        };
        // A body in which we cannot set the model would let its client choose one in the fallback pool.
        let has_model_place = read.request.model_place.is_some();
        let rank_place = read.request.rank_place.filter(|_| read.decompressed.is_none());
        self.rank_place_from_end = rank_place.and_then(|place| self.upload.received.checked_sub(place));
        self.pick.rank = self.head.rank.or(read.request.rank.filter(|_| worker.config.trust_clients));
        self.hash_key = directory.state().hash_key;
        // Servers read the body's model, if it has one.
        let in_body = read.request.model.clone().filter(|name| !name.is_empty());
        let in_request = in_body.or_else(|| Some(self.head.url.model()?.into_owned()));
        let asked = self.fallback_model.clone().or(in_request.clone());
        self.note_affinity(&read.request);
        // A refusal is logged with it.
        self.pick.model = asked.clone().unwrap_or_default();
        if !self.has_fallen_back() {
            self.check_models(&read.request, content)?;
        }
        self.pick.quota = self.quota();
        // The pools may have changed while the body came.
        if self.any_pool {
            self.pick.pool = directory.resolve(Route::AnyPool)?.unwrap_or_default().to_owned();
        }
        if self.pick.pool.is_empty() {
            self.pick.pool =
                self.choose_pool(worker.config, directory, asked.as_deref(), content)?.to_owned();
            // A picker's directory has only the pools behind the Service that was called, but its Router has all.
            if self.pick.pool.is_empty() {
                self.pick.namespace = directory.namespace().unwrap_or_default().to_owned();
            }
            // The client's key may be another pool's.
            if asked.is_none() && self.suits_any_pool() {
                for name in KEY_HEADERS {
                    stream.set_request_header(name, None);
                }
                self.pick.client.key = 0;
            }
        }
        let mut model = std::mem::take(&mut self.pick.model);
        if !self.pick.pool.is_empty() {
            let unknown = || Refusal::UnknownPool(self.pick.pool.clone());
            let (_, pool) = directory.pool(&self.pick.pool).ok_or_else(unknown)?;
            // llama.cpp answers to any name, so this would give a key a model that it may not use.
            if self.has_model_list()
                && !self.has_fallen_back()
                && let Some(model) = asked.as_deref().filter(|model| directory.is_stand_in(pool, model))
            {
                self.pick.model = model.to_owned();
                return Err(Refusal::unknown_model(model));
            }
            if self.any_pool {
                stream.set_request_header(POOL_HEADER, Some(&self.pick.pool));
            }
            if let Some(target) = self.choose_model(worker, pool, asked, &read) {
                if Some(&target) != in_request.as_ref() {
                    self.rewrite_model(worker, stream, in_request.as_deref(), &target, &mut read)?;
                }
                model = target;
            }
            self.note_priority(pool);
        }
        let order =
            worker.config.prompt_order_of(&self.pick.pool, directory.owners_settings(&self.pick.pool));
        self.note_prompt(read.request, model, order);
        self.pick.may_split = self.head.is_post() && self.head.url.is_split_by_sidecar();
        let can_wait = content == Content::Whole || worker.config.headers_only;
        if can_wait && self.api.is_some() && !self.pick.pool.is_empty() {
            self.pick.may_wait = true;
            self.pick.body_bytes = self.upload.received as u32;
        }
        self.pick.subset = stream.subset_hint().map(|entries| Subset::new(&entries));
        self.pick.max_endpoints = worker.config.max_endpoints_of(&self.pick.pool);
        self.pick.has_gate =
            self.can_move() && matches!(worker.gate, GateSupport::ByHedge | GateSupport::ByAnswer);
        let may_leave = has_model_place && self.pick.continues.is_none();
        self.pick.set_falls_back(match self.fallback(worker.config, directory).filter(|_| may_leave) {
            None => FallsBack::Never,
            Some(fallback) if fallback.when_shed => FallsBack::WhenDownOrShed,
            Some(_) => FallsBack::WhenDown,
        });
        self.ask_for_plain_response(stream);
        Ok(())
    }

    /// Makes the request one for its pool's fallback pool.
    pub fn fall_back(&mut self, worker: &mut WorkerContext, stream: &mut dyn Stream) -> Result<(), Refusal> {
        let directory = worker.directory.ok_or(Refusal::NoState)?;
        let fallback = self.fallback(worker.config, directory).ok_or(Refusal::NoPools)?;
        let id = &fallback.pool;
        for name in KEY_HEADERS.into_iter().chain(OTHER_CREDENTIALS) {
            stream.set_request_header(name, None);
        }
        self.head.client.key = 0;
        stream.set_request_header(POOL_HEADER, Some(id));
        stream.set_request_header(FALLBACK_HEADER, Some(id));
        self.any_pool = false;
        let clients_model = self.client_model.take().or(self.fallback_model.take());
        self.fallback_model = fallback.model.clone().or(clients_model);
        self.left_pools.push(std::mem::replace(&mut self.pick.pool, id.clone()));
        self.make_pick(worker, stream, Content::Whole)
    }

    /// Names the rank in the body, if that is where the server looks. The last of two members with one key counts.
    pub fn put_rank_in_body(&mut self, stream: &mut dyn Stream, rank: u32) {
        let size = self.upload.received;
        let Some(place) = self.rank_place_from_end.and_then(|bytes| size.checked_sub(bytes)) else { return };
        let member = format!(",\"routed_dp_rank\":{rank}");
        stream.splice_request_body(size, place..place, member.as_bytes());
        self.upload.received += member.len();
        self.declare_length(stream);
    }

    /// Whether its response names something that clients will ask the same pod for.
    pub fn makes_job(&self) -> bool {
        self.head.is_post() && self.head.url.makes_job()
    }

    pub fn has_fallen_back(&self) -> bool {
        !self.left_pools.is_empty()
    }

    /// Whether another pod could serve it in place of the first. Only one has a stored response.
    pub fn can_move(&self) -> bool {
        self.pick.continues.is_none() && !self.head.is_upgrade
    }

    /// The fallback of its present pool, if it can go there.
    fn fallback<'a>(&self, config: &'a PluginConfig, directory: &'a Directory) -> Option<&'a Fallback> {
        let fallback = config.fallback_of(&self.pick.pool, directory.owners_settings(&self.pick.pool))?;
        let is_new = fallback.pool != self.pick.pool && !self.left_pools.contains(&fallback.pool);
        (is_new && directory.has_id(&fallback.pool)).then_some(fallback)
    }

    fn read(&self, config: &PluginConfig, body: &dyn Body) -> Result<Read, Refusal> {
        let parse = |body: &dyn Body| {
            let request = match self.api {
                Some(api) => api.read(body),
                None if self.head.url.is_model_show() => parser::read_shown_model(body),
                None => parser::read_model(body, &self.head.content_type),
            };
            request.map_err(|_| Refusal::UnreadableBody)
        };
        let Some(encoding) = &self.head.encoding else {
            return Ok(Read { request: parse(body)?, decompressed: None });
        };
        let cap = config.max_body_bytes.min(body::inflation_cap(self.upload.received));
        let plain = body::decompress(body, encoding, cap).map_err(|cause| match cause {
            Undecodable::UnknownEncoding => Refusal::UnknownEncoding(encoding.clone()),
            Undecodable::Corrupt => Refusal::UnreadableBody,
            Undecodable::TooLarge if cap == config.max_body_bytes => Refusal::BodyTooLarge { cap },
            Undecodable::TooLarge => Refusal::InflatesTooFar { cap },
        })?;
        Ok(Read { request: parse(&plain.as_slice())?, decompressed: Some(plain) })
    }

    /// Returns "" for a request that belongs wherever its stored response is.
    fn choose_pool<'a>(
        &self,
        config: &PluginConfig,
        directory: &'a Directory,
        model: Option<&str>,
        content: Content,
    ) -> Result<&'a str, Refusal> {
        if model.is_some() || self.suits_any_pool() {
            return directory.serving(model);
        }
        if self.pick.continues.is_some() {
            return Ok("");
        }
        if content == Content::None || (self.head.is_grpc && self.api.is_none()) {
            // It has a key, and perhaps more, that another tenant must not see.
            directory.namespace().ok_or(Refusal::ModelRequired)?;
            return directory.serving(None);
        }
        if content == Content::Unread && self.body_use == BodyUse::Model {
            return Err(Refusal::HeadersOnly);
        }
        let has_parser = |id: &str| parser::select(config.parsers_of(id), &self.head.url).is_some();
        directory.only_choice(|id| self.api.is_none() || has_parser(id)).ok_or(Refusal::ModelRequired)
    }

    /// The model that the pod is to be asked for, if the request has a place for one.
    fn choose_model(
        &mut self,
        worker: &mut WorkerContext,
        pool: &Pool,
        asked: Option<String>,
        read: &Read,
    ) -> Option<String> {
        if asked.is_none() && read.request.model_place.is_none() {
            return None;
        }
        let by_rule = rewrite::target(&pool.rewrites, asked.as_deref(), worker.rng);
        let by_header = self.head.control(ControlHeader::Rewrite).filter(|_| !self.has_fallen_back());
        match by_rule.or(by_header) {
            Some(target) if Some(target) != asked.as_deref() => {
                self.client_model = asked;
                Some(target.to_owned())
            }
            _ => asked,
        }
    }

    /// Puts `target` in place of the model that is `in_request`.
    fn rewrite_model(
        &mut self,
        worker: &mut WorkerContext,
        stream: &mut dyn Stream,
        in_request: Option<&str>,
        target: &str,
        read: &mut Read,
    ) -> Result<(), Refusal> {
        if let Some(place) = read.request.model_place.take() {
            rewrite_body(&mut self.upload, worker, stream, &place, read.decompressed.take(), target)?;
            self.head.encoding = None;
            self.declare_length(stream);
        } else if read.request.model.is_some() {
            return Err(Refusal::CannotRewrite);
        }
        if in_request.is_some() && self.head.url.model().as_deref() == in_request {
            let path = self.head.url.with_model(target);
            stream.set_request_header(":path", Some(&path));
            self.head.url = Url::new(path.as_bytes());
            self.rewritten_path = Some(path);
        }
        Ok(())
    }

    fn declare_length(&self, stream: &mut dyn Stream) {
        if self.head.length.is_some() {
            stream.set_request_header("content-length", Some(&self.upload.received.to_string()));
        }
    }

    /// A health check or a browser's preflight needs neither a model nor a key.
    pub fn suits_any_pool(&self) -> bool {
        paths::is_probe(&self.head.url) || self.head.method == "OPTIONS"
    }

    /// Notes its session, the response that it continues, and whose request it is.
    fn note_affinity(&mut self, request: &Request) {
        let mut session = self.head.session().or(request.session);
        // Subagents send their parent's session, and each has a conversation of its own.
        if let (Some(parent), Some(agent)) = (session, self.head.agent) {
            session = Some(mix(parent, agent));
        }
        let stored = self.head.url.stored_response().and_then(|id| id_hash(id.as_bytes()));
        let tenant_name = self.head.control(ControlHeader::Fairness);
        let tenant = tenant_name.and_then(|name| id_hash(name.as_bytes()));
        let pick = &mut self.pick;
        pick.tenant_name = tenant_name.unwrap_or_default().chars().take(LONGEST_TENANT_NAME).collect();
        let keyed = |hash| mix(self.hash_key, hash);
        pick.session = session.map(keyed);
        pick.continues = stored.or(request.continues).map(keyed);
        pick.tenant = tenant.map(keyed);
        pick.has_team = self.grant.is_some();
        pick.client = self.head.client;
        let key = mix(pick.client.key, pick.tenant.unwrap_or(0)) as u16;
        pick.sender = Sender { address: keyed(pick.client.address) as u32, key: key.into() };
    }

    fn note_priority(&mut self, pool: &Pool) {
        let objective = self.head.control(ControlHeader::Objective);
        let asked = objective.and_then(|name| pool.objectives.get(name)).copied();
        self.pick.priority = match &self.grant {
            // A client may ask for less than its key has, and never for more.
            Some(grant) => grant.priority().min(asked.unwrap_or(i32::MAX)),
            None => asked.unwrap_or(0),
        };
    }

    /// A request that no parser claims is charged no prefill.
    fn note_prompt(&mut self, request: Request, model: String, order: PromptOrder) {
        let pick = &mut self.pick;
        pick.is_auxiliary = self.api.is_none();
        if !pick.is_auxiliary {
            pick.prompt = request.prompt(self.hash_key, &model, order);
            if pick.prompt.bytes == 0 {
                pick.prompt = Prompt::opaque(self.upload.received.min(MAX_OPAQUE_BYTES));
            }
            pick.batch = request.batch;
            pick.choices = request.choices;
            pick.max_output_tokens = request.max_output_tokens;
            pick.stream = request.stream;
        }
        pick.model = request.adapter.filter(|adapter| !adapter.is_empty()).unwrap_or(model);
    }

    /// A compressed response could be neither read nor given the client's model back.
    fn ask_for_plain_response(&self, stream: &mut dyn Stream) {
        if self.head.accepts_compression
            && (self.api.is_some() || self.client_model.is_some() || self.makes_job())
        {
            let name = if self.head.is_grpc { "grpc-accept-encoding" } else { "accept-encoding" };
            stream.set_request_header(name, None);
        }
    }
}
