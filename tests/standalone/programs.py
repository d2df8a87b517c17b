"""Builds exported C into one program, and streams pieces through it; or through Node."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
SANITISERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
SANITISERS += ["-fno-sanitize-address-use-after-scope"]  # which is slow to compile
ZIG = [sys.executable, "-m", "ziglang", "cc"]
FLUSH, RESET = -100, -101  # in place of a number of frames
_TYPES = {"float": "float32", "uint8_t": "uint8"}

# Each buffer has just its own size, so that the sanitiser sees any access beyond it, and the state
# starts as junk, at the least alignment of its type, and moves between calls.
_CALLER = """
static void call_{name}(void) {{
  char *memory = malloc(sizeof({name}_state) + 8);
  {name}_state *state = memset(memory + 8, 255, sizeof *state);
  {name}_reset(state);
  for (int *frames; *(frames = take(sizeof *frames)) != -102; free(frames)) {{
    int count = *frames > 0 ? *frames : 0, room = *frames == -100 ? {NAME}_LOOK_AHEAD : count;
    void *x[] = {{{inputs}}}, *y[] = {{{outputs}}};
    int ready = 0;
    char *moved = malloc(sizeof *state + 8);
    state = memcpy(moved + 8, state, sizeof *state);
    free(memory), memory = moved;
    if (*frames == -100) ready = {name}_flush(state, {ys});
    else if (*frames == -101) {name}_reset(state);
    else ready = {name}_run(state, {xs}, *frames, {ys});
    fwrite(&ready, sizeof ready, 1, stdout);
    {writes}
    for (size_t n = 0; n < sizeof x / sizeof *x; n++) free(x[n]);
    for (size_t n = 0; n < sizeof y / sizeof *y; n++) free(y[n]);
  }}
  free(memory);
}}
"""
_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static void *take(size_t size) {{
  static int end = -102;
  void *place = malloc(size);
  if (fread(place, 1, size, stdin) == size) return place;
  free(place);
  return &end;
}}
{callers}
int main(int count, char **words) {{
  {choices}
  return count != 2;
}}
"""


def has(*tools):
    """Programs or Python packages."""
    return all(shutil.which(tool) or find_spec(tool) for tool in tools)


def needs(*tools):
    return pytest.mark.skipif(not has(*tools), reason=f"needs {', '.join(tools)}")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert not (done.returncode or done.stderr), done.stderr.decode()[:4000]
    return done.stdout


class Header:
    """What a program learns from it: the name, and each port's type and size."""

    def __init__(self, path):
        self.path, text = path, path.read_text()
        self.name, parameters = re.search(r"int (\w+)_run\((.*)\);", text).groups()
        self.inputs, self.outputs, self.moves = [], [], []
        for kind, port in re.findall(r"(\w+) \*((?:in|out)put\d+)", parameters):
            size, note = re.search(rf"_{port.upper()}_SIZE (\d+)(.*)", text).groups()
            dtype = np.dtype(_TYPES.get(kind, kind.removesuffix("_t")))
            (self.inputs if port.startswith("in") else self.outputs).append((dtype, int(size)))
            self.moves.append(not note)

    def caller(self):
        takes = (
            f"take({t.itemsize * size} * (size_t){'count' if moves else '(count > 0)'})"
            for (t, size), moves in zip(self.inputs, self.moves, strict=False)
        )
        sizes = [dtype.itemsize * size for dtype, size in self.outputs]
        return _CALLER.format(
            name=self.name,
            NAME=self.name.upper(),
            inputs=", ".join(takes),
            outputs=", ".join(f"malloc({size} * (size_t)room)" for size in sizes),
            xs=", ".join(f"x[{n}]" for n in range(len(self.inputs))),
            ys=", ".join(f"y[{n}]" for n in range(len(sizes))),
            writes="\n    ".join(
                f"if (ready > 0) fwrite(y[{n}], {size}, (size_t)ready, stdout);"
                for n, size in enumerate(sizes)
            ),
        )


class Program:
    """Several exported models, linked together."""

    def __init__(self, sources, compiler, emulator=()):
        self._headers = {source: Header(source.with_suffix(".h")) for source in sources}
        self._emulator, folder = emulator, sources[0].parent
        self._path, headers = folder / f"program{id(self)}", self._headers.values()
        main = _MAIN.format(
            callers="".join(h.path.read_text() + h.caller() for h in headers),
            choices="\n  ".join(
                f'if (!strcmp(words[1], "{h.name}")) call_{h.name}();' for h in headers
            ),
        )
        self._path.with_suffix(".c").write_text(main)
        run(*compiler, self._path.with_suffix(".c"), *sources, "-lm", "-o", self._path)

    def __call__(self, source, calls):
        """For each call, which is a list of inputs or a number, its outputs or its error."""
        header, given = self._headers[source], b""
        for call in calls:
            is_piece = not isinstance(call, int)
            frames = len(call[header.moves.index(True)]) if is_piece else call
            given += np.int32(frames).tobytes()
            for x, (dtype, _) in zip(call if frames > 0 else (), header.inputs, strict=False):
                given += np.asarray(x, dtype).tobytes()
        back, results = run(*self._emulator, self._path, header.name, input=given), []
        for _ in calls:
            ready, back, outputs = int(np.frombuffer(back[:4], np.int32)[0]), back[4:], []
            for dtype, size in header.outputs:
                end = max(0, ready) * size * dtype.itemsize
                outputs.append(np.frombuffer(back[:end], dtype).reshape(-1, size))
                back = back[end:]
            results.append(outputs if ready >= 0 else ready)
        return results


def in_node(binary, calls):
    """As `Program`, with a message for an error."""
    pieces = [
        c if isinstance(c, int) else [np.ravel(x).astype(str).tolist() for x in c] for c in calls
    ]
    script = Path(__file__).with_name("caller.mjs")
    back = run("node", script, binary.with_suffix(".mjs"), input=json.dumps(pieces).encode())
    return [
        result
        if isinstance(result, str)
        else [np.array(y["values"], float).reshape(-1, y["size"]) for y in result]
        for result in json.loads(back)
    ]


def in_pieces(inputs, moves, sizes=(1, 0, 2, 1, 5)):
    """The calls that stream a sequence: pieces of these sizes, the rest, and a flush."""
    length = len(inputs[moves.index(True)])
    edges = [*np.cumsum([0, *sizes]).clip(max=length), length]
    return [
        *(
            [x[a:b] if m else x for x, m in zip(inputs, moves, strict=False)]
            for a, b in itertools.pairwise(edges)
        ),
        FLUSH,
    ]


def joined(results):
    return [np.concatenate(port) for port in zip(*results, strict=True)]
