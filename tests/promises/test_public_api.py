"""Programs written against a release keep working: public names and signatures only grow.

Pinning is a choice: `python -m tests.promises.test_public_api Trainer.fit "nerv-jax eval"` pins
those names with their arguments.
"""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import typer

import nerv_jax as nj
from nerv_jax.cli.app import app

PINNED = Path(__file__).with_name("public_api.txt")


def public_objects():
    for name in nj.__all__:
        value = getattr(nj, name)
        if not inspect.ismodule(value):
            yield name, value
            continue
        own = [n for n, v in vars(value).items() if inspect.isclass(v) and is_ours(v)]
        for inner in getattr(value, "__all__", own):
            yield f"{name}.{inner}", getattr(value, inner)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("nerv_jax")


def members(cls):
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    if issubclass(cls, nj.layers.Layer) and not cls.__module__.endswith(".base"):
        names -= set(dir(nj.layers.SequenceLayer))  # the protocol is pinned once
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
        if argument.name != "self":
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
    required = {line for line in present if line.rstrip(")").endswith(" required")}
    assert not {line for line in required - pinned if owner(line) in owners}


def test_every_public_function_and_class_has_a_docstring():
    def is_bare(value):
        return not value.__doc__ or value.__doc__.startswith(f"{value.__name__}(")

    assert not [name for name, value in public_objects() if callable(value) and is_bare(value)]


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
