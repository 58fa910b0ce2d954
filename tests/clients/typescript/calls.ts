// Real calls through a client generated from openapi.yaml.
import assert from "node:assert/strict";
import { decode, encode } from "@msgpack/msgpack";
import createClient from "openapi-fetch";
import type { components, paths } from "./build/gaussnode.js";

type Schemas = components["schemas"];
const baseUrl = process.env.GAUSSNODE_URL;
const client = createClient<paths, "application/json" | "application/problem+json">({ baseUrl });
const rows = [[1, 2], [2, 3.5], [3, 3], [4, 4.5], [2.5, 2]];

// A result is named once, by its batch axes. No field inside it is a union.
const fitted = await client.POST("/v1/gaussian/fit", { body: { x: rows } });
const gaussian = (fitted.data as Schemas["FitResultSingle"]).gaussian!;
const mean: number[] = gaussian.mean!;
assert.deepEqual(mean, [2.5, 3]);

// What came back is valid input, to the type checker too.
const scored = await client.POST("/v1/gaussian/log-density", { body: { x: [...rows, [1, null]], gaussian } });
const logs: number[] = (scored.data as Schemas["LogDensityResultBatch"]).log_density!;
assert.equal(logs.length, 6);

const mixture = await client.POST("/v1/mixture/fit", { body: { x: rows, components: 2 } });
const model = mixture.data!.model!;
const weights: number[] = model.weights;
const assigned = await client.POST("/v1/mixture/score", { body: { model, x: rows, outputs: ["component"] } });
assert.ok((assigned.data as Schemas["ScoreResultBatch"]).component!.every((each) => each < weights.length));

const refused = await client.POST("/v1/gaussian/moments", { body: { gaussian: { mean: [0], variance: [-1] } } });
assert.deepEqual([refused.error?.code, refused.error?.pointer], ["not_positive", "/gaussian/variance"]);

// @ts-expect-error: a misspelt field does not compile.
const misspelt: Schemas["Gaussian"] = { mean: [0], covarience: [[1]] };
void misspelt;

// A graph's nodes are a union on `type`.
const nodes: Schemas["GraphFitRequest"]["nodes"] = {
  mu: { type: "gaussian", precision: { constant: 1 } },
  y: { type: "gaussian", plates: ["row"], mean: [{ nodes: ["mu"] }], precision: { constant: 1 } },
};
const graph = await client.POST("/v1/graph/fit", { body: { plates: { row: 3 }, nodes, data: { y: [3, 5, 4] } } });
assert.ok(Math.abs((graph.data!.nodes!.mu.mean as number) - 3) < 1e-12);
// @ts-expect-error: a Gamma has no `dof`.
nodes.tau = { type: "gamma", concentration: 1, rate: 1, dof: 3 };

// Packed. The generator types a bin as a string, so the bytes need a cast on their way in and out.
const packing = createClient<paths, "application/vnd.msgpack">({
  baseUrl,
  headers: { "Content-Type": "application/vnd.msgpack", Accept: "application/vnd.msgpack" },
  bodySerializer: (body) => encode(body),
});
const data = new Uint8Array(new Float64Array(rows.flat()).buffer) as unknown as string;
const packed = await packing.POST("/v1/gaussian/log-density", {
  body: { x: { shape: [rows.length, 2], dtype: "float64", data }, gaussian },
  parseAs: "stream",
});
const answer = (decode(await packed.response.arrayBuffer()) as Schemas["PackedLogDensityResultBatch"]).log_density!;
const unpacked = new Float64Array(new Uint8Array(answer.data as unknown as Uint8Array).buffer);
assert.deepEqual(answer.shape, [5]);
assert.ok(unpacked.every((each, row) => Math.abs(each - logs[row]) < 1e-12));
console.log("all calls passed");
