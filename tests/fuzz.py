"""Generated steps with new seeds, for a long time: `make fuzz ARGS="--minutes 60"`.

Each runs between guard pages, as on some machine, against the interpreter after each pass and
against `lax.scan`. A case is printed before it runs, so that a crash names it too.
"""

import argparse
import random
import sys
import time
import traceback

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import tests.conftest  # noqa: F401  (XLA compiles sooner with its settings)
from tests.compiler.generated_steps import assert_agrees, bears_bfloat16, cases
from tests.native.harness import WAYS, between_guards, on_machine, running_with

WIDTHS = (1, 2, 3, 7, 8, 9, 12, 15, 16, 17, 31, 32, 33, 49, 64, 70, 130)
BATCHES = (1, 2, 3, 5, 7, 13, 16, 37)
MACHINES = st.tuples(st.sampled_from(list(WAYS)), st.integers(1, 4), st.sampled_from([0, 16, 32]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    end, passed, failed = time.monotonic() + 60 * parser.parse_args().minutes, [], []
    options = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}

    def check(case, machine):
        way, threads, size = machine
        vectors = {"vector_bytes": size, "registers": 16, "has_bfloat16_products": False}
        if time.monotonic() > end or (case, machine) in passed:
            return
        if case.precision == "bfloat16" and not bears_bfloat16(case):
            case = case._replace(precision="float32")
        print(case, machine, flush=True)
        try:
            with (
                on_machine(way, threads, **vectors if size else {}),
                running_with(between_guards, True),
            ):
                assert_agrees(case, "native")
        except Exception:
            traceback.print_exc(limit=-1, file=sys.stdout)
            print("FAILED", case, machine, flush=True)
            failed.append(case)
        else:
            passed.append((case, machine))

    while time.monotonic() < end:
        test = given(cases(True, WIDTHS, BATCHES), MACHINES)(check)
        seed(random.getrandbits(64))(
            settings(max_examples=50, derandomize=False, **options)(test)
        )()
    print(f"{len(passed)} passed, {len(failed)} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
