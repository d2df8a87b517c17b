"""The examples as a user runs them: the C program on WAV files, and the page in Chromium."""

import functools
import http.server
import re
import runpy
import shutil
import subprocess
import threading
import wave
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile

from tests.standalone.programs import SANITISERS, STRICT, needs, run
from tests.support import assert_close

_CHROMIUM = [
    "--disable-background-networking", "--disable-component-update", "--disable-sync",
    "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream",
]  # fmt: skip
_INK = """() => {
  const canvas = document.getElementById("output"), { width, height } = canvas;
  const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
  const isBlue = (x, y) => data[4 * (y * width + x) + 2] > 200;
  const rows = [...Array(height).keys()];
  return Array.from({ length: width }, (_, x) => rows.find((y) => isBlue(x, y)));
}"""


@pytest.mark.slow
@needs("gcc", "ziglang")
def test_both_examples(tmp_path):
    """One test, since they share the training."""
    shutil.copytree(Path(__file__).parents[2] / "examples/standalone", tmp_path, dirs_exist_ok=True)
    model = runpy.run_path(str(tmp_path / "train.py"))["model"]
    samples = wavfile.read(tmp_path / "sample.wav")[1]
    expected = model(np.float32(samples / 32768).reshape(-1, 160))[:, 0]
    check_the_program(tmp_path, samples, expected)
    check_the_page(tmp_path, expected)


def check_the_program(folder, samples, expected):
    run("gcc", *STRICT, *SANITISERS, "wav.c", "model.c", "-lm", "-o", "wav", cwd=folder)
    wavfile.write(folder / "floats.wav", 16_000, np.float32(samples[:, None] * [1.5, 0.5] / 32768))
    with wave.open(str(folder / "deep.wav"), "wb") as deep:
        deep.setparams((1, 3, 16_000, 0, "NONE", ""))
        deep.writeframes((np.int32(samples) << 16)[:, None].view(np.uint8)[:, 1:].tobytes())
    plain = (folder / "sample.wav").read_bytes()
    (folder / "noted.wav").write_bytes(plain[:36] + b"LIST\3\0\0\0abc\0" + plain[36:] + b"id3 ")
    (folder / "cut.wav").write_bytes(plain[:30])
    wavfile.write(folder / "bytes.wav", 16_000, np.zeros(9, np.uint8))

    def output(name):
        return subprocess.run([folder / "wav", name], cwd=folder, capture_output=True, text=True)

    for name in ("sample.wav", "floats.wav", "deep.wav", "noted.wav"):
        assert_close(np.array(output(name).stdout.split(), float), expected, 1e-4)
    refused = {"cut.wav": "ends before", "bytes.wav": "another coding", "wav.c": "not a WAV"}
    for name, cause in refused.items():
        assert (done := output(name)).returncode == 1 and cause in done.stderr


def check_the_page(folder, expected):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("the page needs chromium")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        playwright.sync_playwright() as tools,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page = tools.chromium.launch(executable_path=chromium, args=_CHROMIUM).new_page()
            errors = []
            page.on("pageerror", errors.append)
            page.goto(f"http://127.0.0.1:{server.server_port}")

            def wait_for(text):
                status = playwright.expect(page.get_by_role("status"))
                status.to_have_text(re.compile(text), timeout=60_000)

            wait_for("Choose a file")
            page.get_by_label("Sound file").set_input_files(folder / "wav.c")
            wait_for("wav.c could not be read as sound")
            page.get_by_label("Sound file").set_input_files(folder / "sample.wav")
            wait_for("sample.wav: 500 frames")
            drawn = page.evaluate(_INK)
            shown = re.findall(r"-?[\d.]+", page.locator("h2 span").last.inner_text())
            assert_close(np.array(shown, float), np.array([expected.min(), expected.max()]), 0.01)
            assert np.corrcoef(drawn[::2], expected)[0, 1] < -0.999

            page.get_by_role("button", name="Listen").click()
            wait_for(r"Listening: (\d{3,}|[3-9]\d) frames")
            assert page.evaluate(_INK) != drawn
            page.get_by_role("button", name="Stop").click()
            wait_for("Stopped")
            assert not errors
        finally:
            server.shutdown()
