// Figures as text. One that is not known is a dash.

export const NONE = "–";
export const number = value => value == null ? NONE : Math.round(value).toLocaleString("en");
export const percent = share => share == null ? NONE : `${Math.round(share * 100)}%`;
export const milliseconds = value => value == null ? NONE : `${number(value)} ms`;
export const time = text => new Date(text).toLocaleTimeString();

// A tilde marks a figure that has an estimate in it.
export const tokens = (count, isEstimate) => (isEstimate ? "~" : "") + number(count);

export const isCacheUnreported = totals => totals.cachedShare == null && totals.promptTokens > 0;

export function refusals(byCode) {
  return Object.entries(byCode).filter(([, count]) => count).map(([code, count]) => `${number(count)} refused as ${code}`);
}

export function age(milliseconds) {
  const seconds = Math.round(milliseconds / 1000);
  return seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} minutes`;
}
