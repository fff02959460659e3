"""Two pretend GPUs in a CPU build of torch. They are no GPUs: docs/gpus.md says what they show and what they cannot.

A tensor on "cuda" is a plain `torch.Tensor`, whose memory is the host's and whose kernels are the CPU's, by way of
device.cpp. Everything above the kernels is torch's own code for CUDA. `install()` cannot be undone in its process.
"""

import atexit
import contextlib
import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch

HERE = Path(__file__).parent
NAME, DEVICE_COUNT = "a pretend GPU", 2


class Counters(ctypes.Structure):
    """As in device.cpp. Sizes are in bytes."""

    _fields_ = [
        (name, ctypes.c_int64) for name in ("syncs", "to_host", "to_device", "allocated", "peak", "limit", "asserted")
    ]


counters = None  # set by `install`
_kernels = torch.library.Library("aten", "IMPL")


def obstacle():
    """Why they cannot be had here, or `None`."""
    if torch.version.cuda or torch.version.hip:
        return "pretend GPUs need a CPU build of torch"
    if not shutil.which("c++"):
        return "pretend GPUs need a C++ compiler"
    return None


def build():
    """The shared library. It is compiled once for each version of the source and of torch."""
    source = HERE / "device.cpp"
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = HERE / "build" / f"{key}.so"
    if library.exists():
        return library
    home = Path(torch.__file__).parent
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    flags = ["-std=c++20", "-shared", "-fPIC", "-w", abi, f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
    library.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # several processes may build at once
        draft = Path(folder, "draft.so")
        subprocess.run(["c++", source, *flags, "-o", draft], check=True)
        draft.replace(library)
    return library


def install():
    """Make `torch.cuda` work. It must come before the first backward pass, which starts the devices' threads."""
    global counters
    if counters is not None:
        return
    library = ctypes.CDLL(str(build()))
    library.install()
    counters = Counters.in_dll(library, "counters")
    _answer_queries(library.exchange_device)
    _add_kernels()
    _allow_storages()
    # A device's thread may still be freeing the last backward pass, and aborts the process if Python has gone by then.
    atexit.register(time.sleep, 0.2)


def environment():
    """The variables with which a new Python process, and each of its children, has the pretend GPUs."""
    folders = [HERE / "site", HERE.parent, os.environ.get("PYTHONPATH")]
    return dict(PYTHONPATH=os.pathsep.join(str(folder) for folder in folders if folder))


def revive():
    """After a device-side assert, every op raises until this is called. A real GPU needs a new process."""
    counters.asserted = 0


@contextlib.contextmanager
def counting(room=None):
    """Yields the block's `syncs`, `to_host`, `to_device` and `peak`, which are set at its end.

    Past `room` more bytes, memory runs out.
    """
    counted, before = SimpleNamespace(), Counters.from_buffer_copy(counters)
    counters.peak = counters.allocated
    counters.limit = 0 if room is None else counters.allocated + room
    try:
        yield counted
    finally:
        counters.limit = before.limit
        counted.syncs = counters.syncs - before.syncs
        counted.to_host = counters.to_host - before.to_host
        counted.to_device = counters.to_device - before.to_device
        counted.peak = counters.peak - before.allocated


def _synchronize(device=None):
    counters.syncs += 1


def _reset_peak(device=None):
    counters.peak = counters.allocated


def _answer_queries(exchange_device):
    """Replace the functions of `torch.cuda` that would call the driver."""
    cuda = torch.cuda
    properties = SimpleNamespace(name=NAME, major=8, minor=0, total_memory=2**34)
    vars(cuda).update(
        _initialized=True,
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
        default_generators=[torch.ops.pretend_gpu.generator(index) for index in range(DEVICE_COUNT)],
        is_available=lambda: True,
        device_count=lambda: DEVICE_COUNT,
        current_device=lambda: exchange_device(-1),
        set_device=lambda device: exchange_device(cuda._get_device_index(device)),
        synchronize=_synchronize,
        current_stream=lambda device=None: SimpleNamespace(synchronize=_synchronize),
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda including_emulation=True: True,
        get_device_name=lambda device=None: NAME,
        get_device_capability=lambda device=None: (properties.major, properties.minor),
        get_device_properties=lambda device=None: properties,
        memory_allocated=lambda device=None: counters.allocated,
        memory_reserved=lambda device=None: counters.allocated,
        max_memory_allocated=lambda device=None: counters.peak,
        reset_peak_memory_stats=_reset_peak,
        empty_cache=lambda: None,
    )
    vars(cuda.random).update(current_device=cuda.current_device, device_count=cuda.device_count)


def _lstm_cell(from_input, from_hidden, cell, *biases):
    gates = sum((bias for bias in biases if bias is not None), from_input + from_hidden)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _add_kernels():
    """Those that torch calls on CUDA, and that a CPU lacks."""
    _kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
    for name in ("cudnn_ctc_loss", "cudnn_ctc_loss.Tensor", "miopen_ctc_loss", "miopen_ctc_loss.Tensor"):
        _kernels.impl(f"_use_{name}", lambda *_: False, "CUDA")


def _allow_storages():
    """A CPU build has no code for `UntypedStorage(device="cuda")`, which `deepcopy` and `torch.load` call."""
    usual = torch.UntypedStorage.__new__

    def new_storage(kind, *size, device="cpu", **more):
        if torch.device(device).type != "cuda":
            return usual(kind, *size, device=device, **more)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return torch.empty(size or 0, dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage.__new__ = staticmethod(new_storage)
