"""For tests only: what these trainers need to run in fp16 on a CPU, and under today's Python and torch.

Python imports this before anything else when its folder is on PYTHONPATH. `SHIMS` names the trainer.
"""

import os
import sys
from unittest import mock

import manual


def fairseq():
    import torch

    manual.run("Importing them today")
    torch.cuda.current_device = lambda: None  # the index of a CPU tensor's device
    torch.Tensor.cuda = lambda tensor: tensor


def opennmt():
    import torch

    manual.run("Importing them today")
    torch.cuda.amp.autocast = lambda enabled=True: torch.autocast("cpu", torch.half, enabled)
    torch.cuda.amp.GradScaler = lambda: torch.amp.GradScaler("cpu")


def deepspeed():
    import torch

    os.environ["DS_ACCELERATOR"] = "cpu"
    sys.modules["fairseq"] = None  # DeepSpeed would import it, to learn its optimizer's class
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True
    get_accelerator().supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]
    # It would compile a shared-memory all-reduce, which gloo does just as well.
    mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None).start()


shim = os.environ.get("SHIMS", "")
if shim.startswith("two_gpus."):
    import two_gpus

    getattr(two_gpus, shim.partition(".")[2])()
elif shim:
    {"fairseq": fairseq, "opennmt": opennmt, "deepspeed": deepspeed}[shim]()
