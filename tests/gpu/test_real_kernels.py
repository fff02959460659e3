"""What only a real GPU has: cuDNN, fused attention, CUDA graphs, Triton, NCCL and bitsandbytes' kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from gpu_loops import job_with, python, train
from helpers import SUPPORT, Apply, assert_same
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ampinspect
from ampinspect import Inspector

pytestmark = [pytest.mark.real_gpu, pytest.mark.filterwarnings("ignore")]
BACKENDS = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"]


def square_loss(model, x):
    return model(x).float().square().mean()


def attention(backend, dropout=0.0):
    def attend(x):
        with sdpa_kernel([getattr(SDPBackend, backend), SDPBackend.MATH], set_priority=True):
            return F.scaled_dot_product_attention(*x.chunk(3, -1), is_causal=True, dropout_p=dropout)

    return Apply(attend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_fused_attention_is_blamed_for_nothing_around_it(backend):
    model = nn.Sequential(nn.Linear(64, 192), attention(backend, 0.1), nn.Linear(64, 64), nn.LayerNorm(64))
    batches = [torch.randn(2, 2, 37, 64)]
    with Inspector(model, batches, lambda model, x: (model(x) * 0).half().sqrt().sum(), init_scale=8) as inspector:
        assert inspector.run(1).op == "sqrt"
    model[2].weight.data *= 5e5
    inspector = Inspector(model, batches, square_loss, init_scale=8)
    assert inspector.run(1).module == "2" and inspector.suggest_fix(1).modules == ("2",)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_audit_sees_through_fused_attention(backend):
    def findings(*layers):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 192), *layers, nn.Linear(64, 1))
        audit = Inspector(model, [torch.randn(2, 2, 37, 64)], square_loss, precision="bf16-mixed").audit(3)
        assert audit.complete
        return [one.module for one in audit.findings]

    assert findings(attention(backend)) == []
    assert findings(Apply(lambda x: x + 200), Apply(lambda x: x - 200), attention(backend)) == ["1"]


@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_an_overflow_in_fused_attentions_backward_has_its_true_value(backend):
    def diagnosis(backend):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 192), attention(backend))
        job = model, [torch.randn(2, 2, 37, 64)], lambda model, x: 3e4 * model(x).float().sum()
        return Inspector(*job, scaler="deepspeed", init_scale=1).run(1)

    found = diagnosis(backend)
    assert (found.phase, found.cause) == ("backward", "overflow") and "attention" in found.op
    if found.magnitude or backend != "FLASH_ATTENTION":  # that one overflows inside, where no size can be measured
        assert found.magnitude == pytest.approx(diagnosis("MATH").magnitude, rel=0.02)


def test_a_padded_llama_is_sound_in_bf16():
    import transformers

    sizes = dict(vocab_size=128, hidden_size=256, intermediate_size=512, num_hidden_layers=3, num_attention_heads=4)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=2))
    tokens = torch.randint(128, (4, 50))
    mask = torch.ones_like(tokens)
    mask[1, :20] = 0
    labels = tokens.where(mask.roll(1, 1) * mask == 1, -100)
    batch = dict(input_ids=tokens, attention_mask=mask, labels=labels)
    inspector = Inspector(model, [batch], optimizer=torch.optim.AdamW(model.parameters(), 1e-4), precision="bf16-mixed")
    assert inspector.run(3) is None and inspector.warnings == []
    audit = inspector.audit(4)
    assert audit.complete and audit.findings == [] and "Not checked" not in str(audit)


def test_cudnns_convolution_and_batch_norm():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    model[3].weight.data *= 3e5
    inspector = Inspector(model, [torch.randn(4, 3, 16, 16)], square_loss, init_scale=8)
    assert inspector.run(1).module == "3" and inspector.suggest_fix(2).modules == ("3",)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(4, 4, num_layers=2, dropout=0.3)

    def forward(self, x):
        return x + self.layer(x)[0]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_replay_leaves_cudnns_dropout_as_it_was(kind):
    def run(watch):
        job = job_with(lambda model: nn.Sequential(Recurrent(kind), model))
        watcher = train(job, watch=watch, on_failure="warn")
        if watcher:
            assert (watcher.diagnosis.module, watcher.diagnosis.fp32_fixes) == ("1.0", True)
            assert watcher.inspect().suggest_fix().modules
            assert Inspector.from_capture(watcher.capture, job["model"]).diagnosis.module == "1.0"
        return job["model"].state_dict(), job["model"](torch.ones(6, 4, device="cuda"))

    assert_same(run(watch=True), run(watch=False))


def test_a_cuda_graph_of_the_whole_step_trains_as_it_does_unwatched():
    def run():
        torch.manual_seed(0)
        model, x = nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda")
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        for context in [torch.cuda.stream(side), torch.cuda.stream(side), torch.cuda.graph(graph)]:
            optimizer.zero_grad()
            with context:
                square_loss(model, x).backward()
                optimizer.step()
        for _ in range(3):
            graph.replay()
        return model.state_dict()

    with ampinspect.watch() as watcher:
        watched = run()
    assert_same(watched, run())
    assert "CUDA graph" in str(watcher) and "without a failure" not in str(watcher)


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = torch.zeros((), device="cuda")

    def forward(self, x):
        self.loss = x.detach().float().square().mean()
        return x


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model(mode, caplog):
    job = job_with(lambda model: torch.compile(model.append(Auxiliary()).cuda(), mode=mode))
    job["batches"] = job["batches"][:2] * 3 + job["batches"]
    usual = job["loss_fn"]

    def loss_fn(model, batch):
        torch.compiler.cudagraph_mark_step_begin()  # the outputs of the step before are gone
        return usual(model, batch)

    assert train(job | dict(loss_fn=loss_fn)).diagnosis.module == "0" and "fault of its own" not in caplog.text


@pytest.fixture
def nccl(tmp_path):
    torch.distributed.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("kind", ["DDP", "FSDP1", "FSDP1 on the host", "FSDP2", "FSDP2 on the host"])
def test_one_rank_under_nccl(kind, nccl):
    from torch.distributed import fsdp

    def wrap(model):
        offload = kind.endswith("host")
        if kind == "DDP":
            return nn.parallel.DistributedDataParallel(model.cuda())
        if kind.startswith("FSDP1"):
            options = dict(use_orig_params=True, cpu_offload=fsdp.CPUOffload(offload), device_id=0)
            return fsdp.FullyShardedDataParallel(model, **options)
        return fsdp.fully_shard(
            model.cuda(), offload_policy=fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy()
        )

    watcher = train(job_with(wrap), move=False)
    assert (watcher.diagnosis.module, watcher.diagnosis.fp32_fixes) == ("0", True) and watcher.capture


ASSERTS = f"""
import sys
sys.path[:0] = [{str(SUPPORT)!r}]
from gpu_loops import train
from refusing_jobs import job_ending_in
train(job_ending_in(sys.argv[1]))
"""


@pytest.mark.parametrize("name", ["multinomial", "binary_cross_entropy"])
def test_watch_diagnoses_just_before_a_real_assert(name):
    done = python("-c", ASSERTS, name)
    assert "Step 2: fp16 overflow in 0" in done.stderr and "device-side assert" in done.stderr
    assert done.returncode and "fault of its own" not in done.stderr


@pytest.mark.parametrize("kind", ["AdamW8bit", "PagedAdamW8bit"])
@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "bf16-true"), (torch.float32, "bf16-mixed")])
def test_bitsandbytes_trains_on_after_an_inspector(kind, dtype, precision):
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def losses(look):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1)).to("cuda", dtype)
        optimizer, x = (
            getattr(bitsandbytes.optim, kind)(model.parameters(), 1e-4),
            torch.randn(8, 512).to("cuda", dtype),
        )
        found = []
        for step in range(4):
            if look and step == 1:
                with Inspector(model, [x], square_loss, optimizer, precision=precision) as inspector:
                    assert inspector.audit(2).complete and not inspector.compare(2).errors
                    inspector.precision = "bf16-true"
                    assert inspector.audit(2).complete
            optimizer.zero_grad()
            loss = square_loss(model, x)
            loss.backward()
            optimizer.step()
            found.append(loss.item())
        return found

    assert losses(look=True) == losses(look=False) and all(map(math.isfinite, losses(look=False)))


@pytest.mark.parametrize("kind", ["Linear8bitLt", "Linear4bit"])
def test_a_quantised_layer_is_replayed(kind):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    options = dict(has_fp16_weights=False) if kind == "Linear8bitLt" else {}
    layer = getattr(bitsandbytes.nn, kind)(64, 64, bias=False, **options).requires_grad_(False)
    found = train(job_with(lambda model: model.extend([nn.Linear(3, 64), layer, nn.Linear(64, 3)]))).diagnosis
    assert (found.module, found.cause) == ("0", "overflow")
