"""Models that break other detectors. Each trains bit-identically and silently, and has a planted fault found."""

import dataclasses
import functools

import pytest
import torch
import transformers
from helpers import Apply, assert_same, scripted
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import ampinspect
from ampinspect import Inspector
from ampinspect.errors import no_warnings
from ampinspect.numerics.autocast import cuda_numerics


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    attention: None = None


class Net(nn.Module):
    """`how(self, x)` uses the `parts` in some awkward way. The fault is planted in `fault`."""

    def __init__(self, how, **parts):
        super().__init__()
        self.first, self.fault, self.drop, self.head = (
            nn.Linear(4, 4),
            nn.Linear(4, 4),
            nn.Dropout(0.1),
            nn.Linear(4, 1),
        )
        self.how = how
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.head(self.drop(self.how(self, self.first(x)))).float().square().mean()


def shared():
    net = Net(lambda net, x: net.again(net.fault(x)))
    net.again = net.fault
    return net


def frozen():
    net = Net(lambda net, x: net.fault(x))
    net.first.requires_grad_(False), net.fault.requires_grad_(False)
    return net


def packed(net, x):
    words = pack_padded_sequence(net.fault(x), [3, 2], batch_first=True)
    return pad_packed_sequence(net.part(words)[0], batch_first=True)[0]


def nested(net, x):
    rows = net.part(torch.nested.as_nested_tensor([x[0], x[1, :2]], layout=torch.jagged))
    return net.fault(rows.values())


def experts(net, x):
    nobody = torch.zeros(2, 3, dtype=torch.bool)
    return net.fault(x).index_put((nobody,), net.part(x[nobody]))


def silently(make):
    with no_warnings():  # torch's own deprecations
        return make()


def through(function):
    """A module that returns `function(x)`, of which only the first item is used."""
    return lambda pick: lambda: Net(lambda net, x: net.fault(pick(net.part(x), x)), part=Apply(function))


def checkpointed(reentrant):
    return lambda: Net(lambda net, x: checkpoint(lambda x: net.drop(net.fault(x)), x, use_reentrant=reentrant))


SMALL = {
    "nested dict": through(lambda x: {"a": {"b": [x * 2]}, "n": 3})(lambda out, x: out["a"]["b"][0]),
    "dataclass": through(lambda x: Output(x * 2))(lambda out, x: out.hidden),
    "None": through(lambda x: None)(lambda out, x: x),
    "no tensor": through(lambda x: {"words": ["a"], "empty": {}})(lambda out, x: x),
    "bool": through(lambda x: x > 0)(lambda out, x: x * out),
    "complex": through(lambda x: torch.fft.fft(x.float()))(lambda out, x: out.real),
    "sparse": through(lambda x: x.float().relu().to_sparse())(lambda out, x: out.to_dense()),
    "nested tensor": lambda: Net(nested, part=nn.ReLU()),
    "sparse gradients": lambda: Net(
        lambda net, x: net.fault(x + net.part(torch.arange(3))), part=nn.Embedding(5, 4, sparse=True)
    ),
    "in place": lambda: Net(lambda net, x: net.part(net.fault(x.mul_(2))).clone().add_(1), part=nn.ReLU(inplace=True)),
    "keyword inputs": lambda: Net(lambda net, x: net.fault(input=x)),
    "called twice": lambda: Net(lambda net, x: net.fault(net.fault(x))),
    "never called": lambda: Net(lambda net, x: net.fault(x), part=nn.Linear(1, 1)),
    "shared": shared,
    "empty expert": lambda: Net(experts, part=nn.Linear(4, 4)),
    "packed LSTM": lambda: Net(packed, part=nn.LSTM(4, 4)),
    "attention": lambda: Net(lambda net, x: net.part(*[net.fault(x)] * 3)[0], part=nn.MultiheadAttention(4, 2, 0.1)),
    "lazy": lambda: Net(
        lambda net, x: net.fault(net.part(net.drop(x))), part=nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    ),
    "frozen": frozen,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "compiled": lambda: silently(lambda: torch.compile(Net(lambda net, x: net.fault(x)), backend="eager")),
    "scripted": lambda: Net(lambda net, x: net.fault(net.part(x)), part=scripted(nn.Sequential(nn.Linear(4, 4)))),
}

SIZES = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
WORDS = dict(vocab_size=32, bos_token_id=0, eos_token_id=0)
PUBLISHED = {
    "T5": (
        lambda: transformers.T5ForConditionalGeneration(
            transformers.T5Config(
                d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2, decoder_start_token_id=0, **WORDS
            )
        ),
        "encoder.block.1.layer.0.SelfAttention.v",
    ),
    "GPT-2": (
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, **WORDS)),
        "transformer.h.1.mlp.c_fc",
    ),
    "Llama": (
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **WORDS)),
        "model.layers.1.mlp.up_proj",
    ),
    "Mixtral": (
        lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(num_key_value_heads=2, **SIZES, **WORDS)),
        "model.layers.1.self_attn.v_proj",
    ),
    "Wav2Vec2": (
        lambda: transformers.Wav2Vec2ForCTC(
            transformers.Wav2Vec2Config(
                **dict(conv_dim=[8, 8], conv_kernel=[4, 2], conv_stride=[2, 2], num_conv_pos_embeddings=4),
                **dict(num_conv_pos_embedding_groups=2, mask_time_length=2, layerdrop=0.0, **SIZES),
            )
        ),
        "wav2vec2.feature_projection.projection",
    ),
    "ViT": (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)),
        "vit.embeddings.patch_embeddings.projection",
    ),
}


def build(name):
    """The job, and the name of the module to plant a fault in."""
    transformers.set_seed(0)
    torch.compiler.reset()
    if name in SMALL:
        model, fault = SMALL[name](), "_orig_mod.fault" if name == "compiled" else "fault"
        batch, loss_fn = torch.randn(2, 3, 4), lambda model, x: model(x)
    else:
        model, fault, tokens = PUBLISHED[name][0]().train(), PUBLISHED[name][1], torch.randint(1, 32, (2, 5))
        inputs = dict(Wav2Vec2=dict(input_values=torch.randn(2, 96)), ViT=dict(pixel_values=torch.randn(2, 3, 8, 8)))
        batch = inputs.get(name, dict(input_ids=tokens)) | dict(labels=tokens[:, 0] % 2 if name == "ViT" else tokens)
        loss_fn = lambda model, batch: model(**batch).loss  # noqa: E731
    return dict(
        model=model, batches=[batch], loss_fn=loss_fn, optimizer=torch.optim.SGD(model.parameters(), 1e-3)
    ), fault


def plain_steps(job, scaler, steps):
    with cuda_numerics(torch.device("cpu")):
        for _ in range(steps):
            job["optimizer"].zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = job["loss_fn"](job["model"], job["batches"][0])
            scaler.scale(loss).backward()
            scaler.step(job["optimizer"])
            scaler.update()


def trained(job):
    return {name: tensor.clone() for name, tensor in job["model"].state_dict().items()}, torch.get_rng_state()


def plant(job, module):
    """Weights that fp16 can hold, and whose products it cannot."""
    layer = functools.reduce(getattr, module.split("."), job["model"])
    weight = layer.weight
    if layer.bias is not None:
        layer.bias.data.fill_(60_000)
    weight.data.copy_(60_000 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)).sign())


@pytest.fixture(params=[*SMALL, *PUBLISHED])
def awkward(request):
    """The name of a model, and its state after three plain steps."""
    job, _ = build(request.param)
    plain_steps(job, torch.amp.GradScaler("cpu", init_scale=16), 3)
    return request.param, trained(job)


def test_an_inspector(awkward, caplog):
    name, expected = awkward
    job, fault = build(name)
    inspector = Inspector(**job, init_scale=16)
    for _ in range(3):
        assert not inspector.step().skipped and inspector.headroom() and not inspector.warnings
    assert_same(trained(job), expected)

    plant(job, fault)
    found = inspector.run(1)
    assert (found.module, found.cause, found.phase) == (fault, "overflow", "forward")
    assert not [record for record in caplog.records if record.name.startswith("ampinspect")]


def test_a_watcher(awkward, tmp_path, caplog):
    name, expected = awkward
    (job, fault), scaler = build(name), torch.amp.GradScaler("cpu", init_scale=16)
    with ampinspect.watch(job["model"], job["optimizer"], scaler, out=tmp_path) as watcher:
        plain_steps(job, scaler, 3)
        assert_same(trained(job), expected)
        assert not [record for record in caplog.records if record.name.startswith("ampinspect")]
        plant(job, fault)
        plain_steps(job, scaler, 1)
    assert (watcher.diagnosis.module, watcher.diagnosis.cause) == (fault.removeprefix("_orig_mod."), "overflow")

    fresh, _ = build(name)
    plain_steps(fresh, scaler, 1)  # a lazy model has to have been run
    assert Inspector.from_capture(watcher.capture, fresh["model"]).diagnosis.module == fault


def test_a_fault_inside_torchscript_says_what_cannot_be_seen():
    job, _ = build("scripted")
    plant(job, "part.0")
    found = Inspector(**job, init_scale=16).run(1)
    assert (found.module, found.cause) == ("part", "overflow") and "TorchScript" in str(found)


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-master"])
def test_inspectors_do_not_interfere(precision):
    def losses(disturb):
        job, other = build("shared")[0], Inspector(**build("attention")[0], precision="bf16-true")
        if disturb:
            Inspector(**job, precision="fp16-true")._repr_mimebundle_()  # the cell's earlier run, never closed
        torch.manual_seed(1)
        inspector = Inspector(**job, precision=precision, init_scale=16)
        for _ in range(3):
            inspector.step()
            with torch.random.fork_rng(devices=[]):
                other.run(disturb)
        return inspector.history

    assert losses(disturb=1) == losses(disturb=0)
