"""Update rules and schedules, as Optax transformations."""

from typing import Any

from nerv_jax import toolkit_tables
from nerv_jax.optim.gradient_rules import adam, sgd
from nerv_jax.optim.rule import Rule
from nerv_jax.optim.schedule import EpochSchedule

__all__ = ["EpochSchedule", "Rule", "adam", "sgd"]
__all__ += list(toolkit_tables.PUBLIC_RULES)


def __getattr__(name: str) -> Any:
    if name not in toolkit_tables.PUBLIC_RULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return toolkit_tables.load(f"{toolkit_tables.PUBLIC_RULES[name]}:{name}")


def __dir__() -> list[str]:
    return list(__all__)
