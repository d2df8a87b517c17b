// Streams the calls on standard input through an exported module, and prints their results.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const { load } = await import(pathToFileURL(process.argv[2]));
const streams = [await load(), await load()];
const number = (text) => Number(text.replace("inf", "Infinity"));

const results = JSON.parse(readFileSync(0, "utf8")).map((call) => {
  streams[1].state = streams[0].state;
  const [stream] = streams.reverse();
  try {
    if (call === -101) stream.reset();
    const typed = (x, n) => (stream.inputs[n]?.ids ? x.map(number) : Float32Array.from(x, number));
    const given = call === -101 || call === -100 ? stream.flush() : stream.run(...call.map(typed));
    const arrays = stream.outputs.length > 1 ? given : [given];
    return arrays.map((y, n) => ({ size: stream.outputs[n].size, values: Array.from(y, String) }));
  } catch (error) {
    return `${error.name}: ${error.message}`;
  }
});
console.log(JSON.stringify(results));
