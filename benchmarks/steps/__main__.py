"""Times steps from many fields under `nj.scan` and `lax.scan`, forward and with gradients."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import nerv_jax as nj
from benchmarks.loops import race, row, summary
from benchmarks.steps.cases import CASES, Case


def is_real(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def programs(scan: Callable[..., Any], case: Case) -> list[Callable[..., Any]]:
    def forward(params: Any, first: Any, xs: Any) -> Any:
        return scan(functools.partial(case.step, params), first, xs)

    whole = jax.vmap(forward, (None, 0, 0)) if case.is_mapped else forward

    def loss(*given: Any) -> Any:
        return sum(
            jnp.mean(jnp.square(y + 1)) for y in filter(is_real, jax.tree.leaves(whole(*given)))
        )

    return [whole, jax.value_and_grad(loss, (0, 1, 2), allow_int=True)]


def compare(functions: dict[str, Callable[..., Any]], given: Any, turns: int) -> list[float]:
    """Our milliseconds, how many times as fast we are, and how many times as long we compile."""
    runs, seconds = {}, {}
    for name, function in functions.items():
        jax.clear_caches()
        started = time.perf_counter()
        runs[name] = functools.partial(jax.jit(function).lower(*given).compile(), *given)
        seconds[name] = time.perf_counter() - started
    results = (filter(is_real, jax.tree.leaves(run())) for run in runs.values())
    for got, wanted in zip(*results, strict=True):
        limit = (0.1 if got.dtype == jnp.bfloat16 else 2e-3) * float(abs(wanted).max()) + 1e-7
        np.testing.assert_allclose(got.astype("f4"), wanted.astype("f4"), rtol=0, atol=limit)
    ms = race(runs, turns)
    return [ms["ours"], ms["plain"] / ms["ours"], seconds["ours"] / seconds["plain"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--loop", choices=["native", "portable"], help="force a back end")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"no step {unknown.pop()}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    ours = functools.partial(nj.scan, tuning=nj.Tuning(loop=options.loop))
    for scan in (ours, lax.scan):  # both compilers start up here, and not in the first row
        jax.grad(lambda x, scan=scan: scan(lambda h, x: (jnp.tanh(h + x), h), 0.0, x)[0])(
            jnp.ones(3)
        )
    figures = "ratio", "compiling"
    row("step", "forward, ms", *figures, "with gradients, ms", *figures, heading=True)
    table = []
    for name in options.names or CASES:
        with jax.enable_x64(name.endswith("64")):
            case = CASES[name]()
            pairs = zip(programs(ours, case), programs(lax.scan, case), strict=True)
            given = case.params, case.first, case.xs
            found = (compare({"ours": a, "plain": b}, given, options.turns) for a, b in pairs)
            table.append([figure for own in found for figure in own])
        row(name, *table[-1])
    columns = list(map(list, zip(*table, strict=True)))
    summary(columns[1], "Forward")
    summary(columns[4], "With gradients")
    compiling = columns[2] + columns[5]
    mean = statistics.geometric_mean(compiling)
    print(f"\nCompiling takes {mean:.2f} times as long, and {max(compiling):.2f} at worst.")


if __name__ == "__main__":
    main()
