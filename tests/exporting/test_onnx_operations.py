"""What a user's own layer may be written with, against JAX's own results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import nerv_jax as nj
from tests.exporting.runtimes import opened
from tests.support import L, assert_close, chain, normal, random_params

W = normal(0, 2, 3, 3)


def place(x):
    return jnp.argmax(x, axis=-1)


def rows(function):
    return jax.vmap(jax.vmap(function))


GROUPS = {
    "activations": [
        nn.softplus, nn.elu, nn.silu, nn.gelu, nn.mish, nn.hard_tanh, nn.log_sigmoid, nn.relu6,
        lambda x: jnp.log(nn.sigmoid(x - 30)),
        nn.leaky_relu, nn.standardize, lambda x: nn.logsumexp(x, -1, keepdims=True),
    ],
    "functions": [
        jnp.sin, jnp.cosh, jnp.arcsinh, jnp.cbrt, jnp.exp2, jnp.sign, jnp.floor, jnp.round,
        lambda x: jnp.log1p(1e-9 * x) * 1e9, lambda x: jnp.expm1(1e-9 * x) * 1e9,
        lambda x: jnp.log1p(abs(x) / 9), jnp.expm1, lambda x: lax.round(jnp.floor(4 * x) / 2),
        lambda x: (3 + abs(x)) ** -2 + x**3 + abs(x) ** 0.3, lambda x: x % 0.7,
        lambda x: jnp.arctan2(x, x[..., ::-1]), lambda x: lax.clamp(-0.2, x, 0.4),
        lambda x: jnp.isfinite(jnp.log(x)), lambda x: (9 * x).astype(int) % 4 // 2 & 1,
    ],
    "logic": [
        lambda x: jnp.where(x > 0, x > 1, x != x[..., :1]) ^ (x <= 0.5),
        lambda x: jnp.maximum(x > 1, x < 0), lambda x: (x > -1).all(-1, keepdims=True),
        lambda x: lax.select_n((x > 0).astype(int) + (x > 1), x, 2 * x, 3 * x),
    ],
    "across a frame": [
        jnp.sort, jnp.argsort, lambda x: jnp.argsort(x > 0), lambda x: lax.top_k(x, 2)[1],
        lambda x: jnp.cumsum(x, -1) + jnp.cumprod(x, -1), lambda x: lax.cummax(x, 2, reverse=True),
        lambda x: lax.cumlogsumexp(x, 2), lambda x: (x.prod(-1) + x.min(-1))[..., None],
    ],
    "layout": [
        lambda x: jnp.roll(x, 2, -1), lambda x: jnp.tile(x[..., 1::2], 2),
        lambda x: jnp.repeat(x, 2, -1), lambda x: jnp.stack(jnp.unstack(x, axis=-1)[::-2], -1),
        lambda x: lax.pad(x, 7.0, [(0, 0, 0), (0, 0, 0), (2, -1, 0)]),
        lambda x: jnp.triu(x[..., None] * x[..., None, :]).sum(-2),
        lambda x: jnp.einsum("tbhi,hio->tbo", x.reshape(*x.shape[:2], 2, 3), W),
        lambda x: jnp.einsum("oi,tbi->tbo", W.reshape(3, 6), x),
        rows(lambda x: jnp.convolve(x, W[0, 0], "same")),
    ],
    "indices": [
        lambda x: nn.one_hot(place(x), 6), lambda x: x[..., np.array([5, 0, 0])],
        lambda x: jnp.take(W.reshape(3, 6), place(x), 0, mode="fill", fill_value=4.0),
        rows(lambda x: lax.dynamic_slice(x, [place(x)], [3])),
        rows(lambda x: lax.dynamic_update_slice(x, x[:2], [place(x)])),
        rows(lambda x: x.at[jnp.array([0, 0, 2]) + place(x)].add(x[:3])),
        rows(lambda x: x.at[place(x) + 2].max(1.0, mode="clip")), lambda x: x.at[..., 1:3].set(5),
        lambda x: x + lax.dynamic_update_slice(jnp.zeros(6), jnp.ones(2), [place(W.ravel()[:6])]),
    ],
    "spectra": [
        lambda x: abs(jnp.fft.rfft(x)), lambda x: jnp.fft.ifft(jnp.fft.fft(x, 8) * 1j).imag,
        lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * nn.sigmoid(x[..., :4])),
        lambda x: jnp.fft.irfft(abs(x) * jnp.exp(1j * jnp.angle(x + 1j)), 11),
        lambda x: jnp.fft.irfft(jnp.fft.rfft(x, 400))[..., :9], lambda x: jnp.fft.hfft(x),
        lambda x: jnp.fft.fftshift(jnp.fft.fft(x, 1021), -1).real, lambda x: jnp.fft.fft(x, 1).real,
        rows(lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x.reshape(2, 3)) ** 2, (2, 3)).ravel()),
        rows(lambda x: jnp.fft.ifft2(x.reshape(2, 3)).imag.ravel()), jax.scipy.fft.dct,
        lambda x: jnp.fft.fft(x, axis=0).real,
        lambda x: jnp.fft.irfft(jnp.fft.rfft(jnp.vstack([x, 0 * x]), axis=0) ** 2, axis=0)[::2],
    ],
    "control": [
        lambda x: lax.fori_loop(0, 3, lambda k, y: jnp.sin(y) + k, x),
        lambda x: lax.scan(lambda y, _: (jnp.sin(y), None), x, length=2)[0],
        lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x), (0, x))[1],
        lambda x: sum(lax.switch(jnp.int32(k), [jnp.sin, jnp.cos, abs], x) * k for k in (0, 1, 2)),
        jax.checkpoint(jnp.tanh), lambda x: x * nj.scan(lambda h, w: (h + w, h), W[0], W)[0].sum(),
    ],
}  # fmt: skip


def test_a_loop_over_all_frames_but_the_first_may_have_no_steps(tmp_path):
    def total(x):
        last, earlier = lax.scan(lambda h, frame: (h + frame, h), x[0], x[1:])
        return jnp.concatenate([earlier, last[None]]) * x.shape[0]

    run = opened(tmp_path / "model.onnx", nj.Model(chain(L.Lambda(total, 2, 2)), {}))
    for steps in 1, 3:
        x = normal(0, steps, 1, 2)
        assert_close(run(x, np.int32([steps])), [x.cumsum(0) * steps])


def test_a_denoiser_streams_with_its_transforms(tmp_path):
    def masked(x, mask):
        return jnp.fft.irfft(jnp.fft.rfft(x) * mask)

    layers = {"sizes": L.Lambda(lambda x: abs(jnp.fft.rfft(x)), 12, 7), "gru": L.GRU(7, 7)}
    wires = [("<input>", "sizes"), ("sizes", "gru"), ("<input>", "wave[1]"), ("gru", "wave[2]")]
    network = nj.Network(
        layers | {"wave": L.Lambda(masked, [12, 7], 12)}, [*wires, ("wave", "<output>")]
    )
    model, x = nj.Model(network, random_params(network)), normal(0, 4, 1, 12)
    run, state = opened(tmp_path / "model.onnx", model, streaming=True), model.stream().state
    pieces = []
    for piece, count in (x[:1], 1), (x[:0], 0), (x[1:], 1), (x[2:], 2):
        y, state = run(piece, np.int32([count]), state=state)
        pieces.append(y[:count, 0])
    assert_close(np.concatenate(pieces), model(x[:, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_operations_mean_the_same_in_onnx(group, tmp_path):
    def results(x):
        return [function(x).astype(float) for function in GROUPS[group]]

    x = normal(1, 5, 3, 6)
    expected = jax.device_get(jax.jit(results)(x))
    network = chain(L.Lambda(results, 6, [y.shape[-1] for y in expected]))
    run = opened(tmp_path / "model.onnx", nj.Model(network, {}))
    assert_close(run(x, np.full(3, 5, np.int32)), expected)
