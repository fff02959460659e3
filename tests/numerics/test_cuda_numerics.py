"""Our CPU policy against real CUDA autocast, which fake `cuda` tensors go through without a GPU."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ampinspect.numerics.autocast import cuda_numerics
from ampinspect.torch_internals import aten_op, ops_with_kernel, override_kernel

CPU = torch.device("cpu")
# CUDA builds also list cuDNN's own RNN op, which a CPU never reaches.
LISTED = sorted((ops_with_kernel("AutocastCPU") | ops_with_kernel("AutocastCUDA")) - {"_cudnn_rnn"})
LISTED = [name for name in LISTED if "name" not in name.lower()]  # an older torch's overloads for named tensors


class Reached(Exception):
    pass


@contextlib.contextmanager
def spy_below_autocast(name):
    """Stop the op on its way out of autocast, with the arguments that autocast gave it."""

    def spy(*args, **kwargs):
        leaves = tree_leaves((args, kwargs))
        raise Reached(
            [leaf.dtype for leaf in leaves if torch.is_tensor(leaf)], [x for x in leaves if type(x) is torch.dtype]
        )

    with torch.library._scoped_library("aten", "IMPL") as library:
        # Some kernels pass the call to another overload, to add a dtype.
        packet = name.partition(".")[0]
        for overload in getattr(torch.ops.aten, packet).overloads():
            full = packet if overload == "default" else f"{packet}.{overload}"
            if torch._C._dispatch_has_kernel(f"aten::{full}"):
                for key in ("AutogradCPU", "AutogradCUDA"):
                    override_kernel(library, full, spy, key)
        yield


def arguments_for(op, dtypes, device):
    """Arguments of the right types. Shapes do not matter, since the op never runs."""
    tensors = (torch.empty(2, dtype=dtypes[min(i, len(dtypes) - 1)], device=device) for i in range(99))
    simple = {"int": 1, "float": 1.0, "bool": False, "number": 2, "str": "a", "List[int]": [1]}
    arguments = {}
    for argument in op._schema.arguments:
        kind = str(argument.type)
        if not argument.has_default_value():
            made = (
                next(tensors)
                if kind == "Tensor"
                else [next(tensors), next(tensors)]
                if kind == "List[Tensor]"
                else None
            )
            arguments[argument.name] = [] if kind == "List[Optional[Tensor]]" else simple.get(kind, made)
    return arguments


def computes_in(name, dtypes, half, device):
    op = aten_op(name)
    try:
        op(**arguments_for(op, [half if dtype == "half" else dtype for dtype in dtypes], device))
    except Reached as reached:
        inputs, forced = reached.args
        return forced or inputs
    except RuntimeError as error:
        if "unsafe to autocast" not in str(error):
            raise
        return "refused"


@contextlib.contextmanager
def real_cuda_autocast(dtype):
    previous = torch.get_autocast_dtype("cuda")
    with FakeTensorMode(), torch.no_grad():
        torch.set_autocast_enabled("cuda", True), torch.set_autocast_dtype("cuda", dtype)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False), torch.set_autocast_dtype("cuda", previous)
            torch.clear_autocast_cache()


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_op_on_either_list_is_cast_as_cuda_casts_it(half):
    mixes = [["half"], [torch.float32], ["half", torch.float32], [torch.float32, "half"], [torch.float64]]
    differing, kinds = {}, set()
    for name in LISTED:
        with spy_below_autocast(name):
            with real_cuda_autocast(half):
                expected = [computes_in(name, mix, half, "cuda") for mix in mixes]
            with cuda_numerics(CPU), torch.autocast("cpu", half), torch.no_grad():
                got = [computes_in(name, mix, half, "cpu") for mix in mixes]
        kinds.add((expected[0][0], expected[1][0]))
        if got != expected:
            differing[name] = (got, expected)
    assert differing == {}
    assert len(LISTED) > 200
    assert {(half, half), (torch.float32, torch.float32), (half, torch.float32)} <= kinds


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.cross_entropy(x.select(0, 0), x.new_zeros(4, dtype=torch.long)),
        lambda x: x.norm(dim=1),
        lambda x: F.normalize(x),
        lambda x: x.mean(),
        lambda x: x.var(),
        lambda x: x.square(),
        lambda x: x.sqrt(),
        lambda x: 1 / x,
        lambda x: x.softmax(0, dtype=torch.float16),
        lambda x: F.interpolate(x.unsqueeze(0), scale_factor=2),
        lambda x: F.pad(x, (1, 1), "reflect"),
        lambda x: F.avg_pool3d(x.unsqueeze(0), 2),
        lambda x: F.conv1d(x.float(), x.float().narrow(-1, 0, 3), padding="same"),
    ],
)
def test_common_calls_end_in_cudas_dtype(call):
    with real_cuda_autocast(torch.float16):
        expected = call(torch.empty(2, 4, 4, dtype=torch.float16, device="cuda")).dtype
    with cuda_numerics(CPU), torch.autocast("cpu", torch.float16):
        assert call(torch.ones(2, 4, 4, dtype=torch.float16)).dtype == expected


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_are_narrowed(kind):
    layer = kind(4, 4)
    with cuda_numerics(CPU), torch.autocast("cuda"):
        output, _ = layer(torch.ones(3, 2, 4))
    output.sum().backward()
    assert (output.dtype, layer.weight_ih_l0.grad.dtype) == (torch.float16, torch.float32)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_code_that_names_cuda_is_obeyed():
    class Careful(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    x = torch.eye(2)
    with cuda_numerics(CPU), torch.autocast("cpu", torch.float16):
        assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.float16
        assert Careful.apply(x.half()).dtype == torch.float32
        for region in (torch.cuda.amp.autocast(enabled=False), torch.autocast(device_type="cuda", enabled=False)):
            with region:
                assert (x @ x).dtype == torch.float32
        with torch.autocast("cuda", torch.bfloat16):
            assert (x @ x).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_products_are_the_fp32_result_rounded_once(dtype):
    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add((result := func(*args, **kwargs or {})).dtype)
            return result

    a, images, filters, seen = (
        *(torch.randn(size).to(dtype) for size in ((64, 64), (2, 8, 16, 16), (4, 8, 3, 3))),
        set(),
    )
    with cuda_numerics(CPU), Dtypes():
        product, convolved = a @ a, F.conv2d(images, filters)
    assert seen == {dtype}
    assert product.equal((a.float() @ a.float()).to(dtype))
    assert convolved.equal(F.conv2d(images.float(), filters.float()).to(dtype))
