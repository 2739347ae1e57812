// The sums behind the tuning view. A bound is { below, threshold }, where `below` is true or false.

/** One row for each report, so that a new label counts in the sample too. */
export function merge({ since, stride, sample, labelled }) {
  const rows = new Map([...labelled, ...sample].map((row) => [`${row.request}/${row.choice}`, row]));
  return { since, stride, sample, rows: [...rows.values()] };
}

export const boundOf = (rule) => ({ below: rule.below !== null, threshold: rule.threshold });

export const valueOf = (row, below) => (below ? row.lowest : row.highest);

export const breaches = ({ below, threshold }) => (row) => (below ? row.lowest < threshold : row.highest > threshold);

/** Of all reports, the harmless and the attacks: how many `flags` picks, and of how many. */
export function tally({ sample, rows }, flags) {
  const among = (some) => [some.filter(flags).length, some.length];
  return [sample, rows.filter(({ label }) => label === 0), rows.filter(({ label }) => label === 1)].map(among);
}

/** A round range that holds `values`: from 0 to 1 for a score. */
export function rangeOf(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  if (low >= 0 && high <= 1) return [0, 1];
  const unit = 10 ** Math.floor(Math.log10(high - low || 1));
  return [Math.floor(low / unit) * unit, (Math.floor(high / unit) + 1) * unit];
}

export function binned(values, [low, high], count) {
  const width = (high - low) / count;
  const counts = new Array(count).fill(0);
  for (const value of values) counts[Math.min(count - 1, Math.floor((value - low) / width))]++;
  return { width, counts, centres: counts.map((_, i) => low + (i + 0.5) * width) };
}
