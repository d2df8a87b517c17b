"""Update rules and schedules, as Optax transformations."""

from nerv_jax import late_names
from nerv_jax.optim.gradient_rules import adam, sgd
from nerv_jax.optim.rule import Rule
from nerv_jax.optim.schedule import EpochSchedule

__all__ = ["EpochSchedule", "Rule", "adam", "sgd"]
__getattr__, __dir__ = late_names.offering(__name__, __all__, late_names.PUBLIC_RULES)
