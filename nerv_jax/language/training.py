"""From text files and a recipe to a run folder that holds a language model."""

import logging
import warnings
from collections.abc import Callable, Iterable

import jax

from nerv_jax.config.classes import TrainerConfig
from nerv_jax.config.recipe import find_config
from nerv_jax.data import counting
from nerv_jax.data.batch import Batches
from nerv_jax.data.corpus import Corpus, check_known, is_mostly_unknown
from nerv_jax.data.packing import pack_sequences
from nerv_jax.data.stream import chunk_stream
from nerv_jax.data.vocabulary import FILE_NAME, Subwords, Vocabulary
from nerv_jax.decode.language import INDEPENDENT
from nerv_jax.errors import DataError, NervWarning, UsageError
from nerv_jax.files.paths import PathLike, existing, local, os_errors
from nerv_jax.files.text import read_lines
from nerv_jax.formats import run_layout as layout
from nerv_jax.params.blocks import blocks
from nerv_jax.train.fit import Stopping, fit
from nerv_jax.train.run_folder import RunFolder, open_run
from nerv_jax.train.state import History, Report, TrainState
from nerv_jax.train.trainer import Trainer

_LOG = logging.getLogger("nerv_jax")
_EVALUATION_FRAMES = 1024
_EVALUATION_SLOTS = 16


def train_language_model(
    train: PathLike,
    valid: PathLike | None = None,
    *,
    out: PathLike,
    config: TrainerConfig | PathLike | None = None,
    settings: Iterable[str] = (),
    resume: bool = False,
    tune: bool = False,
    callback: Callable[[TrainState, Report], object] | None = None,
) -> History:
    """Train on a text file with one sentence a line, and keep the run in the folder `out`.

    `config` is a `TrainerConfig`, its file, or a recipe's name; by default the recipe "default",
    or the run's own when resuming. `settings` are `KEY=VALUE` changes to it. `tune` begins with
    `Trainer.tune`. What it finds in the text goes to the logger "nerv_jax".
    """
    for path in filter(None, (train, valid)):
        if not existing(path).is_file():
            raise UsageError(
                f"{path} is a folder or a pipe. Name a text file, which may be gzipped."
            )
    stored = local(out) / layout.CONFIG
    if not isinstance(config, TrainerConfig):
        with os_errors(out, "read"):
            config = config or (stored if resume and stored.exists() else "default")
        config = TrainerConfig.from_file(find_config(config))
    config = config.override(settings)
    stopping = Stopping(config.run.epochs, config.run.patience or None, callback)
    with open_run(out, resume=resume, tensorboard=config.run.tensorboard) as folder:
        vocabulary = _vocabulary(config, train, folder)
        train_corpus = _corpus(train, vocabulary, folder)
        train_data = _training_batches(config, train_corpus, train)
        independent = config.text.independent_sentences
        valid_data = None
        if valid is not None:
            corpus = _corpus(valid, vocabulary, folder)
            _warn_of_unlearnt_unknowns(train_corpus, corpus, vocabulary, valid)
            valid_data = evaluation_batches(corpus, independent, config.run.eval_batch_size)
        if config.model_config.has("language_model"):
            config = config.override([f"vocab_size={len(vocabulary)}"])
        trainer = Trainer.from_config(config)
        state = trainer.init(jax.random.key(config.seed))
        _LOG.info(f"model: {sum(value.size for value in state.params.values()):,} parameters")
        folder.model_metadata = {INDEPENDENT: independent}
        versioned = config.replace(format_version=config.format_version)
        folder.keep(layout.CONFIG, versioned.to_toml().encode())
        if folder.has_checkpoint and stored.exists():
            folder.changes_settings = not _trains_alike(TrainerConfig.from_file(stored), versioned)
        folder.keep(FILE_NAME, vocabulary.to_json())
        if isinstance(vocabulary, Subwords):  # for the programs that will serve the model
            folder.keep(vocabulary.tokenizer.file_name, vocabulary.tokenizer.content)
        trainer.share_tuning(folder, next(iter(train_data)) if tune else None)
        training = trainer.training_on(train_data, valid_data)
        return fit(training, state, stopping, folder, config.run.checkpoint_minutes)[1]


def evaluation_batches(corpus: Corpus, independent: bool, slots: int = 0) -> Batches:
    """Every token of `corpus`. A stream is by default one slot, so that no context is lost."""
    slots = min(slots or (_EVALUATION_SLOTS if independent else 1), corpus.size)
    steps = min(max(_EVALUATION_FRAMES // slots, 16), 256)
    if independent:
        return pack_sequences(corpus, slots, steps)
    return chunk_stream(corpus.tokens, slots, steps)


def _trains_alike(old: TrainerConfig, new: TrainerConfig) -> bool:
    """Whether two configs differ at most in `run`, which says how long to train and how to save."""
    return old.replace(run=None) == new.replace(run=None)


def _vocabulary(config: TrainerConfig, train: PathLike, folder: RunFolder) -> Vocabulary:
    text = config.text
    if text.vocabulary_file:
        fitting = [Vocabulary.load(_file_or_copy(text.vocabulary_file, folder), text.unit)]
    else:
        counts = counting.count_tokens(read_lines(train), Vocabulary([], text.unit).split)
        may_choose = text.learn_unknown and text.unit == "word" and not text.has("min_count")
        # The second is what a run has that began without `learn_unknown`.
        limits = [2, 1] if may_choose and counting.lacks_unknowns(counts) else [text.min_count]
        once = sum(count == 1 for count in counts.values())
        if is_mostly_unknown(once, counts.total() - counts[counting.EOS]):
            limits.reverse()
        fitting = [
            Vocabulary(counting.ranked_words(counts, text.max_words or None, limit), text.unit)
            for limit in limits
        ]
    vocabulary = Vocabulary.load(folder.path) if folder.has_checkpoint else fitting[0]
    if vocabulary not in fitting:
        raise UsageError(
            f"Cannot resume {folder.path}: it has {vocabulary}, but this text and these settings "
            f"give another, {fitting[0]}. Use the run's own text and settings, or keep its "
            f"vocabulary with text.vocabulary_file={folder.path / FILE_NAME}."
        )
    _LOG.info(f"vocabulary: {len(vocabulary):,} {vocabulary.unit}s")
    return vocabulary


def _file_or_copy(file: str, folder: RunFolder) -> PathLike:
    """A run goes on with its own copy where the file that it began with is gone."""
    config = folder.path / layout.CONFIG
    with os_errors(file, "read"):
        has_copy = folder.has_checkpoint and config.exists() and not local(file).exists()
    is_own = has_copy and TrainerConfig.from_file(config).text.vocabulary_file == file
    return folder.path if is_own else file


def _corpus(path: PathLike, vocabulary: Vocabulary, folder: RunFolder) -> Corpus:
    with folder.cache() as cache:
        corpus = Corpus.read(path, vocabulary, cache=cache)
    unknown = f"{corpus.unknown / corpus.size:.2%} unknown (read as {counting.UNKNOWN})"
    _LOG.info(f"{path}: {corpus.size:,} tokens, {unknown}")
    if not folder.has_checkpoint:  # a run goes on with the vocabulary that it has
        check_known(corpus, path)
    return corpus


def _warn_of_unlearnt_unknowns(
    train: Corpus, valid: Corpus, vocabulary: Vocabulary, path: PathLike
) -> None:
    def unknowns(corpus: Corpus) -> int:  # those that the text itself writes as <unk> too
        parts = blocks(corpus.tokens)
        return sum(int((part == vocabulary.unknown_id).sum()) for (part,) in parts)

    if not train.unknown and (count := unknowns(valid)) and not unknowns(train):
        repair = "Leave rare ones out of the vocabulary, as with min_count=2."
        if isinstance(vocabulary, Subwords):
            repair = "Use a tokenizer that falls back on bytes."
        warnings.warn(
            f"{path} has unknown {vocabulary.unit}s ({count / valid.size:.2%} of its tokens), and "
            f"the training text has none. The model will learn that {counting.UNKNOWN} never "
            f"comes, so the validation perplexity may rise. {repair}",
            NervWarning,
            stacklevel=3,
        )


def _training_batches(config: TrainerConfig, corpus: Corpus, path: PathLike) -> Batches:
    options = config.optimization_config
    sizes = options.batch_size, options.chunk_size
    if corpus.size < options.batch_size:
        raise DataError(
            f"{path} is too short for one batch: it has {corpus.size} tokens, and batch_size is "
            f"{options.batch_size}. Use more text, or set a smaller batch_size."
        )
    if config.text.independent_sentences:
        return pack_sequences(corpus, *sizes, shuffle=True, seed=config.seed)
    return chunk_stream(corpus.tokens, *sizes, jitter=options.chunk_jitter, seed=config.seed)
