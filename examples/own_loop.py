"""Your own loop: one step at a time on batches that you make, and then a sample."""

import jax
import numpy as np

import nerv_jax as nj

text = "to be or not to be\nthat is the question\n"
vocabulary = nj.Vocabulary.build(text, unit="char")
ids = np.concatenate([[vocabulary.eos_id], vocabulary.encode(text)])[:, None]  # [time, batch]
batch = nj.Batch(inputs=ids[:-1], targets=ids[1:])

network = nj.language_model(len(vocabulary), 48, num_layers=1, cell="gru", dropout=0.0)
trainer = nj.Trainer(network, nj.optim.adam(0.02, clip_norm=5.0))
state = trainer.init(jax.random.key(0))
for step in range(120):
    state, loss = trainer.step(state, batch)
    if step % 40 == 0:
        print(f"step {step}: loss {loss:.3f}")

sample = nj.sample(trainer.model(state), vocabulary, "to be", length=35, temperature=0)
print(sample)
assert sample == text
