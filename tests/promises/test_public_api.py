"""Programs that follow the manual keep working: the names and signatures that it shows only grow.

To pin more, `python -m tests.promises.test_public_api Trainer.fit "nerv-jax eval"` adds
those names with their arguments. Then delete the lines of the arguments that no page shows.
"""

import ast
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import typer

import nerv_jax as nj
from nerv_jax.cli.app import app

PINNED = Path(__file__).with_name("public_api.txt")
ROOT = Path(__file__).parents[2]


def public_objects():
    for name in nj.__all__:
        value = getattr(nj, name)
        if not inspect.ismodule(value):
            yield name, value
            continue
        own = [n for n, v in vars(value).items() if inspect.isclass(v) and is_ours(v)]
        for inner in getattr(value, "__all__", own):
            yield f"{name}.{inner}", getattr(value, inner)
    for function in (nj.diff, nj.inspect, nj.import_weights):  # nobody imports their results
        returned = function.__annotations__["return"]
        result = (returned, *get_args(returned))[-1]
        yield result.__name__, result


def is_ours(value):
    return getattr(value, "__module__", "").startswith("nerv_jax")


def is_a_kind_of_layer(value):
    """What all layers share is pinned once, for `Layer`."""
    return nj.layers.Layer in getattr(value, "__mro__", ())[1:]


def members(cls):
    bases = filter(is_ours, cls.__mro__)
    names = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    if is_a_kind_of_layer(cls):
        protocol = nj.layers.Layer if cls is nj.layers.SequenceLayer else nj.layers.SequenceLayer
        names -= set(dir(protocol))
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def argument_lines(name, function):
    """A line for each argument, so that a new optional one only adds a line."""
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if argument.kind is argument.KEYWORD_ONLY else place
        star = {argument.VAR_POSITIONAL: "*", argument.VAR_KEYWORD: "**"}.get(argument.kind, "")
        default = argument.default
        if default is argument.empty:
            default = "" if star else " required"
        else:
            default = f" = {getattr(default, '__name__', None) or repr(default)}"
        is_shared = argument.name in ("ids", "init_scale") and is_a_kind_of_layer(function)
        if argument.name != "self" and not is_shared:
            yield f"{name}({'any' if star == '**' else where}: {star}{argument.name}{default})"


def api_lines():
    for name, value in public_objects():
        yield f"{name} = {value}" if isinstance(value, int) else name
        if inspect.isclass(value) and issubclass(value, BaseException):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
        elif callable(value):
            yield from argument_lines(name, value)
        for member in members(value) if inspect.isclass(value) else ():
            yield f"{name}.{member}"
            if inspect.isroutine(function := getattr(value, member, None)) and callable(function):
                yield from argument_lines(f"{name}.{member}", function)
    for name, command in typer.main.get_command(app).commands.items():
        for place, option in enumerate(command.params):
            is_flag = option.opts[0].startswith("-")
            for spelling in (
                option.opts + option.secondary_opts if is_flag else [f"argument {place}"]
            ):
                yield f"nerv-jax {name} {spelling}" + " required" * option.required


def owner(line):
    """The function, class, member or command that a line speaks of."""
    return re.match(r"(nerv-jax )?[\w.-]+", line)[0]


def test_what_is_pinned_is_there_and_needs_no_new_argument():
    pinned, present = set(PINNED.read_text().splitlines()), set(api_lines())
    assert not pinned - present, "a released name or signature changed"
    owners = set(map(owner, pinned))
    # A class without a line of arguments is one that users are given, and do not make.
    classes = {name for name, value in public_objects() if inspect.isclass(value)}
    owners -= classes - {owner(line) for line in pinned if "(" in line}
    required = {line for line in present if line.rstrip(")").endswith(" required")}
    assert not {line for line in required - pinned if owner(line) in owners}


def test_every_layer_takes_the_arguments_that_are_pinned_for_all():
    layers = [value for _, value in public_objects() if is_a_kind_of_layer(value)]
    assert nj.layers.LSTM in layers
    assert not [x for x in layers if {"ids", "init_scale"} - set(inspect.signature(x).parameters)]


def programs_of_the_manual():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        yield from re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    yield from (file.read_text("utf-8") for file in ROOT.glob("examples/*.py"))
    for file in ROOT.glob("notebooks/*.ipynb"):
        cells = json.loads(file.read_bytes())["cells"]
        yield from ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def test_the_functions_and_keywords_in_the_manuals_programs_are_pinned():
    def words(line):
        """`f`, or `f(keyword`."""
        return re.sub(r"\(\w+: (\w+).*", r"(\1", line)

    shown = set()
    for program in programs_of_the_manual():
        for call in (node for node in ast.walk(ast.parse(program)) if isinstance(node, ast.Call)):
            name = re.sub(r"^(L\.|(?=[A-Z]))", "layers.", ast.unparse(call.func))
            name = name.removeprefix("nj.")
            shown |= {name, *(f"{name}({keyword.arg}" for keyword in call.keywords)}
    shown &= set(map(words, api_lines()))
    assert {"scan", "Trainer(loss", "layers.Pool"} <= shown
    assert not shown - set(map(words, PINNED.read_text().splitlines()))


def test_every_public_function_and_class_has_a_docstring():
    def is_bare(value):
        return not value.__doc__ or value.__doc__.startswith(f"{value.__name__}(")

    assert not [name for name, value in public_objects() if callable(value) and is_bare(value)]


@pytest.mark.slow
def test_heavy_libraries_load_only_when_used():
    program = (
        "import sys, nerv_jax.cli.app, nerv_jax as nj\n"
        "assert 'jax' not in sys.modules and 'numpy' not in sys.modules\n"
        "nj.ParamRepo, nj.Network, nj.Trainer, nj.load_params, nj.sample\n"
        "assert not {'orbax.checkpoint', 'flax', 'matplotlib', 'torch'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


if __name__ == "__main__":
    chosen = {line for line in api_lines() if owner(line) in sys.argv[1:]}
    if unknown := set(sys.argv[1:]) - set(map(owner, chosen)):
        sys.exit(f"These are no public names: {', '.join(sorted(unknown))}")
    lines = sorted(chosen.union(PINNED.read_text().splitlines()))
    PINNED.write_text("".join(line + "\n" for line in lines))
