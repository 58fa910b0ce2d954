// Small helpers for lists of numbers, in which null is a gap, and for writing numbers in sentences.

export const range = (count) => Array.from({ length: count }, (_, index) => index);
export const present = (values) => values.filter((value) => value !== null);
export const sorted = (values) => Float64Array.from(present(values)).sort();
export const countOf = (flags) => flags.filter(Boolean).length;
export const clamp = (value, [least, most]) => Math.min(Math.max(value, least), most);

export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function rounded(value, digits = 3) {
  const near = Number(value.toPrecision(digits));
  const text = String(near);
  return text.length > 7 && near.toExponential().length < text.length - 2 ? near.toExponential() : text;
}

// The least and greatest values, without those so far out that they would flatten the rest, as −9999 would.
export function extent(values) {
  const ordered = sorted(values);
  if (!ordered.length) return [0, 1];
  const tenth = Math.floor(ordered.length / 10);
  const [low, high] = [ordered[tenth], ordered.at(-1 - tenth)];
  const reach = 20 * (high - low) || Infinity;
  return [ordered.find((value) => value >= low - reach), ordered.findLast((value) => value <= high + reach)];
}
