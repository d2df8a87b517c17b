"""What `exclude=` names, on either side."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from nerv_jax.errors import MissingKeyError, nearest
from nerv_jax.params.ids import Patterns


class Exclusions:
    """Names or globs. The name of a layer or module stands for all that is inside it."""

    def __init__(self, patterns: Patterns | None) -> None:
        self._patterns = [patterns] if isinstance(patterns, str) else list(patterns or ())

    def covers(self, *names: str) -> bool:
        """Whether any of `names` is excluded."""
        return any(_covers(pattern, name) for pattern in self._patterns for name in names)

    def check_used(self, names: Iterable[str]) -> None:
        """Refuse a pattern that names nothing."""
        known = set(names)
        for pattern in self._patterns:
            if not any(_covers(pattern, name) for name in known):
                raise MissingKeyError(
                    f"exclude= has {pattern!r}, which names no layer, module or parameter."
                    f"{nearest(pattern, known)}"
                )


def _covers(pattern: str, name: str) -> bool:
    is_inside = name.startswith(tuple(pattern + sign for sign in "./["))
    return bool(name) and (name == pattern or is_inside or fnmatchcase(name, pattern))
