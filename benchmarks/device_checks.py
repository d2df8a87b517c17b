"""Checks on the default device: the fast step against the reference, and a large step's memory."""

import sys

import jax
import numpy as np

import nerv_jax as nj
from benchmarks.speed import ours, work
from nerv_jax.train.trials import TOLERANCES

CELLS = {"lstm": "lstm", "gru": "gru", "wired": ours.wired_lstm, "step": ours.step_lstm}
MEMORY_LIMIT = 6e9


def precisions() -> list[str]:
    """Those that can run here. A card from before Ampere has no bfloat16."""
    is_old = jax.default_backend() == "gpu" and nj.Tuning().for_training().precision == "float32"
    return ["float32"] if is_old else ["float32", "bfloat16"]


def difference(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> float:
    """The largest error of an array, relative to its norm; or NaN."""
    errors = [np.linalg.norm(found[id] - x) / np.linalg.norm(x) for id, x in expected.items()]
    return float(np.max(errors))


def loss_and_update(network: nj.Network, batch: nj.Batch, tuning: nj.Tuning) -> tuple[dict, dict]:
    trainer = nj.Trainer(network, nj.optim.sgd(100.0), tuning=tuning)
    state = trainer.init(jax.random.key(0))
    moved, loss = trainer.step(state, batch)
    leaves = [loss, *jax.tree.leaves(moved.carry.layers)]  # a wired cell's state has flags too
    values = {place: np.asarray(x, np.float32) for place, x in enumerate(leaves)}
    return values, {id: np.asarray(x - state.params[id]) for id, x in moved.params.items()}


def steps_agree() -> bool:
    """The loss, the next state and the gradients, on packed sentences with dropout."""
    rng = np.random.default_rng(0)
    sentences = [rng.integers(500, size=rng.integers(2, 30)) for _ in range(12)]
    batch, agree = next(iter(nj.pack_sequences(sentences, 6, 13))), True
    for name, cell in CELLS.items():
        network = nj.language_model(500, 50, cell=cell)
        plain = loss_and_update(network, batch, nj.Tuning(reference=True, precision="float32"))
        # Between them the two also take the loss in blocks, and the steps in an uneven loop.
        for precision, unroll in zip(precisions(), (4, None), strict=False):
            tuning = nj.Tuning(precision=precision, unroll=unroll, max_logits=unroll and 30_000)
            values, gradients = map(difference, loss_and_update(network, batch, tuning), plain)
            limit = TOLERANCES[precision]
            print(
                f"- {name}, {precision}: values differ by {values:.1e} and gradients by "
                f"{gradients:.1e} (limit {limit:.0e})"
            )
            agree &= values <= limit and gradients <= limit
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
    sys.exit(0 if all([steps_agree(), large_step_fits()]) else "A check failed.")
