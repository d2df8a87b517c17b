"""Features through a model, as Kaldi's `nnet-forward` and TNet's `TFeaCat` do it."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nerv_jax.errors import DataError, NervWarning, UsageError, check_count
from nerv_jax.files.paths import PathLike
from nerv_jax.layers import Sigmoid, Softmax
from nerv_jax.model import Model
from nerv_jax.progress import progress_bar
from nerv_jax.toolkits.speech import models, streaming
from nerv_jax.toolkits.speech.features import reading
from nerv_jax.toolkits.speech.features.streams import Utterance
from nerv_jax.toolkits.speech.features.writing import write_utterances
from nerv_jax.toolkits.speech.layers.tnet import BlockSoftmax
from nerv_jax.toolkits.speech.priors import LOG_FLOOR, log_priors

_OUTPUT_FORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "no_softmax": lambda y: y,
    "apply_log": lambda y: np.log(y + np.float32(LOG_FLOOR)),
    "log_posterior": np.log,
    "gmm_bypass": lambda y: np.sqrt(-2 * np.log(y)),
}
_NO_LOGITS = (
    "The model gives probabilities, and has no final softmax that could be left out. For log "
    "posteriors, give apply_log (--apply-log) and not no_softmax."
)


def forward(
    model: Model | PathLike,
    features: reading.Features,
    out: PathLike | None = None,
    *,
    feature_transform: Model | PathLike | None = None,
    no_softmax: bool = False,
    apply_log: bool = False,
    class_frame_counts: PathLike | Sequence[float] | None = None,
    prior_scale: float = 1.0,
    prior_floor: float = 1e-10,
    start_frm_ext: int = 0,
    end_frm_ext: int = 0,
    log_posterior: bool = False,
    gmm_bypass: bool = False,
    overwrite: bool = False,
    allow_commands: bool = False,
    progress: bool = True,
) -> Iterator[tuple[str, np.ndarray]] | None:
    """Run each utterance, and write the outputs to `out`; without `out`, iterate over them.

    Outputs are `(key, [time, dim])`, in order. Memory does not grow with their number.

    Args:
        features: what `read_features` takes, or arrays `[time, dim]` by key.
        out: what `write_features` takes.
        feature_transform: a network to apply first.
        no_softmax: leave out a final softmax.
        apply_log: give `ln(y + 1e-20)`.
        class_frame_counts: a Kaldi vector, a table, or the numbers. `prior_scale` times the log of
            each class's share is subtracted from the logits or the log posteriors, so a final
            softmax implies `apply_log`. A class whose share is below `prior_floor` is disabled.
        start_frm_ext: frames of context to add before each utterance and drop from its output;
            `end_frm_ext` adds them after it. A range of an HTK file gets its real neighbours.
        log_posterior: give `ln y`.
        gmm_bypass: give `sqrt(-2 ln y)`.
        allow_commands: run the shell commands in specifiers and in script files.
    """
    asked = (no_softmax, apply_log, log_posterior, gmm_bypass)
    forms = [name for name, is_asked in zip(_OUTPUT_FORMS, asked, strict=True) if is_asked]
    if len(forms) > 1:
        flags = " and ".join("--" + name.replace("_", "-") for name in forms)
        raise UsageError(f"{' and '.join(forms)} ({flags}) exclude each other. Choose one.")
    check_count("start_frm_ext", start_frm_ext, least=0)
    check_count("end_frm_ext", end_frm_ext, least=0)
    main = models.as_model(model)
    transform = models.as_transform(feature_transform, main)
    port = models.output_port(main.network)
    last, before_last = models.source_of(main.network, port)
    has_softmax = isinstance(last, Softmax | BlockSoftmax)
    priors = None
    if class_frame_counts is not None:
        if gmm_bypass:
            raise UsageError("Log priors cannot be subtracted from gmm_bypass. Leave one out.")
        width = models.width_at(main.network, port)
        priors = np.float32(prior_scale) * log_priors(class_frame_counts, width, prior_floor)
        if has_softmax and not forms:
            forms = ["apply_log"]
    takes_log = bool(forms) and not no_softmax
    expects_logits = not has_softmax and not takes_log and (no_softmax or priors is not None)
    if expects_logits and priors is not None and isinstance(last, Sigmoid):
        raise UsageError(_NO_LOGITS)
    if no_softmax and not has_softmax:
        message = "The model does not end in a softmax, so no_softmax removes nothing."
        warnings.warn(message, NervWarning, stacklevel=2)

    def finished(one: Utterance, y: np.ndarray) -> Utterance:
        y = y[start_frm_ext : len(y) - end_frm_ext]
        _check(np.isfinite(y), one.key, "The model gives NaN or infinity", "Check its features.")
        if expects_logits and _are_distributions(y):
            raise UsageError(_NO_LOGITS)
        if takes_log:
            with np.errstate(divide="ignore", invalid="ignore"):
                y = _OUTPUT_FORMS[forms[0]](y)
            _check(~np.isnan(y), one.key, "The output is no probability", f"Leave out {forms[0]}.")
        return one._replace(frames=y if priors is None else y - priors)

    def outputs() -> Iterator[Utterance]:
        context = start_frm_ext, end_frm_ext
        given = reading.read_utterances(features, context, allow_commands=allow_commands)
        fitting = models.fitting(given, reading.name_of(features), main, transform)
        stream = models.transformed(transform, ((one, one.frames) for one in fitting))
        results = streaming.run(main, stream, before_last if no_softmax and has_softmax else port)
        with progress_bar("forward", None, unit=" frames", show=progress, delay=2.0) as bar:
            one = None
            for one, y in results:
                yield finished(one, y)
                bar.update(len(y))
        if one is None:
            raise DataError(f"{reading.name_of(features)}: there are no utterances.")

    if out is None:
        return ((one.key, one.frames) for one in outputs())
    write_utterances(out, outputs(), overwrite=overwrite, allow_commands=allow_commands)
    return None


def _are_distributions(y: np.ndarray) -> bool:
    """Whether each frame is one or more, as from softmaxes within a block array."""
    if not y.size or y.min() < 0 or y.max() > 1:
        return False
    sums = y.sum(axis=1)
    return bool(sums[0] > 0.5 and np.allclose(sums, round(sums[0]), rtol=1e-4))


def _check(good: np.ndarray, key: str, fault: str, repair: str) -> None:
    if not good.all():
        raise DataError(f"{fault} in frame {np.argmin(good.all(axis=1))} of {key!r}. {repair}")
