"""The GPU report, rehearsed on the CPU, and the counting of kernels."""

import io
import sys

import pytest

from benchmarks.gpu import report
from benchmarks.gpu.launches import Program

FORWARD = 'metadata={op_name="jit(f)/jvp()/time_steps/while"}'
BACKWARD = 'metadata={op_name="jit(f)/transpose(jvp())/time_steps/dot_general"}'
PROGRAM = f"""HloModule jit_f

%inner (p: f32[2,8]) -> f32[2,8] {{
  %p = f32[2,8]{{1,0}} parameter(0)
  ROOT %t = f32[2,8]{{1,0}} tanh(%p)
}}

%body (s: (f32[2,8], f32[8,8])) -> (f32[2,8], f32[8,8]) {{
  %s = (f32[2,8]{{1,0}}, f32[8,8]{{1,0}}) parameter(0)
  %w = f32[8,8]{{1,0}} get-tuple-element(%s), index=1
  %c = f32[8,8]{{0,1}} copy(%w)
  %g = (f32[2,8]{{1,0}}, s8[64]{{0}}) custom-call(%s, %c), custom_call_target="__cublas$gemm"
  %f = f32[2,8]{{1,0}} fusion(%g), kind=kLoop, calls=%inner
  ROOT %r = (f32[2,8]{{1,0}}, f32[8,8]{{1,0}}) tuple(%f, %w)
}}

ENTRY %main (x: f32[2,8]) -> f32[2,8] {{
  %x = f32[2,8]{{1,0}} parameter(0)
  %a = f32[2,8]{{1,0}} fusion(%x), kind=kLoop, calls=%inner
  %l = (f32[2,8], f32[8,8]) while(%a), body=%body, {FORWARD}, {{"known_trip_count":{{"n":"5"}}}}
  ROOT %b = f32[2,8]{{1,0}} fusion(%l), calls=%inner, {BACKWARD}, {{"kind":"__triton_gemm"}}
}}
"""


def test_kernels_are_counted_by_direction_and_trips():
    program = Program(PROGRAM)
    counts = [program.count(direction) for direction in ("forward", "backward", None)]
    assert counts == [{"product": 5, "other": 10}, {"product": 1}, {"other": 1}]
    assert (program.waits, program.weight_writes(batch=2, least=16)) == (0, 5)
    assert Program(PROGRAM.replace("known_trip_count", "other")).waits == 1


def test_a_section_that_overruns_is_stopped():
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert report.run_section(command, 0.01, io.StringIO()) == "It ran out of time."


def test_a_section_that_fails_keeps_its_results():
    file = io.StringIO()
    assert report.run_section([sys.executable, "-c", "print(1); 1 / 0"], 600, file) == "It failed."
    assert file.getvalue() == "1\n"


@pytest.mark.slow
def test_the_report_refuses_a_cpu(tmp_path, capfd):
    pytest.importorskip("torch")
    with pytest.raises(SystemExit, match="Nothing was measured"):
        report.main(["--sections", "shapes", "--out", str(tmp_path / "report.md")])
    assert "No GPU is seen by JAX" in capfd.readouterr().err
    assert not (tmp_path / "report.md").read_text()


@pytest.mark.slow
def test_a_rehearsal_gives_every_result_in_order(tmp_path):
    pytest.importorskip("torch")
    for name in ("train", "valid"):
        (tmp_path / f"ptb.{name}.txt").write_text("the cat sat <unk>\n" * 300)
    report.main(["--rehearse", "--ptb", str(tmp_path), "--out", str(tmp_path / "report.md")])
    text = (tmp_path / "report.md").read_text()
    results = (
        "A rehearsal", "wired, bfloat16: values differ", "| tiny |", "geometric mean", "wavefront",
        "Keeping", "- torch.compile:", "bfloat16 against float32",
    )  # fmt: skip
    places = [text.index(result) for result in results]
    assert places == sorted(places)
