"""Writes the reference, and fails the build if a public name has no entry.

Every exported name is found by itself. A class shows the fields that its docstring lists under
`Attributes:`, and the members that are pinned in `tests/promises/public_api.txt`.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any, get_args

import typer
from repository import ROOT, write_page
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging
from sphinx.util.inspect import stringify_signature

import nerv_jax
from nerv_jax.cli.app import app as program

LINES = (ROOT / "tests/promises/public_api.txt").read_text().splitlines()
# Public functions return these, though nobody needs to import them.
RESULTS = {
    result.__name__: result
    for function in (nerv_jax.import_weights, nerv_jax.diff, nerv_jax.inspect)
    for returned in [function.__annotations__["return"]]
    for result in [(returned, *get_args(returned))[-1]]
}
PINNED = {
    "nerv_jax." + re.match(r"[\w.]+", line)[0]
    for line in LINES
    if not line.startswith(("nerv-jax ", *RESULTS))
}
# Users get values of these classes, and do not make them.
GIVEN = {"Context", "Corpus", "Evaluation", "History", "Report", "TrainState", "Translation"}
# The arguments and fields of public classes that are for the library alone.
INTERNAL = {
    "Batch": {"present"},
    "Context": {"tuning"},
    "Corpus": {"offsets"},
    "Param": {"may_be_flat"},
    "Port": {"axis", "least_id"},
    "Rule": {"takes_rows"},
}


def _modules() -> list[ModuleType]:
    values = (getattr(nerv_jax, name) for name in nerv_jax.__all__)
    return [nerv_jax, *filter(inspect.ismodule, values)]


def _exported(module: ModuleType) -> dict[str, object]:
    classes = inspect.getmembers(module, inspect.isclass)
    own = [name for name, value in classes if value.__module__ == module.__name__]
    values = {name: getattr(module, name) for name in getattr(module, "__all__", own)}
    names = sorted((n for n in values if not inspect.ismodule(values[n])), key=str.lower)
    return {f"{module.__name__}.{name}": values[name] for name in names}


def _entry(name: str, value: object) -> str:
    if not callable(value):
        return f".. py:data:: {name}\n   :value: {value!r}\n"
    if not inspect.isclass(value):
        return f".. autofunction:: {name}\n"
    if issubclass(value, BaseException):
        return f".. autoexception:: {name}\n   :show-inheritance:\n"
    attributes = inspect.getdoc(value).partition("Attributes:\n")[2].partition("\n\n")[0]
    members = {pin.removeprefix(f"{name}.") for pin in PINNED if pin.startswith(f"{name}.")}
    if value in RESULTS.values():
        members = {n for n in (*vars(value), *value.__annotations__) if not n.startswith("_")}
    members -= set(re.findall(r"^    (\w+):", attributes, re.MULTILINE))
    if not members:
        return f".. autoclass:: {name}\n"
    listed = ", ".join(sorted(members))
    return f".. autoclass:: {name}\n   :members: {listed}\n   :undoc-members:\n"


def _commands() -> Iterator[str]:
    for name, command in typer.main.get_command(program).commands.items():
        context = command.make_context(f"nerv-jax {name}", [], resilient_parsing=True)
        text = textwrap.indent(command.get_help(context), "   ")
        yield f"{name}\n{'-' * len(name)}\n\n.. code-block:: text\n\n{text}\n"


def _write(_: Sphinx) -> None:
    pages = {
        module.__name__.replace("nerv_jax", "nj"): [_entry(*x) for x in _exported(module).items()]
        for module in _modules()
    }
    pages["Results"] = [_entry(f"{x.__module__}.{name}", x) for name, x in RESULTS.items()]
    pages["Commands"] = list(_commands())
    for number, (title, entries) in enumerate(pages.items(), start=1):
        text = "\n".join([title, "=" * len(title), "", *entries])
        write_page(f"api-{number}-{title.lower().replace('.', '-')}.rst", text)


def _as_markup(_: Sphinx, what: str, name: str, value: Any, options: object, lines: list) -> None:
    """Docstrings are written for `help()`, which has fewer rules than reStructuredText."""
    if lines and lines[0].startswith("Alias for field number"):
        lines.clear()
    text = re.sub(r"(?<=±)`", r"\\ `", "\n".join(lines))
    for field in INTERNAL.get(value.__name__, ()) if what == "class" else ():
        text = re.sub(rf"\n    {field}:.*(\n        .*)*", "", text)
    if what == "property" and text:
        text = f": {text}"  # or what stands before a colon would be taken for the type
    lines[:] = text.split("\n")


def _signature(_: Sphinx, what: str, name: str, value: Any, *others: Any) -> tuple[str | None, Any]:
    *_, signature, result = others
    if what == "class" and value.__name__ in (*GIVEN, *RESULTS):
        return "", None
    if what == "class" and (hidden := _hidden_arguments(value)):
        whole = inspect.signature(value)
        shown = [argument for argument in whole.parameters.values() if argument.name not in hidden]
        signature = stringify_signature(inspect.Signature(shown), unqualified_typehints=True)
        signature = re.sub(r"<function (\w+)>", r"\1", signature)
    return signature and signature.replace("<factory>", "..."), result  # which is no Python


def _hidden_arguments(cls: type) -> set[str]:
    if nerv_jax.layers.Layer in cls.__mro__[1:]:
        return {"ids", "init_scale"}  # they stand once, under `Layer`
    return INTERNAL.get(cls.__name__, set())


def _check(_: Sphinx, environment: BuildEnvironment) -> None:
    public = PINNED.union(*map(_exported, _modules()))
    for name in sorted(public - set(environment.domains["py"].objects)):
        logging.getLogger(__name__).warning("The public name %s has no entry.", name)


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", _write)
    app.connect("autodoc-process-docstring", _as_markup, priority=100)  # before Napoleon
    app.connect("autodoc-process-signature", _signature)
    app.connect("env-check-consistency", _check)
