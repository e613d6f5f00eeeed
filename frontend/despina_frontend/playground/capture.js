// An audio worklet that turns the microphone's samples into frames of 16-bit PCM at another rate.

const FRAME_SECONDS = 0.04;

class Capture extends AudioWorkletProcessor {
  #samples = [];
  #sum = 0;
  #weight = 0;

  constructor({ processorOptions }) {
    super();
    this.rate = processorOptions.rate;
  }

  /** Each sample is the mean of the input over its span, which filters enough for speech. */
  process([[input = []]]) {
    for (const sample of input) {
      let left = this.rate / sampleRate;
      while (this.#weight + left >= 1) {
        const share = 1 - this.#weight;
        this.#samples.push(32767 * Math.max(-1, Math.min(1, this.#sum + share * sample)));
        left -= share;
        this.#sum = this.#weight = 0;
      }
      this.#sum += left * sample;
      this.#weight += left;
    }
    if (this.#samples.length >= this.rate * FRAME_SECONDS)
      this.port.postMessage(Int16Array.from(this.#samples.splice(0)));
    return true;
  }
}

registerProcessor("capture", Capture);
