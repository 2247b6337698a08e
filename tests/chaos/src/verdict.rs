//! Tries each fault, judges what it cost, and prints the table. Times are shown and never judged.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fastrand::Rng;
use podpick_harness::envoy::real_pid;
use podpick_harness::podpick::Setup;
use podpick_harness::process::memory_mib;
use podpick_harness::situations;
use podpick_sim::Pod;
use tokio::time::sleep;

use crate::Args;
use crate::faults::{ALL, Effect, Fault, SHORT};
use crate::load::{CLIENTS, Load, PATIENCE, PATIENCE_FOR_A_HANG, Sent};
use crate::rig::{Needs, Rig};

/// No fault may make Envoy grow past this.
const MEMORY_CAP_MIB: f64 = 512.0;
/// A trapped VM's requests take the longest to be released: about three seconds.
const SETTLING: Duration = Duration::from_secs(15);
/// A worker that has trapped serves again within this time.
const VM_RESTART: Duration = Duration::from_millis(500);

pub async fn run(args: &Args) -> anyhow::Result<()> {
    println!(
        "Seed {}, simulated pods. Requests may fail only in mid-stream on a pod that died, or by Envoy after a trap.\n",
        args.seed
    );
    println!(
        "| Fault | Build | Requests | Failed: pod, trap, other | Slowest success | Recovery | In flight after | Served: ours, pods' |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let mut problems = Vec::new();
    for (index, (fault, name, needs)) in (0..).zip(ALL) {
        let is_wanted = name.contains(&args.only) && (!args.short || SHORT.contains(&fault));
        // The native module has no failure policy.
        let applies = |module: &&String| *module == "wasm" || needs != Needs::Faults("FAIL_OPEN");
        for module in args.modules.iter().filter(|_| is_wanted).filter(applies) {
            print!("| {name} | {module} ");
            let rig = Rig::start(args, module, needs).await?;
            let found = try_fault(rig, fault, Rng::with_seed(args.seed << 8 | index)).await?;
            problems.extend(found.into_iter().map(|problem| format!("{name}, {module}: {problem}")));
        }
    }
    ensure!(problems.is_empty(), "\n{}", problems.join("\n"));
    // The short run belongs to `make test`, whose end-to-end suite has these already.
    if !args.short {
        try_situations(args).await;
    }
    Ok(())
}

async fn try_situations(args: &Args) {
    println!("\n| Situation | Build | Result |\n|---|---|---|");
    for (name, situation) in situations::ALL.iter().filter(|(name, _)| name.contains(&args.only)) {
        for module in &args.modules {
            println!("| {name} | {module} | {} |", situation(Setup::new(&args.podpick).module(module)).await);
        }
    }
}

/// Prints the rest of its row, and returns what went wrong.
async fn try_fault(mut rig: Rig, fault: Fault, mut rng: Rng) -> anyhow::Result<Vec<String>> {
    let load = Load::start(
        rig.listen,
        if fault == Fault::PodHung { PATIENCE_FOR_A_HANG } else { PATIENCE },
        &mut rng,
    );
    sleep(Duration::from_millis(rng.u64(700..1200))).await;
    let effect = fault.bring_about(&mut rig, &mut rng).await?;
    sleep(Duration::from_millis(700)).await;
    let sent = load.stop().await;
    let failures: Vec<_> = sent.iter().filter_map(|sent| Some((sent, sent.failure.as_ref()?))).collect();

    // A pod counts a request when it makes the first token, and we when that arrives. Only a failure can come between.
    let (start, theirs) = (Instant::now(), rig.pods.iter().map(Pod::served).sum::<u64>());
    let may_be_unreported = |sent: &&Sent| effect.unreported.iter().any(|span| sent.was_open_in(span));
    let missing = (failures.len() + sent.iter().filter(may_be_unreported).count()) as u64;
    let adds_up =
        |ours: u64| (theirs.saturating_sub(missing)..=theirs + failures.len() as u64).contains(&ours);
    let (in_flight, ours) = loop {
        sleep(Duration::from_millis(300)).await;
        let status = rig.controller.status().await;
        let (in_flight, ours) = (status.total("inFlight"), status.total("served"));
        if (in_flight == 0 && adds_up(ours)) || start.elapsed() > SETTLING {
            break (in_flight, ours);
        }
    };
    let memory = memory_mib(real_pid(rig.envoy.process.pid()), "VmHWM");
    let mut problems = Vec::new();
    problems.extend((in_flight > 0).then(|| format!("{in_flight} requests are still counted as in flight")));
    problems.extend((!adds_up(ours)).then(|| format!("we counted {ours} requests, and the pods {theirs}")));
    problems.extend((memory > MEMORY_CAP_MIB).then(|| format!("Envoy grew to {memory:.0} MiB")));
    problems.extend(
        (!rig.controller.status().await.gateways().iter().any(|gateway| gateway["current"] == true))
            .then(|| "no gateway is current".to_owned()),
    );

    rig.envoy.process.stop();
    let log = std::fs::read_to_string(&rig.access_log)?;
    let endings: HashMap<u64, &str> = log
        .lines()
        .filter_map(|line| line.split_once(' '))
        .filter_map(|(id, rest)| Some((id.parse().ok()?, rest)))
        .collect();
    let mut counts = [0; 3];
    for (sent, failure) in failures {
        let ending = endings.get(&sent.id).copied().unwrap_or("not in Envoy's log");
        let cause = cause(&rig, &effect, sent, ending);
        counts[cause as usize] += 1;
        problems.extend(
            (cause == Cause::Other && counts[2] <= 3)
                .then(|| format!("a request failed: {failure} ({ending})")),
        );
    }
    let slowest =
        sent.iter().filter(|sent| sent.failure.is_none()).map(|sent| sent.took).max().unwrap_or_default();
    let recovery = effect
        .recovery
        .map(|(what, time)| format!("{what} in {:.2} s", time.as_secs_f64()))
        .unwrap_or_default();
    let [pod, trap, other] = counts;
    // Each client has one request open, and may lose one more before the pod is known to be down.
    if pod > 2 * CLIENTS * effect.outages {
        problems.push(format!("{pod} requests failed on a pod that was down {} times", effect.outages));
    }
    if trap > 2 * CLIENTS {
        problems.push(format!("{trap} requests failed after one trap"));
    }
    println!(
        "| {} | {pod}, {trap}, {other} | {:.1} s | {recovery} | {in_flight} | {ours}, {theirs} |",
        sent.len(),
        slowest.as_secs_f64()
    );
    Ok(problems)
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Pod,
    Trap,
    Other,
}

/// `ending` is the last host and the response code details, from Envoy's access log.
fn cause(rig: &Rig, effect: &Effect, sent: &Sent, ending: &str) -> Cause {
    let was_on_victim =
        effect.victim.is_some_and(|victim| ending.starts_with(&format!("{} ", rig.pods[victim].address())));
    // Any failure before the first token should have been retried.
    let was_taken = ending.contains("upstream_reset_after_response_started");
    // Envoy neither fails nor resumes a request that a VM was holding when it trapped.
    let was_held = ending == "- downstream_remote_disconnect";
    let was_there_for_the_trap = effect.trapped_at.is_some_and(|at| sent.was_open_in(&(at..at + VM_RESTART)));
    if was_on_victim && was_taken {
        Cause::Pod
    } else if was_there_for_the_trap && (ending.contains("wasm_fail") || was_held) {
        Cause::Trap
    } else {
        Cause::Other
    }
}
