// Each view makes its own data, says what to fit, and turns the result into shapes and a sentence.

import { HEIGHT, WIDTH, area, circle, line } from "./plot.js";

const range = (count) => Array.from({ length: count }, (_, index) => index);
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const rings = (points) => points.map((point) => circle(point, 1.4, "outlier"));
const between = (x, lower, upper, kind) =>
  area([...x.map((at, i) => [at, lower[i]]), ...x.map((at, i) => [at, upper[i]]).reverse()], kind);

// The squared distance within which 95% of a two-dimensional Gaussian lies.
const NINETY_FIVE = -2 * Math.log(0.05);
const SMALLEST_CLUSTER = 5;

function ellipse([x, y], [[xx, xy], [, yy]]) {
  const [a, b, c] = [Math.sqrt(xx), xy / Math.sqrt(xx), Math.sqrt(yy - (xy * xy) / xx)];
  return area(
    range(72).map((step) => {
      const [u, v] = [Math.cos, Math.sin].map((wave) => Math.sqrt(NINETY_FIVE) * wave((step * Math.PI) / 36));
      return [x + a * u, y + b * u + c * v];
    }),
  );
}

const mixture = {
  about: "A mixture that finds its own number of clusters. Ellipses hold 95% of each; red rings mark points that fit none.",
  slider: "Spread",
  data(normal, amount) {
    const spread = 1.5 + 4 * amount;
    const clusters = [[24, 42, 1.4, 0.7], [52, 18, 1.8, -0.3], [76, 42, 1, 0]].flatMap(([x, y, stretch, tilt]) =>
      range(60).map(normal).map((u) => [x + spread * stretch * u, y + spread * (tilt * u + 0.8 * normal())]),
    );
    return [...clusters, [92, 8]];
  },
  request: (points) => ["mixture/fit", { components: 8, x: points }],
  async draw(points, { model }, post) {
    const large = (values) => values.filter((_, k) => !k || model.posterior.concentration[k] >= SMALLEST_CLUSTER);
    const gaussian = { mean: large(model.gaussians.mean), covariance: large(model.gaussians.covariance) };
    const scores = await post("gaussian/log-density", { x: points, gaussian, pairing: "all", outputs: ["log_tail_probability"] });
    const outliers = points.filter((_, i) => Math.max(...scores.log_tail_probability[i]) < Math.log(0.001));
    return {
      shapes: [...gaussian.mean.map((mean, k) => ellipse(mean, gaussian.covariance[k])), ...rings(outliers)],
      summary: `${plural(gaussian.mean.length, "cluster")} and ${plural(outliers.length, "outlier")} in ${plural(points.length, "point")}.`,
    };
  },
};

const bumps = (count) => (x) =>
  range(count).map((k) => Number(Math.exp(-(((x / WIDTH) * (count - 1) - k) ** 2) / 2).toFixed(4)));
const inputs = (positions) => ({ x: positions.map(bumps(7)), z: positions.map(bumps(3)) });

const regression = {
  about: "A regression that learns its noise as well as its mean. The band should hold 95% of new points.",
  slider: "Noise growth",
  data: (normal, amount) =>
    range(140).map((i) => [1 + 0.7 * i, 32 + 10 * Math.sin(i / 22) + 0.9 * Math.exp((amount * i) / 45) * normal()]),
  request: (points) => ["regression/fit", { y: points.map(([, y]) => y), ...inputs(points.map(([x]) => x)) }],
  async draw(points, { model }, post) {
    const x = range(WIDTH + 1);
    const { mean, lower, upper } = await post("regression/predict", { model, ...inputs(x) });
    const width = (at) => (upper[at] - lower[at]).toFixed(1);
    return {
      shapes: [between(x, lower, upper), line(x.map((at) => [at, mean[at]]))],
      summary: `The band is ${width(10)} wide on the left and ${width(90)} on the right.`,
    };
  },
};

const STEP = 0.3;
const HORIZON = 40;
const inTime = (points) => points.toSorted(([a], [b]) => a - b);

const volatility = {
  about: "A series whose noise comes and goes. The band is two sds either side, the dashed part is a forecast, and glitches are ringed.",
  slider: "Swings",
  data(normal, amount) {
    const loudness = (i) => Math.exp(amount * (1.1 * Math.sin(i / 21) + 0.6 * Math.sin(i / 47 + 1)));
    return range(290).map((i) => [1 + STEP * i, HEIGHT / 2 + 3.2 * loudness(i) * normal()]);
  },
  request: (points) => ["volatility/fit", { horizon: HORIZON, y: inTime(points).map(([, y]) => y) }],
  async draw(points, fit) {
    const ordered = inTime(points);
    const x = ordered.map(([at]) => at);
    const band = (at, sd, kind) => between(at, ...[-2, 2].map((side) => sd.map((each) => fit.mean + side * each)), kind);
    const ahead = range(HORIZON).map((i) => x.at(-1) + STEP * (i + 1));
    const [least, most] = [Math.min(...fit.std), Math.max(...fit.std)].map((sd) => sd.toFixed(1));
    return {
      shapes: [band(x, fit.std), band(ahead, fit.forecast_std, "forecast"), ...rings(ordered.filter((_, i) => fit.outlier[i]))],
      summary: `The sd runs from ${least} to ${most}, with a persistence of ${fit.persistence.toFixed(2)}.`,
    };
  },
};

export const views = { mixture, regression, volatility };
