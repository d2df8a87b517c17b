"""The C functions that a program calls, round a plan's kernels, and their header."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from nerv_jax.errors import UsageError
from nerv_jax.exporting.standalone.plan import OUTPUTS, Plan, Port
from nerv_jax.native.emit.c.kernels import source_of
from nerv_jax.native.emit.c.pieces import type_name
from nerv_jax.native.kernel import over
from nerv_jax.native.target import LINE

_HEADER = """\
/* A stream of one sequence, written by nerv-jax. It allocates nothing and has no global state. */
#ifndef {NAME}_NERV_H
#define {NAME}_NERV_H

#include <stdint.h>

{sizes}
#define {NAME}_LOOK_AHEAD {look_ahead}

#ifdef __cplusplus
extern "C" {{
#endif

/* Plain data: copy it to branch. All zeros start a sequence. */
typedef struct {name}_state {{
  union {{ uint64_t words[{state_words}]; float floats[{state_words} * 2]; }} kept;
  int32_t waiting;
  unsigned char work[{work_bytes}]; /* holds nothing between calls */
}} {name}_state;

/* Starts a sequence, and drops any frames that wait. */
void {name}_reset({name}_state *state);

/* Takes [frames][size] an input, and gives how many frames it wrote to each output, which needs
   room for `frames`. Gives -1, and changes nothing, if an id is out of range or frames < 0. */
int {name}_run({name}_state *state, {inputs}, int frames, {outputs});

/* Ends the sequence, and gives how many frames had waited: at most {NAME}_LOOK_AHEAD. */
int {name}_flush({name}_state *state, {outputs});

#ifdef __cplusplus
}}
#endif
#endif
"""

_FUNCTIONS = """
#define CAPACITY {capacity}
#define STAGE_OF(state) (state->work + (0 - (uintptr_t)state->work) % {line})

#define COPY(type, to, from, size) \\
  for (count k = 0; k < (size); k++) ((type##_stored *)(void *)(to))[k] = (from)[k]

static void clear(void *place, count size) {{
  for (count n = 0; n < size; n++) ((u8 *)place)[n] = 0;
}}

/* The frames on the stage. Their outputs begin at frame `first`. */
static void advance({name}_state *state, count frames, count first, {outputs}) {{
  u8 *stage = STAGE_OF(state);
  count rounding = get_rounding(), flushing = rounding | FLUSHING;
  if (flushing != rounding) set_rounding(flushing);
  kernel(frames, stage + {stage_bytes}, (u8 *)&state->kept, stage, {results});
  if (flushing != rounding) set_rounding(rounding);
}}

void {name}_reset({name}_state *state) {{
  clear(&state->kept, sizeof state->kept);
  state->waiting = 0;
}}

int {name}_run({name}_state *state, {inputs}, int frames, {outputs}) {{
  u8 *stage = STAGE_OF(state);
  count ready = 0;
  if (frames < 0) return -1;
{checks}\
  for (count done = 0, size; done < frames; done += size) {{
    count early = {NAME}_LOOK_AHEAD - state->waiting; /* frames that will give nothing yet */
    size = frames - done < CAPACITY ? frames - done : CAPACITY;
    if (early > 0 && early < size) size = early;
{staging}\
    advance(state, size, ready, {output_names});
    if (early > 0) state->waiting += (i32)size;
    else ready += size;
  }}
  return (int)ready;
}}

int {name}_flush({name}_state *state, {outputs}) {{
  int ready = 0;
{draining}\
  {name}_reset(state);
  return ready;
}}
"""

_CHECK = """\
  for (count n = 0; n < {count}; n++)
    if ({port}[n] < {least} || {port}[n] >= {NAME}_{PORT}_IDS) return -1;
"""
_COPY = "    COPY({type}, stage + {offset}, {port} + done * {size}, size * {size});\n"
_REPEAT = """\
    for (count n = 0; n < size; n++) COPY({type}, stage + {offset} + n * {bytes}, {port}, {size});
"""
_DRAIN = """\
  u8 *stage = STAGE_OF(state);
  clear(stage, {offset});
  for (i32 drained = 1; state->waiting && drained <= {NAME}_LOOK_AHEAD; drained++) {{
    AT(i32, stage + {offset}) = drained;
    advance(state, 1, ready, {output_names});
    ready += drained > {NAME}_LOOK_AHEAD - state->waiting;
  }}
"""


def identifier(stem: str) -> str:
    """The start of each name in the header."""
    letters = "".join(
        c for c in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(c)
    )
    name = "_".join(re.findall("[A-Za-z0-9]+", letters))
    if not name:
        raise UsageError("The names in C come from the file's. Give it a Latin letter or a digit.")
    return f"model_{name}" if name[0].isdigit() else name


def header(plan: Plan, name: str) -> str:
    return _HEADER.format(**_fields(plan, name))


def source(plan: Plan, name: str) -> str:
    """It repeats the header, so that no file's name has to be spelt in C."""
    fields = _fields(plan, name)
    staging, checks = "", ""
    for port, offset in zip(plan.inputs, plan.staged, strict=False):
        own = fields | {"port": port.name, "PORT": port.name.upper(), "size": port.size}
        own |= {"offset": offset, "bytes": port.size * port.dtype.itemsize}
        staging += (_COPY if port.moves else _REPEAT).format(type=type_name(port.dtype), **own)
        if port.id_range:
            count = "frames" if port.moves else "(frames > 0)"
            checks += _CHECK.format(count=count, least=port.id_range[0], **own)
    if plan.look_ahead:
        staging += f"    clear(stage + {plan.staged[-1]}, 4 * size);\n"
        draining = _DRAIN.format(offset=plan.staged[-1], **fields)
    else:
        draining = "".join(f"  (void){port.name};\n" for port in plan.outputs)
    results = ", ".join(f"(u8 *)({port.name} + first * {port.size})" for port in plan.outputs)
    functions = _FUNCTIONS.format(
        capacity=plan.capacity, line=LINE, stage_bytes=plan.stage_bytes, results=results,
        checks=checks, staging=staging, draining=draining, **fields,
    )  # fmt: skip
    kernels = source_of(plan.variants, OUTPUTS + len(plan.outputs))
    return f"{header(plan, name)}\n{kernels}{functions}"


def _fields(plan: Plan, name: str) -> dict[str, object]:
    sizes = []
    for port in (*plan.inputs, *plan.outputs):
        macro = f"#define {name.upper()}_{port.name.upper()}"
        note = "" if port.moves else " /* one frame for the whole sequence, given with each call */"
        sizes.append(f"{macro}_SIZE {port.size}{note}")
        if port.id_range:
            sizes.append(
                f"{macro}_IDS {port.id_range[1]} /* from {port.id_range[0]} to below this */"
            )
    return {
        "name": name,
        "NAME": name.upper(),
        "sizes": "\n".join(sizes),
        "look_ahead": plan.look_ahead,
        "state_words": over(plan.state_bytes, 8),
        "work_bytes": plan.work_bytes,
        "inputs": _parameters(plan.inputs, "const "),
        "outputs": _parameters(plan.outputs, ""),
        "output_names": ", ".join(port.name for port in plan.outputs),
    }


def _parameters(ports: Sequence[Port], qualifier: str) -> str:
    return ", ".join(f"{qualifier}{_element(port.dtype)} *{port.name}" for port in ports)


def _element(dtype: np.dtype) -> str:
    return {"float32": "float", "bool": "uint8_t"}.get(dtype.name, f"{dtype.name}_t")
