// The servers' figures over the last minutes. Totals start from zero in each process, so each has a record of its own.

const SPAN_MS = 180000, MEAN_OVER_MS = 30000, POINTS = 60;

// Oldest first. `zero` is when the process began by our clock, and `uptime` is how far we have followed it.
let runs = [];

// `fetchSince` gives the controller's samples from an uptime on.
export async function follow(status, fetchSince) {
  const now = Date.now();
  if (runs.length === 0 || runs.at(-1).startedAt !== status.startedAt) {
    runs.push({startedAt: status.startedAt, zero: now - status.uptimeMs, uptime: 0, next: 0, samples: new Map()});
  }
  const run = runs.at(-1);
  for (const [key, fresh] of Object.entries(await fetchSince(run.next))) {
    const all = [...run.samples.get(key) ?? [], ...fresh];
    run.samples.set(key, all.filter((_, i) => !(all[i + 1]?.atMs < status.uptimeMs - SPAN_MS)));
    run.next = Math.max(run.next, fresh.at(-1).atMs + 1);
  }
  run.uptime = status.uptimeMs;
  runs = runs.filter(old => old === run || old.zero + old.uptime > now - SPAN_MS);
}

// `figure` gets a server's sample at each time of the plot, and one from a little earlier. While no process ran, it is null.
export function series(key, figure) {
  const last = runs.at(-1), end = last.zero + last.uptime;
  return Array.from({length: POINTS}, (_, i) => {
    const time = end - SPAN_MS * (POINTS - 1 - i) / POINTS;
    const run = runs.findLast(run => run.zero <= time && time <= run.zero + run.uptime);
    const samples = run?.samples.get(key) ?? [];
    const past = samples.filter(sample => run.zero + sample.atMs <= time);
    // A mean does not reach back beyond the zeros with which a server joined.
    const before = past.findLast(sample => run.zero + sample.atMs <= time - MEAN_OVER_MS || hasNoCounts(sample));
    return past.length ? figure(past.at(-1), before ?? past[0]) : null;
  });
}

const hasNoCounts = sample => sample.promptTokens === 0 && sample.streams === 0;

function ratioOfGrowth(part, whole) {
  return (now, before) => now[whole] > before[whole] ? (now[part] - before[part]) / (now[whole] - before[whole]) : null;
}

export const inFlight = sample => sample.inFlight;
export const cachedShare = ratioOfGrowth("cachedTokens", "promptTokens");
export const firstToken = ratioOfGrowth("streamFirstTokenMs", "streams");
