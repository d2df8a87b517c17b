"""What a checkpoint keeps of a model beside its arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nerv_jax import late_names
from nerv_jax.formats.arrays import Arrays, raw_bytes

if TYPE_CHECKING:
    from nerv_jax.model import Model


@dataclass(frozen=True)
class Structure:
    """A model less the parameters that are among a file's arrays.

    A converted file keeps its arrays exactly (`beside_whole_file`), though the model read from it
    may have some in another form. Those are `private`: stored too, but not listed as parameters.
    """

    network: Mapping[str, Any]
    metadata: Mapping[str, Any]
    shared: Sequence[str]
    private: Arrays
    beside_whole_file: bool

    @classmethod
    def of(cls, model: "Model", beside: Arrays | None = None) -> "Structure":
        """The structure of `model`, to be kept beside its own parameters or the given arrays."""
        params = Arrays.of(model.params)
        shared = [id for id in params.entries if beside is None or _equal(id, params, beside)]
        private = params.select(sorted(set(params.entries) - set(shared)))
        return cls(model.network.to_dict(), model.metadata, shared, private, beside is not None)

    def fits(self, arrays: Arrays, *, same_values: bool) -> bool:
        """Whether it still describes `arrays`, which were derived from those it was made for."""
        is_current = same_values or not self.private.entries
        return is_current and all(id in arrays.entries for id in self.shared)

    def model(self, arrays: Arrays) -> "Model":
        """The model, with its shared parameters read from `arrays`."""
        from nerv_jax.graph.network import Network
        from nerv_jax.graph.param_checks import unread_params
        from nerv_jax.model import Model

        params = arrays.select(self.shared).joined(self.private).to_repo()
        network = Network.from_dict(dict(self.network))
        network.stored_unread = unread_params(network.wiring, params)
        model = Model(network, params, self.metadata)
        for key in late_names.MIGRATIONS.keys() & set(self.metadata).union(
            *params.metadata.values()
        ):
            model = late_names.load(late_names.MIGRATIONS[key])(model)
        return model


def _equal(id: str, params: Arrays, others: Arrays) -> bool:
    if params.entries[id] != others.entries.get(id):
        return False
    return np.array_equal(raw_bytes(params.read([id])[0]), raw_bytes(others.read([id])[0]))
