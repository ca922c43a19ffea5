// From logits to the scores that `onnxpress run` gives.
const SHOWN = 5;

export const sigmoid = (logit) => 1 / (1 + Math.exp(-logit));

export function softmax(logits) {
  const most = logits.reduce((a, b) => Math.max(a, b));
  const powers = logits.map((logit) => Math.exp(logit - most));
  const total = powers.reduce((a, b) => a + b);
  return powers.map((power) => power / total);
}

export const ACTIVATIONS = {
  identity: (logits) => logits,
  sigmoid: (logits) => logits.map(sigmoid),
  softmax,
  tanh: (logits) => logits.map(Math.tanh),
};

export const argmax = (values) => values.reduce((best, value, at) => (value > values[best] ? at : best), 0);
export const labelName = (config, index) => config.id2label?.[index] ?? `LABEL_${index}`;

export function top(shares, name, count = SHOWN) {
  const best = [...shares.keys()].sort((a, b) => shares[b] - shares[a]).slice(0, count);
  return { bars: best.map((index) => ({ label: name(index), share: shares[index] })) };
}

// A classifier's best labels, or all of a regression's values. `config` is config.json.
export function classes(logits, config, activation) {
  const scores = ACTIVATIONS[activation](logits), name = (index) => labelName(config, index);
  if (activation === "sigmoid" || activation === "softmax") return top(scores, name);
  const { bars } = top(scores, name, scores.length), largest = Math.max(...scores.map(Math.abs)) || 1;
  return { bars: bars.map(({ label, share }) => ({ label, share: Math.abs(share) / largest, figure: String(Number(share.toPrecision(4))) })) };
}
