// Times exported WebAssembly and onnxruntime-web in turn, on one thread. Prints microseconds.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const ROUNDS = 10, TURN_MS = 20, WARMING_MS = 700;
const { packages, ours, peers, inputs, feeds } = JSON.parse(readFileSync(0, "utf8"));
const ort = createRequire(`${packages}/`)("onnxruntime-web");
ort.env.wasm.numThreads = 1;
ort.env.logLevel = "error";

const TYPES = { float32: Float32Array, int32: Int32Array, int64: BigInt64Array };
const typed = ({ type, values }) => TYPES[type].from(type === "int64" ? values.map(BigInt) : values);
const contenders = {};
for (const [name, path] of Object.entries(ours)) {
  const stream = await (await import(pathToFileURL(path))).load(), arrays = inputs.map(typed);
  contenders[name] = () => void stream.run(...arrays);
}
for (const [name, path] of Object.entries(peers)) {
  const session = await ort.InferenceSession.create(readFileSync(path), { logSeverityLevel: 3 });
  const tensors = Object.entries(feeds).map(([id, x]) => [id, new ort.Tensor(x.type, typed(x), x.shape)]);
  const feed = Object.fromEntries(tensors);
  contenders[name] = () => session.run(feed);
}

async function turn(call, milliseconds) {
  let calls = 0, now;
  const start = performance.now();
  do {
    const pending = call();
    if (pending) await pending;
    calls++;
  } while ((now = performance.now()) < start + milliseconds);
  return (1000 * (now - start)) / calls;
}

const best = {};
for (const call of Object.values(contenders)) await turn(call, WARMING_MS);
for (let round = 0; round < ROUNDS; round++) {
  for (const [name, call] of Object.entries(contenders)) {
    best[name] = Math.min(best[name] ?? Infinity, await turn(call, TURN_MS));
  }
}
console.log(JSON.stringify(best));
