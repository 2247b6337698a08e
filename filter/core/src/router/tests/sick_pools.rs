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
}

impl Model {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let pods: Vec<_> = (0..rng.u32(2..=8)).map(|n| format!("10.0.0.{n}:80")).collect();
        let broken = rng.u32(1..pods.len() as u32) as usize;
        let fault = |place| (place < broken).then(|| FAULTS[rng.u32(..FAULTS.len() as u32) as usize]);
        let faults = (0..pods.len()).map(fault).collect();
        let mut rig = Rig::new(0);
        rig.set_pods(&pods.iter().map(String::as_str).collect::<Vec<_>>());
        Self { rig, rng, firsts: vec![0; pods.len()], pods, faults, coming: BTreeMap::new(), next_tick: 0 }
    }

    /// Sends requests for `span`, about `gap` apart. Some go on with a conversation, and some fail on any pod.
    fn run(&mut self, span: Micros, gap: Micros, poison_in_100: u32) {
        let end = self.rig.now + span;
        while self.rig.now < end {
            let pause = self.rng.u64(gap / 2..gap * 3 / 2);
            self.advance(self.rig.now + pause);
            let is_poison = self.rng.u32(..100) < poison_in_100;
            let topic = if is_poison || self.rng.bool() { self.rng.u64(100..) } else { self.rng.u64(..20) };
            let (id, list) = self.rig.start(Pick { model: "m".into(), ..conversation(topic) });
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

    fn answer(&mut self, id: RequestId, list: &[String], is_poison: bool) {
        // Envoy goes on down the list after a 503.
        let is_retried = |pod: &&String| self.faults[self.place(pod)] == Some(Fault::Always503);
        let passed = list[..list.len() - 1].iter().take_while(is_retried).count();
        let (now, last) = (self.rig.now, &list[passed]);
        let fault = if is_poison { Some(Fault::ErrorStatus) } else { self.faults[self.place(last)] };
        let status = match fault {
            Some(Fault::ErrorStatus) => Some(500),
            Some(Fault::EveryOtherFails) => self.rng.bool().then_some(500),
            Some(Fault::WrongKey) => Some(401),
            Some(Fault::MissingModel) => Some(404),
            Some(Fault::Always503) => Some(503),
            _ => None,
        };
        let outcome = status.map(Outcome::of_error);
        let mut attribution =
            crate::response::attribution::attribute(list, last.clone(), || passed as u32 + 1, outcome);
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
fn no_broken_pod_gets_more_than_its_even_share_and_each_is_back_within_ten_seconds() {
    for seed in 0..60 {
        let mut model = Model::new(seed);
        let gap = [40, 150, 500, 20_000][seed as usize % 4] * MILLISECOND;
        model.run(BROKEN_FOR.max(300 * gap), gap, if seed % 3 == 0 { 5 } else { 0 });
        let even_share = model.firsts.iter().sum::<u64>() / model.pods.len() as u64;
        for (fault, firsts) in model.faults.iter().zip(&model.firsts) {
            assert!(
                fault.is_none() || *firsts <= even_share,
                "seed {seed}: {:?} got {:?}",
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
