"""The ways in which PyTorch code pads a convolution, as frames before and after a sequence."""

import copy
import sys
from typing import Any

from nerv_jax.formats.flow import Flow
from nerv_jax.formats.frameworks.torch_axes import Axes, letter


def of_convolution(module: Any) -> tuple[int, int] | None:
    """None for a subclass that does more than pad."""
    reach = (module.kernel_size[0] - 1) * module.dilation[0]
    if type(module).forward is not sys.modules["torch"].nn.Conv1d.forward:
        return _by_trial(module, reach)
    if isinstance(module.padding, str):
        return (reach // 2, reach - reach // 2) if module.padding == "same" else (0, 0)
    return module.padding[0], module.padding[0]


def of_call(pad: Any = (), mode: str = "constant", value: Any = 0, **_: Any) -> list[int] | None:
    """Of `torch.nn.functional.pad`, if it adds zeros on one axis."""
    if mode != "constant" or value not in (0, None) or not isinstance(pad, tuple | list):
        return None
    pairs = [list(pad[k : k + 2]) for k in range(0, len(pad), 2) if any(pad[k : k + 2])] or [[0, 0]]
    return pairs[0] if len(pairs) == 1 and list(map(type, pairs[0])) == [int, int] else None


def cuts(flow: Flow, step: int, index: Any, axes: Axes) -> bool:
    """Whether `index` only drops last frames that a convolution added, which is then noted."""
    *others, last = index if isinstance(index, tuple) and index else (index,)
    axis = -1 if others == [Ellipsis] else len(others)
    is_of_time = letter(axes, axis) == "t" and all(x in (Ellipsis, slice(None)) for x in others)
    if not is_of_time or not isinstance(last, slice) or last.start or last.step or not last.stop:
        return False
    if isinstance(last.stop, int):
        return last.stop < 0 and flow.cut(step, -last.stop)
    return flow.cut(step, None)  # as in `[..., : x.size(2)]`


def _by_trial(module: Any, reach: int) -> tuple[int, int] | None:
    torch = sys.modules["torch"]
    functional = torch.nn.functional
    # Large values of both signs, so that an activation would show.
    noise = torch.randn(
        1, module.in_channels, reach + 8, generator=torch.Generator().manual_seed(0)
    )
    held = (own for own in vars(module).values() if torch.is_tensor(own))
    try:
        with torch.no_grad():
            twin = copy.deepcopy(module, {id(own): own for own in held}).eval()
            x = 10 * torch.cat([noise, -noise]).to(twin.weight)
            found = twin.forward(x)
            for ends in (reach, 0), (reach // 2, reach - reach // 2):
                options = module.stride, 0, module.dilation, module.groups
                y = functional.conv1d(functional.pad(x, ends), twin.weight, twin.bias, *options)
                if y.shape == found.shape and torch.allclose(y, found, 1e-4, 1e-4):
                    return ends
    except Exception:  # the user's code, which may need other arguments
        return None
    return None
