import io
import os
import sys
import time

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.progress import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def fileno(self):
        return 2

    def screen(self):
        """What is left to see."""
        line = ""
        for text in self.getvalue().split("\r"):
            line = text + line[len(text) :]
        return line.strip()


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    return now


def use(terminal, monkeypatch):
    """One that does not know its size, as in a container."""
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(os, "get_terminal_size", lambda _=1: os.terminal_size((0, 0)))
    return terminal


def test_a_wait_is_named_at_once_and_left_out_of_the_speed(clock, monkeypatch):
    terminal = use(Terminal(), monkeypatch)
    with progress_bar("work", 10, delay=0.5) as bar:
        with bar.waiting("compiling"):
            assert terminal.screen() == "work: compiling"
            clock[0] += 50
        clock[0] += 1
        bar.update(2)
        assert "2/10 [00:01<00:04,  2.00it/s]" in terminal.screen()
    assert terminal.screen() == ""


def test_an_interrupted_wait_leaves_nothing(monkeypatch):
    terminal = use(Terminal(), monkeypatch)
    bar = progress_bar("work", 10, delay=5)
    with pytest.raises(KeyboardInterrupt), bar, bar.waiting("compiling"):
        raise KeyboardInterrupt
    assert "compiling" in terminal.getvalue() and terminal.screen() == ""


def test_a_log_gets_whole_lines_and_only_for_long_work(clock, monkeypatch):
    log = use(io.StringIO(), monkeypatch)
    with progress_bar("work", 70) as bar:
        with bar.waiting("compiling"):
            clock[0] += 40
        for second in range(1, 71):
            clock[0] += 1
            bar.update()
            assert log.getvalue().count("\n") == second // 30
    assert "\r" not in log.getvalue() and log.getvalue().endswith("\n")


def test_training_says_when_it_compiles_and_leaves_a_clean_screen(monkeypatch):
    terminal = use(Terminal(), monkeypatch)
    trainer = nj.Trainer(nj.language_model(5, 2, 1, cell="rnn"), nj.optim.sgd(0.1))
    trainer.fit(trainer.init(jax.random.key(0)), nj.chunk_stream(np.arange(40) % 5, 2, 4), epochs=2)
    assert terminal.getvalue().count("compiling") == terminal.getvalue().count("1: compiling") == 1
    assert terminal.screen() == "" and "\n" not in terminal.getvalue()
