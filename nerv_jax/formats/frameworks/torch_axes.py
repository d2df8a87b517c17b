"""What the axes of each value in a traced `forward` are, as far as its modules tell.

A letter an axis: time, batch, features, the levels of a state, or "?". A sequence is taken to come
in a batch. "" is a value of unknown rank, and a tuple stands for a tuple of values.
"""

from typing import Any

Axes = str | tuple[Any, ...]
REDUCTIONS = {"mean": "mean", "max": "max", "amax": "max", "sum": "total"}
_SEQUENCES = "??f"
_OF_ANOTHER_RANK = (
    "flatten", "unflatten", "stack", "expand", "repeat", "matmul", "einsum", "chunk", "split",
    "unbind", "t", "packpaddedsequence", "embedding", "getattr", "size",
)  # fmt: skip


def axis_of(node: Any) -> Any:
    """The argument that follows the tensor: an axis, or an index."""
    named = node.kwargs.get("dim", node.kwargs.get("axis"))
    axis = node.args[1] if node.args[1:] else named
    is_single = isinstance(axis, tuple | list) and len(axis) == 1
    return axis[0] if is_single else axis


def letter(axes: Axes, axis: Any) -> str:
    """What `axis` is. At an unknown rank, only the last or the third is known: the features."""
    if not axes or not isinstance(axes, str):
        return "f" if axis in (-1, 2) else "?"
    return axes[axis] if isinstance(axis, int) and -len(axes) <= axis < len(axes) else "?"


def after_cell(module: Any, kind: str) -> Axes:
    """The result of a recurrent module of the class `kind`."""
    if kind.endswith("Cell"):
        return ("bf", "bf") if kind == "LSTMCell" else "bf"
    return "btf" if module.batch_first else "tbf", ("lbf", "lbf") if kind == "LSTM" else "lbf"


def after(node: Any, word: str, axes: Axes) -> Axes:
    """The result of any other call, whose first tensor has `axes`."""
    axis, rest = axis_of(node), node.args[1:]
    rest = rest[0] if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest
    if word == "padpackedsequence":
        return _SEQUENCES, ""
    if isinstance(axes, tuple):
        axis = 0 if axis == "values" else axis
        return axes[axis] if axis in range(-len(axes), len(axes)) else ""
    if word in ("view", "reshape"):
        return "?" * (len(rest) - 1) + "f" if rest[1:] else ""
    if word == "getitem":
        return _indexed(axes or _SEQUENCES, rest)
    if word in (*REDUCTIONS, "squeeze", "select"):
        axes = axes or _SEQUENCES * (word != "squeeze")
        if axis not in range(-len(axes), len(axes)):
            return ""
        is_kept = word in REDUCTIONS and node.kwargs.get("keepdim", any(node.args[2:3]))
        left = axes if is_kept else axes[:axis] + axes[axis:][1:]
        return (left, "") if word == "max" else left
    if word in ("permute", "transpose", "swapaxes"):
        axes = axes or _SEQUENCES * (len(rest) == 3)
        if not rest or any(own not in range(-len(axes), len(axes)) for own in rest):
            return ""
        swaps = {a % len(axes): b for a, b in zip(rest, reversed(rest), strict=True)}
        order = rest if word == "permute" else [swaps.get(k, k) for k in range(len(axes))]
        return "".join(axes[k] for k in order)
    if word == "unsqueeze":
        if not axes or not isinstance(axis, int):
            return ""
        place = axis % (len(axes) + 1)
        return f"{axes[:place]}?{axes[place:]}"
    return "" if word in _OF_ANOTHER_RANK else axes


def _indexed(axes: str, parts: Any) -> str:
    if len(parts) > len(axes) or any(part is None or part is Ellipsis for part in parts):
        return ""
    kept = "".join(own for own, part in zip(axes, parts, strict=False) if isinstance(part, slice))
    # Arrays of indices, as in `frames[rows, lengths - 1]`, leave one axis between them.
    has_arrays = not all(isinstance(part, slice | int) for part in parts)
    return "?" * has_arrays + kept + axes[len(parts) :]
