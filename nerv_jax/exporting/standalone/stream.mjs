// A stream of one sequence, written by nerv-jax. It runs in browsers, workers, worklets and Node.
const MODEL = {};

/**
 * A new stream. `source` is the .wasm file: a URL, its bytes or a WebAssembly.Module.
 * By default it is the file beside this one.
 */
export async function load(source) {
  const module = source instanceof WebAssembly.Module ? source : await compile(source);
  return new Stream(await WebAssembly.instantiate(module, { math }));
}

/** The compiled file, which many streams can share and a worklet can be sent. */
export async function compile(source = new URL(MODEL.file, import.meta.url)) {
  const isBytes = source instanceof ArrayBuffer || ArrayBuffer.isView(source);
  return WebAssembly.compile(isBytes ? source : await read(source));
}

async function read(place) {
  const files = globalThis.process?.versions?.node && "node:fs/promises";
  if (files && !/^(https?|data|blob):/.test(place)) {
    const { readFile } = await import(/* webpackIgnore: true */ /* @vite-ignore */ files);
    return readFile(/^file:/.test(place) ? new URL(place) : place);
  }
  const response = await fetch(place);
  if (!response.ok) throw new Error(`Cannot fetch ${place}: status ${response.status}.`);
  return response.arrayBuffer();
}

class Stream {
  /** Each has a `name`, an array `type`, a frame's `size`, `perSequence` and a range of `ids`. */
  inputs = MODEL.inputs.map((port) => ({ ...port }));
  outputs = MODEL.outputs.map((port) => ({ ...port }));
  /** How many frames the outputs are behind the inputs until `flush()`. */
  lookAhead = MODEL.lookAhead;
  #code; #kept; #inputs; #outputs; #run; #flush;

  constructor({ exports: code }) {
    const aligned = (place) => Math.ceil(place / 16) * 16;
    const state = aligned(code.__heap_base.value);
    let end = state + MODEL.keptBytes + MODEL.workBytes;
    const rooms = [...MODEL.inputs, ...MODEL.outputs].map((port) => {
      const Type = globalThis[port.type], start = aligned(end), length = MODEL.capacity * port.size;
      end = start + length * Type.BYTES_PER_ELEMENT;
      return { Type, start, length };
    });
    code.memory.grow(Math.max(0, Math.ceil((end - code.memory.buffer.byteLength) / 65536)));
    const views = rooms.map(({ Type, start, length }) => new Type(code.memory.buffer, start, length));
    const starts = rooms.map(({ start }) => start), count = MODEL.inputs.length;
    const [from, to] = [starts.slice(0, count), starts.slice(count)];
    this.#code = code;
    this.#kept = new Uint8Array(code.memory.buffer, state, MODEL.keptBytes);
    [this.#inputs, this.#outputs] = [views.slice(0, count), views.slice(count)];
    const run = code.model_run.bind(null, state, ...from);
    this.#run = (frames) => run(frames, ...to);
    this.#flush = code.model_flush.bind(null, state, ...to);
  }

  /**
   * Takes any number of frames, one after another in an array for each input, and gives those
   * that are ready: a typed array, or a list of them if there are several outputs.
   */
  run(...arrays) {
    const frames = framesIn(arrays), results = this.#results(frames);
    let ready = 0;
    for (let done = 0; done < frames; done += MODEL.capacity) {
      const count = Math.min(MODEL.capacity, frames - done);
      for (let n = 0; n < arrays.length; n++) {
        const { size, perSequence } = MODEL.inputs[n], array = arrays[n];
        const isWhole = perSequence || count === frames;
        this.#inputs[n].set(isWhole ? array : array.slice(done * size, (done + count) * size));
      }
      ready = this.#collect(results, ready, this.#run(count));
    }
    return given(results, ready);
  }

  /** Ends the sequence, and gives the frames that waited for look-ahead. */
  flush() {
    const results = this.#results(MODEL.lookAhead);
    return given(results, this.#collect(results, 0, this.#flush()));
  }

  /** Drops the sequence, with any frames that wait. */
  reset() {
    this.#code.model_reset(this.#kept.byteOffset);
  }

  /** A copy of the state's bytes. Assign it to a stream of the same file to go on from there. */
  get state() {
    return this.#kept.slice();
  }

  set state(bytes) {
    if (!(bytes instanceof Uint8Array) || bytes.length !== MODEL.keptBytes) {
      throw new TypeError(`A state is the ${MODEL.keptBytes} bytes that stream.state gave.`);
    }
    this.#kept.set(bytes);
  }

  #results(frames) {
    return this.#outputs.map((view, n) => new view.constructor(frames * MODEL.outputs[n].size));
  }

  #collect(results, ready, more) {
    for (let n = 0; n < results.length; n++) {
      const { size } = MODEL.outputs[n];
      results[n].set(this.#outputs[n].subarray(0, more * size), ready * size);
    }
    return ready + more;
  }
}

function given(results, ready) {
  const arrays = results.map((array, n) => {
    const length = ready * MODEL.outputs[n].size;
    return length === array.length ? array : array.slice(0, length);
  });
  return arrays.length === 1 ? arrays[0] : arrays;
}

// All is checked ahead, so that a refused piece leaves the state as it was.
function framesIn(arrays) {
  if (arrays.length !== MODEL.inputs.length) {
    throw new TypeError(`The stream takes ${MODEL.inputs.length} array(s), but got ${arrays.length}.`);
  }
  let frames;
  for (let n = 0; n < arrays.length; n++) {
    const { name, type, size, perSequence, ids } = MODEL.inputs[n], array = arrays[n];
    const isTyped = ArrayBuffer.isView(array) && "length" in array;
    if (!isTyped && !(Array.isArray(array) && array.every((x) => typeof x === "number"))) {
      throw new TypeError(`${name} is no flat array of numbers. Give a ${type}.`);
    }
    const count = array.length / size;
    if (perSequence ? count !== 1 : !Number.isInteger(count)) {
      const wanted = perSequence ? `${size} for the sequence` : `frames of ${size}`;
      throw new RangeError(`${name} has ${array.length} numbers, but takes ${wanted}.`);
    }
    if (!perSequence && count !== (frames ??= count)) {
      throw new RangeError(`${name} has ${count} frames, and another input ${frames}. Give equally many.`);
    }
    const bad = ids ? array.findIndex((id) => !(Number.isInteger(id) && id >= ids[0] && id < ids[1])) : -1;
    if (bad >= 0) {
      throw new RangeError(`${name} holds the id ${array[bad]}, but takes whole numbers from ${ids[0]} to ${ids[1] - 1}.`);
    }
  }
  return frames;
}

const single = new Float32Array(1), singleBits = new Int32Array(single.buffer);

// What C would take from its library.
const math = Object.create(Math);
math.exp2 = (x) => 2 ** x;
math.fmod = (x, y) => x % y;
math.round = (x) => Math.sign(x) * Math.round(Math.abs(x));
math.nextafter = (x, y) => {
  if (!(x < y || x > y)) return x === y ? y : NaN;
  if (x === 0) return Math.sign(y) * 2 ** -149;
  single[0] = x;
  singleBits[0] += x < y === x > 0 ? 1 : -1;
  return single[0];
};
