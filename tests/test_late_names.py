import subprocess
import sys
from pathlib import Path

import pytest

import nerv_jax as nj
from nerv_jax import late_names
from nerv_jax.formats import registry

PACKAGE = Path(nj.__file__).parent


@pytest.mark.slow
def test_the_table_of_layers_reaches_every_module_that_registers_one():
    program = (
        "import sys; from nerv_jax.late_names import LAYER_MODULES, load\n"
        "for module in LAYER_MODULES: load(module)\n"
        "print(*(getattr(module, '__file__', '') for module in list(sys.modules.values())))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    sources = [p for p in PACKAGE.glob("toolkits/**/*.py") if b"@register(" in p.read_bytes()]
    assert sources and not [path for path in sources if str(path) not in loaded]


@pytest.mark.slow
def test_a_trainer_is_built_without_importing_a_toolkit():
    program = (
        "import sys, nerv_jax as nj\n"
        "nj.Trainer(nj.language_model(5, 4), nj.optim.sgd(1.0)), nj.TrainerConfig, nj.load_model\n"
        "print(*(name for name in sys.modules if name.startswith('nerv_jax.toolkits')))"
    )
    assert not subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def test_offered_layers_are_the_classes_of_their_names():
    names = list(late_names.PUBLIC_LAYERS)
    assert [getattr(nj.layers, name).__name__ for name in names] == names
    assert set(names) <= set(dir(nj.layers)) and not hasattr(nj.layers, "Component")


def test_offered_rules_are_the_functions_of_their_names():
    assert [nj.optim.kaldi.__name__, nj.optim.nerv.__name__] == ["kaldi", "nerv"]
    assert {"kaldi", "nerv", "sgd"} <= set(dir(nj.optim)) and not hasattr(nj.optim, "paddle")


def test_the_command_line_offers_the_formats_that_can_be_written(cli):
    formats = {name: registry.named(name) for name in late_names.FORMATS}
    writable = [name for name, f in formats.items() if f.write_arrays or f.write_model]
    assert ",".join(writable) in "".join(cli("convert", "--help").out.split())
