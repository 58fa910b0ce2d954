// Made-up points for each view, which the user can edit.

import { clamp, range } from "./numbers.js";
import { Column, Table } from "./table.js";

const cloud = (normal, count, [x, y], width, height, tilt) =>
  range(count)
    .map(normal)
    .map((u) => [x + width * u, y + tilt * u + height * normal()]);

// `choice` is what the view would otherwise ask the user for, given the two columns.
const RECIPES = {
  anomaly: {
    axes: [
      ["temperature", [40, 100]],
      ["pressure", [0, 8]],
    ],
    slider: "Noise",
    points: (normal, amount) => [
      ...cloud(normal, 240, [70, 4], 8, 0.1 + 0.3 * amount, 0.9),
      [58, 6.2],
      [84, 2.4],
      [72, 7.3],
    ],
    choice: (x, y) => ({ columns: [x, y], across: x, up: y, rate: { value: 0.001 }, rows: Infinity }),
  },
  mixture: {
    axes: [
      ["length", [0, 100]],
      ["width", [0, 64]],
    ],
    slider: "Spread",
    points(normal, amount) {
      const spread = 1.5 + 4 * amount;
      const cluster = ([x, y, stretch, tilt]) =>
        cloud(normal, 60, [x, y], spread * stretch, spread * 0.8, spread * tilt);
      return [
        ...[
          [24, 42, 1.4, 0.7],
          [52, 18, 1.8, -0.3],
          [76, 42, 1, 0],
        ].flatMap(cluster),
        [92, 8],
      ];
    },
    choice: (x, y) => ({ columns: [x, y], across: x, up: y, components: 8 }),
  },
  regression: {
    axes: [
      ["distance", [0, 100]],
      ["signal", [0, 64]],
    ],
    slider: "Noise growth",
    points: (normal, amount) =>
      range(140).map((i) => [1 + 0.7 * i, 32 + 10 * Math.sin(i / 22) + 0.9 * Math.exp((amount * i) / 45) * normal()]),
    choice: (x, y) => ({ y, columns: [x], curve: true }),
  },
  volatility: {
    axes: [
      ["day", [0, 330]],
      ["return", [-10, 10]],
    ],
    slider: "Swings",
    points(normal, amount) {
      const loudness = (i) => Math.exp(amount * (1.1 * Math.sin(i / 21) + 0.6 * Math.sin(i / 47 + 1)));
      return range(290).map((i) => [i + 1, loudness(i) * normal()]);
    },
    choice: (x, y) => ({ y, across: x, changes: false }),
  },
};

// Seeded, so that moving the slider reshapes the same draws.
function normals(seed) {
  let state = (48271 * (seed + 12345)) % 2147483647;
  const uniform = () => (state = (48271 * state) % 2147483647) / 2147483647;
  return () => Math.sqrt(-2 * Math.log(uniform())) * Math.cos(2 * Math.PI * uniform());
}

export class Example {
  amount = 0.6;
  #seed = 0;
  // Each has `at`. One that the user has neither added nor moved also has `draw`, its index in the recipe's points.
  points = [];

  constructor(view) {
    this.recipe = RECIPES[view];
    this.renew();
  }

  renew() {
    this.#seed += 1;
    this.points = this.#draws().map((at, draw) => ({ at, draw }));
  }

  reshape(amount) {
    this.amount = amount;
    const draws = this.#draws();
    for (const point of this.points) point.at = draws[point.draw] ?? point.at;
  }

  // The index one past the last adds a point.
  place(index, at) {
    this.points[index] = { at: this.#inside(at) };
  }

  remove(index) {
    this.points.splice(index, 1);
  }

  table() {
    return new Table(
      this.recipe.axes.map(
        ([name], axis) =>
          new Column(
            name,
            this.points.map(({ at }) => at[axis]),
          ),
      ),
    );
  }

  #draws() {
    return this.recipe.points(normals(this.#seed), this.amount).map((at) => this.#inside(at));
  }

  #inside(at) {
    return at.map((value, axis) => Math.round(100 * clamp(value, this.recipe.axes[axis][1])) / 100);
  }
}
