import json
import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import NervWarning
from nerv_jax.train.devices import Devices
from tests.support import assert_close

KEY = jax.random.key(0)
NETWORK = nj.language_model(60, 5, 1, dropout=0.2)
# Six slots do not divide among four devices, so some are padded.
DATA = nj.chunk_stream(np.arange(400) % 7, 6, 4)


def fitted(data_parallel, train=DATA, **options):
    optimizer = nj.optim.sgd(0.5, clip_norm=1.0)
    trainer = nj.Trainer(NETWORK, optimizer, data_parallel=data_parallel, progress=False)
    state, history = trainer.fit(trainer.init(KEY), train, DATA, epochs=2, **options)
    return state, [[report.train_loss, report.valid_loss] for report in history]


@pytest.fixture(scope="module")
def on_one_device():
    return fitted(False)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")
def test_several_devices_give_the_same_losses(on_one_device):
    state, losses = fitted(True)
    assert len(state.params["out.weight"].devices()) == jax.device_count()
    assert_close((state.params, losses), (on_one_device[0].params, on_one_device[1]))


def test_a_run_saved_in_mid_epoch_on_several_devices_resumes_on_one(on_one_device, tmp_path):
    def interrupted():
        for number, batch in enumerate(DATA):
            if number == 2:
                os.kill(os.getpid(), signal.SIGINT)
            yield batch

    with pytest.raises(KeyboardInterrupt), pytest.warns(NervWarning):
        fitted(True, interrupted(), run=tmp_path)
    assert_close(fitted(False, run=tmp_path, resume=True)[1], on_one_device[1])


@pytest.mark.slow
def test_two_processes_give_the_same_losses(on_one_device, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    program = (
        "import jax, json, sys\n"
        f"here = {address!r}\n"
        "jax.distributed.initialize(here, 2, int(sys.argv[1]), coordinator_bind_address=here)\n"
        "from tests.train.test_devices import fitted\n"
        "print(json.dumps(fitted(True, run=sys.argv[2], checkpoint_minutes=0)[1]))"
    )
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", program, rank, tmp_path], stdout=subprocess.PIPE, env=environment
        )
        for rank in "01"
    ]
    try:
        for process in processes:
            last_line = process.communicate(timeout=300)[0].splitlines()[-1]
            assert_close(json.loads(last_line), on_one_device[1])
    finally:
        for process in processes:
            process.kill()
    assert_close(nj.load_model(tmp_path).params, on_one_device[0].params)


def test_the_cards_of_several_machines_make_one_mesh(monkeypatch):
    machine = property(lambda device: device.id // 2)
    monkeypatch.setattr(type(jax.devices()[0]), "slice_index", machine, raising=False)
    assert Devices(data_parallel=True).everywhere.device_set == set(jax.devices())
