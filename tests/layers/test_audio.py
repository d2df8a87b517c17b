"""Convolutions, spectra and mel filters: against PyTorch and SciPy, and across borders."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

import nerv_jax as nj
from nerv_jax.errors import DataError, NervWarning, UsageError
from tests.serve.networks import on_road
from tests.support import (
    L,
    assert_close,
    chain,
    normal,
    outputs_and_gradients,
    random_flags,
    random_params,
    sequences_in,
)

SOUND = normal(0, 60)
CAUSAL = chain(
    L.STFT(7, 3, "hamming"), L.Conv1d(8, 8, 3, dilation=4, groups=2), L.ISTFT(6, 2, [1, 2, 3, 2])
)
CENTRED = chain(
    L.STFT(8, 3, output="magnitude", causal=False), L.Conv1d(5, 5, 4, groups=5, causal=False)
)


def outputs_of(network, x, params=None):
    """For one sequence."""
    outputs = jax.jit(lambda own, x: network.apply(own, [x[:, None]])[0])(params or {}, x)
    return [y[:, 0] for y in outputs]


@pytest.mark.parametrize(
    "layer",
    [
        L.Conv1d(4, 6, 3, dilation=2),
        L.Conv1d(4, 6, 4, groups=2, dilation=3, causal=False),
        L.Conv1d(4, 4, 5, groups=4, causal=False, bias=False),
        L.Conv1d(4, 8, 1, groups=4),
    ],
    ids=["dilated", "groups", "depthwise", "one frame"],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_convolution_is_pytorchs(layer):
    torch = pytest.importorskip("torch")
    network, x = nj.sequential(it=layer), normal(1, 7, 4)
    params = random_params(network)
    weight = torch.tensor(params["it.weight"].T)
    bias = torch.tensor(params["it.bias"]) if layer.bias else None
    before = (layer.size - 1) * layer.dilation * layer.causal
    padded = torch.nn.functional.pad(torch.tensor(x.T), (before, 0))
    padding = "valid" if layer.causal else "same"
    expected = torch.conv1d(padded, weight, bias, 1, padding, layer.dilation, layer.groups)
    assert_close(outputs_of(network, x, params), [expected.T.numpy()])


@pytest.mark.parametrize(
    ("size", "hop", "window", "weights"),
    [
        (12, 4, "hann", signal.get_window("hann", 12)),
        (9, 4, "hamming", signal.get_window("hamming", 9)),
        (10, 5, "sqrt_hann", np.sqrt(signal.get_window("hann", 10))),
        (6, 6, "rectangular", np.ones(6)),
    ],
)
def test_spectra_and_their_inverse_are_scipys(size, hop, window, weights):
    theirs = signal.ShortTimeFFT(weights, hop, 1, phase_shift=None)
    # SciPy centres its windows, so the sound is shifted until they end with our frames.
    shift = (size - size // 2) % hop
    first = (shift + hop - size + size // 2) // hop
    z = theirs.stft(np.pad(SOUND, (shift, 0)), first, first + len(SOUND) // hop).T
    stft = chain(L.STFT(size, hop, window, output=["power", "complex", "magnitude"]))
    expected = [abs(z) ** 2, np.hstack([z.real, z.imag]), abs(z)]
    assert_close(outputs_of(stft, SOUND.reshape(-1, hop)), expected)

    changed = z * normal(2, *z.shape) + 1j  # so that it is the spectrum of no sound
    (sound,) = outputs_of(
        chain(L.ISTFT(size, hop, window)), np.hstack([changed.real, changed.imag])
    )
    padded = np.pad(changed.T, [(0, 0), (first - theirs.p_min, 4)])
    assert_close(sound.ravel()[size - hop :], theirs.istft(padded)[shift:][: 60 - size + hop])


def test_a_centred_spectrum_with_a_short_window_is_pytorchs():
    torch = pytest.importorskip("torch")
    window = torch.hann_window(11)
    z = torch.stft(torch.tensor(SOUND), 16, 5, 11, window, pad_mode="constant", return_complex=True)
    found = outputs_of(chain(L.STFT(16, 5, window.numpy(), causal=False)), SOUND.reshape(-1, 5))
    assert_close(found, [torch.cat([z.real, z.imag]).T[:-1].numpy()])


def test_the_inverse_gives_the_sound_back_late():
    network = chain(L.STFT(10, 3), L.ISTFT(10, 3))
    (sound,) = outputs_of(network, SOUND.reshape(-1, 3))
    assert_close(sound.ravel(), np.pad(SOUND, (7, 0))[:60])


def test_mel_filters_are_triangles_between_known_frequencies():
    # 700 Hz is a doubling on HTK's scale. Slaney's has 15 mels up to 1 kHz, and 27 more to 6.4.
    htk = L.MelBank(200, 2, 20000, high=4900)
    slaney = L.MelBank(160, 13, 16000, high=6400, scale="slaney", equal_area=True)
    rising = [*range(0, 1000, 200), *1000 * 6.4 ** (np.arange(10) / 9)]
    for bank, edges in (htk, [0, 700, 2100, 4900]), (slaney, rising):
        hertz = 100 * np.arange(bank.size // 2 + 1)
        corners = [edges[k : k + 3] for k in range(bank.bands)]
        peaks = [2 / (own[2] - own[0]) if bank.equal_area else 1 for own in corners]
        rows = [np.interp(hertz, x, [0, y, 0]) for x, y in zip(corners, peaks, strict=True)]
        np.testing.assert_allclose(bank.filters.T, rows, rtol=1e-9, atol=1e-12)
    bank, power = L.MelBank(16, 3, 8000, low=300, log_floor=0.5), normal(3, 6, 9) ** 2
    assert (power @ bank.filters < 0.5).any()
    assert_close(outputs_of(chain(bank), power), [np.log((power @ bank.filters).clip(0.5))])


def test_silence_has_finite_gradients():
    network = chain(L.STFT(8, 4, output="magnitude"), L.MelBank(8, 2, 8000, log_floor=1e-5))
    (y,), _, gradient = outputs_and_gradients(network, {}, [np.zeros((3, 1, 4), np.float32)])
    assert_close([y, gradient], [np.full((3, 1, 2), np.log(1e-5)), np.zeros((3, 1, 4))])


@pytest.mark.parametrize("network", [CAUSAL, CENTRED], ids=["causal", "centred"])
def test_values_and_gradients_are_the_references(network):
    arguments = network, random_params(network), [normal(4, 14, 3, 3)], random_flags(1, 14, 3, True)
    expected = outputs_and_gradients(*arguments, tuning=nj.Tuning(reference=True))
    assert_close(outputs_and_gradients(*arguments), expected, 1e-4)


@jax.jit(static_argnums=0)
def applied(network, x, flags, carry=None):
    (y,), carry = network.apply(dict(random_params(network)), [x], flags=flags, carry=carry)
    return y, carry


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 2**31), st.sampled_from([CAUSAL, CENTRED]))
def test_each_sequence_is_computed_as_if_alone(seed, network):
    x, flags = normal(seed, 14, 3, 3), random_flags(seed, 14, 3, whole=True)
    y = np.asarray(applied(network, x, flags)[0])
    for slot, steps in sequences_in(flags):
        alone, real = np.zeros_like(x), np.zeros_like(flags)
        alone[: len(steps), 0], real[: len(steps), 0] = x[steps, slot], nj.SEQ_NORM
        expected = np.asarray(applied(network, alone, real)[0])
        assert_close(y[steps, slot], expected[: len(steps), 0], 1e-4)


@settings(max_examples=12)
@given(st.integers(0, 2**31))
def test_causal_layers_carry_their_frames_between_chunks(seed):
    x, flags = normal(seed, 14, 3, 3), random_flags(seed, 14, 3)
    carry, parts = None, []
    for part in np.split(np.arange(14), [4, 5, 9, 10]):
        y, carry = applied(CAUSAL, x[part], flags[part], carry)
        parts.append(y)
    assert_close(np.concatenate(parts), applied(CAUSAL, x, flags)[0], 1e-4)


def test_a_longer_kernel_makes_no_longer_program():
    def operations(size):
        network = chain(L.Conv1d(2, 2, size))
        function = jax.jit(lambda own, x: network.apply(own, [x])[0])
        return function.lower(dict(random_params(network)), normal(0, 9, 2, 2)).as_text().count("=")

    assert operations(251) < 1.1 * operations(3)


def test_a_causal_convolution_may_lie_in_a_cycle():
    layers = {"sum": L.Sum(2), "conv": L.Conv1d(2, 2, 2, dilation=2, bias=False)}
    wires = [("<input>", "sum[1]"), ("conv", "sum[2]", 1), ("sum", "conv"), ("conv", "<output>")]
    network, x = nj.Network(layers, wires), normal(5, 6, 2)
    params = random_params(network)
    (early, late), sums, ys = params["conv.weight"], [np.zeros(2)] * 2, [0]
    for frame in x:
        sums.append(frame + ys[-1])
        ys.append(sums[-3] @ early + sums[-1] @ late)
    assert_close(outputs_of(network, x, params), [np.array(ys[1:])])


def test_a_stream_is_native_and_waits_only_for_what_is_centred():
    network = chain(CAUSAL, L.Conv1d(2, 3, 5, causal=False))
    model, x = nj.Model(network, random_params(network)), normal(6, 20, 3)
    stream = on_road(model, "native")
    pieces = [stream(piece) for piece in np.split(x, [1, 2, 9])]
    assert stream.look_ahead == 2
    assert_close([np.concatenate([*pieces, stream.flush()])], outputs_of(network, x, model.params))


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")
def test_several_devices_train_through_spectra():
    network = chain(L.Affine(4, 4), L.STFT(8, 4), L.GRU(10, 10), L.ISTFT(8, 4), L.SquaredError())
    data = nj.batch_sequences(normal(0, 8, 9, 4), normal(1, 8, 9, 4))

    def trained(**options):
        trainer = nj.Trainer(network, nj.optim.sgd(0.1), progress=False, **options)
        return trainer.epoch(trainer.init(jax.random.key(0)), data)[0].params

    assert_close(trained(data_parallel=True), trained())


def test_a_centred_layer_refuses_a_cut_sequence():
    with pytest.raises(DataError, match="reads the future"):
        flags = np.full((4, 1), nj.SEQ_NORM)
        CENTRED.apply(random_params(CENTRED), [normal(0, 4, 1, 3)], flags=flags)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.Conv1d(4, 6, 3, groups=4), "among 4 groups"),
        (lambda: L.Conv1d(None, 6, 3), "dim_in of Conv1d"),
        (lambda: L.Conv1d(4, 6, 0), "size of Conv1d"),
        (lambda: L.Conv1d(4, 6, 3, dilation=1.5), "dilation of Conv1d"),
        (lambda: L.Conv1d(4, 6, 3, causal="same"), "True or False"),
        (lambda: L.STFT(128, 512), "with a hop of 512, must be .* at least 512"),
        (lambda: L.STFT(8, 4, "hanning"), "Did you mean 'hann'"),
        (lambda: L.STFT(8, 4, np.ones(9)), "up to 8 finite numbers"),
        (lambda: L.STFT(8, 4, np.hanning), "up to 8 finite numbers"),
        (lambda: L.STFT(8, 4, output="phase"), "Unknown output"),
        (lambda: L.STFT(8, 4, output=[]), "Unknown output"),
        (lambda: L.ISTFT(8, 8), "Shorten the hop"),
        (lambda: L.MelBank(512, 40, 8000, high=8000), "high <= rate / 2"),
        (lambda: L.MelBank(512, 40, 8000, log_floor=0), "above 0"),
    ],
)
def test_impossible_settings_are_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_empty_mel_filters_are_counted():
    with pytest.warns(NervWarning, match="4 of MelBank's 128 filters"):
        L.MelBank(400, 128, 16000)
