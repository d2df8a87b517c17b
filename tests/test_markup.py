from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import layers

NAME = '<script>"$x$" & </table>'
VALUES = np.array([0.0, 1.0, 1.0, np.nan], np.float32)


def page(value):
    return ElementTree.fromstring(value._repr_html_())


def words(value):
    return " ".join(page(value).itertext())


@pytest.mark.parametrize(
    "value",
    [
        nj.ParamRepo({NAME: VALUES}),
        nj.diff(nj.ParamRepo({NAME: VALUES}), nj.ParamRepo()),
        nj.sequential(**{NAME: layers.Tanh()}),
        nj.Batch(np.ones((2, 2)), flags={NAME: np.full((2, 2), 3)}),
    ],
    ids=["repo", "diff", "network", "batch"],
)
def test_names_stay_text(value):
    assert NAME in words(value)
    assert not [element for element in page(value).iter() if element.tag.endswith("script")]


def test_a_repo_shows_a_histogram_and_counts_what_is_not_finite():
    repo = nj.ParamRepo({"w": VALUES})
    heights = [float(bar.get("height")) for bar in page(repo).findall(".//{*}rect")]
    assert heights == [9] + [0] * 22 + [18]
    assert "1 not finite" in words(repo) and "host" in words(repo)


def test_odd_leaves_are_shown_too():
    odd = {"empty": np.ones((0, 2)), "text": np.array(["a"]), "huge": np.array([-1e308, 1e308])}
    odd |= {"flag": np.array(True), "half": np.ones(2, jnp.bfloat16), "nan": np.float32("nan")}
    repo = nj.ParamRepo(odd)
    assert len(page(repo).findall(".//tr")) == 7
    assert "True" in words(repo.map(lambda id, _: True))


def test_a_network_shows_its_delays_and_cycles():
    network = nj.Network(
        {"mix": layers.Sum(3), "tanh": layers.Tanh()},
        [("<input>", "mix", -1), ("mix", "tanh"), ("tanh", "mix[2]", 2), ("tanh", "<output>")],
    )
    assert all(part in words(network) for part in ("t-2", "t+1", "a cycle: one forward scan"))


def test_a_history_is_a_picture():
    history = nj.History([nj.Report(1, 2.0, None, None, 1.0, {"$\\odd$": 0.5})])
    assert page(history).find("img").get("src").startswith("data:image/svg+xml")
