// Asks the controller every second, and shows its last answer.

import {el, notices, updateChildren} from "./dom.js";
import {age, refusals} from "./format.js";
import {follow} from "./history.js";
import {poolSections, sortBy} from "./pools.js";
import {trafficSections} from "./traffic.js";

const [main, form, filter, notice, summary] =
  ["main", "form", "#filter", "#notice", "#summary"].map(selector => document.querySelector(selector));

// The last answer and its time, and why there has been none since, if there has not.
let latest = null, failure = null;

async function ask(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? {authorization: `Bearer ${token}`} : {};
  const response = await fetch(path, {headers, signal: AbortSignal.timeout(3000)}).catch(() => null);
  if (!response) throw new Error("It has stopped, or cannot be reached from here.");
  form.hidden = response.status !== 401;
  if (response.status === 401) throw new Error(token ? "That token is wrong." : "It needs its token.");
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function refresh() {
  try {
    const status = await ask("status");
    // A standby passes these on to its leader, which may be away or of an earlier release.
    const requests = await ask("requests").catch(() => []);
    await follow(status, since => ask(`history?since=${since}`).catch(() => ({})));
    latest = {status, requests, at: Date.now()};
    failure = null;
  } catch (error) {
    failure = error.message;
  }
  setTimeout(refresh, 1000);
  show();
}

function noticeText() {
  if (failure !== null) {
    const staleness = latest ? ` What you see is from ${age(Date.now() - latest.at)} ago.` : "";
    return `podpick gives no status. ${failure}${staleness}`;
  }
  return latest?.status.draining ? "podpick is draining. It takes no new connection, and stops when its open requests have ended." : "";
}

function show() {
  const text = noticeText();
  updateChildren(notice, [new Text(text)]);
  notice.hidden = !text;
  notice.className = failure === null ? "warn" : "bad";
  main.className = text ? "stale" : "";
  if (!latest) return;
  const {status, requests} = latest, wanted = filter.value.trim().toLowerCase();
  const matches = (...texts) => texts.some(text => text.toLowerCase().includes(wanted));
  const standby = status.leader ? "" : "This replica is a standby, and shows its leader's status. ";
  const about = `${standby}Version ${status.version ?? "not known yet"}. Plots cover 3 minutes. Cached and First token are means over 30 seconds.`;
  updateChildren(summary, [new Text(about)]);
  updateChildren(main, [
    ...notices(status),
    el("div", "dim", refusals(status.refused).join(", ")),
    ...poolSections(status, matches),
    ...trafficSections(status, requests, matches),
  ]);
}

// The token lasts as long as the tab. The field has no name, so no submission could put it in a URL.
form.addEventListener("submit", event => {
  event.preventDefault();
  sessionStorage.setItem("token", form.elements[0].value.trim());
  form.reset();
});
filter.addEventListener("input", show);
main.addEventListener("click", event => {
  if (!event.target.matches("th button")) return;
  sortBy(event.target.textContent);
  show();
});
refresh();
