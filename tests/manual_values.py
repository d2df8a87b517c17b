"""What the examples of each page must give, worked out apart from them.

import re
from pathlib import Path
`after(words)` has the variables as the first block with those words left them, and what it
`printed`.
"""

import ast
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import nerv_jax as nj
from tests.standalone import programs
from tests.support import assert_close, normal, random_params


def next_word_scores(model, ids):
    return log_softmax(model(ids[:-1]), axis=-1)[np.arange(len(ids) - 1), ids[1:]]


def readme(after):
    def last_state(u, xs):
        return jax.lax.scan(lambda h, x: (jnp.tanh(x + h @ u), None), 0 * xs[0], xs)[0].sum()

    page = after("nj.scan(")
    assert_close(page.gradient, jax.grad(last_state)(jnp.eye(64) / 2, page.xs), 1e-4)
    page = after("model.stream()")
    assert_close(np.concatenate(page.outputs), page.model(page.xs[:, 0]), 1e-4)

    page = after("nj.sample")
    assert page.printed.startswith("the dog ate the bone\n")
    assert page.history[-1].train_perplexity < 1.3  # a model without memory cannot get below 1.7


def guests(after):
    page = after("nj.accelerate")
    plain = jax.grad(lambda params: (page.rnn.apply(params, page.x) ** 2).mean())
    assert_close(page.gradients, plain(page.params))
    assert "forward loop" in page.printed and "lax.scan" not in page.printed

    page = after("nj.torch.scan")
    whole = page.torch.nn.LSTM(8, 64)
    whole.load_state_dict({f"{name}_l0": x for name, x in page.lstm.state_dict().items()})
    hs = whole(page.xs)[0]
    hs.square().mean().backward()
    page.torch.testing.assert_close(page.hs, hs)
    assert_close(1e3 * page.lstm.weight_hh.grad.numpy(), 1e3 * whole.weight_hh_l0.grad.numpy())


def concepts(after):
    page = after("nj.ParamRepo")
    assert list(page.repo) == ["affine.weight", "b"] and page.repo["b"].tolist() == [1, 1]
    assert list(page.weights) == ["affine.weight"]
    assert dict(page.decays) == {"affine.weight": True, "b": False}

    page, states = after("nj.Network("), [np.zeros(8)]
    given, back, bias = (page.params[f"mix.{slot}"] for slot in ("weight1", "weight2", "bias"))
    for _ in range(10):
        states.append(np.tanh(np.ones(3) @ given + states[-1] @ back + bias))
    assert_close(page.y[:, 1], np.array(states[6:]))
    page = after("nj.Model(")
    assert_close([page.y, *page.ys], [np.array(states[1 : 1 + n]) for n in (7, 7, 2)])


def layers(after):
    x = normal(0, 3, 16)
    network = nj.sequential(cell=after("def step").cell)
    params, states = random_params(network), [np.zeros(32)]
    for frame in x:
        total = frame @ params["cell.w"] + states[-1] @ params["cell.u"] + params["cell.b"]
        states.append(np.tanh(total))
    assert_close(nj.Model(network, params)(x), np.array(states[1:]), 1e-4)

    page, frames = after("Residual(body)"), normal(1, 3, 64)
    params, expected = random_params(page.network, scale=0.1), frames
    for block in ("first", "second"):
        own = {id: params[f"{block}.{id}"] for id in page.body.param_shapes}
        expected = expected + nj.Model(page.body, own)(expected)
    assert_close(nj.Model(page.network, params)(frames), expected, 1e-4)

    page = after("MelBank(")
    assert page.heard.shape == (100, 64)
    mels = page.listener(page.second, outputs=["mels"])[50]
    tone = round(400 / (2 * np.pi * 5))  # its bin
    assert mels.argmax() == page.features.layers["mels"].filters[tone].argmax()

    network = after("Attention(").network
    model, ports = (
        nj.Model(network, random_params(network)),
        ["<output>", "encoder", "attention[2]"],
    )
    context, encoded, weights = model(normal(2, 4, 8), normal(3, 2, 8), outputs=ports)
    assert_close(weights.sum(axis=1), np.ones(2))
    assert_close(context, weights[:, :4] @ encoded, 1e-4)

    network = after("class Gate").network
    model = nj.Model(network, random_params(network))
    hidden, gated = model(x, outputs=["cell", "gate"])
    assert_close(gated, hidden * np.tanh(hidden @ model.params["gate.weight"]), 1e-4)


def scan(after):
    def loss(weights):
        def step(h, _):
            both = weights["w"].sum(axis=0) + h @ weights["u"]
            h += jax.nn.sigmoid(both[:64]) * (jnp.tanh(both[64:]) - h)
            return h, h @ h

        return 16 * jax.lax.scan(step, jnp.zeros(64), length=100)[1].sum()

    page = after("nj.scan(")
    assert_close(page.gradients, jax.grad(loss)(page.weights), 1e-3)
    assert after("nj.describe(").printed.count("loop: native") == 2
    assert "product [32, 128] @ [128, 128]" in after("trainer.describe(").printed


def training(after):
    page = after("trainer.fit(")
    assert [report.epoch for report in page.history] == [1, 2]
    slots = [page.ids[:500][first : first + 51] for first in range(0, 500, 50)]
    model = page.trainer.model(page.state)
    scores = [next_word_scores(model, ids) for ids in slots]
    assert float(page.printed) == pytest.approx(np.exp(-np.concatenate(scores).mean()), rel=1e-4)
    assert float(page.printed) < 25  # guessing gives 50
    assert nj.load_model("model").params == model.params == nj.load_params("run")
    fresh = after("key(1), state.params").state
    assert fresh.epoch == 0 and fresh.params == model.params
    assert after("trainer.step(").state.step == len(page.train)

    page = after("def squared_error")
    start = page.trainer.init(jax.random.key(0)).params
    errors = np.concatenate(nj.Model(page.network, start).predict(page.frames)) - 1
    assert page.report.train_loss == pytest.approx((errors**2).sum() / 12, rel=1e-4)
    sparse = nj.Trainer(page.network, nj.optim.sgd(0.1), loss=after("def sparse").sparse)
    loss = sparse.evaluate(start, nj.batch_sequences(page.frames, page.frames)).loss
    penalty = 1e-4 * float(abs(start["gru.recurrent_weight"]).sum())
    assert loss - page.report.train_loss == pytest.approx(penalty, rel=0.02)

    page = after("on_step=")
    steps = [int(line.split()[0]) for line in page.printed.splitlines()]
    assert steps == list(range(10, int(page.state.step) + 1, 10))
    model = page.trainer.model(page.state)
    hits = [model(ids[:-1]).argmax(-1) == ids[1:] for ids in slots]
    accuracy = page.history[-1].valid_metrics["accuracy"]
    assert accuracy == pytest.approx(np.concatenate(hits).mean()) and accuracy > 0.9


def language_models(after):
    page = after("train_language_model")
    perplexity, scores, sample = page.printed.split("\n", 2)

    def scored(text):
        ids = np.r_[page.vocabulary.eos_id, page.vocabulary.encode(text)]
        return next_word_scores(page.model, ids)

    whole = scored("the cat sat\na dog ran\n" * 300)
    assert float(perplexity) == pytest.approx(np.exp(-whole.mean()), rel=1e-4)
    expected = [scored(line).sum() for line in ("the cat sat", "cat the sat")]
    assert_close(ast.literal_eval(scores), expected, 1e-4)
    assert sample.startswith("the") and all(word in page.vocabulary for word in sample.split())
    assert_close(page.log_probabilities[0, page.vocabulary.id_of("the")], scored("the")[0], 1e-4)


def sequences(after):
    page = after("L.CTC(")
    for found in (page.greedy, page.searched):
        assert np.array_equal(found, page.labels)
    assert page.history[-1].valid_metrics["errors"] == 0
    assert after("fits =").fits == [True] * 64
    fused = after("symbols=")
    assert fused.ids.tolist() == page.labels[0].tolist()

    page = after("L.Viterbi(")
    model = nj.Model(page.training, page.training.init(jax.random.key(0)))
    assert np.array_equal(
        page.tags[:, 0], model(page.frames[0]).argmax(-1)
    )  # no move is scored yet

    page = after("L.GaussianLoss(")
    truth = np.sin(np.arange(40, 52) / 2)[:, None]
    assert ((page.low < truth) & (truth < page.high)).all()
    assert abs((page.high - page.low).mean() - 2 * 1.28 * 0.1) < 0.05

    page = after("prompts=")
    assert len(page.continued) == 2
    for prompt, found in zip([[2], [3, 2]], page.continued, strict=True):
        greedy = list(prompt)
        for _ in range(5):
            greedy.append(page.words(np.array(greedy))[-1].argmax())
        beam, plain = (
            next_word_scores(page.words, np.array(ids)) for ids in ([*prompt, *found], greedy)
        )
        assert len(found) == 5 and beam.sum() >= plain.sum() - 1e-4


def standalone(after):
    """The blocks in C and JavaScript run on the model of the one in Python."""
    page = (Path(__file__).parents[1] / "docs/standalone.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"```(c|js)\n(.*?)```", page, re.DOTALL))
    assert "#define VAD_LOOK_AHEAD 2\n" in Path("vad.h").read_text()
    if programs.has("gcc"):
        Path("main.c").write_text(blocks["c"])
        programs.run("gcc", *programs.STRICT, "main.c", "vad.c", "-lm")
        programs.run("./a.out")
    if programs.has("ziglang", "node"):
        nj.export("vad.wasm", after("vad.c").model)
        Path("main.mjs").write_text(blocks["js"] + "console.log(ready.length, rest.length);")
        assert programs.run("node", "main.mjs") == b"6 2\n"


def serving(after):
    page = after("batch_size=3")
    silence = page.model(np.zeros((5, 4))), page.model(np.zeros((3, 4)))
    assert_close(page.out[:3, 0], silence[0][:3])
    assert_close(np.concatenate([page.out[:1, 2], page.last[:2, 2]]), silence[1])
    page = after("jax.export.deserialize")
    assert_close(np.asarray(page.y[:, 0]), page.model(page.frames))
