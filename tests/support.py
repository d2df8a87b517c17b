"""Small helpers that many tests share."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import nerv_jax as nj

L = nj.layers


def chain(*layers):
    return nj.sequential(**{f"layer{k}": layer for k, layer in enumerate(layers, start=1)})


def assert_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(got) == np.shape(wanted)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def random_params(network, seed=0, scale=0.5):
    """Unlike `init`, this leaves no bias at zero, where it could hide a mistake."""
    shapes = network.param_shapes.items()
    return nj.ParamRepo(
        {id: scale * normal([seed, n], *shape) for n, (id, shape) in enumerate(shapes)}
    )


def random_flags(seed, steps, batch, whole=False):
    """Borders and padding anywhere. With `whole`, no sequence is cut at the chunk's edges."""
    rng = np.random.default_rng(seed)
    real, start, end = (rng.random((steps, batch)) < share for share in (0.8, 0.15, 0.15))
    if whole:
        real[[0, -1]] = start[0] = end[-1] = True
    return (real * (nj.SEQ_NORM + nj.SEQ_START * start + nj.SEQ_END * end)).astype(np.int8)


def sequences_in(flags):
    """`(slot, steps)` of each sequence, found one frame at a time."""
    found = []
    for slot in range(flags.shape[1]):
        ended = True
        for step in np.flatnonzero(flags[:, slot] & nj.SEQ_NORM):
            if ended or flags[step, slot] & nj.SEQ_START:
                found.append((slot, []))
            found[-1][1].append(step)
            ended = flags[step, slot] & nj.SEQ_END
    return found


def outputs_and_gradients(network, params, inputs, flags=None, **options):
    """The outputs, and the gradients of a fixed function of them for parameters and input 1."""

    def total(params, first):
        outputs, _ = network.apply(params, [first, *inputs[1:]], flags=flags, **options)
        return sum(jnp.sin(y + 1).sum() for y in outputs), outputs

    gradient = jax.jit(jax.grad(total, argnums=(0, 1), has_aux=True, allow_int=True))
    (for_params, for_input), outputs = gradient(params, inputs[0])
    return outputs, dict(for_params), None if for_input.dtype == jax.dtypes.float0 else for_input


def contents(folder):
    """The mode and bytes of all that lies in `folder`, hidden files too."""
    return {
        path.relative_to(folder): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


@contextlib.contextmanager
def compilations():
    """The names of the programs that XLA is asked to compile meanwhile, on any thread."""
    names = []

    def note(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
