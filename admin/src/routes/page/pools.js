// The pools and their servers. Whatever is in trouble comes first.

import {classOf, el, keyed, notices, plot, section, table} from "./dom.js";
import {isCacheUnreported, milliseconds, number, percent, refusals} from "./format.js";
import {cachedShare, firstToken, inFlight, series} from "./history.js";

// For each state: how bad it is, its look, and what it means for requests.
const STATES = {
  silent: [4, "bad", "It gets no requests until it answers."],
  loading: [4, "bad", "It gets no requests until it has loaded its model."],
  asleep: [4, "bad", "It gets no requests until it is woken."],
  failing: [4, "bad", "It comes last, apart from a trial now and then."],
  refusing: [3, "warn", "It comes last for these models."],
  full: [2, "warn", "It comes after the servers that have room."],
  doubted: [2, "warn", "It gets no new conversations for a few rounds."],
  untried: [2, "warn", "It comes after the servers that have answered."],
  cordoned: [1, "warn", "It gets no new conversations."],
  "no metrics": [1, "warn", ""],
  ok: [0, "good", ""],
};

const COLUMNS = [
  {title: "Server", words: true, value: row => row.name, cell: nameCell},
  {title: "State", words: true, value: row => row.trouble, cell: stateCell},
  {title: "In flight", value: row => row.inFlight, cell: row => [number(row.inFlight), plot(row.loads, row.tops.loads)]},
  {title: "Running", value: row => row.load?.running, cell: row => number(row.load?.running)},
  {title: "Waiting", value: row => row.load?.waiting, cell: row => number(row.load?.waiting)},
  {title: "KV", value: row => row.load?.kvUsage, cell: row => percent(row.load?.kvUsage)},
  {title: "Cached", value: row => row.shares.at(-1), cell: cachedCell},
  {title: "First token", value: row => row.waits.at(-1), cell: row => [milliseconds(row.waits.at(-1)), plot(row.waits, row.tops.waits)]},
  {title: "Served", value: row => row.served, cell: row => number(row.served)},
  {title: "Failed", value: row => row.failed, cell: row => number(row.failed)},
];

let order = {title: "State", isDescending: true};

export function sortBy(title) {
  order = {title, isDescending: order.title === title ? !order.isDescending : title !== "Server"};
}

// `matches` says whether some texts pass the filter.
export function poolSections(status, matches) {
  const pools = status.pools.map(pool => ({pool, rows: rowsOf(pool)}));
  const trouble = ({rows}) => rows.length ? Math.max(...rows.map(row => row.trouble)) : STATES.silent[0];
  return pools.sort((a, b) => trouble(b) - trouble(a)).map(({pool, rows}) => poolSection(pool, rows, matches));
}

const idOf = pool => (pool.namespace ? pool.namespace + "/" : "") + pool.name;

function rowsOf(pool) {
  const tops = {};
  const rows = pool.endpoints.map(server => {
    const key = `${idOf(pool)} ${server.address}`;
    const [state, reason] = stateOf(server);
    const [trouble, look, effect] = STATES[state] ?? [4, "bad", ""];
    const [loads, shares, waits] = [inFlight, cachedShare, firstToken].map(figure => series(key, figure));
    return {...server, state, reason, trouble, look, effect, loads, shares, waits, tops};
  });
  for (const name of ["loads", "waits"]) tops[name] = rows.reduce((top, row) => Math.max(top, ...row[name]), 1);
  return rows;
}

function stateOf(server) {
  if (server.state !== "ok") return [server.state, server.reason];
  if (server.cordoned) return ["cordoned"];
  return server.scrapeError ? ["no metrics", server.scrapeError] : ["ok"];
}

function nameCell(row) {
  return [el("div", "", row.name), el("div", "dim", row.name === row.address ? "" : row.address)];
}

function stateCell(row) {
  return [el("span", row.look, row.reason ? `${row.state}: ${row.reason}` : row.state), el("div", "dim", row.effect)];
}

function cachedCell(row) {
  return isCacheUnreported(row) ? el("span", "dim", "not reported") : [percent(row.shares.at(-1)), plot(row.shares, 1)];
}

function poolSection(pool, rows, matches) {
  const models = pool.modelNames ?? pool.models;
  const shown = rows.filter(row => matches(idOf(pool), ...models, row.name, row.address, row.state));
  const facts = [
    `${pool.usable} of ${pool.ready} ready`,
    ...pool.onEpp ? ["on the EPP"] : [],
    `${pool.queued} queued`,
    ...pool.saturated ? ["saturated"] : [],
    ...(pool.policies ?? []).map(policy => `policy ${policy}`),
    ...refusals(pool.refused),
  ];
  return section(
    `pool ${idOf(pool)}`,
    `Pool ${idOf(pool)}`,
    keyed("facts", el("p", "dim", facts.join(", "))),
    keyed("models", el("p", "dim", `Models: ${models.join(", ") || "none of its own"}`)),
    ...notices(pool),
    table(COLUMNS, sorted(shown), row => row.address, heading),
  );
}

function sorted(rows) {
  const {value} = COLUMNS.find(column => column.title === order.title);
  const compare = (a, b) => typeof a === "string" ? a.localeCompare(b, "en", {numeric: true}) : (a ?? -1) - (b ?? -1);
  return rows.sort((a, b) => compare(value(a), value(b)) * (order.isDescending ? -1 : 1));
}

function heading(column) {
  const cell = el("th", classOf(column), el("button", "", column.title));
  if (column.title === order.title) cell.setAttribute("aria-sort", order.isDescending ? "descending" : "ascending");
  return cell;
}
