"""Strongly connected components. SciPy's would add a tenth to a short job, by its import."""

from collections.abc import Iterator, Mapping, Sequence


def component_numbers(sources: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """A number for each name, which it shares with those on a cycle with it. Kosaraju's way."""
    readers: dict[str, list[str]] = {name: [] for name in sources}
    for name, own in sources.items():
        for source in own:
            readers[source].append(name)
    seen: set[str] = set()
    order = [found for name in sources for found in _finished(name, sources, seen)]
    seen = set()
    return {
        found: number
        for number, name in reversed(list(enumerate(order)))
        for found in _finished(name, readers, seen)
    }


def _finished(start: str, edges: Mapping[str, Sequence[str]], seen: set[str]) -> Iterator[str]:
    """The unseen names that `start` reaches, each after those that it leads to."""
    path = [] if start in seen else [(start, iter(edges[start]))]
    seen.add(start)
    while path:
        following = next((name for name in path[-1][1] if name not in seen), None)
        if following is None:
            yield path.pop()[0]
        else:
            seen.add(following)
            path.append((following, iter(edges[following])))
