"""The modules that the ids and shapes of their arrays show, whatever the framework."""

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np

from nerv_jax.formats.frameworks import layouts
from nerv_jax.formats.frameworks.keras_layouts import keras_layers
from nerv_jax.formats.frameworks.layouts import Module, Settings


def find_modules(arrays: Mapping[str, np.ndarray], settings: Settings) -> list[Module]:
    """No array is in two of them: a cell's `kernel` is no linear layer."""
    modules: list[Module] = []
    used: set[str] = set()
    for module in itertools.chain(
        layouts.torch_cells(arrays),
        layouts.flax_cells(arrays),
        keras_layers(arrays, settings),
        layouts.plain_layers(arrays),
        layouts.layer_norms(arrays, settings),
    ):
        if used.isdisjoint(module.ids):
            own = settings.get(module.ids[0], {})
            rank = (own["family"], own["position"]) if "family" in own else None
            modules.append(dataclasses.replace(module, settings=own, rank=rank))
            used.update(module.ids)
    return modules
