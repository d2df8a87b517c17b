import itertools

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import UsageError
from tests import conformance
from tests.support import assert_close, normal, random_params
from tests.toolkits.paddle.support import config_of

TRANSLATOR = """
source = embedding_layer(data_layer("source", 5), 3)
boot = fc_layer(last_seq(source), 2)
def step(word, whole):
    state = memory("state", 2, boot_layer=boot)
    other = memory("other", 2, boot_bias=ParamAttr("start"))
    context = simple_attention(whole, whole, state, name="attention")
    state = fc_layer([word, context, state, other], 2, name="state")
    fc_layer(state, 2, name="other")
    return fc_layer(state, 4, SoftmaxActivation(), name="next")
"""
GENERATING = """
inputs = [GeneratedInput(4, "words", 3), StaticInput(source)]
outputs(beam_search(step, inputs, 0, 1, beam_size=3, max_length=5, name="decoder"))
"""
TRAINING = """
words = embedding_layer(data_layer("target", 4), 3, param_attr=ParamAttr("words"))
Inputs("source", "target")
outputs(recurrent_group(step, [words, StaticInput(source)], name="decoder"))
"""


def paddles_search(probabilities, beam, limit):
    """Paddle's rule, a hypothesis at a time; the end is id 1."""
    running, ended = [(0.0, [])], []
    while running:
        longer = []
        for total, ids in running:
            scores = np.log(probabilities([0, *ids]))
            for id in np.argsort(-scores)[:beam].tolist():
                is_last = id == 1 or len(ids) + 1 == limit
                (ended if is_last else longer).append((total + scores[id], [*ids, id]))
        if running := sorted(longer, reverse=True)[:beam]:
            ended = [one for one in ended if one[0] >= running[-1][0]]
            running *= not (len(ended) >= beam and min(ended)[0] >= running[0][0])
    return sorted(ended, reverse=True)[:beam]


@pytest.mark.slow
def test_the_search_is_paddles_on_the_model_that_was_trained(tmp_path):
    network = config_of(tmp_path, TRANSLATOR + TRAINING).model_config.build()
    trained = nj.Model(network, random_params(network).map(lambda _, x: 3 * x))
    model = nj.paddle_model(config_of(tmp_path, TRANSLATOR + GENERATING), trained.params)
    sources = [np.array([2, 4]), np.array([3, 1, 0, 2])]
    for beam in (None, 1):
        found = nj.paddle_generate(model, {"source": sources}, beam=beam)
        for source, hypotheses in zip(sources, found, strict=True):
            expected = paddles_search(lambda ids, x=source: trained(x, ids)[-1], beam or 3, 5)
            assert [ids.tolist() for ids, _ in hypotheses] == [ids for _, ids in expected]
            assert_close([score for _, score in hypotheses], [total for total, _ in expected])


def test_what_cannot_be_searched_is_refused(tmp_path):
    def model_of(script):
        config = config_of(tmp_path, TRANSLATOR + script)
        shapes = config.model_config.build().param_shapes
        return nj.paddle_model(config, {id: np.zeros(shape, "f") for id, shape in shapes.items()})

    with pytest.raises(UsageError, match="has 0 beam searches"):
        nj.paddle_generate(model_of(TRAINING), {})
    with pytest.raises(UsageError, match="Did you mean 'source'"):
        nj.paddle_generate(model_of(GENERATING), {"sorce": [[1]]})
    with pytest.raises(UsageError, match="reads 'source'"):
        nj.paddle_generate(model_of(GENERATING), {})


@pytest.mark.conformance
@pytest.mark.parametrize("has_beam", [False, True])
def test_paddles_own_generation(has_beam):
    folder = conformance.folder("../real/paddle/generation")
    script, results = folder / "sample_trainer_rnn_gen.conf", folder / "rnn_gen_test_model_dir"
    config = nj.TrainerConfig.from_file(script, True, {"beam_search": has_beam})
    model = nj.paddle_model(config, results / "t1")
    printed = []
    for number, found in enumerate(
        nj.paddle_generate(model, {"dummy_data_input": np.ones((15, 2))})
    ):
        printed.append(number)
        for rank, (ids, score) in enumerate(found):
            printed += [rank, score] * has_beam + ids.tolist()
    expected = (results / ("r1.test.beam" if has_beam else "r1.test.nobeam")).read_text()
    assert_close(np.array(printed), np.array(expected.split(), float))


@pytest.mark.parametrize(
    ("act", "cost", "blank"),
    [("Softmax", "ctc_layer", 2), ("Sigmoid", "ctc_layer", 2), ("Linear", "warp_ctc_layer", 0)],
)
def test_ctc_sums_over_paths_and_scales_only_its_gradient(tmp_path, act, cost, blank):
    script = f"""
scores = fc_layer(data_layer("x", 2), 3, {act}Activation(), name="scores")
outputs({cost}(scores, data_layer("label", 2), norm_by_times={{}}))
"""
    plain, normed = (
        config_of(tmp_path, script.format(x)).model_config.build() for x in (False, True)
    )
    params, x, labels = random_params(plain), normal(0, 4, 2), np.array([1, 1])
    p = nj.Model(plain, params)(x)
    p = np.asarray(jax.nn.softmax(p) if act == "Linear" else p)
    total = sum(
        p[range(4), path].prod()
        for path in itertools.product(range(3), repeat=4)
        if [id for id, _ in itertools.groupby(path) if id != blank] == [1, 1]
    )

    def cost_and_gradient(network):
        inputs = [x[:, None], labels[:, None]]
        return jax.jit(jax.value_and_grad(lambda own: network.apply(own, inputs)[0][0].sum()))(
            params
        )

    value, gradient = cost_and_gradient(plain)
    assert_close(value, -np.log(total))
    assert_close(cost_and_gradient(normed), (value, jax.tree.map(lambda g: g / 4, gradient)))
