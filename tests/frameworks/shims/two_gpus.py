"""What fairseq and OpenNMT-py need to start two ranks in fp16 where there is no GPU. Nothing here helps them import."""

import contextlib
import sys

import torch

from ampinspect.imports import AfterImport

CPU = torch.device("cpu")


class Stream:
    """A CPU does its work in order."""

    def wait_stream(self, _):
        pass

    def synchronize(self):
        pass


class TorchOnTheCpu:
    """Stands for `torch` in a module that asks for a CUDA device."""

    def __getattr__(self, name):
        return (lambda *_: CPU) if name == "device" else getattr(torch, name)


def replace(module, name, value):
    AfterImport(module, lambda: setattr(sys.modules[module], name, value))


def stay_on_the_cpu():
    torch.cuda.set_device = lambda _: None
    torch.cuda.ByteTensor = torch.ByteTensor
    torch.Tensor.cuda = lambda tensor: tensor
    torch.Tensor.pin_memory = lambda tensor: tensor


def fairseq():
    stay_on_the_cpu()
    stream = Stream()
    torch.cuda.device_count = lambda: 2
    torch.cuda.current_device = lambda: None  # the index of a CPU tensor's device
    torch.cuda.current_stream = lambda: stream
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.cuda.synchronize = lambda: None
    torch.Tensor.record_stream = lambda *_: None
    scatter = torch.distributed.reduce_scatter_tensor  # gloo's, unlike NCCL's, takes only flat tensors
    torch.distributed._reduce_scatter_base = lambda out, whole, **options: scatter(out, whole.flatten(), **options)
    name = "fairscale.nn.data_parallel.fully_sharded_data_parallel"
    replace(name, "_get_default_cuda_device", lambda _: CPU)

    def give_streams():
        wrapper = sys.modules[name].FullyShardedDataParallel
        usual = wrapper._setup_streams

        def setup_streams(self):
            usual(self)
            self._streams.update(dict.fromkeys(["fp32_to_fp16", "all_gather", "post_backward"], stream))

        wrapper._setup_streams = setup_streams

    AfterImport(name, give_streams)


def opennmt():
    stay_on_the_cpu()
    torch.cuda.amp.autocast = lambda enabled=True: torch.autocast("cpu", torch.half, enabled)
    torch.cuda.amp.GradScaler = lambda: torch.amp.GradScaler("cpu", 128.0)
    for module in ("onmt.model_builder", "onmt.utils.loss", "onmt.inputters.dynamic_iterator"):
        replace(module, "torch", TorchOnTheCpu())
