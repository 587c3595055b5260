"""The simulated card catches each kind of fault, when it is planted in Baton's own code.

The functions that plant run in the card's process. They import Baton's kernels only there, where Triton interprets.
"""

import re
from contextlib import nullcontext

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.models.forward import load, logprobs_after_chunks

pytestmark = pytest.mark.slow
STEP = {"max_num_batched_tokens": 3}
"""Each size of graph costs the interpreter a step."""


def work(model, plant=None):
    """What a worker does: capture graphs, take in a page, prefill, decode, and send pages on."""
    with pytest.MonkeyPatch.context() as patch:
        if plant:
            plant(patch)
        # On GPU 1, which is not the thread's current device.
        engine = load(model, device="cuda:1", kv_cache_tokens=32, max_model_len=32, max_num_seqs=1, **STEP)
        for page in range(engine.pages):
            engine.store.clear_tail(page, 1)
        assert logprobs_after_chunks(engine, random_prompt(4), [3, 4]).isfinite().all()
        engine.store.checksums([engine.store.pages - 1])
        engine.store.read([0, 1])


def a_missing_wait(patch):
    """A step does not wait for the store's edits."""
    from baton.engine.kv.store import DevicePageStore

    patch.setattr(DevicePageStore, "before_step", lambda store: None)


def numpy_of_a_device_tensor(patch):
    """The store reads pages in place, as it does on a CPU."""
    from baton.engine.kv.store import DevicePageStore, HostPageStore

    patch.setattr(DevicePageStore, "read", HostPageStore.read)


def mixed_devices(patch):
    """The weights of matrices stay on the host."""
    from baton.engine.kernels.gpu.backend import GpuKernels

    place = GpuKernels._matrices
    patch.setattr(GpuKernels, "_matrices", lambda *args: place(*args).cpu())


def the_wrong_current_device(patch):
    """The back end leaves the thread on GPU 0."""
    from baton.engine.kernels.gpu import backend

    patch.setattr(backend, "on_device", lambda device: nullcontext())


def an_access_out_of_bounds(patch):
    """Checksums count pages from 1."""
    from baton.engine.kernels.gpu import checksum

    launch = checksum.launch_checksums
    patch.setattr(checksum, "launch_checksums", lambda pool, pages: launch(pool, pages + 1))


def a_wait_during_capture(patch):
    """A step looks at one of its own values."""
    from baton.engine.kernels.gpu import rowwise

    gate = rowwise.gate
    patch.setattr(rowwise, "gate", lambda rows, activation: gate(rows if rows.any() else rows + 1, activation))


def racing_programs(patch):
    """The norm writes every row to the first."""
    from baton.engine.kernels.gpu import rowwise

    norm = rowwise.rms_norm

    def into_one_row(x, weight, eps, out, width, add):
        norm(x, weight, eps, out[:1].expand_as(out), width, add)

    patch.setattr(rowwise, "rms_norm", into_one_row)


FAULTS = {
    a_missing_wait: r"a wait is missing: a \w+ at engine/kernels/gpu/.* races with a write at engine/kv/store/\S+",
    numpy_of_a_device_tensor: r"NumPy is given a tensor on cuda:1",
    mixed_devices: r"aten\.\S+ mixes devices: cpu and cuda:1",
    the_wrong_current_device: r"\w+ is launched on the current device, cuda:0, with a tensor on cuda:1",
    an_access_out_of_bounds: r"a load of _checksum is out of bounds",
    a_wait_during_capture: r"the host waits for the device while it captures a graph",
    racing_programs: r"programs of _rms_norm race: .*",
}


def test_the_work_has_no_fault_when_none_is_planted(card, tiny):
    log = card.run(work, tiny)
    assert log.events("fault") == []
    assert log.events("replay") and {"_rms_norm", "_gate", "_checksum"} <= log.details("launch")


@pytest.mark.parametrize("plant", FAULTS, ids=lambda plant: plant.__name__)
def test_the_card_catches(card, tiny, plant):
    (fault,) = card.run(work, tiny, plant).events("fault")
    assert re.fullmatch(FAULTS[plant], fault.detail), fault
    assert fault.site.startswith("engine/")
