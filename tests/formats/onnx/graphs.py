"""Small streaming graphs of the kinds that people publish, and ONNX Runtime on them."""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from tests.support import normal


def written(path, text, opset=17, **arrays):
    """A tuple stands for random weights of that shape."""
    imports = f'["" : {opset}, "com.microsoft" : 1, "own" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> {text}")
    for number, (name, x) in enumerate(arrays.items()):
        x = 0.4 * normal(number, *x) if isinstance(x, tuple) else np.asarray(x)
        x = x.astype(np.float32) if x.dtype == np.float64 else x
        model.graph.initializer.append(numpy_helper.from_array(x, name))
    onnx.save(model, path)
    return path


class Case(NamedTuple):
    text: str
    arrays: dict
    options: dict
    shape: tuple
    opset: int = 17
    dtype: str = "f4"

    def written(self, path):
        return written(path, self.text, self.opset, **self.arrays)

    def frames(self, count=6, seed=0):
        if self.dtype != "f4":
            return np.random.default_rng(seed).integers(7, size=count)
        return normal(seed, count, np.prod(self.shape))

    def expected(self, path, frames):
        return in_onnx_runtime(path, frames.astype(self.dtype), self.shape, **self.options)


def in_onnx_runtime(path, frames, shape, state=(), fixed=(), shapes=None):
    """The first output, a call of the graph for each frame."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, state = onnxruntime.InferenceSession(path, options), dict(state)
    feed = {name: np.array(value) for name, value in dict(fixed).items()}
    for own in session.get_inputs():
        if own.name in state:
            sizes = [size if isinstance(size, int) else 1 for size in own.shape]
            feed[own.name] = np.zeros(sizes, np.int64 if "int" in own.type else np.float32)
        elif own.name not in feed:
            port = own.name
    first, outputs = session.get_outputs()[0].name, []
    for frame in frames:
        y, *following = session.run([first, *state.values()], feed | {port: frame.reshape(shape)})
        feed.update(zip(state, following, strict=True))
        outputs.append(y.ravel())
    return np.array(outputs)


def fourier_basis(size):
    waves = np.fft.rfft(np.eye(size)).T * np.hanning(size + 1)[:-1]
    return np.concatenate([waves.real, waves.imag])[:, None]


# A branch for each rate, a Fourier basis, and a cell that is spelt out on a packed state.
DETECTOR = Case(
    """detector (float[batch, samples] audio, float[2, batch, 4] state, int64 rate)
        => (float[batch, 1] speech, float[2, batch, 4] stateN) {
    high = Constant<value = int64 {16000}>()
    is_high = Equal(rate, high)
    features = If(is_high) <
        then_branch = high_rate () => (float[] heard) {
            row = Unsqueeze(audio, one)
            padded = Pad<mode = "reflect">(row, pads)
            bins = Conv<strides = [16]>(padded, basis)
            re, im = Split<axis = 1>(bins)
            two = Constant<value = float {2}>()
            re2 = Pow(re, two)
            im2 = Pow(im, two)
            power = Add(re2, im2)
            size = Sqrt(power)
            mixed = Conv<pads = [1, 1], strides = [2]>(size, mix, mix_bias)
            active = Relu(mixed)
            heard = Squeeze(active, last)
        },
        else_branch = low_rate () => (float[] coarse) { coarse = MatMul(audio, low) }
    >
    h2, c2 = Split(state)
    h = Squeeze(h2, zero)
    c = Squeeze(c2, zero)
    fed = Gemm<transB = 1>(features, w, b)
    sums = Gemm<transB = 1>(h, u, fed)
    i, f, g, o = Split<axis = 1>(sums)
    si = Sigmoid(i)
    sf = Sigmoid(f)
    tg = Tanh(g)
    so = Sigmoid(o)
    kept = Mul(sf, c)
    added = Mul(si, tg)
    cn = Add(kept, added)
    tc = Tanh(cn)
    hn = Mul(so, tc)
    hn2 = Unsqueeze(hn, zero)
    cn2 = Unsqueeze(cn, zero)
    stateN = Concat<axis = 0>(hn2, cn2)
    product = MatMul(hn, out)
    logit = Add(product, out_bias)
    speech = Sigmoid(logit)
    }""",
    {"zero": [0], "one": [1], "last": [-1], "pads": [0, 0, 0, 0, 0, 8], "basis": fourier_basis(32)}
    | {"mix": (5, 34 // 2, 3), "mix_bias": (5,), "low": (40, 5), "w": (16, 5), "u": (16, 4)}
    | {"b": (16,), "out": (4, 1), "out_bias": (1,)},
    {"state": {"state": "stateN"}, "fixed": {"rate": 16000}, "shapes": {"audio": (1, 40)}},
    (1, 40),
)
FLAGS = ["--state", "state=stateN", "--fixed", "rate=16000", "--shapes", "audio=1,40"]

# Grouped and transposed convolutions on a cache, and a bidirectional cell over the bands.
DENOISER = Case(
    """denoiser (float[1, 4, 1, 9] mix, float[2, 1, 4, 2, 9] cache, float[1, 5, 3] inter)
        => (float[a, b] clean, float[c, d, e, f, g] cache_out, float[h, i, j] inter_out) {
    past = Gather(cache, first)
    line = Concat<axis = 2>(past, mix)
    kept = Slice(line, one, three, two)
    update = Unsqueeze(kept, zero)
    cache_out = ScatterND(cache, place, update)
    down = Conv<group = 2, pads = [0, 1, 0, 1], strides = [1, 2]>(line, narrow)
    normed = BatchNormalization(down, scale, shift, running_mean, running_var)
    active = PRelu(normed, slope)
    squeezed = Squeeze(active, two)
    bands = Transpose<perm = [2, 0, 1]>(squeezed)
    both = GRU<hidden_size = 3, direction = "bidirectional", linear_before_reset = 1>(
        bands, w, r, b)
    rows = Reshape(both, by_band)
    over_time, inter_out = GRU<hidden_size = 3>(rows, w2, r2, , , inter)
    image = Transpose<perm = [0, 3, 1, 2]>(over_time)
    up = ConvTranspose<group = 3, pads = [0, 1, 0, 1], strides = [1, 2]>(image, wide)
    windowed = Tanh(up)
    clean = Flatten(windowed)
    }""",
    {"first": 1, "zero": [0], "one": [1], "two": [2], "three": [3], "place": [[1]]}
    | {"narrow": (6, 2, 3, 3), "scale": (6,), "shift": (6,), "running_mean": (6,)}
    | {"running_var": 1 + normal(0, 6) ** 2, "slope": np.full((1, 1, 1), 0.2)}
    | {"w": (2, 9, 6), "r": (2, 9, 3), "b": (2, 18), "by_band": [1, 5, 6]}
    | {"w2": (1, 9, 6), "r2": (1, 9, 3), "wide": (3, 2, 1, 3)},
    {"state": {"cache": "cache_out", "inter": "inter_out"}},
    (1, 4, 1, 9),
)

# As TensorFlow writes a cell: a loop with a counter, through which the weights pass.
LOOP = Case(
    """loop (float[N, 5, 3] steps, float[N, 4] input_2) => (float[N, 5, 4] all, float[N, 4] last) {
    by_time = Transpose<perm = [1, 0, 2]>(steps)
    sizes = Shape(by_time)
    length = Gather(sizes, start)
    goes = Less(start, length)
    end, last, w_after, stacked = Loop(, goes, start, input_2, kernel) <
        body = step (int64 trip, bool going, int64 time, float[N, 4] h, float[3, 4] w)
            => (bool again, int64 later, float[N, 4] hn, float[3, 4] same, float[N, 4] y) {
            x = Gather(by_time, time)
            fed = MatMul(x, w)
            sums = Gemm(h, recurrent, fed)
            hn = Tanh(sums)
            y = Identity(hn)
            same = Identity(w)
            later = Add(time, increment)
            again = Less(later, length)
        }>
    all = Transpose<perm = [1, 0, 2]>(stacked)
    }""",
    {"start": 0, "increment": 1, "kernel": (3, 4), "recurrent": (4, 4)},
    {"state": {"input_2": "last"}},
    (1, 5, 3),
    opset=11,
)

# Ids, a count in the state, a branch that the data takes, and an operator that `onnx` spells out.
TOKENS = Case(
    """tokens (int64[1, 1] token, float[1, 1, 4] h0, float[1, 1, 4] c0, int64[1] count_in)
        => (float[1, 7] logits, float[1, 1, 4] hn, float[1, 1, 4] cn, int64[1] count_out) {
    x = Gather(table, token)
    y, hn, cn = LSTM<hidden_size = 4>(x, w, r, b, , h0, c0)
    attended = Attention(y, memory, memory)
    flat = Flatten(attended)
    count_out = Add(count_in, one)
    marks = NonZero(h0)
    sizes = Shape(marks)
    found = Gather(sizes, one)
    is_early = Less(found, count_out)
    logits = If(is_early) <
        then_branch = early () => (float[1, 7] plain) { plain = MatMul(flat, out) },
        else_branch = late () => (float[1, 7] fused) {
            fused = com.microsoft.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3>(
                flat, out)
        }>
    }""",
    {"table": (7, 3), "w": (1, 16, 3), "r": (1, 16, 4), "b": (1, 32), "out": (4, 7), "one": [1]}
    | {"memory": (1, 1, 3, 4)},
    {"state": {"h0": "hn", "c0": "cn", "count_in": "count_out"}},
    (1, 1),
    opset=23,
    dtype="i8",
)
CASES = {"detector": DETECTOR, "denoiser": DENOISER, "loop": LOOP, "tokens": TOKENS}
