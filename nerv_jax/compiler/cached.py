"""`jax.jit` for the library's own programs, which are kept on disk and can be compiled ahead.

JAX's own disk cache is one setting for the whole process, so it is the user's. It also lacks the
processor in its key, and never repairs an entry.
"""

import contextlib
import copyreg
import functools
import hashlib
import json
import os
import platform
import re
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.extend import core
from llvmlite import binding as llvm

from nerv_jax.compiler import background
from nerv_jax.compiler.frames import with_room
from nerv_jax.compiler.opening import inner_functions
from nerv_jax.files import cache
from nerv_jax.native.target import cores
from nerv_jax.params.trees import is_key

# Such a call holds an address in this process.
_CALLS_PYTHON = re.compile(r"custom_call @\w*(callback|CustomSPMDPartitioning)")
# JAX's settings that reach the compiler by another way than the program's text.
_COMPILER_SETTING = re.compile("optimiz|effort|fitting|remat_opt|shardy|pgle|profile_version")
_DEBUGGING = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")

with jax.core.eval_context():
    _NO_TRACE = core.find_top_trace(())


def _usual_layout() -> Any:
    return getattr(jax.typeof(0), "layout", None)


if _usual_layout():  # JAX 0.12 knows it by identity, which a program loses on its way to the disk
    copyreg.pickle(type(_usual_layout()), lambda _: (_usual_layout, ()))


class CachedJit:
    """`function` of positional arguments, of which the first `static` are hashable settings."""

    def __init__(self, function: Callable[..., Any], static: int = 0, **options: Any) -> None:
        # With unused arguments left out, the text would not say which ones the program takes.
        self._jitted = jax.jit(function, static_argnums=range(static), keep_unused=True, **options)
        self._static = static
        self._programs: weakref.WeakKeyDictionary[Any, dict[Any, Future[Any]]]
        self._programs = weakref.WeakKeyDictionary()

    def __call__(self, *arguments: Any) -> Any:
        return self.prepared(*arguments)(*arguments)

    def prepared(self, *arguments: Any) -> Callable[..., Any]:
        """The function for arguments of these types. It is compiled on another thread, and its
        first call waits for that."""
        leaves = jax.tree.leaves(arguments[self._static :])
        if _is_for_jax_alone(leaves):
            return self._jitted
        trace = self._jitted.trace  # later calls mostly find theirs, and room takes 10 µs
        traced = trace(*arguments) if self._programs else with_room(trace, *arguments)
        placed = [x.sharding if getattr(x, "committed", False) else None for x in leaves]
        place = (jax.default_device.value, *placed)
        programs = self._programs.setdefault(traced.jaxpr, {})
        if place not in programs:
            programs[place] = _started(traced, place)
        return functools.partial(self._call, programs, place, programs[place])

    def _call(self, programs: dict[Any, Any], place: Any, own: Future[Any], *arguments: Any) -> Any:
        if own.exception():
            programs.pop(place, None)  # as after a lack of memory, the next call tries again
        return own.result()(*arguments[self._static :])


def cached_jit(static: int = 0) -> Callable[[Callable[..., Any]], CachedJit]:
    """`CachedJit` as a decorator."""
    return functools.partial(CachedJit, static=static)


def _is_for_jax_alone(leaves: list[Any]) -> bool:
    return (
        core.find_top_trace(()) is not _NO_TRACE
        or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        or any(getattr(jax.config, name) for name in _DEBUGGING)
        or jax.process_count() > 1
    )


def _started(traced: Any, place: tuple[Any, ...]) -> Future[Any]:
    with background.postponing():  # LLVM makes one kernel while the next is planned
        lowered = with_room(traced.lower)
    return background.started(_compiled, lowered, _key(traced, lowered, place))


def _key(traced: Any, lowered: Any, place: tuple[Any, ...]) -> str | None:
    """None for a program that is not ours to keep."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None:
        return None
    if not settings["jax_enable_compilation_cache"] or cache.folder() is None:
        return None
    if _CALLS_PYTHON.search(text := lowered.as_text()):
        return None
    constants = list(_constants(traced.jaxpr, set()))
    if any(isinstance(constant, jax.Ref) for constant in constants):
        return None
    return cache.key_of(
        text,
        list(map(_digest, constants)),  # newer releases of JAX keep them beside the text
        traced.jaxpr.in_avals,
        traced.jaxpr.out_avals,
        [where and (where, _ids(where)) for where in place],
        [(device, device.device_kind, device.client.platform_version) for device in jax.devices()],
        _processor(),
        (jax.__version__, jaxlib.__version__, os.environ.get("XLA_FLAGS")),
        sorted(item for item in settings.items() if _COMPILER_SETTING.search(item[0])),
    )


def _constants(function: Any, seen: set[int]) -> Iterator[Any]:
    """The numbers and arrays that are written into a jaxpr, at any depth."""
    seen.add(id(function))
    jaxpr = getattr(function, "jaxpr", function)
    yield from getattr(function, "consts", ())
    atoms = (*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars))
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))
    for inner in (inner for equation in jaxpr.eqns for inner in inner_functions(equation)):
        if id(inner) not in seen:
            yield from _constants(inner, seen)


def _digest(constant: Any) -> bytes:
    values = jax.random.key_data(constant) if is_key(constant) else constant
    return hashlib.sha256(np.asarray(values).tobytes()).digest()


@functools.cache
def _processor() -> tuple[object, ...]:
    """What XLA looks at, also on a machine that the native loop does not know."""
    features = None
    with contextlib.suppress(RuntimeError):  # LLVM cannot list those of every processor
        features = llvm.get_host_cpu_features().flatten()
    return platform.system(), platform.machine(), llvm.get_host_cpu_name(), features, cores()


def _ids(where: Any) -> list[int]:
    """The order of a mesh's devices, which its `repr` leaves out."""
    devices = getattr(getattr(where, "mesh", None), "devices", None)
    return [] if devices is None else [device.id for device in devices.flat]


def _compiled(lowered: Any, key: str | None) -> Any:
    if key and (entry := cache.read(key)):
        with contextlib.suppress(Exception):  # whatever XLA refuses, it can compile again
            loaded = _loaded(lowered, entry)
            if jax.tree.leaves(loaded.args_info) == jax.tree.leaves(lowered.args_info):
                return loaded
    compiled = lowered.compile()
    if key:
        with contextlib.suppress(Exception):  # not every program and device can be written out
            cache.write(key, _entry(compiled))
    return compiled


def _entry(compiled: Any) -> bytes:
    devices = compiled.runtime_executable().local_devices()
    header = json.dumps([devices[0].platform, [device.id for device in devices]])
    return header.encode() + b"\n" + serialize_executable.serialize(compiled)[0]


def _loaded(lowered: Any, entry: bytes) -> Any:
    header, _, program = entry.partition(b"\n")
    kind, ids = json.loads(header)
    devices = {device.id: device for device in jax.devices(kind)}
    return serialize_executable.deserialize_and_load(
        program, lowered.in_tree, lowered.out_tree, kind, [devices[id] for id in ids]
    )
