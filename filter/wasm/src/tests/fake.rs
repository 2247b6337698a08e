//! An Envoy of several VMs on a virtual clock, with shared data and queues that behave as Envoy's do.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use podpick_core::exchange::Order;
use podpick_core::host::Stream;
use podpick_core::memory_stream::MemoryStream;
use podpick_core::refusal::ErrorFormat;
use podpick_core::{MILLISECOND, Micros};
use podpick_wire::config::PluginConfig;
use podpick_wire::names::DESTINATION_HEADER;
use podpick_wire::stream::{ToController, ToGateway};
use prost::Message;

use crate::host::{ContextId, Flow, Host, QueueId, Stat, StreamToken};
use crate::vm::Vm;

#[derive(Default)]
pub struct Process {
    pub now: Micros,
    data: BTreeMap<String, (Vec<u8>, u32)>,
    pub queues: Vec<(String, VecDeque<Vec<u8>>)>,
    /// The VM behind each open stream to the controller.
    pub streams: BTreeMap<StreamToken, usize>,
    last_token: StreamToken,
    pub received: Vec<ToController>,
    pub requests: BTreeMap<ContextId, Request>,
    pub stats: BTreeMap<Stat, u64>,
}

#[derive(Clone, Default)]
pub struct Request {
    pub stream: MemoryStream,
    pub forwarded: bool,
}

pub struct Thread(Rc<RefCell<Process>>, usize);

impl Host for Thread {
    fn wall_time(&self) -> Micros {
        self.0.borrow().now
    }
    fn set_tick_period(&self, _: Micros) {}
    fn node_id(&self) -> String {
        "test".into()
    }
    fn module_hash(&self) -> String {
        String::new()
    }
    fn get_shared(&self, key: &str) -> Option<(Vec<u8>, u32)> {
        self.0.borrow().data.get(key).cloned()
    }
    fn set_shared(&self, key: &str, value: &[u8], cas: Option<u32>) -> bool {
        let data = &mut self.0.borrow_mut().data;
        let current = data.get(key).map(|(_, cas)| *cas);
        let allowed = cas.is_none() || current.is_none() || cas == current;
        if allowed {
            data.insert(key.into(), (value.into(), current.unwrap_or(0) + 1));
        }
        allowed
    }
    fn register_queue(&self, name: &str) -> QueueId {
        let queues = &mut self.0.borrow_mut().queues;
        if queues.iter().all(|(known, _)| known != name) {
            queues.push((name.into(), VecDeque::new()));
        }
        queues.iter().position(|(known, _)| known == name).unwrap() as QueueId
    }
    fn enqueue(&self, queue: QueueId, message: &[u8]) {
        self.0.borrow_mut().queues[queue as usize].1.push_back(message.into());
    }
    fn dequeue(&self, queue: QueueId) -> Option<Vec<u8>> {
        self.0.borrow_mut().queues[queue as usize].1.pop_front()
    }
    fn open_stream(&self) -> Option<StreamToken> {
        let process = &mut *self.0.borrow_mut();
        process.last_token += 1;
        process.streams.insert(process.last_token, self.1);
        Some(process.last_token)
    }
    fn send_on_stream(&self, _: StreamToken, message: &[u8]) {
        self.0.borrow_mut().received.push(ToController::decode(message).unwrap());
    }
    fn cancel_stream(&self, token: StreamToken) {
        self.0.borrow_mut().streams.remove(&token);
    }
    fn record(&self, stat: Stat, value: u64) {
        *self.0.borrow_mut().stats.entry(stat).or_default() += value;
    }
    fn has_gate(&self) -> bool {
        false
    }
    fn order_gate(&self, _: ContextId, order: Order, _: ErrorFormat) {
        panic!("there is no gate to carry out {order:?}");
    }
    fn with_paused(&self, context: ContextId, act: &mut dyn FnMut(&mut dyn Stream) -> Flow) {
        let mut request = self.0.borrow().requests[&context].clone();
        if act(&mut request.stream) == Flow::Continue {
            assert!(!request.forwarded, "a request is resumed once");
            request.forwarded = true;
        }
        self.0.borrow_mut().requests.insert(context, request);
    }
}

#[derive(Default)]
pub struct FakeEnvoy {
    pub process: Rc<RefCell<Process>>,
    pub vms: Vec<Vm<Thread>>,
    /// VMs that get no callbacks, as if stalled or trapped.
    pub stopped: BTreeSet<usize>,
}

impl FakeEnvoy {
    pub fn add_vms(&mut self, count: usize, config: &str, generation: u64) {
        for _ in 0..count {
            let thread = Thread(self.process.clone(), self.vms.len());
            self.vms.push(Vm::new(thread, PluginConfig::parse(config.as_bytes()).unwrap(), generation));
        }
    }

    pub fn deliver_mail(&mut self) {
        let queues = self.process.borrow().queues.len() as QueueId;
        for _ in 0..6 {
            self.each_running(|vm| (0..queues).for_each(|queue| while vm.handle_mail(queue) {}));
        }
    }

    /// Lets time pass, with the controller sending its keepalives.
    pub fn run(&mut self, span: Micros) {
        for _ in 0..span / (10 * MILLISECOND) {
            self.process.borrow_mut().now += 10 * MILLISECOND;
            self.each_running(Vm::handle_tick);
            self.push(&ToGateway::default().encode_to_vec());
        }
    }

    /// Sends a message from the controller on every open stream.
    pub fn push(&mut self, message: &[u8]) {
        let streams = self.process.borrow().streams.clone();
        for (token, vm) in streams.into_iter().filter(|(_, vm)| !self.stopped.contains(vm)) {
            self.vms[vm].handle_stream_message(token, Some(message));
        }
        self.deliver_mail();
    }

    /// Starts a completion request on a VM. With `length`, that much of its body comes, and not the end.
    pub fn start(&mut self, vm: usize, prompt: &str, length: Option<usize>) -> ContextId {
        let context = self.process.borrow().requests.len() as ContextId + 1;
        let body = format!(r#"{{"prompt": "{}"}}"#, prompt.repeat(200)).into_bytes();
        let size = length.unwrap_or(body.len());
        let headers =
            [(":method", "POST"), (":path", "/v1/completions"), ("content-length", &size.to_string())];
        let request = headers.map(|(k, v)| (k.into(), v.into())).into();
        let mut stream = MemoryStream { cluster: "podpick".into(), request, body, ..MemoryStream::default() };
        self.vms[vm].handle_request_headers(context, &mut stream, false);
        let flow = self.vms[vm].handle_request(context, &mut stream, |exchange, worker, stream| {
            exchange.handle_request_body(worker, stream, size, length.is_none())
        });
        let request = Request { stream, forwarded: flow == Flow::Continue };
        self.process.borrow_mut().requests.insert(context, request);
        self.deliver_mail();
        context
    }

    /// Has the request's first choice serve it, and returns that pod.
    pub fn finish(&mut self, vm: usize, context: ContextId) -> String {
        let pod = self.respond(vm, context);
        self.vms[vm].handle_tick();
        self.deliver_mail();
        pod
    }

    /// Like [`Self::finish`], but no VM ticks or reads its mail afterwards.
    pub fn respond(&mut self, vm: usize, context: ContextId) -> String {
        let Request { mut stream, forwarded } = self.request(context);
        assert!(forwarded);
        let first = stream.request[DESTINATION_HEADER].split(',').next().unwrap().to_owned();
        stream.upstream = Some((first.clone(), 1, "via_upstream"));
        stream.response.insert(":status".into(), "200".into());
        let now = self.process.borrow().now;
        self.vms[vm].with_exchange(context, |exchange, worker, _| {
            exchange.handle_response_headers(worker, &mut stream, false);
            exchange.handle_response_body(br#"{"choices": [{"text": "Yes"}]}"#, true, || now);
            exchange.handle_end(worker.budget, &stream);
        });
        first
    }

    pub fn serve(&mut self, vm: usize, prompt: &str) -> String {
        let context = self.start(vm, prompt, None);
        self.finish(vm, context)
    }

    pub fn request(&self, context: ContextId) -> Request {
        self.process.borrow().requests[&context].clone()
    }

    fn each_running(&mut self, act: impl Fn(&mut Vm<Thread>)) {
        let running = self.vms.iter_mut().enumerate().filter(|(index, _)| !self.stopped.contains(index));
        running.for_each(|(_, vm)| act(vm));
    }
}
