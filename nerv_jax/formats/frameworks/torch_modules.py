"""What a live PyTorch module tells beyond its weights: its settings, and what `forward` does."""

import copy
import sys
import warnings
from collections.abc import Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any

from nerv_jax.formats.flow import CELL, CODE, HOOK, INPUT, WEIGHTS, Flow
from nerv_jax.formats.frameworks import torch_axes, torch_padding
from nerv_jax.formats.frameworks.torch_axes import REDUCTIONS, Axes, axis_of, letter

_CELLS = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell")
_COVERED = (*_CELLS, "Linear", "Embedding", "LayerNorm", "Conv1d", "BatchNorm1d")
# Modules, functions and methods, by their names in lower case and without underscores.
_SAME_AS_OURS = ("relu", "tanh", "sigmoid", "silu", "gelu", "softmax", "logsoftmax")
_POOLS = {"adaptiveavgpool1d": "mean", "adaptivemaxpool1d": "max"}
_JOINS = {"add": "sum", "iadd": "sum", "mul": "product", "imul": "product"}
_KEEP_VALUES = (
    "identity", "view", "reshape", "flatten", "unflatten", "permute", "transpose", "swapaxes", "t",
    "squeeze", "unsqueeze", "contiguous", "clone", "detach", "to", "cpu", "cuda", "float", "long",
    "double", "type", "typeas", "packpaddedsequence", "padpackedsequence",
)  # fmt: skip
_ARITHMETIC = ("sub", "isub", "mul", "imul", "div", "truediv", "itruediv", "matmul")
_CONSTANT = (
    "constant"  # marks a node whose value is no parameter, comes from no input, and is not 0
)
_DESCRIPTIONS = ("shape", "dtype", "device")
# What these do depends on the axes of the input, which a module does not tell.
_ALONG_AN_AXIS = (
    "getitem", "getattr", "mean", "sum", "max", "amax", "cat", "concat", "stack", "flip",
    "gather", "chunk", "split", "select", "narrow", "indexselect",
)  # fmt: skip


def settings_of(models: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """By id, the settings of a parameter's module. `models` are by their key in a checkpoint."""
    for key, model in models.items():
        for path, module in model.named_modules(remove_duplicate=False):
            held = module.named_parameters(recurse=False, remove_duplicate=False)
            names = {name for name, _ in chain(held, module.named_buffers(recurse=False))}
            settings = _settings(module)
            for id in (_joined(path, name) for name in {*names, "weight"}):  # which may be normed
                yield f"{key}/{id}" if key else id, settings


def flow_of(models: Mapping[str, Any]) -> Flow:
    """The whole of it if there is one `forward` and it can be traced, else the pieces that can."""
    reader = _Reader()
    for key, model in models.items():
        reader.piece(model, key and f"{key}/", is_whole=len(models) == 1)
    for key, model in models.items():
        for path, module in model.named_modules():
            if _has_hooks(module):
                reader.flow.add(HOOK, "/".join(filter(None, (key, path, "hook"))))
    return reader.flow


def _has_hooks(module: Any) -> bool:
    """Those of `torch.nn.utils`, such as pruning, do not count: they show in the weights' ids."""
    shared = sys.modules["torch"].nn.modules.module
    tables = (  # PyTorch has no public way to list them
        module._forward_hooks,
        module._forward_pre_hooks,
        shared._global_forward_hooks,
        shared._global_forward_pre_hooks,
    )
    hooks = (hook for table in tables for hook in table.values())
    return any(not type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks)


def _settings(module: Any) -> dict[str, Any]:
    kind = _covered_class(module)
    own: dict[str, Any] = {"class": kind or type(module).__name__}
    if kind in ("RNN", "RNNCell"):
        own["activation"] = module.nonlinearity
    elif kind in ("LayerNorm", "BatchNorm1d"):
        own["epsilon"] = module.eps
    elif kind == "Conv1d":
        own |= {"stride": module.stride[0], "dilation": module.dilation[0], "groups": module.groups}
        if module.padding_mode != "zeros" and any(torch_padding.of_convolution(module) or ()):
            own["unknown"] = [f"padding_mode={module.padding_mode!r}"]
    elif kind == "Embedding" and module.max_norm is not None:
        own["unknown"] = [f"max_norm={module.max_norm}"]
    elif not kind:
        own["unknown"] = [f"the class {type(module).__name__}"]
    return own


def _traced(module: Any) -> Any:
    """The graph of `forward`, or None. It runs on a copy, as it may assign to its module."""
    torch = sys.modules["torch"]
    if type(module).__module__.startswith("torch._dynamo"):  # tracing would compile it
        return None
    held = (x for own in module.modules() for x in vars(own).values())
    tensors = chain(module.parameters(), module.buffers(), filter(torch.is_tensor, held))
    tracer = torch.fx.Tracer()
    tracer.is_leaf_module = lambda own, _: _is_leaf(own)
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = tracer.trace(copy.deepcopy(module, {id(x): x for x in tensors}))
        for node in graph.nodes:
            value = attrgetter(node.target)(tracer.root) if node.op == "get_attr" else None
            node.meta[_CONSTANT] = (
                value is not None and type(value) is torch.Tensor and bool(value.any())
            )
        return graph
    except Exception:  # the user's code, which may raise anything when it is given no tensor
        return None


def _covered_class(module: Any) -> str:
    """The class of `torch.nn` that it computes as."""
    nn = sys.modules["torch"].nn
    is_weight_dropped = any(id.endswith("_raw") for id, _ in module.named_parameters(recurse=False))
    for name in _COVERED:
        stock = getattr(nn, name)
        if isinstance(module, stock) and (
            is_weight_dropped or type(module).forward is stock.forward
        ):
            return name
    return (
        "Conv1d" if isinstance(module, nn.Conv1d) and torch_padding.of_convolution(module) else ""
    )


def _is_leaf(module: Any) -> bool:
    is_convolution = isinstance(module, sys.modules["torch"].nn.Conv1d)  # not to try it in a trace
    if is_convolution or _covered_class(module) or "dropout" in type(module).__name__.lower():
        return True
    is_stock = type(module).__module__.startswith("torch.nn.") and not _is_container(module)
    has_weights = any(True for _ in module.parameters(recurse=False))
    return not any(True for _ in module.children()) and (is_stock or has_weights)


def _is_container(module: Any) -> bool:
    nn = sys.modules["torch"].nn
    return isinstance(module, nn.Sequential) or type(module).forward is nn.Module.forward


class _Reader:
    def __init__(self) -> None:
        self.flow = Flow()
        self._may_flip = False
        self._learned: list[bool] = []

    def piece(self, module: Any, path: str, *, is_whole: bool = False) -> None:
        """Add `module`, whose surroundings are not known unless it is the whole model."""
        if _is_leaf(module):
            self.flow.add(CODE, "", self._leaf(module, path, self.flow.add(CODE, "")))
        elif graph := _traced(module):
            outputs = self._follow(module, graph, path, INPUT if is_whole else CODE)
            if is_whole:
                self.flow.outputs = outputs
            else:
                self.flow.add(CODE, "", *outputs)
        elif children := list(module.named_children()):
            self._may_flip |= not _is_container(module)
            for name, child in children:
                self.piece(child, _joined(path, name))
        elif not _is_container(module):
            self.flow.add(CODE, "", self._leaf(module, path, self.flow.add(CODE, "")))

    def _follow(self, module: Any, graph: Any, path: str, start: str) -> list[int]:
        steps: dict[Any, int] = {}
        pairs = set()  # the nodes whose value is `(frames, more)`
        states: set[Any] = set()  # those whose value is an LSTM's `(h, c)`
        flipped: set[Any] = set()  # those whose frames may be in reverse order
        axes: dict[Any, Axes] = {}
        for node in graph.nodes:
            inputs = [steps[own] for own in node.all_input_nodes]
            word = _word(getattr(node.target, "__name__", node.target))
            if node.op == "output":
                return inputs
            given = next((axes[own] for own in node.all_input_nodes), "")
            axes[node] = _axes_after(module, node, word, given)
            constants = [own.meta[_CONSTANT] for own in node.all_input_nodes]
            if word in (*_KEEP_VALUES, "expand", "repeat"):
                node.meta[_CONSTANT] = any(constants[:1])
            name = _joined(path, node.target if node.op == "call_module" else node.name)
            is_about = word == "size" or (word == "getattr" and node.args[1] in _DESCRIPTIONS)
            if not is_about and flipped.isdisjoint(node.all_input_nodes) == (word == "flip"):
                flipped.add(node)
            if node.op == "placeholder" or not inputs or is_about:
                steps[node] = self.flow.add(start if node.op == "placeholder" else CODE, "")
            elif node.op == "call_module":
                leaf = module.get_submodule(node.target)
                if _covered_class(leaf) in _CELLS and any(constants[1:]):
                    inputs[0] = self.flow.add(
                        "an initial state", f"{name}/initial_state", inputs[0]
                    )
                steps[node] = self._leaf(leaf, name, inputs[0], given)
                if node in flipped and _covered_class(leaf) == "Conv1d" and leaf.kernel_size[0] > 1:
                    does = "a convolution of frames in reverse order"
                    steps[node] = self.flow.add(does, f"{name}/order", steps[node])
                pairs |= {node} if _covered_class(leaf) in _CELLS else set()
            elif word == "getitem" and node.args[0] in pairs | states and node.args[1] == 0:
                steps[node] = inputs[0]
            elif word == "getitem" and node.args[0] in states:
                steps[node] = self.flow.add("a cell's state", name, inputs[0])
            elif (
                word == "getitem" and node.args[0] in pairs and self._runs_forward(node, inputs[0])
            ):
                steps[node] = self.flow.add("last", name, inputs[0])
                is_lstm = _covered_class(module.get_submodule(node.args[0].target)) == "LSTM"
                states |= {node} if is_lstm else set()
            elif word == "pad" and (ends := torch_padding.of_call(*node.args[1:], **node.kwargs)):
                steps[node] = self.flow.add_padding(name, inputs[0], *ends)
            elif word == "getitem" and torch_padding.cuts(
                self.flow, inputs[0], node.args[1], given
            ):
                steps[node] = inputs[0]
            elif word in _ARITHMETIC and sorted(constants) == [False, True]:
                does = f"{word} with a tensor that is no parameter"
                steps[node] = self.flow.add(does, name, inputs[constants.index(False)])
            else:
                steps[node] = self._call(node, word, name, inputs, given)
                pairs |= {node} if word == "padpackedsequence" else set()
        return []

    def _runs_forward(self, node: Any, step: int) -> bool:
        """Whether `node` takes the state of a recurrent module that ends at the last frame."""
        return node.args[0].op == "call_module" and self.flow.steps[step].reverse is False

    def _call(self, node: Any, word: str, name: str, inputs: list[int], axes: Axes) -> int:
        self._may_flip |= word in ("flip", "gather", "indexselect")
        learned = [own for own in inputs if self._is_learned(own)]  # and no mask or length
        operands = inputs if _JOINS.get(word) == "sum" else learned
        if word in _JOINS and len(operands) == 2 and not node.kwargs:
            return self.flow.add(_JOINS[word], name, *inputs)
        is_followed = learned and self.flow.steps[inputs[0]].does != CODE
        if is_followed and (mode := _pooling(node, word, axes)):
            return self.flow.add(mode, name, inputs[0])
        does = _does(word, axes, axis_of(node), node.kwargs.get("approximate"))
        if word in _ALONG_AN_AXIS or (len(inputs) > 1 and does != "identity"):
            return self.flow.add(CODE, "", *learned)
        return self.flow.add(does, name, inputs[0])

    def _is_learned(self, step: int) -> bool:
        """Whether weights have a part in its value."""
        for number in range(len(self._learned), step + 1):
            does, _, inputs, *_ = self.flow.steps[number]
            self._learned.append(does in (WEIGHTS, CELL) or any(self._learned[x] for x in inputs))
        return self._learned[step]

    def _leaf(self, module: Any, path: str, step: int, axes: Axes = "") -> int:
        path = path.removesuffix("/")
        kind, reverse = _covered_class(module), None if self._may_flip else False
        if kind.endswith("Cell"):  # its caller chooses the order of the frames
            return self.flow.add(CELL, path, step)
        for level in range(module.num_layers if kind in _CELLS else 0):
            name = f"{path}[l{level}]"
            if module.bidirectional:
                ways = [self.flow.add(CELL, own, step) for own in (name, f"{name[:-1]}_reverse]")]
                step = self.flow.add("concat", path, *ways)
            else:
                step = self.flow.add(CELL, name, step, reverse=reverse)
        if kind in _CELLS:
            return step
        if kind == "Conv1d" and (ends := torch_padding.of_convolution(module)):
            return self.flow.add_convolution(path, step, *ends)
        if kind == "BatchNorm1d" and letter(axes, 1) in "tb":
            return self.flow.add("a norm that is not over the features", path, step)
        if kind == "BatchNorm1d" or any(True for _ in module.parameters()):
            return self.flow.add(WEIGHTS, path, step)
        word = _word(type(module).__name__)
        if word in ("constantpad1d", "zeropad1d") and not module.value:
            return self.flow.add_padding(path, step, *module.padding)
        if word in _POOLS and module.output_size == 1 and letter(axes, -1) == "t":
            return self.flow.add(_POOLS[word], path, step)
        if word.endswith("loss"):
            return self.flow.add(CODE, "")
        options = (getattr(module, option, None) for option in ("dim", "approximate"))
        does = _does(word, axes, *options)
        is_stock = type(module).__module__.startswith("torch.nn.") or does == "identity"
        return self.flow.add(does if is_stock else f"the class {type(module).__name__}", path, step)


def _axes_after(module: Any, node: Any, word: str, axes: Axes) -> Axes:
    if node.op != "call_module":
        return torch_axes.after(node, word, axes)
    leaf = module.get_submodule(node.target)
    if (kind := _covered_class(leaf)) in _CELLS:
        return torch_axes.after_cell(leaf, kind)
    if kind == "Conv1d":
        return "bft"
    return "" if kind == "Embedding" or "flatten" in type(leaf).__name__.lower() else axes


def _pooling(node: Any, word: str, axes: Axes) -> str | None:
    """The mode of `Pool` that a reduction or an index such as `[:, -1]` is, or what else it is."""
    axis, mode = axis_of(node), REDUCTIONS.get(word)
    if word == "getitem":
        parts = enumerate(axis if isinstance(axis, tuple) else (axis,))
        picks = [(place, part) for place, part in parts if part != slice(None)]
        axis, index = picks[0] if len(picks) == 1 else (None, None)
        is_first = index == 0 and letter(axes, axis) == "t"
        mode = "last" if index == -1 else "first" if is_first else None
    if not mode or len(node.all_input_nodes) > 1:
        return None
    over = letter(axes, axis)
    if over in "bf" or not isinstance(axis, int):
        return f"{word} with dim={axis}, which is not time"
    is_divided = any(
        "div" in str(user.target) and len(user.all_input_nodes) > 1 for user in node.users
    )
    return None if word == "sum" and (is_divided or over == "l") else mode


def _does(word: str, axes: Axes, axis: Any, approximate: Any) -> str:
    if word in _KEEP_VALUES or "dropout" in word:
        return "identity"
    implied = 1 if len(axes) == 2 else 0  # PyTorch's choice where there is no `dim`
    if word.endswith("softmax") and letter(axes, implied if axis is None else axis) != "f":
        return f"{word} with dim={axis}, not known to be the features as dim=-1 is"
    if word == "gelu" and approximate not in (None, "none"):
        return f"gelu with approximate={approximate!r}"
    return word if word in _SAME_AS_OURS else f"PyTorch's {word}"


def _word(name: Any) -> str:
    return str(name).lower().replace("_", "")


def _joined(path: str, name: str) -> str:
    return path + name if path[-1:] in ("", "/") else f"{path}.{name}"
