"""Update rules and schedules, as Optax transformations."""

from nerv_jax.optim.gradient_rules import adam, sgd
from nerv_jax.optim.kaldi_rule import kaldi
from nerv_jax.optim.nerv_rule import nerv
from nerv_jax.optim.rule import Rule
from nerv_jax.optim.schedule import EpochSchedule

__all__ = ["EpochSchedule", "Rule", "adam", "kaldi", "nerv", "sgd"]
