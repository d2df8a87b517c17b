"""What stays inside a stream's kernel, in which precision, and which calls use that kernel."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nerv_jax as nj
from nerv_jax.compiler import packed
from nerv_jax.compiler.quantising import is_fixed_transform, narrowed
from nerv_jax.compiler.step import Builder, Step, Value
from nerv_jax.errors import DataError, UsageError
from nerv_jax.native import target
from nerv_jax.native.interpreter import interpret
from tests.native.harness import between_guards, on_machine
from tests.serve.networks import is_native, on_road, sequence
from tests.support import L, assert_close, chain, normal, random_params

WAVES = np.cos(np.pi * np.outer(np.arange(96) + 0.5, np.arange(96)) / 96).astype(np.float32)
FRONTS = {
    "convolution": lambda x: lax.conv(
        x.reshape(-1, 1, 144), normal(0, 1, 1, 5), (1,), "SAME"
    ).reshape(x.shape),
    "short fft": lambda x: jnp.fft.irfft(jnp.fft.rfft(x[..., :31]) ** 2 / 30, 144),
    "long fft": lambda x: abs(jnp.fft.fft(x + 1j)) / 9 + jnp.fft.irfft(jnp.fft.rfft(x)[..., ::-1]),
    "square fft": lambda x: jnp.fft.irfft2(
        1j * jnp.fft.rfft2(x.reshape(*x.shape[:-1], 9, 16))
    ).reshape(x.shape),
}


def initialised(*layers):
    network = chain(*layers)
    return nj.Model(network, network.init(jax.random.key(0)))


@functools.cache
def wide():
    return initialised(L.LSTM(37, 48), L.GRU(48, 50), L.Affine(50, 101))


def weight_bytes(stream):
    return int(re.search(r"weights: ([\d,]+) bytes", stream.describe())[1].replace(",", ""))


@pytest.mark.parametrize("name", FRONTS)
def test_a_front_end_stays_inside_the_kernel(name):
    model, x = initialised(L.Lambda(FRONTS[name], 144, 144), L.GRU(144, 3)), normal(0, 5, 144)
    front, out = on_road(model, "native", outputs=["layer1", "layer2"])(x)
    assert_close(front, np.asarray(FRONTS[name](x)), 2e-5)
    assert_close(out, model.predict([x])[0], 2e-5)


def test_describe_names_the_operation_that_keeps_a_stream_from_its_kernel():
    def smooth(x):
        return lax.lgamma(2 + x * x)

    model, x = initialised(L.Lambda(smooth, 3, 3), L.GRU(3, 2)), normal(0, 5, 3)
    stream = model.stream(precision="int8")
    line = f"{__file__}:{smooth.__code__.co_firstlineno + 1}"
    assert (
        f"XLA runs it, as there is no native kernel: it has no lgamma ({line})" in stream.describe()
    )
    assert_close(stream(x), model.predict([x])[0])


@pytest.mark.parametrize(
    ("precision", "error", "share"), [("bfloat16", 0.01, 0.6), ("int8", 0.03, 0.35)]
)
def test_fewer_bits_give_nearly_the_same_from_fewer_bytes(precision, error, share):
    x = normal(0, 20, 37)
    exact, narrow = on_road(wide(), "native"), on_road(wide(), "native", precision=precision)
    expected, found = exact(x), narrow(x)
    assert 0 < abs(found - expected).max() < error * abs(expected).max()
    assert narrow.describe().count(f" in {precision}") == 5
    assert weight_bytes(narrow) < share * weight_bytes(exact)
    assert all(array.dtype.itemsize == 4 for array in narrow.state.values())
    narrow.reset()
    assert_close(np.concatenate([narrow(frame[None]) for frame in x]), found, error / 10)
    assert np.isnan(narrow(np.full((1, 37), np.nan))).all()


def product_step(subscripts, weight, x):
    values, builder = [Value(jax.typeof(weight)), Value(jax.typeof(x))], Builder()
    is_first = subscripts.startswith("w:")
    product = functools.partial(jnp.einsum, subscripts.removeprefix("w:"))
    results = builder.emit(lambda w, x: product(w, x) if is_first else product(x, w), *values)
    return Step(builder.operations, values[:1], [], values[1:], [], results)


def assert_products_agree(own, run, precision, subscripts, weight_shape, shape):
    """The kernel, the interpreter and XLA, on one quantised product; and the exact one."""
    weight, xs = normal(0, *weight_shape), normal(1, 11, *shape)
    step = product_step(subscripts, weight, xs[0])
    made = packed.PackedStep(step, own, precision, step.constants)
    assert [tiling.tile.packs for tiling in made.kernel.tilings.values()] == [
        4 if precision == "int8" else 2
    ]
    fixed = made.fixed_arguments([weight])
    arguments = [xs if x is None else x for x in fixed]
    twin = narrowed(step, step.constants, precision, own.byte_products == "vnni")
    exact, expected = (jax.vmap(each, (None, 0))(weight, xs)[0] for each in (step, twin))
    assert_close(np.asarray(expected), np.asarray(exact), 0.02 * float(abs(exact).max()))
    for steps in (1, 5, 11):
        given = [x[:steps] if x is xs else x for x in arguments]
        assert_close(
            interpret(made.kernel.program, given, steps)[0], np.asarray(expected[:steps]), 1e-4
        )
        assert_close(run(made.kernel, given, steps, False)[0], np.asarray(expected[:steps]), 1e-4)


PRODUCTS = [("bi,io->bo", (67, 75), (1, 67)), ("w:hoi,bhi->hob", (2, 50, 64), (2, 2, 64))]
OTHER_MACHINES = [
    {},
    {"has_bfloat16_products": False, "byte_products": ""},
    pytest.param({"byte_products": "avx2"}, marks=pytest.mark.slow),
    {"has_bfloat16_products": False, "byte_products": "avx2", "vector_bytes": 32, "registers": 16},
]


@pytest.mark.parametrize("changes", OTHER_MACHINES)
@pytest.mark.parametrize(
    ("precision", "product"),
    list(zip(["bfloat16", "int8", "int8"], PRODUCTS[:1] + PRODUCTS, strict=True)),
)
def test_narrow_products_agree_with_their_twins_on_any_instructions(changes, precision, product):
    if changes.get("byte_products") and target.host().architecture != "x86_64":
        pytest.skip("needs AVX2")
    with on_machine("columns", 2, **changes):
        assert_products_agree(target.host(), between_guards, precision, *product)


def test_a_layers_own_product_of_bytes_is_exact_on_any_instructions():
    weight = np.full((64, 64), -128, np.int8)

    def product(x):
        return jnp.matmul(x.astype(jnp.int8), weight, preferred_element_type=jnp.int32) * 1.0

    with on_machine("rows", 1, byte_products="avx2"):
        stream = on_road(initialised(L.Lambda(product, 64, 64)), "native")
    assert (stream(np.full((2, 64), -3.0)) == 3 * 128 * 64).all()


def test_fixed_transforms_stay_exact():
    window = np.hanning(96)[:, None].astype(np.float32)
    bank = np.maximum(0, 1 - abs(np.arange(96)[:, None] - 2 * np.arange(48)) / 2)
    assert all(map(is_fixed_transform, (WAVES, WAVES.T, window * WAVES, bank)))
    assert not is_fixed_transform(normal(0, 96, 96))
    own = normal(1, 96, 96)
    model = initialised(L.Affine(96, 96), L.Lambda(lambda x: x @ own, 96, 96), L.Affine(96, 96))
    model = nj.Model(model.network, model.params.replace({"layer1.weight": jnp.asarray(WAVES)}))
    x, ports = normal(2, 3, 96), ["layer2", "layer3"]
    stream = on_road(model, "native", precision="int8", outputs=ports)
    (fixed, learnt), expected = stream(x), model.predict([x], outputs=ports)[0]
    assert_close(fixed, expected[0], 1e-3)
    assert abs(learnt - expected[1]).max() > 0.1
    assert "exact, as fixed transforms: layer1.weight" in stream.describe()


@pytest.mark.parametrize(("precision", "share"), [("int8", 0.27), ("bfloat16", 0.51)])
def test_an_embedding_takes_fewer_bytes_and_keeps_its_small_rows(precision, share):
    table = normal(0, 300, 64) * np.logspace(-4, 0, 300, dtype=np.float32)[:, None]
    model = nj.Model(nj.sequential(embed=L.Embedding(300, 64)), {"embed.weight": table})
    stream = on_road(model, "native", precision=precision)
    errors = abs(stream(np.arange(300)) - table).max(1) / abs(table).max(1)
    assert 0 < errors.max() < 1 / 250
    assert int(re.sub(r"\D", "", stream.describe().splitlines()[-1])) < share * table.nbytes


@pytest.mark.slow
def test_int8_costs_a_language_model_under_one_percent_of_perplexity():
    rng = np.random.default_rng(0)
    following = rng.dirichlet(np.full(200, 0.03), 200).cumsum(1)
    tokens = np.zeros(30_000, np.int32)
    for n, draw in enumerate(rng.random(len(tokens) - 1)):
        tokens[n + 1] = min(np.searchsorted(following[tokens[n]], draw), 199)
    trainer = nj.Trainer(nj.language_model(200, 64), nj.optim.adam(0.01))
    data = nj.chunk_stream(tokens[:-3000], batch_size=16, chunk_size=20)
    model = trainer.model(trainer.fit(trainer.init(jax.random.key(0)), data, epochs=5)[0])

    def perplexity(precision):
        scores = jax.nn.log_softmax(on_road(model, "native", precision=precision)(tokens[-3000:-1]))
        return np.exp(-scores[np.arange(2999), tokens[-2999:]].mean())

    assert perplexity(None) < 60 and perplexity("int8") < 1.01 * perplexity(None)


@pytest.mark.parametrize("options", [{"precision": "int4"}, {"threads": 0}, {"threads": "2"}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        wide().stream(**options)


def test_a_state_that_a_bad_id_has_spoilt_is_refused():
    stream = wide().stream()
    with pytest.raises(DataError, match="bad id"):
        stream.state |= {"state.seen": np.int32([-1])}


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, run = [], packed.Runner.run
    monkeypatch.setattr(packed.Runner, "run", lambda self, n: (calls.append(n), run(self, n)))
    return calls


def test_a_whole_sequence_and_a_token_take_the_kernel_too(kernel_calls):
    network = chain(L.Splice(2, [-1, 2]), L.GRU(4, 3))
    model = nj.Model(network, random_params(network))
    for length in (1, 700):
        (x,) = sequence(model, 0, length)
        assert_close(model(x), model.predict([x])[0])
    assert sum(kernel_calls) == 701 + 2 * 2
    with pytest.raises(DataError, match="takes"):
        model(normal(0, 5, 3))
    kernel_calls.clear()
    network = nj.language_model(7, 5, 1, tied=True)
    model = nj.Model(network, random_params(network))
    nj.next_token(model, [3], nj.next_token(model, [1])[1])
    assert kernel_calls == [1, 1]


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "cummin"])
def test_a_long_running_total_stays_in_the_kernel(name):
    def both_ways(x):
        return sum(getattr(jax.lax, name)(x, x.ndim - 1, back) for back in (False, True))

    model, x = initialised(L.Lambda(both_ways, 300, 300)), 1 + normal(0, 2, 300) / 20
    assert_close(on_road(model, "native")(x), np.asarray(both_ways(x)))


def test_a_whole_sequence_through_a_function_of_ones_own_does_not(kernel_calls):
    model = initialised(L.GRU(2, 2), L.Lambda(lambda x: jnp.cumsum(x, 0), 2, 2))
    assert is_native(model.stream()) and model(normal(0, 4, 2)).shape == (4, 2)
    assert not kernel_calls
