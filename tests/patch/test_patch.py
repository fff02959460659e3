"""The fp32 patch in real training set-ups."""

import copy
import dataclasses
import functools
import inspect
import json
import pickle
import socket
import subprocess
import sys
import types

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from helpers import CPU_FSDP2, TESTS, Apply, assert_same, fp32_set, scripted
from patched_models import KEPT, Net, run
from torch import nn

import ampinspect
from ampinspect.patch.config import PrecisionConfig
from ampinspect.patch.rules import Patch
from ampinspect.torch_internals import COMPILES_FP32_REGIONS

SNIPPET = sys.modules["exported_fix"] = types.ModuleType("exported_fix")
exec(PrecisionConfig(Patch()).to_snippet(), vars(SNIPPET))


def keep(model, *names):
    Patch.of(dict.fromkeys(names, "")).install(model)
    return model


def keep_by_snippet(model, *names):
    SNIPPET.FP32_MODULES = dict.fromkeys(names, "")
    return SNIPPET.apply(model)


both_forms = pytest.mark.parametrize("patch", [keep, keep_by_snippet])
both_recipes = pytest.mark.parametrize("half", [False, True], ids=["autocast", "half"])


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "precision.json").write_text(json.dumps({"version": 1, "modules": [KEPT]}))
    return path


@both_forms
@both_recipes
def test_the_patch_tracks_fp32(half, patch):
    assert not run(Net(), half)[0].isfinite().all()
    output, gradient = run(patch(Net(), KEPT), half)
    assert output.dtype == torch.float16
    torch.testing.assert_close((output.float(), gradient.float()), run(Net(), None), atol=0.02, rtol=0.02)


def test_before_or_after_half_and_once_or_twice_are_the_same(config):
    expected = run(ampinspect.apply(Net(), config), half=True)
    assert_same(run(ampinspect.apply(Net().half(), config), half=True), expected)
    assert_same(run(ampinspect.apply(ampinspect.apply(Net(), config).half(), config), half=True), expected)


@both_recipes
def test_undoing_is_bit_exact(half):
    def build():
        return Net(loud=False).half() if half else Net(loud=False)

    model = build()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    run(keep(model, KEPT, "blocks.1"), half)
    assert list(model.state_dict()) == keys and all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    keep(model).zero_grad()
    assert_same((model.state_dict(), run(model, half)), (build().state_dict(), run(build(), half)))
    assert [set(vars(module)) for module in model.modules()] == [set(vars(module)) for module in build().modules()]


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).half()
    model[1].weight = model[0].weight
    expected = torch.autograd.grad(model(torch.ones(2).half()).sum(), model[0].weight)
    keep(model, "0")(torch.ones(2).half()).sum().backward()
    assert model[1].weight is model[0].weight
    torch.testing.assert_close(model[0].weight.grad, expected[0], atol=1e-2, rtol=1e-2)


@both_forms
@both_recipes
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_a_copy_is_patched_and_uses_its_own_weights(duplicate, half, patch):
    model = patch(Net(), KEPT)
    copied, expected = duplicate(model), run(patch(Net(), KEPT), half)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same(run(copied, half), expected)


@both_forms
@both_recipes
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kept", [KEPT, "blocks.0"])
def test_activation_checkpointing(kept, reentrant, half, patch):
    assert_same(run(patch(Net(reentrant=reentrant), kept), half), run(patch(Net(), kept), half))


@pytest.mark.filterwarnings("ignore")
@both_recipes
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("graph_break", [False, True])
@pytest.mark.long
def test_compile(graph_break, reentrant, half, config):
    whole = COMPILES_FP32_REGIONS and not graph_break and not (half and torch.__version__ < "2.13")
    compiled = torch.compile(Net(reentrant=reentrant, graph_break=graph_break), backend="aot_eager", fullgraph=whole)
    assert not run(compiled, half)[0].isfinite().all()
    compiled.zero_grad()
    expected = run(ampinspect.apply(Net(), config), half)
    torch.testing.assert_close(run(ampinspect.apply(compiled, config), half), expected, atol=0.02, rtol=0.02)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["config", "snippet"])
def test_compiled_backward_keeps_large_activations_in_fp32(form, config):
    config.write_text(json.dumps({"version": 1, "modules": ["0", "1"]}))
    model = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 4), nn.LayerNorm(4))
    nn.init.constant_(model[0].weight, 1000)
    patched = ampinspect.apply(model, config) if form == "config" else keep_by_snippet(model, "0", "1")
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=COMPILES_FP32_REGIONS)
    with torch.autocast("cpu", torch.float16):
        loss = compiled(torch.tensor([[1000.0]]))[0, 0]
    loss.backward()
    assert model[1].weight.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["config", "snippet"])
def test_other_compiled_code_keeps_its_gradients(form, config):
    def gradient():
        torch.compiler.reset()
        torch.manual_seed(0)
        weight = torch.randn(16, 16, requires_grad=True)

        def function(x):
            with torch.autocast("cpu", enabled=False):
                return (x @ weight).sin().sum()

        with torch.autocast("cpu", torch.bfloat16):
            torch.compile(function, backend="aot_eager")(torch.randn(8, 16)).backward()
        return weight.grad

    before = gradient()
    patched = ampinspect.apply(Net(), config) if form == "config" else keep_by_snippet(Net(), KEPT)
    run(torch.compile(patched, backend="aot_eager"), half=False)
    assert gradient().equal(before)


@pytest.mark.skipif(not CPU_FSDP2, reason="this torch's FSDP2 needs CUDA")
@pytest.mark.long
def test_ddp_and_fsdp2_on_two_processes(config):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, TESTS / "support/patched_models.py", config, str(port)]
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True) for rank in range(2)]
    try:
        printed = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert [text.count("matches") for text in printed] == [6, 6]


def test_wrappers_prefixes_are_ignored(config):
    assert list(fp32_set(ampinspect.apply(nn.DataParallel(Net()), config))) == [f"module.{KEPT}"]


def test_an_existing_forward_is_chained_and_the_signature_kept():
    layer, calls = nn.Linear(1, 1), []
    signature, plain = inspect.signature(layer.forward), layer.forward
    layer.forward = earlier = functools.wraps(plain)(lambda x: calls.append(x.dtype) or plain(x))
    keep(nn.Sequential(layer).half(), "0")(torch.ones(1).half())
    assert calls == [torch.float32] and inspect.signature(layer.forward) == signature
    keep(nn.Sequential(layer))
    assert layer.forward is earlier


def test_a_patch_that_someone_has_wrapped_retires():
    model = keep(nn.Sequential(nn.Linear(1, 1)).half(), "0")
    model[0].forward = functools.partial(model[0].forward)
    assert keep(model)(torch.ones(1).half()).dtype == torch.float16


@both_forms
@pytest.mark.parametrize(
    "after",
    [
        nn.PReLU(),
        nn.Conv1d(3, 2, 1),
        nn.BatchNorm1d(3),
        nn.InstanceNorm1d(3, track_running_stats=True),
        nn.GroupNorm(1, 3),
        nn.RMSNorm(4),
        nn.TransformerEncoderLayer(4, 2, 8, 0.0),
        nn.LSTM(4, 4),
        nn.GRU(4, 4),
        Apply(lambda x: torch.lerp(torch.ones_like(x).half(), x, 0.5)),
        Apply(lambda x: torch.zeros(2, 3, 4).half().index_add_(0, torch.tensor([1, 0]), x.half().float())),
        Apply(lambda x: torch.zeros(2, 3, 4).half().index_put_((torch.tensor([1, 0]),), x)),
        Apply(lambda x: F.scaled_dot_product_attention(x, x.half(), x.half())),
        Apply(lambda x: torch.einsum("abc,abd->acd", x, x.half())),
    ],
    ids=lambda module: type(module).__name__,
)
def test_an_fp32_output_can_meet_any_half_layer(after, patch):
    plain, x = nn.Sequential(nn.Linear(4, 4), copy.deepcopy(after)), torch.randn(2, 3, 4)
    patched = patch(copy.deepcopy(plain), "0").half()
    plain.half()[1].register_forward_pre_hook(lambda _, inputs: inputs[0].half())
    if isinstance(after, Apply):
        plain[1].function = lambda x, function=after.function: keep(nn.Sequential(Apply(function)), "0")(x)
    outputs = [model(x.half()) for model in (patched, plain)]
    got, expected = (output[0] if isinstance(output, tuple) else output for output in outputs)
    torch.testing.assert_close(got, expected, atol=0.03, rtol=0.03, check_dtype=False)
    torch.testing.assert_close(patched[1].state_dict(), plain[1].state_dict(), atol=0.01, rtol=0.01)
    got.sum().backward()


def test_chained_in_place_updates_reach_their_target():
    total = torch.zeros(1).half()
    model = nn.Sequential(nn.Identity(), Apply(lambda x: total.add_(x).mul_(2)))
    keep(model, "0")(torch.ones(1).half())
    assert total.item() == 2


@both_forms
def test_a_kept_module_may_write_to_its_containers(patch):
    @dataclasses.dataclass
    class State:
        hidden: torch.Tensor
        note: str = ""

    def forward(state, cache):
        state.note, cache["square"] = "seen", state.hidden * cache.pop("x")

    state, cache = State(torch.tensor(300.0).half()), {"x": torch.tensor(300.0).half()}
    patch(Apply(forward), "")(state, cache=cache)
    assert (state.note, state.hidden.dtype, cache) == ("seen", torch.float16, {"square": 90_000})


def test_torchscript_gets_a_clear_error():
    model = nn.Sequential(scripted(nn.Linear(1, 1)), nn.Linear(1, 1))
    with pytest.raises(ampinspect.Error, match="TorchScript"):
        keep(model, "1", "0")
    assert fp32_set(model) == {}


def test_data_parallel_gets_a_clear_error():
    parallel = nn.DataParallel(nn.Sequential(nn.Linear(1, 1)))
    parallel.device_ids = [0, 1]
    with pytest.raises(ampinspect.Error, match="DistributedDataParallel"):
        keep(parallel, "module.0")
    with pytest.raises(ampinspect.Error, match="DistributedDataParallel"):
        keep(parallel.module, "0")._replicate_for_data_parallel()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not COMPILES_FP32_REGIONS, reason="this torch runs a patched model eagerly")
def test_export(config):
    model, x = ampinspect.apply(Net(), config), torch.randn(4, 8)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
