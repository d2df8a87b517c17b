// Runs the model on the audio thread, and sends the page each frame's samples and outputs.
import { load } from "./model.mjs";

class Listener extends AudioWorkletProcessor {
  filled = 0;

  constructor({ processorOptions: { module } }) {
    super();
    load(module).then((stream) => {
      this.stream = stream;
      this.frame = new Float32Array(stream.inputs[0].size);
    });
  }

  process([[samples = []]]) {
    for (const sample of this.stream ? samples : []) {
      this.frame[this.filled++] = sample;
      if (this.filled < this.frame.length) continue;
      this.port.postMessage([this.frame, this.stream.run(this.frame)]);
      this.filled = 0;
    }
    return true;
  }
}

registerProcessor("listener", Listener);
