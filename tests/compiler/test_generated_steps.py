import pytest
from hypothesis import Phase, given, settings

from tests.compiler import generated_steps
from tests.compiler.generated_steps import Case, assert_agrees, cases

NATIVE = list(generated_steps.NATIVE)
OTHERS = [*generated_steps.NOT_NATIVE, *generated_steps.NOT_NATIVE_KINKED]


def on_state_input_and_weights(names):
    """Each operation three times, so that it meets each kind of dependence."""
    places = [(0, 2), (1, 2), (4, 5)]  # counted back in the first pool
    plan = [(name, a, b) for name in names for a, b in places]
    return Case([(name, n + a + 1, n + b + 1) for n, (name, a, b) in enumerate(plan)])


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, len(NATIVE), 3))
def test_each_operation_that_both_loops_take(start):
    assert_agrees(on_state_input_and_weights(NATIVE[start : start + 3]), "native", "portable")


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_each_operation_that_must_stay_as_written(name):
    assert_agrees(on_state_input_and_weights([name]), None)


@settings(max_examples=8, phases=[Phase.generate])
@given(cases())
def test_any_step_equals_the_reference(case):
    assert_agrees(case, "portable")


@settings(max_examples=8, phases=[Phase.generate])
@given(cases(native=True, widths=(1, 7, 8, 9, 15, 16, 17, 31, 33, 49), batches=(1, 2, 5, 6, 7, 13)))
def test_the_native_loop_takes_any_step_of_its_grammar(case):
    assert_agrees(case, "native")
