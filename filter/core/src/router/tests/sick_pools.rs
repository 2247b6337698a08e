//! A seeded model of a pool in which several pods are broken, each in its own way, and later mended.

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    ErrorStatus,
    ErrorEvent,
    CutAfterToken,
    WrongKey,
    MissingModel,
    Silence,
    Always503,
    Event503,
    EveryOtherFails,
}

impl Fault {
    /// That of the error which it gives before any token, as a status or in an event.
    fn status(self) -> Option<u16> {
        match self {
            Self::ErrorStatus | Self::ErrorEvent => Some(500),
            Self::WrongKey => Some(401),
            Self::MissingModel => Some(404),
            Self::Always503 | Self::Event503 => Some(503),
            Self::CutAfterToken | Self::Silence | Self::EveryOtherFails => None,
        }
    }
}

const FAULTS: [Fault; 9] = [
    Fault::ErrorStatus,
    Fault::ErrorEvent,
    Fault::CutAfterToken,
    Fault::WrongKey,
    Fault::MissingModel,
    Fault::Silence,
    Fault::Always503,
    Fault::Event503,
    Fault::EveryOtherFails,
];
const CLIENTS: u64 = 3;
const BROKEN_FOR: Micros = 120 * SECOND;
const BACK_WITHIN: Micros = 10 * SECOND;

struct Model {
    rig: Rig,
    rng: Rng,
    pods: Vec<String>,
    faults: Vec<Option<Fault>>,
    /// How many requests had each pod as their first choice.
    firsts: Vec<u64>,
    /// What gateways will report, by its time.
    coming: BTreeMap<(Micros, RequestId), Progress>,
    next_tick: Micros,
    has_gate: bool,
}

impl Model {
    fn new(seed: u64, has_gate: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let pods: Vec<_> = (0..rng.u32(2..=8)).map(|n| format!("10.0.0.{n}:80")).collect();
        let broken = rng.u32(1..pods.len() as u32) as usize;
        let fault = |place| (place < broken).then(|| FAULTS[rng.u32(..FAULTS.len() as u32) as usize]);
        let faults = (0..pods.len()).map(fault).collect();
        let mut rig = Rig::new(0);
        rig.set_pods(&pods.iter().map(String::as_str).collect::<Vec<_>>());
        Self {
            rig,
            rng,
            firsts: vec![0; pods.len()],
            pods,
            faults,
            coming: BTreeMap::new(),
            next_tick: 0,
            has_gate,
        }
    }

    /// Sends requests for `span`, about `gap` apart. Some go on with a conversation, and some fail on any pod.
    fn run(&mut self, span: Micros, gap: Micros, poison_in_100: u32) {
        let end = self.rig.now + span;
        while self.rig.now < end {
            let pause = self.rng.u64(gap / 2..gap * 3 / 2);
            self.advance(self.rig.now + pause);
            let is_poison = self.rng.u32(..100) < poison_in_100;
            let topic = if is_poison || self.rng.bool() { self.rng.u64(100..) } else { self.rng.u64(..20) };
            let sender = Sender { address: (topic % CLIENTS) as u32, key: 0 };
            let (id, list) = self.rig.start(Pick { model: "m".into(), sender, ..conversation(topic) });
            let first = self.place(&list[0]);
            self.firsts[first] += 1;
            self.answer(id, &list, is_poison);
        }
    }

    fn advance(&mut self, until: Micros) {
        while let Some(entry) = self.coming.first_entry().filter(|entry| entry.key().0 <= until) {
            let ((at, id), progress) = entry.remove_entry();
            self.rig.now = at;
            self.rig.tell(id, progress);
        }
        self.rig.now = until;
        if until >= self.next_tick {
            self.next_tick = until + 100 * MILLISECOND;
            self.rig.wait(0);
        }
    }

    fn place(&self, address: &str) -> usize {
        self.pods.iter().position(|pod| pod == address).unwrap()
    }

    /// What the pod at `address` does with one request.
    fn fault_of(&mut self, address: &str, is_poison: bool) -> Option<Fault> {
        match self.faults[self.place(address)] {
            _ if is_poison => Some(Fault::ErrorStatus),
            Some(Fault::EveryOtherFails) => self.rng.bool().then_some(Fault::ErrorStatus),
            fault => fault,
        }
    }

    /// Moves the request as a gate does. Returns the last pod, and what that does.
    fn pass_gate<'a>(
        &mut self,
        id: RequestId,
        list: &'a [String],
        is_poison: bool,
    ) -> (&'a String, Option<Fault>) {
        let mut takers = 0;
        for (pod, next) in list.iter().zip(&list[1..]) {
            let fault = self.fault_of(pod, is_poison);
            let outcome = fault.and_then(Fault::status).map(Outcome::of_error);
            takers += u32::from(outcome.is_some_and(Outcome::was_taken));
            match outcome {
                Some(outcome) if takers < 2 => self.rig.move_on(id, outcome, next),
                _ => return (pod, fault),
            }
        }
        let last = list.last().unwrap();
        (last, self.fault_of(last, is_poison))
    }

    fn answer(&mut self, id: RequestId, list: &[String], is_poison: bool) {
        let (list, fault) = if self.has_gate {
            let (last, fault) = self.pass_gate(id, list, is_poison);
            (std::slice::from_ref(last), fault)
        } else {
            // Envoy goes on down the list after a 503.
            let is_retried = |pod: &&String| self.faults[self.place(pod)] == Some(Fault::Always503);
            let passed = list[..list.len() - 1].iter().take_while(is_retried).count();
            (&list[..=passed], self.fault_of(&list[passed], is_poison))
        };
        let (now, last) = (self.rig.now, list.last().unwrap());
        let status = fault
            .filter(|fault| !matches!(fault, Fault::ErrorEvent | Fault::Event503))
            .and_then(Fault::status);
        let outcome = status.map(Outcome::of_error);
        let mut attribution =
            crate::response::attribution::attribute(list, last.clone(), || list.len() as u32, outcome);
        attribution.awaits_token = attribution.accepted;
        let headers = Progress {
            attribution: Some(attribution),
            outcome,
            finished: outcome.is_some(),
            ..Progress::default()
        };
        self.coming.insert((now + MILLISECOND, id), headers);
        if outcome.is_some() {
            return;
        }
        let (token, length, outcome) = match fault {
            Some(Fault::ErrorEvent) => (false, 5, Outcome::of_error(500)),
            Some(Fault::Event503) => (false, 5, Outcome::of_error(503)),
            Some(Fault::CutAfterToken) => (true, 60, OutcomeKind::Cut.into()),
            Some(Fault::Silence) => (false, self.rng.u64(1000..3000), OutcomeKind::ClientLeft.into()),
            _ => (true, self.rng.u64(100..1000), OutcomeKind::Delivered.into()),
        };
        if token {
            let first_token = Some(50 * MILLISECOND);
            self.coming.insert((now + 50 * MILLISECOND, id), Progress { first_token, ..Progress::default() });
        }
        let end = Progress { outcome: Some(outcome), finished: true, ..Progress::default() };
        self.coming.insert((now + length * MILLISECOND, id), end);
    }
}

#[portable_test]
fn no_broken_pod_fails_more_than_an_even_share_and_each_is_back_within_ten_seconds() {
    for (seed, has_gate) in (0..60).flat_map(|seed| [(seed, true), (seed, false)]) {
        let mut model = Model::new(seed, has_gate);
        let gap = [40, 150, 500, 20_000][seed as usize % 4] * MILLISECOND;
        model.run(BROKEN_FOR.max(300 * gap), gap, if seed % 3 == 0 { 5 } else { 0 });
        let even_share = model.firsts.iter().sum::<u64>() / model.pods.len() as u64;
        for (fault, firsts) in model.faults.iter().zip(&model.firsts) {
            // Such a pod keeps the conversations that it is serving.
            let is_half_sound = *fault == Some(Fault::EveryOtherFails);
            let failures = if is_half_sound { firsts / 2 } else { *firsts };
            assert!(
                fault.is_none() || failures <= even_share,
                "seed {seed}, gate {has_gate}: {:?} got {:?}",
                model.faults,
                model.firsts
            );
        }

        let faults = std::mem::replace(&mut model.faults, vec![None; model.pods.len()]);
        model.run(BACK_WITHIN, gap.min(100 * MILLISECOND), 0);
        for pod in model.pods.clone() {
            assert!(
                model.rig.status(&pod).0 < EndpointState::Refusing,
                "seed {seed}: {pod} is still failing, after {faults:?}"
            );
        }
        model.advance(model.rig.now + 5 * SECOND);
        assert!(model.rig.router.ledger.len() == 0, "seed {seed}");
    }
}
