// The teams, the latest requests, and the gateways that carry them.

import {el, section, table} from "./dom.js";
import {NONE, isCacheUnreported, milliseconds, number, percent, refusals, time, tokens} from "./format.js";

const REQUESTS_SHOWN = 20, FALLBACKS_SHOWN = 8;

const TEAM_COLUMNS = [
  {title: "Team", words: true, cell: team => team.name},
  {title: "Keys", cell: team => number(team.keys)},
  {title: "Served", cell: team => number(team.served)},
  {title: "Tokens in", cell: team => tokens(team.promptTokens + team.estimatedPromptTokens, team.estimatedPromptTokens)},
  {title: "Tokens out", cell: team => tokens(team.outputTokens + team.estimatedOutputTokens, team.estimatedOutputTokens)},
  {title: "Cached", cell: team => isCacheUnreported(team) ? "not reported" : percent(team.cachedShare)},
  {title: "At its limits", words: true, cell: team => refusals(team.refused).join(", ") || NONE},
];

const REQUEST_COLUMNS = [
  {title: "Ended", cell: request => time(request.endedAt)},
  {title: "Team", words: true, cell: request => request.team || NONE},
  {title: "Model", words: true, cell: request => request.model || NONE},
  {title: "Server", words: true, cell: request => request.server || NONE},
  {title: "Why", words: true, cell: request => [el("div", "", request.why), el("div", "bad", request.problem)]},
  {title: "Tokens in", cell: request => tokens(request.promptTokens, request.estimated)},
  {title: "Tokens out", cell: request => tokens(request.outputTokens, request.estimated)},
  {title: "Cached", cell: request => number(request.cachedTokens)},
  {title: "First token", cell: request => milliseconds(request.firstTokenMs)},
];

const FALLBACK_COLUMNS = [
  {title: "Ended", cell: request => time(request.endedAt)},
  {title: "Pool", words: true, cell: request => request.pool},
  {title: "Failed on", words: true, cell: request => request.failed.join(", ")},
  {title: "Then", words: true, cell: request => request.problem || `served by ${request.server}`},
];

const GATEWAY_COLUMNS = [
  {title: "Gateway", words: true, cell: gateway => gateway.id},
  {title: "State", words: true, cell: gateway => el("span", ...gatewayState(gateway))},
  {title: "Version", cell: gateway => gateway.version ?? "none"},
  {title: "Since", cell: gateway => gateway.history.length ? new Date(gateway.history.at(-1).at).toLocaleString() : NONE},
];

function gatewayState(gateway) {
  if (!gateway.connected) return ["bad", "disconnected"];
  if (gateway.rejected) return ["bad", `rejected ${gateway.rejected.version}: ${gateway.rejected.reason}`];
  return gateway.current ? ["good", "current"] : ["warn", "behind"];
}

// `matches` says whether some texts pass the filter.
export function trafficSections(status, requests, matches) {
  const teams = Object.entries(status.teams ?? {}).map(([name, team]) => ({name, ...team}));
  const passing = requests.filter(request => matches(request.team, request.model, request.pool, request.server, ...request.failed));
  const fallbacks = passing.filter(request => request.failed.length);
  const noGateway = el("p", "warn", "No gateway is connected.");
  return [
    ...status.teams ? [section("teams", "Teams", table(TEAM_COLUMNS, teams.filter(team => matches(team.name)), team => team.name))] : [],
    section("requests", "Recent requests", requestTable(REQUEST_COLUMNS, passing.slice(0, REQUESTS_SHOWN))),
    section("fallbacks", "Recent fallbacks", requestTable(FALLBACK_COLUMNS, fallbacks.slice(0, FALLBACKS_SHOWN))),
    section("gateways", "Gateways", status.gateways.length ? table(GATEWAY_COLUMNS, status.gateways, gateway => gateway.id) : noGateway),
  ];
}

function requestTable(columns, requests) {
  return requests.length ? table(columns, requests, request => JSON.stringify(request)) : el("p", "dim", "None.");
}
