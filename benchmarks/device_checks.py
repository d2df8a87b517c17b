"""Checks on the default device: the fast step against the reference, and a large step's memory."""

import sys

import jax
import numpy as np

import nerv_jax as nj
from benchmarks.speed import ours, work

CELLS = {"lstm": "lstm", "gru": "gru", "wired": ours.wired_lstm, "step": ours.step_lstm}
# Of each parameter's update, relative to its norm. bfloat16 has 8 significant bits.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
MEMORY_LIMIT = 6e9


def update(network: nj.Network, batch: nj.Batch, tuning: nj.Tuning) -> dict[str, np.ndarray]:
    trainer = nj.Trainer(network, nj.optim.sgd(100.0), tuning=tuning)
    state = trainer.init(jax.random.key(0))
    moved = trainer.step(state, batch)[0].params
    return {id: np.asarray(moved[id] - state.params[id]) for id in moved}


def gradients_agree() -> bool:
    rng = np.random.default_rng(0)
    sentences = [rng.integers(500, size=rng.integers(2, 30)) for _ in range(12)]
    batch, agree = next(iter(nj.pack_sequences(sentences, 6, 45))), True
    for name, cell in CELLS.items():
        network = nj.language_model(500, 50, cell=cell)
        plain = update(network, batch, nj.Tuning(reference=True, precision="float32"))
        for precision, tolerance in TOLERANCES.items():
            fast = update(network, batch, nj.Tuning(precision=precision, max_logits=100_000))
            error = max(np.linalg.norm(fast[id] - x) / np.linalg.norm(x) for id, x in plain.items())
            print(f"{name}, {precision}: gradients differ by {error:.1e} (limit {tolerance:.0e})")
            agree &= bool(error <= tolerance)
    return agree


def large_step_fits() -> bool:
    """The compiler's own account of the step's buffers; nothing this large is run."""
    shape = work.SHAPES["250k-words"]
    network = nj.language_model(shape.vocabulary, shape.hidden)
    trainer = nj.Trainer(network, nj.optim.sgd(1.0, clip_norm=5.0))
    batch = next(iter(nj.chunk_stream(work.tokens(shape, 1), shape.batch, shape.chunk)))
    step = jax.jit(lambda state, batch: trainer.step(state, batch), donate_argnums=0)
    plan = step.lower(jax.eval_shape(trainer.init, jax.random.key(0)), batch).compile()
    memory = plan.memory_analysis()
    total = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    total += memory.output_size_in_bytes - memory.alias_size_in_bytes
    print(f"a step with {shape.vocabulary:,} words takes {total / 1e9:.1f} GB")
    return total <= MEMORY_LIMIT


if __name__ == "__main__":
    print(jax.devices()[0].device_kind)
    sys.exit(0 if all([gradients_agree(), large_step_fits()]) else "A check failed.")
