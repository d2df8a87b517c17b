"""Tiny translation models, and their equations and beam search in plain NumPy."""

import json

import numpy as np

E, H, SOURCE_WORDS, TARGET_WORDS = 5, 6, 11, 13
EOS, UNK = 0, 1


def make_weights(norm=None, transitions=0, seed=8, source_words=SOURCE_WORDS):
    """Keys and shapes as Nematus writes them."""
    shapes = {"Wemb": (source_words, E), "Wemb_dec": (TARGET_WORDS, E)}

    def matrix(key, rows, columns, bias=None, gain=None):
        shapes[key] = (rows, columns)
        names = [bias] if bias else []
        if norm == "nematus":
            stem = key.removesuffix("W") + "ln_" if key.startswith("ff_") else key + "_ln"
            names += [stem + "s", stem + "b"]
        shapes.update(dict.fromkeys(names + [gain] * bool(gain and norm == "amun"), (columns,)))

    for x, width in (("", 2 * H), ("x", H)):
        for cell in ("encoder", "encoder_r", "decoder"):
            matrix(f"{cell}_W{x}", E, width, f"{cell}_b{x}")
            matrix(f"{cell}_U{x}", H, width)
        matrix(f"decoder_Wc{x}", 2 * H, width)
        matrix(f"decoder_U{x}_nl", H, width, f"decoder_b{x}_nl")
        for k in range(1, transitions + 1):
            for name in ("encoder_{}_drt_", "encoder_r_{}_drt_", "decoder_{}_nl_drt_"):
                matrix(name.format(f"U{x}") + str(k), H, width, name.format(f"b{x}") + str(k))
    for cell in ("encoder", "encoder_r", "decoder_cell1", "decoder_cell2") * (norm == "amun"):
        shapes[f"{cell}_gamma1"] = shapes[f"{cell}_gamma2"] = (3 * H,)
    matrix("ff_state_W", 2 * H, H, "ff_state_b", "ff_state_gamma")
    matrix("decoder_Wc_att", 2 * H, 2 * H, "decoder_b_att", "decoder_att_gamma1")
    matrix("decoder_W_comb_att", H, 2 * H, None, "decoder_att_gamma2")
    for n, (name, rows) in enumerate((("prev", E), ("lstm", H), ("ctx", 2 * H))):
        matrix(f"ff_logit_{name}_W", rows, E, f"ff_logit_{name}_b", f"ff_logit_l1_gamma{n}")
    shapes |= {"decoder_U_att": (2 * H, 1), "decoder_c_tt": (1,)}
    shapes |= {"ff_logit_W": (E, TARGET_WORDS), "ff_logit_b": (TARGET_WORDS,)}
    rng = np.random.default_rng(seed)
    weights = {k: 0.7 * rng.standard_normal(shape, np.float32) for k, shape in shapes.items()}
    for key in ("Wemb_dec", "ff_logit_prev_W"):  # so that a translation is not one word repeated
        weights[key] *= 2
    weights["ff_logit_b"][EOS] = 0.5  # so that some hypotheses end, and some run to the limit
    return weights


def without(weights, *keys):
    return {key: value for key, value in weights.items() if key not in keys}


def write_model(folder, weights, name="model.npz", marian=None, nematus=None):
    if marian is not None:
        weights = weights | {"special:model.yml": np.frombuffer(marian.encode() + b"\0", np.int8)}
    if nematus is not None:
        (folder / f"{name}.json").write_text(json.dumps(nematus))
    np.savez(folder / name, **weights)
    return folder / name


def write_vocabs(folder, source_words=SOURCE_WORDS):
    """The word of id 7 is `w7`."""
    paths = folder / "source.yml", folder / "target.yml"
    for path, size in zip(paths, (source_words, TARGET_WORDS), strict=True):
        words = ["</s>", "<unk>", *(f"w{id}" for id in range(2, size))]
        path.write_text("".join(f"{word}: {id}\n" for id, word in enumerate(words)))
    return paths


def sentences(seed, count, longest=9):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, longest + 1, count)
    return [" ".join(f"w{id}" for id in rng.integers(2, SOURCE_WORDS, n)) for n in lengths]


def ids_of(line):
    return [int(word[1:]) if word[0] == "w" else UNK for word in line.split()] + [EOS]


def text_of(ids):
    return " ".join("<unk>" if id == UNK else f"w{id}" for id in ids if id != EOS)


def _standard(v, epsilon):
    return (v - v.mean(-1, keepdims=True)) / np.sqrt(v.var(-1, keepdims=True) + epsilon)


def _log_softmax(v):
    return v - np.logaddexp.reduce(v)


class Plain:
    """One sentence at a time, in float64."""

    def __init__(self, weights):
        self.p = p = {key: np.asarray(value, float) for key, value in weights.items()}
        self.table = p.get("Wemb_dec", p["Wemb"])
        self.output = p.get("ff_logit_W", p.get("decoder_ff_logit_l2_Wt", self.table).T)

    def dense(self, x, matrix, bias=None, gamma=None):
        p, y = self.p, x @ self.p[matrix]
        y = (p[gamma] * _standard(y, 1e-9) if gamma in p else y) + p.get(bias, 0)
        stem = matrix.removesuffix("W") + "ln_" if matrix.startswith("ff_") else matrix + "_ln"
        return p[stem + "s"] * _standard(y, 1e-5) + p[stem + "b"] if stem + "s" in p else y

    def terms(self, x, matrix, bias, gamma):
        names = [(matrix.format(part), bias and bias.format(part)) for part in ("", "x")]
        if gamma not in self.p:
            return [self.dense(x, *pair) for pair in names]
        joined = self.p[gamma] * _standard(np.hstack([x @ self.p[m] for m, _ in names]), 1e-9)
        parts = np.split(joined, [2 * H])
        return [y + self.p.get(b, 0) for y, (_, b) in zip(parts, names, strict=True)]

    def gru(self, given, own, h):
        reset, update = np.split(1 / (1 + np.exp(-given[0] - own[0])), 2)
        return update * h + (1 - update) * np.tanh(given[1] + reset * own[1])

    def first_cell(self, name, gamma, x, h):
        given = self.terms(x, name + "_W{}", name + "_b{}", gamma + "1")
        h = self.gru(given, self.terms(h, name + "_U{}", None, gamma + "2"), h)
        for k in (k for k in (1, 2) if f"{name}_U_drt_{k}" in self.p):
            given = self.p[f"{name}_b_drt_{k}"], self.p[f"{name}_bx_drt_{k}"]
            h = self.gru(given, self.terms(h, f"{name}_U{{}}_drt_{k}", None, None), h)
        return h

    def encode(self, source):
        halves = []
        for name, way in (("encoder", 1), ("encoder_r", -1)):
            states = [np.zeros(H)]
            for id in source[::way]:
                states.append(
                    self.first_cell(name, name + "_gamma", self.p["Wemb"][id], states[-1])
                )
            halves.append(states[1:][::way])
        a = np.hstack(halves)
        return a, np.tanh(self.dense(a.mean(0), "ff_state_W", "ff_state_b", "ff_state_gamma"))

    def step(self, a, s, previous):
        e = np.zeros(E) if previous is None else self.table[previous]
        s = self.first_cell("decoder", "decoder_cell1_gamma", e, s)
        keys = self.dense(a, "decoder_Wc_att", "decoder_b_att", "decoder_att_gamma1")
        query = self.dense(s, "decoder_W_comb_att", None, "decoder_att_gamma2")
        alpha = np.exp(_log_softmax(np.tanh(keys + query) @ self.p["decoder_U_att"][:, 0]))
        c = alpha @ a
        given = self.terms(c, "decoder_Wc{}", None, "decoder_cell2_gamma1")
        for k in (k for k in ("", "_drt_1", "_drt_2") if f"decoder_U_nl{k}" in self.p):
            own = self.terms(s, "decoder_U{}_nl" + k, "decoder_b{}_nl" + k, "decoder_cell2_gamma2")
            s, given = self.gru(given, own, s), (0, 0)
        o = sum(
            self.dense(x, f"ff_logit_{name}_W", f"ff_logit_{name}_b", f"ff_logit_l1_gamma{n}")
            for n, (name, x) in enumerate((("prev", e), ("lstm", s), ("ctx", c)))
        )
        return s, _log_softmax(np.tanh(o) @ self.output + self.p["ff_logit_b"]), alpha

    def forced(self, source, target):
        """The log-probability of the ids `target`, and the attention at each of them."""
        (a, s), total, alphas = self.encode(source), 0.0, []
        for previous, word in zip([None, *target], target, strict=False):
            s, scores, alpha = self.step(a, s, previous)
            total, alphas = total + scores[word], [*alphas, alpha]
        return total, np.array(alphas)

    def scores(self, sources, targets):
        pairs = zip(sources, targets, strict=True)
        return np.array([self.forced(ids_of(a), ids_of(b))[0] for a, b in pairs])


def plain_search(models, weights, source, beam, normalize, allow_unk=False):
    """`(ids, ranking score)` of each hypothesis, best first."""
    memories, starts = zip(*(model.encode(source) for model in models), strict=True)
    alive, finished = [(0.0, [], starts)], []
    while alive:
        candidates = []
        for total, words, states in alive:
            last = words[-1] if words else None
            steps = [m.step(a, s, last) for m, a, s in zip(models, memories, states, strict=True)]
            scores = sum(weight * step[1] for weight, step in zip(weights, steps, strict=True))
            candidates += [
                (total + score, [*words, word], [step[0] for step in steps])
                for word, score in enumerate(scores)
                if allow_unk or word != UNK
            ]
        alive = []
        for item in sorted(candidates, key=lambda item: -item[0])[: beam - len(finished)]:
            is_over = item[1][-1] == EOS or len(item[1]) == 3 * len(source)
            (finished if is_over else alive).append(item)
    ranked = [(words, total / len(words) ** normalize) for total, words, _ in finished]
    return sorted(ranked, key=lambda item: -item[1])
