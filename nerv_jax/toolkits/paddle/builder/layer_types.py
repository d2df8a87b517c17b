"""Each type of Paddle layer as a short chain of our layers."""

from collections.abc import Callable
from typing import Any, Protocol

from nerv_jax import layers
from nerv_jax.errors import ConfigError, check_choice
from nerv_jax.toolkits.paddle.builder.levels import Levels
from nerv_jax.toolkits.paddle.builder.survey import CELLS, POOLS, ROOT, Survey
from nerv_jax.toolkits.paddle.layers import cells, costs, frames, sequences
from nerv_jax.toolkits.paddle.layers.groups import PaddleRepeat

_AVERAGES = {"average": "mean", "sum": "sum", "squarerootn": "root"}
_WITHOUT_DROPOUT = ("gated_recurrent", "recurrent", "gru_step", "lstm_step", "expand")


class Unfinished(Protocol):
    """What a chain needs of the network in the making, which is a `Lowering`."""

    survey: Survey
    levels: Levels
    layers: dict[str, Any]
    feeds: dict[str, list[Any]]
    logits: dict[str, str]

    def add(self, name: str, layer: Any, *sources: str) -> str: ...
    def source(self, name: str) -> str: ...
    def spans(self, name: str, frames: str, stride: int = 0, short_first: bool = False) -> str: ...


class Chain:
    """Adds the layers for one Paddle layer. Each is named `<name>/<part>`; methods give ports."""

    def __init__(self, lowering: Unfinished, name: str) -> None:
        self._lowering, self._survey, self._name = lowering, lowering.survey, name
        self._config, self._kind = self._survey.layers[name], self._survey.types[name]
        self._inputs = self._survey.inputs[name]
        self._size, self._bias = self._config.size, self._config.bias_parameter_name

    def output(self) -> str:
        """Add all of it."""
        kind, config = self._kind, self._config
        if kind in costs.COSTS:
            return self._cost()
        method: Callable[[], str] = (
            self._pool
            if kind in POOLS
            else self._cell
            if kind in CELLS
            else getattr(self, f"_{kind}")
        )
        port = method()
        if config.drop_rate > 0 and kind not in _WITHOUT_DROPOUT:
            port = self._add("dropout", frames.PaddleDropout(config.drop_rate), port)
        if config.error_clipping_threshold > 0:
            port = self._add("clip", layers.ClipErrors(config.error_clipping_threshold), port)
        return port

    def _add(self, part: str, layer: layers.Layer, *sources: str) -> str:
        return self._lowering.add(f"{self._name}/{part}", layer, *sources)

    def _ports(self) -> list[str]:
        return [self._lowering.source(name) for name in self._inputs]

    def _width(self, index: int) -> int:
        return self._survey.width(self._inputs[index])

    def _weight(self, index: int) -> str:
        if not (name := self._config.inputs[index].input_parameter_name):
            raise ConfigError(f"its input {index} names no parameter.")
        return name

    def _biased(self, port: str) -> str:
        if not self._bias:
            return port
        return self._add("bias", layers.Bias(self._size, ids={"bias": self._bias}), port)

    def _activated(self, port: str) -> str:
        function = self._config.active_type
        if function in ("", "linear"):
            return port
        if function == "softmax" and not (
            self._config.drop_rate or self._config.error_clipping_threshold
        ):
            self._lowering.logits[self._name] = port
        if function != "sequence_softmax":
            return self._add(function, frames.PaddleActivation(function), port)
        is_nested = self._lowering.levels.is_nested(self._name)
        spans = [self._lowering.spans(self._name, port)] if is_nested else []
        return self._add(function, sequences.PaddleSequenceSoftmax(is_nested), port, *spans)

    def _sum(self, ports: list[str]) -> str:
        if len(ports) == 1:
            return ports[0]
        return self._add("sum", layers.Sum(self._size, len(ports)), *ports)

    def _affine(
        self, indices: list[int], size: int, bias: str = "", transposed: bool = False
    ) -> str:
        slots = ["weight"] if len(indices) == 1 else [f"weight{k + 1}" for k in range(len(indices))]
        ids = dict(zip(slots, map(self._weight, indices), strict=True))
        ids |= {"bias": bias} if bias else {}
        widths = [self._width(index) for index in indices]
        affine = layers.Affine(widths, size, bool(bias), transposed, ids=ids)
        ports = self._ports()
        return self._add(f"affine{indices[0]}", affine, *(ports[index] for index in indices))

    def _fc(self) -> str:
        return self._activated(self._affine(list(range(len(self._inputs))), self._size, self._bias))

    def _mixed(self) -> str:
        links, ports = self._config.inputs, self._ports()
        products = [index for index, link in enumerate(links) if link.proj_conf.type == "fc"]
        terms = [self._affine(products, self._size, self._bias)] if products else []
        terms += [
            self._projection(index)
            for index, link in enumerate(links)
            if link.has("proj_conf") and index not in products
        ]
        for number, operator in enumerate(self._config.operator_confs):
            factors = [ports[index] for index in operator.input_indices if 0 <= index < len(ports)]
            product = self._add(f"product{number}", layers.Product(self._size), *factors)
            terms.append(
                self._add(f"scale{number}", frames.PaddleLine(operator.dotmul_scale, 0), product)
            )
        return self._activated(self._sum(terms) if products else self._biased(self._sum(terms)))

    def _projection(self, index: int) -> str:
        link, port, width = self._config.inputs[index], self._ports()[index], self._width(index)
        config, layer = link.proj_conf, layers.Layer()
        match config.type:
            case "identity":
                return port
            case "fc" | "trans_fc":
                return self._affine([index], config.output_size, transposed=config.type != "fc")
            case "table":
                ids = {"weight": self._weight(index)}
                layer = frames.PaddleTable(config.input_size, config.output_size, ids=ids)
            case "dot_mul":
                layer = layers.Scale(width, ids={"scale": self._weight(index)})
            case "scaling":
                layer = frames.PaddleGain(ids={"gain": self._weight(index)})
            case "identity_offset":
                columns = (config.offset, config.offset + config.output_size)
                layer = frames.PaddleColumns(width, [columns])
            case "slice":
                layer = frames.PaddleColumns(width, [(s.start, s.end) for s in config.slices])
            case "context":
                ids = {"padding": link.input_parameter_name} if link.input_parameter_name else {}
                window = (config.context_start, config.context_length)
                layer = sequences.PaddleContext(width, *window, learned_padding=bool(ids), ids=ids)
            case _:
                raise ConfigError(f"its input {index} has no projection.")
        return self._add(f"{config.type}{index}", layer, port)

    def _addto(self) -> str:
        total = self._add("sum", layers.Sum(self._size, len(self._inputs)), *self._ports())
        return self._activated(self._biased(total))

    def _concat(self) -> str:
        widths = [self._width(index) for index in range(len(self._inputs))]
        return self._activated(self._add("concat", layers.Concat(widths), *self._ports()))

    def _concat2(self) -> str:
        widths = [link.proj_conf.output_size for link in self._config.inputs]
        parts = map(self._projection, range(len(widths)))
        return self._activated(self._biased(self._add("concat", layers.Concat(widths), *parts)))

    def _pool(self) -> str:
        config, (port,) = self._config, self._ports()
        strategy = config.average_strategy or "average"
        check_choice("average_strategy", strategy, _AVERAGES)
        edge = "first" if config.select_first else "last"
        mode = {"max": "max", "average": _AVERAGES[strategy], "seqlastins": edge}[self._kind]
        if self._lowering.levels.is_row(self._name):
            pool = sequences.PaddleRootPool() if mode == "root" else layers.Pool(mode, literal=True)
            pooled = self._add("pool", pool, port)
        else:
            stride = max(config.seq_pool_stride, 0)
            spans = self._lowering.spans(self._inputs[0], port, stride, mode == "first")
            pooled = self._add("pool", sequences.PaddleWindowPool(mode), port, spans)
        return self._activated(self._biased(pooled))

    def _expand(self) -> str:
        rows, like = self._ports()
        if self._config.trans_type != "seq":
            return self._biased(self._add("repeat", PaddleRepeat(self._width(0)), rows, like))
        spans = self._lowering.spans(self._inputs[1], like)
        layer = sequences.PaddleWindowExpand(self._width(0))
        return self._biased(self._add("repeat", layer, rows, like, spans))

    def _scaling(self) -> str:
        return self._add("scaling", frames.PaddleScaling(), *self._ports())

    def _slope_intercept(self) -> str:
        line = frames.PaddleLine(self._config.slope, self._config.intercept)
        return self._add("line", line, *self._ports())

    def _featmap_expand(self) -> str:
        width, count = self._width(0), self._config.num_filters
        if not count or width * count != self._size:
            raise ConfigError(f"{count} times its input's {width} is not its size, {self._size}.")
        by_column = self._config.user_arg == "as_col_vec"
        parts = [(k, k + 1) for k in range(width)] if by_column else [(0, width)]
        layer = frames.PaddleColumns(width, [part for part in parts for _ in range(count)])
        return self._activated(self._add("repeat", layer, *self._ports()))

    def _batch_norm(self) -> str:
        if self._survey.scopes[self._name] != ROOT or self._lowering.levels.is_row(self._name):
            raise ConfigError("batch_norm is not supported in a group or after pooling.")
        layer = sequences.PaddleBatchNorm(self._size, self._config.epsilon)
        port = self._add("norm", layer, self._ports()[0])
        port = self._add("scale", layers.Scale(self._size, ids={"scale": self._weight(0)}), port)
        return self._activated(self._biased(port))

    def _cos(self) -> str:
        cosine = frames.PaddleCosine(self._width(0), self._config.cos_scale)
        return self._add("cosine", cosine, *self._ports())

    def _maxid(self) -> str:
        if self._config.beam_size > 1 and self._name not in self._survey.choices.values():
            raise ConfigError("maxid with a beam_size is not supported.")
        return self._add("maxid", frames.PaddleMaxId(self._width(0)), *self._ports())

    def _unit(self, cls: Any, activations: int, weighted: bool = True, **options: Any) -> str:
        config = self._config
        functions = (config.active_gate_type, config.active_state_type)[: activations - 1]
        ids = {"weight": self._weight(0)} if weighted else {}
        ids |= {"bias": self._bias} if self._bias else {}
        unit = cls(self._size, config.active_type, bool(self._bias), *functions, ids=ids, **options)
        return self._add("cell", unit, *self._ports())

    def _cell(self) -> str:
        kinds = {
            "recurrent": (cells.PaddleRNN, 1),
            "gated_recurrent": (cells.PaddleGRU, 2),
            "lstmemory": (cells.PaddleLSTM, 3),
        }
        return self._unit(*kinds[self._kind], reverse=self._config.reversed)

    def _gru_step(self) -> str:
        return self._unit(cells.PaddleGRUStep, 2)

    def _lstm_step(self) -> str:
        return self._unit(cells.PaddleLSTMStep, 3, weighted=False)

    def _get_output(self) -> str:
        (step,), (port,) = self._inputs, self._ports()
        argument = self._config.inputs[0].input_layer_argument
        if (self._survey.types[step], argument) != ("lstm_step", "state"):
            raise ConfigError(f"only the 'state' of an lstm_step can be read, not {argument!r}.")
        cell = f"{step}/cell" if f"{step}/cell" in self._lowering.layers else port
        return f"{cell}[2]"

    def _cost(self) -> str:
        kind, config, ports = self._kind, self._config, self._ports()
        weighted = len(ports) > {"sum_cost": 1, "rank-cost": 3}.get(kind, 2)
        logits = self._lowering.logits.get(self._inputs[0]) if kind == costs.CROSS_ENTROPY else None
        if logits:
            # A copy that only the loss reads is fused with it; unread probabilities cost nothing.
            loss = layers.SoftmaxCrossEntropy(self._width(0), literal=True)
            if type(affine := self._lowering.layers.get(logits)) is layers.Affine:
                sources = [link[0] for link in self._lowering.feeds[logits]]
                logits = self._add("logits", affine, *sources)
            ports.append(self._add("loss", loss, logits, ports[1]))
        constants = {
            "huber_regression": config.delta,
            costs.SELF_NORMALISED: config.softmax_selfnorm_alpha,
        }
        coeff = 1.0 if kind in ("rank-cost", "sum_cost") else config.coeff
        cost = costs.PaddleCost(
            kind, self._width(0), coeff, constants.get(kind, 0.0), weighted, bool(logits)
        )
        return self._add("cost", cost, *ports)

    def _crf(self) -> str:
        ports, ids = self._ports(), {"weight": self._weight(0)}
        crf = costs.PaddleCRF(self._width(0), self._config.coeff, len(ports) > 2, ids=ids)
        return self._add("crf", crf, *ports)

    def _ctc(self) -> str:
        ctc = costs.PaddleCTC(
            self._width(0), self._width(0) - 1, True, self._config.norm_by_times, literal=True
        )
        return self._add("ctc", ctc, *self._ports())

    def _warp_ctc(self) -> str:
        ctc = costs.PaddleCTC(
            self._width(0), self._config.blank, False, self._config.norm_by_times, literal=True
        )
        return self._add("ctc", ctc, *self._ports())

    def _crf_decoding(self) -> str:
        scores, *label = self._ports()
        viterbi = costs.PaddleViterbi(self._width(0), ids={"weight": self._weight(0)})
        best = self._add("viterbi", viterbi, scores)
        if label:
            self._add("errors", frames.PaddleDiffers(1), best, *label)
        return best
