"""The files of an export: their names, what is refused, and the compilers that take them."""

import re
import sys

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import nerv_jax as nj
from nerv_jax.errors import TargetExistsError, UsageError
from nerv_jax.exporting.standalone import source, wasm
from tests.serve.test_kernel import initialised, wide
from tests.standalone.programs import STRICT, ZIG, Program, in_node, joined, needs, run
from tests.support import L, assert_close, contents, normal

ODD = 'a"; #?*%2F é'


def small():
    return initialised(L.Affine(2, 2))


@pytest.mark.parametrize(
    ("stem", "name"),
    [("vad", "vad"), ("Wake-word.v2", "Wake_word_v2"), ("8 kHz", "model_8_kHz"), ("_é__x", "e_x")],
)
def test_names_come_from_the_stem(stem, name):
    assert source.identifier(stem) == name


@given(st.text(), st.text())
def test_any_stem_with_a_letter_gives_an_identifier(before, after):
    assert re.fullmatch("[A-Za-z][A-Za-z0-9_]*", source.identifier(f"{before}x{after}"))


@needs("gcc", "ziglang", "node")
def test_names_of_files_and_layers_never_become_code(tmp_path):
    layer = "*/ #error é \\"
    network = nj.sequential(**{layer: L.Affine(2, 2)})
    model, x = nj.Model(network, network.init(jax.random.key(0))), normal(0, 3, 2)
    text, binary = tmp_path / f"{ODD}.c", tmp_path / f"{ODD}.wasm"
    for path in (text, binary):
        nj.export(path, model)
    for path in tmp_path.iterdir():
        assert b"#error \xc3" not in path.read_bytes() and ODD.encode() not in path.read_bytes()
    for results in (Program([text], ["gcc", *STRICT])(text, [[x]]), in_node(binary, [[x]])):
        assert_close(joined(results), model.predict([x]))


def rare(x):
    return lax.lgamma(2 + x * x)


def printing(x):
    jax.debug.print("{}", x)
    return x


def rare_cell():
    return L.Recurrent(lambda _, h, x: (jax.jit(rare)(h + x),) * 2, 2, 2)


@pytest.mark.parametrize(
    ("layer", "name", "options", "message"),
    [
        (L.Lambda(rare, 2), "m.c", {}, r"Layer 'layer2' uses the operation lgamma.*test_files.py"),
        (rare_cell(), "m.c", {}, "Layer 'layer2' uses the operation lgamma"),
        (L.Lambda(printing, 2), "m.c", {}, "Layer 'layer2' uses the operation debug_"),
        (L.Lambda(lambda x: x * 1j, 2), "m.c", {}, "complex64"),
        (L.Bidirectional(L.GRU(2, 2)), "m.c", {}, "Layer 'layer2' .* cannot stream"),
        (L.Tanh(), "模型.c", {}, "Give it a Latin letter or a digit"),
        (L.Tanh(), "m.c", {"precision": "int4"}, "precision .*int8"),
        (L.Tanh(), "m.onnx", {"precision": "int8"}, "Only .c and .wasm files take"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_no_file(layer, name, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        nj.export(tmp_path / "new" / name, initialised(L.Affine(2, 2), layer), **options)
    assert not any(tmp_path.iterdir())


def test_both_files_are_written_or_neither(tmp_path):
    (tmp_path / "m.h").write_text("the user's own")
    (tmp_path / "n.h").mkdir()
    before = contents(tmp_path)
    with pytest.raises(TargetExistsError, match=r"m\.h exists"):
        nj.export(tmp_path / "m.c", small())
    with pytest.raises(TargetExistsError, match=r"n\.h is a folder"):
        nj.export(tmp_path / "n.c", small(), overwrite=True)
    assert contents(tmp_path) == before
    nj.export(tmp_path / "m.c", small(), overwrite=True)
    assert (tmp_path / "m.c").read_text().startswith((tmp_path / "m.h").read_text())


@needs("ziglang")
def test_without_a_working_zig_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(wasm, "_OPTIONS", ["-target", "nowhere"])
    with pytest.raises(UsageError, match=r"(?s)Zig could not build it.*nowhere"):
        nj.export(tmp_path / "m.wasm", small())
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(UsageError, match=r"nerv-jax\[wasm\]"):
        nj.export(tmp_path / "m.wasm", small())
    assert not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "wide.c"
    nj.export(path, wide(), precision="int8")
    return path


@pytest.mark.slow
@needs("ziglang")
@pytest.mark.parametrize(
    ("options", "magic"),
    [
        ("-target x86_64-windows-gnu -mcpu=x86_64_v3", b"\x64\x86"),
        ("-target aarch64-macos", b"\xcf\xfa\xed\xfe"),
        ("-target thumb-linux-musleabihf -mcpu=cortex_m4+vfp4d16sp", b"\x7fELF"),
    ],
)
def test_it_compiles_for_other_systems(exported, options, magic):
    built = exported.with_suffix(".o")
    run(*ZIG, *options.split(), *STRICT, "-O0", "-c", exported, "-o", built)
    assert built.read_bytes().startswith(magic)


@pytest.mark.slow
@needs("gcc", "nm")
def test_it_has_no_global_state_no_large_stack_and_no_calls_but_copies(exported):
    built = exported.with_suffix(".o")
    run("gcc", *STRICT, "-O2", "-march=native", "-Wstack-usage=4096", "-c", exported, "-o", built)
    symbols = [line.split()[-2:] for line in run("nm", built).decode().splitlines()]
    assert {name for kind, name in symbols if kind not in "rtU"} == {
        f"wide_{name}" for name in ("reset", "run", "flush")
    }
    calls = {name for kind, name in symbols if kind == "U"}
    assert calls <= {"memcpy", "memmove", "memset", "__stack_chk_fail"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param(["tcc", "-Wall", "-Werror"], marks=needs("tcc")),
        pytest.param(["gcc", *STRICT, "-O2", "-march=native", "-ffast-math"], marks=needs("gcc")),
    ],
    ids=["a compiler without vectors", "fast math"],
)
def test_other_builds_give_the_same(exported, compiler):
    x = normal(0, 9, 37)
    found = joined(Program([exported], compiler)(exported, [[x]]))
    assert_close(found, [wide().stream(precision="int8")(x)], 3e-3)


@pytest.mark.slow
@needs("gcc", "g++")
def test_a_program_in_cpp_branches_a_state_and_works_in_place(tmp_path):
    model, x = initialised(L.Splice(1, [-1, 0]), L.GRU(2, 1)), np.arange(600)[:, None] / 600
    nj.export(tmp_path / "amp.c", model)
    (tmp_path / "main.cc").write_text("""
        #include <cstdio>
        #include "amp.h"
        #include "amp.h"
        int main() {
          float sound[600];
          for (int n = 0; n < 600; n++) sound[n] = n / 600.f;
          amp_state first{};
          amp_run(&first, sound, 100, sound);
          amp_state branch = first;
          amp_reset(&first);
          amp_run(&branch, sound + 100, 500, sound + 100);
          for (float sample : sound) std::printf("%.8g ", sample);
        }
    """)
    run("gcc", *STRICT, "-c", "amp.c", cwd=tmp_path)
    run("g++", *STRICT[1:], "main.cc", "amp.o", cwd=tmp_path)
    assert_close(np.array(run(tmp_path / "a.out").split(), float), model(x)[:, 0])
