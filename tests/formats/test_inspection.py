import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays

import nerv_jax as nj
from nerv_jax import errors
from nerv_jax.formats import arrays as lazy
from nerv_jax.params import blocks
from tests.formats.checkpoint_support import bits, ramp, sample


@pytest.fixture
def saved(tmp_path):
    def save(name, **values):
        nj.save_params(tmp_path / name, {id: np.asarray(value) for id, value in values.items()})
        return tmp_path / name

    return save


@given(arrays(np.float32, 23))
def test_statistics_in_blocks_are_numpys(values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_BLOCK", 4)
        found = nj.inspect({"x": values}).statistics["x"]
    assert (found.nan_count, found.inf_count) == (np.isnan(values).sum(), np.isinf(values).sum())
    finite = values[np.isfinite(values)].astype(float)
    if not finite.size:
        assert found.mean is None
        return
    expected = finite.min(), finite.max(), finite.mean(), finite.std()
    slack = 1e-12 * np.abs(finite).max()
    assert (found.min, found.max, found.mean, found.std) == pytest.approx(expected, abs=slack)


def test_statistics_do_not_overflow():
    values = {"big": np.array([1e308, -1e308]), "half": np.full(70000, 60000, np.float16)}
    found = nj.inspect(values).statistics
    assert (found["big"].std, found["half"].mean) == (1e308, 60000)


def test_inspect_prints_a_table_or_json(cli, saved):
    path = saved("x.npz", w=np.float32([[1, 3, np.nan]]), words=["a"], **{"\x1b[2J": ramp(0)})
    lines = cli("inspect", path).out.splitlines()
    assert lines[1].startswith(r"'\x1b[2J'")
    assert " ".join(lines[2].split()) == "w (1, 3) float32 3 12 B 1 3 2 1 1 0"
    assert lines[-1] == "3 arrays, 4 values, 16 B (npz)"
    report = json.loads(cli("inspect", path, "--json", "--select", "w").out)
    figures = {"min": 1, "max": 3, "mean": 2, "std": 1, "nan_count": 1, "inf_count": 0}
    described = {"shape": [1, 3], "dtype": "float32", "size": 3, "nbytes": 12, "metadata": {}}
    assert report == {
        "format": "npz",
        "size": 3,
        "nbytes": 12,
        "params": {"w": described | figures},
    }


def test_inspect_without_statistics_reads_no_array_and_imports_no_jax(cli, saved):
    path = saved("x.npz", w=ramp(9000))
    path.write_bytes(path.read_bytes().replace(ramp(9000)[-1].tobytes(), bytes(4)))
    assert (cli("inspect", path).status, cli("inspect", path, "--no-stats").status) == (2, 0)
    script = "import sys, nerv_jax as nj; nj.inspect(sys.argv[1], statistics=False); "
    script += "sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, saved("y", w=ramp(2))], check=True)


def test_diff_lists_every_kind_of_difference(cli, saved):
    first = saved("a.npz", same=[np.nan, np.inf], off=ramp(3), shape=ramp(2), type=ramp(1), a=0)
    second = saved("b", same=[np.nan, np.inf], off=ramp(3) * 2, shape=ramp(1, 2), type=[0.0], b=0)
    result = cli("diff", first, second, "--json")
    assert result.status == 1
    assert json.loads(result.out) == {
        "equal": False,
        "largest_error": 0.5,
        "tolerance": 0,
        "only_first": ["a"],
        "only_second": ["b"],
        "shapes": {"shape": [[2], [1, 2]]},
        "dtypes": {"type": ["float32", "float64"]},
        "errors": {"off": 0.5, "same": 0, "type": 0},
    }
    assert cli("diff", first, second).out.splitlines() == [
        f"a      only in {first}",
        f"b      only in {second}",
        "off    largest error 0.5",
        "shape  shapes (2,) and (1, 2)",
        "type   dtypes float32 and float64",
        "different: 3 arrays compared, largest error 0.5 in off",
    ]
    for id, tolerance, status in [("same", 0, 0), ("type", 0, 1), ("off", 0.4, 1), ("off", 0.5, 0)]:
        assert cli("diff", first, second, "--select", id, "--tolerance", tolerance).status == status
    assert cli("diff", first, second, "--tolerance", "nan").status == 2


@pytest.mark.parametrize(
    ("first", "second", "error"),
    [
        ([2**62], [2**62 + 1], 1),
        (np.uint8([0]), np.uint8([255]), 255),
        ([np.nan], [0.0], np.inf),
        ([np.inf, np.nan, 1], [np.inf, np.nan, 3], 2),
        (["a"], ["b"], np.inf),
        ([3j], [4 + 0j], 5),
        ([True], [False], 1),
        (ramp(2, dtype=ml_dtypes.bfloat16), ramp(2), 0),
    ],
)
def test_the_largest_error(first, second, error):
    result = nj.diff({"x": np.asarray(first)}, {"x": np.asarray(second)}, tolerance=0.5)
    assert (result.largest_error, bool(result)) == (error, error > 0)


def test_average_rounds_once_and_keeps_records_from_the_last(cli, saved, tmp_path):
    paths = [
        saved(
            f"{n}.npz",
            w=ramp(2, 2) + n,
            half=np.float16([60000, weight]),
            vast=1e308,
            step=n,
            history_errs=np.ones(n),
        )
        for n, weight in enumerate([2048, 1, 1])
    ]
    assert cli("average", *paths, "--out", tmp_path / "mean.npz").status == 0
    expected = {"w": ramp(2, 2) + 1, "half": np.float16([60000, 2050 / 3]), "vast": np.array(1e308)}
    expected |= {"step": np.array(2), "history_errs": np.ones(2)}
    assert bits(nj.load_params(tmp_path / "mean.npz")) == bits(nj.average(paths)) == bits(expected)


def test_average_refuses_what_does_not_match():
    with pytest.raises(errors.ParamError, match="only one has 'w'"):
        nj.average([sample(), sample().remove("w")])
    with pytest.raises(errors.ParamError, match=r"'w' is float32\[3, 4\] in one"):
        nj.average([sample(), sample().replace({"w": ramp(1, 4)})])
    for sources in ([], "a.npz"):
        with pytest.raises(errors.UsageError, match="a list"):
            nj.average(sources)
    with pytest.raises(errors.ParamError, match="'w': it holds int8, and differs"):
        nj.average([{"w": np.int8([n])} for n in (1, 3)])


def test_average_takes_counters_and_random_states_from_the_last():
    repos = [{"ids": np.int8([4]), "step": np.array(n), "rng_state": np.uint8([n])} for n in (1, 3)]
    repos = [repo | {"<state>/key/0": np.uint32([0, n])} for n, repo in enumerate(repos)]
    assert bits(nj.average(repos)) == bits(repos[1])


def test_convert_selects_renames_transposes_and_casts(cli, saved, tmp_path):
    source = saved("x.npz", enc_W=ramp(2, 3), enc_b=ramp(3), enc_n=[5], enc_old=0, dec_W=ramp(1))
    options = "--select enc_* --exclude *old --transpose *_W --dtype bfloat16 --to safetensors"
    renames = "--rename enc_*=encoder/* --rename enc_n=count"
    result = cli("convert", source, tmp_path / "y", *options.split(), *renames.split())
    assert (result.status, result.out) == (0, "")
    half = ml_dtypes.bfloat16
    expected = {"encoder/W": ramp(2, 3, dtype=half).T, "encoder/b": ramp(3, dtype=half)}
    assert bits(nj.load_params(tmp_path / "y")) == bits(expected | {"count": np.array([5])})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dtype float16", "'b' has values too large for float16"),
        ("--dtype int8", "no floating-point type"),
        ("--transpose b", "Cannot transpose 'b'"),
        ("--rename b=w", "would both be named 'w'"),
        ("--rename c=d", "matches 'c'"),
        ("--rename **=a*", "one * on each side"),
        ("--rename b", "OLD=NEW"),
        ("--to hdf4", "Unknown format"),
    ],
)
def test_convert_refuses_bad_options(cli, saved, tmp_path, options, message):
    source = saved("x.npz", w=ramp(2, 2), b=[1e6])
    result = cli("convert", source, tmp_path / "y", *options.split())
    assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "y").exists()


def test_a_conversion_reports_its_bytes_to_the_progress_bar(saved, tmp_path, monkeypatch):
    bars = []
    make = lazy.progress_bar
    monkeypatch.setattr(
        lazy, "progress_bar", lambda *a, **k: bars.append(make(*a, **k)) or bars[-1]
    )
    nj.convert(saved("x.npz", a=ramp(5), b=ramp(2)), tmp_path / "y.bin")
    assert [(bar.n, bar.total) for bar in bars] == [(28, 28)]
