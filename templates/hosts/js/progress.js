// ---- How far a cache's sequences have come ----

// What steps have been recorded. Refuses one that would give wrong numbers.
class Progress {
  #options;
  #shortestRing;
  #longest;
  #openStep = null;
  #nextLayer = 0;

  constructor(options, shortestRing) {
    this.#options = options;
    this.#shortestRing = shortestRing;
    this.lengths = Array(options.batch).fill(0);
    this.#longest = [...this.lengths];
  }

  // A step is known by its `tokens`, which have a count for each sequence.
  demandNext(tokens, layer) {
    if (layer !== this.#nextLayer || (layer > 0 && tokens !== this.#openStep)) {
      const whose = this.#nextLayer && tokens !== this.#openStep ? " of another step" : "";
      throw failure("InputError",
        `Layer ${this.#nextLayer} comes next; found layer ${shown(layer)}${whose}. Encode a ` +
        "step's layers in order, or give it up with cache.truncate(cache.lengths).");
    }
    for (let b = 0; layer === 0 && b < tokens.length; b++) {
      if (this.lengths[b] + tokens[b] <= this.#options.capacity) continue;
      throw failure("InputError",
        `Sequence ${b} holds ${this.lengths[b]} tokens, and ${tokens[b]} more would pass the ` +
        `capacity of ${this.#options.capacity}. Truncate it, or create a larger cache.`);
    }
  }

  note(tokens, layer) {
    this.#openStep = tokens;
    this.#nextLayer = (layer + 1) % layers.length;
    for (let b = 0; b < tokens.length; b++) {
      this.#longest[b] = Math.max(this.#longest[b], this.lengths[b] + tokens[b]);
      if (this.#nextLayer === 0) this.lengths[b] += tokens[b];
    }
  }

  truncate(lengths) {
    lengths.forEach((length, b) => {
      demandInteger(`The length of sequence ${b}`, length, 0, this.lengths[b]);
      const least = this.#longest[b] - this.#options.chunk;
      demand(!length || length >= least || this.#longest[b] <= this.#shortestRing, () =>
        `Sequence ${b} can go back to ${least} tokens, or to 0; found ${length}. Its sliding ` +
        "layers have overwritten the keys that a shorter one needs. A larger chunk keeps more.");
    });
    this.lengths = lengths;
    this.#longest = this.#longest.map((longest, b) => lengths[b] && longest);
    this.#nextLayer = 0;
  }
}
