// Numbers and times in words.

const digits = (count) => new Intl.NumberFormat("en", { maximumSignificantDigits: count });

export const number = (value, count = 4) => (value == null ? "–" : digits(count).format(value));

export const whole = (value) => value.toLocaleString("en");

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Only all is 100%, and only none is 0%. */
export function percent(part, all) {
  if (!all) return "–";
  const share = (100 * part) / all;
  return `${number(part < all ? Math.min(share, 99.9) : share, share < 10 ? 2 : 3)}%`;
}

export const time = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });

/** In the browser's time zone, as date inputs and Plotly take it. */
export function localTime(seconds) {
  const offset = new Date(seconds * 1000).getTimezoneOffset() * 60;
  return new Date((seconds - offset) * 1000).toISOString().slice(0, 19);
}

export function duration(seconds) {
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([size]) => seconds % size === 0) ?? [1, "second"];
  return counted(seconds / size, unit);
}
