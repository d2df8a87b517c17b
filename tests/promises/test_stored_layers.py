"""Every registered layer opens from a stored checkpoint, and computes what it did then."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nerv_jax.layers import registry

V1 = Path(__file__).parent / "stored" / "v1"
SAMPLES = sorted(path for path in (V1 / "layers").iterdir() if path.is_dir())
PROGRAM = """
import json, sys
import numpy as np
import nerv_jax as nj

model = nj.load_model(sys.argv[1])
assert set(model.params) == set(model.network.param_shapes)
outputs, _ = model.network.apply(model.params, [np.array(x) for x in json.load(sys.stdin)])
print(json.dumps([y.tolist() for y in outputs]))
"""


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
@pytest.mark.slow
def test_a_fresh_process_opens_and_runs_the_layers(sample):
    # In this process, other tests' imports would register the layers and hide a gap in the table.
    expected = json.loads(sample.with_suffix(".json").read_text())
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM, sample],
        input=json.dumps(expected["inputs"]),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    pairs = zip(expected["outputs"].items(), json.loads(run.stdout), strict=True)
    for (port, then), now in pairs:
        assert np.shape(now) == np.shape(then), port
        np.testing.assert_allclose(now, then, atol=1e-5, rtol=1e-5, err_msg=port)


def test_the_samples_hold_every_released_layer_with_all_its_arguments():
    stored = {}
    for sample in SAMPLES:
        index = json.loads((sample / "nerv_jax.json").read_text())
        for layer in index["model"]["network"]["layers"].values():
            stored[layer["type"]] = set(vars(registry.from_json(layer, sample.name)))
    for name, arguments in json.loads((V1 / "layers.json").read_text()).items():
        assert set(arguments) <= stored[name]
