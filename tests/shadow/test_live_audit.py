"""What `watch(audit=True)` says and writes, and that it never harms the run."""

import gc
import json
import pickle
import signal
from pathlib import Path

import pytest
import torch
from rounding_programs import FAULTY, HEALTHY, bf16, fit, mlp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ampinspect
from ampinspect.shadow import carrying
from ampinspect.watching import auditing

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
FINDINGS = Path("ampinspect-out/findings.json")


class Clock(nn.Module):
    def forward(self, times):
        angles = times @ torch.linspace(0, 1, 8)[None]
        return angles.sin()


def train(largest=lambda step: 2000, steps=5, after_step=lambda step: None):
    """The angles of each step go up to `largest(step)`."""
    torch.manual_seed(0)
    model = nn.Sequential(Clock(), mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        with bf16():
            loss = (model(largest(step) * torch.rand(32, 1)).float() - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        after_step(step)
    return model[1][0].weight.tolist()


def test_a_finding_is_printed_and_written_as_soon_as_it_is_sure(caplog):
    seen = []
    with ampinspect.watch(audit=True) as watcher:
        train(steps=7, after_step=lambda _: seen.append((len(watcher.findings), FINDINGS.exists())))
    assert seen[0] == (0, False) and seen[-2] == (1, True) and caplog.text.count("Rounding in 0") == 1
    (finding,) = watcher.findings
    assert json.loads(FINDINGS.read_text()) == [finding.to_dict()]
    assert (finding.kind, finding.module, finding.file) == ("rounding", "0", __file__)
    assert "amplified by sin" in finding.message and "the gradient" in finding.message
    assert "without a failure" not in str(watcher) and finding.message in str(watcher)


def test_a_healthy_run_writes_nothing_and_is_told_what_was_checked():
    with ampinspect.watch(audit=True) as watcher:
        train(lambda step: 1)
    assert not Path("ampinspect-out").exists() and watcher.findings == []
    assert "has no finding" in str(watcher) and "over 5 updates" in str(watcher)


def test_an_error_under_the_batch_noise_is_a_lesser_note():
    model = nn.Sequential(Clock(), nn.Linear(8, 1))

    def loss():
        with bf16():
            return (model(150 * torch.rand(32, 1)).float() * torch.randn(32, 1)).mean()

    with ampinspect.watch(audit=True) as watcher:
        fit(model, loss, lr=0)
    line = Clock.forward.__code__.co_firstlineno + 1
    assert watcher.findings == [] and f"Lesser note: rounding in 0 at test_live_audit.py:{line}" in str(watcher)


@pytest.mark.parametrize(("steps", "is_found"), [(range(0, 4), False), (range(4, 8), True), (range(8, 11), False)])
def test_only_the_chosen_steps_are_audited(steps, is_found):
    def largest(step):
        return 2000 if 4 <= step < 8 else 1

    with ampinspect.watch(audit=True, steps=steps) as watcher:
        modes = []
        weights = train(largest, 12, lambda _: modes.append(torch._C._len_torch_dispatch_stack()))
    assert bool(watcher.findings) == is_found and f"over {len(steps)} updates" in str(watcher)
    assert modes == [2 * (step + 1 in steps) for step in range(12)] and weights == train(largest, 12)


def test_steps_that_never_come_give_no_clean_bill():
    with ampinspect.watch(audit=True, steps=range(50, 60)) as watcher:
        train(steps=2)
    assert "Nothing was audited" in str(watcher) and "no finding" not in str(watcher)


def test_values_that_reach_no_exit_give_no_verdict():
    with ampinspect.watch(audit=True) as watcher:
        torch.arange(2000.0).bfloat16().sin()
    assert "no verdict on its rounding" in str(watcher)


def test_fp32_and_unrepeatable_ops_are_named():
    with ampinspect.watch(audit=True) as watcher:
        fit(model := mlp(), lambda: model(torch.randn(4, 8)).mean(), steps=2)
    assert "No fp16 or bf16 tensor was seen" in str(watcher)
    with ampinspect.watch(audit=True) as watcher:
        torch.fft.rfft(torch.randn(8).bfloat16().float()).abs().sum().item()
    assert "cannot be repeated in fp32: abs" in str(watcher)


def test_it_also_traces_nans():
    with ampinspect.watch(audit=True) as watcher:
        (torch.full([2], 300.0).half().square() * 0).sum().item()
    assert (watcher.diagnosis.cause, watcher.diagnosis.op) == ("overflow", "pow")


def test_a_warning_has_the_same_fields():
    model = nn.Sequential(nn.LayerNorm(8)).bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    with ampinspect.watch(model, optimizer, audit=True) as watcher:
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(32, 8).bfloat16()).float().square().mean().backward()
            optimizer.step()
    (fields,) = json.loads(FINDINGS.read_text())
    assert fields == watcher.warnings[0].to_dict() and (fields["kind"], fields["module"]) == ("lost_update", "0")
    assert {"kind", "step", "module", "file", "line", "message"} <= fields.keys() and "no finding" not in str(watcher)


@pytest.mark.parametrize("error", [KeyError("ours"), torch.OutOfMemoryError("out of memory"), MemoryError()])
def test_a_fault_of_ours_ends_only_the_audit(error, monkeypatch):
    def fail(*_):
        raise error

    bare = train(lambda step: 1)
    with ampinspect.watch(audit=True) as watcher:
        assert train(lambda step: 1, after_step=lambda _: monkeypatch.setattr(carrying, "Twins", fail)) == bare
    assert "no verdict on its rounding" in str(watcher) and "The audit ended at step 1" in str(watcher)
    assert ("lack of memory" in str(watcher)) != isinstance(error, KeyError)


def test_shadows_are_dropped_before_the_host_runs_out(monkeypatch):
    monkeypatch.setattr(auditing, "free_memory", lambda: 2**20)
    with ampinspect.watch(audit=True) as watcher:
        assert torch.ones(2**22, dtype=torch.bfloat16).sum() == 2**22
    assert "dropped its shadows for lack of memory" in str(watcher)


def test_an_op_that_runs_out_of_memory_gets_the_shadows_room():
    class Full(TorchDispatchMode):
        """A device on which `cos` fits only at its second try."""

        tries = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.tries += op is torch.ops.aten.cos.default
            if op is torch.ops.aten.cos.default and self.tries == 1:
                raise torch.OutOfMemoryError("out of memory")
            return op(*args, **kwargs or {})

    x = torch.rand(8)
    with Full(), ampinspect.watch(audit=True) as watcher:
        result = x.bfloat16().cos()
    assert result.equal(x.bfloat16().cos()) and "lack of memory" in str(watcher)


def test_a_signal_handlers_exception_is_not_swallowed(monkeypatch):
    def handler(number, frame):
        raise RuntimeError("pre-empted")

    before = signal.signal(signal.SIGUSR1, handler)
    monkeypatch.setattr(carrying, "Twins", lambda *_: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(RuntimeError, match="pre-empted"), ampinspect.watch(audit=True):
            train()
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_shadow_lives_no_longer_than_its_tensor_and_is_not_pickled():
    with ampinspect.watch(audit=True) as watcher:
        shadows = watcher._run.audit.live._mode.carrier.shadows._known
        HEALTHY["a_scaler_skips_and_clips"]()
        before = len(shadows)
        x = torch.randn(1000).bfloat16()
        assert len(shadows) == before + 1 and len(pickle.dumps(x)) < 3000
        kept = []

        def count(step):
            if step in (2, 8):
                gc.collect()
                kept.append(len(shadows))

        train(lambda step: 1, 9, count)
    assert kept[1] <= kept[0] and not shadows and "tolist" not in vars(torch.Tensor)


def test_a_cast_in_a_library_is_shown_at_the_users_line():
    library = {"__name__": "library"}
    exec(compile("def cast(model): return model.bfloat16()", "site-packages/library.py", "exec"), library)

    class Waves(nn.Linear):
        def forward(self, times):
            return super().forward((times * self.rates.float()).sin().bfloat16())

    model = nn.Sequential(Waves(8, 4))
    model[0].register_buffer("rates", torch.rand(8))
    with ampinspect.watch(audit=True) as watcher, torch.no_grad():
        library["cast"](model)
        model(5000 * torch.rand(64, 1))
        del model
    (finding,) = watcher.findings
    assert (finding.module, finding._source) == ("0", 'library["cast"](model)')


def test_findings_of_another_run_are_backed_up_and_a_fix_stays():
    FINDINGS.parent.mkdir()
    FINDINGS.write_text('[{"kind": "rounding", "step": 1, "message": "older"}]')
    config = FINDINGS.with_name("precision.json")
    config.write_text('{"version": 1, "modules": ["gate"]}')
    with ampinspect.watch(audit=True):
        FAULTY["timesteps_are_cast"](fixed=False)
    assert "older" in FINDINGS.with_suffix(".json.bak").read_text() and "older" not in FINDINGS.read_text()
    assert config.exists() and len(list(FINDINGS.parent.glob("findings*"))) == 2


@pytest.mark.parametrize("options", [dict(audit=1), dict(audit=True, on_failure="heal")])
def test_bad_arguments(options):
    with pytest.raises(ampinspect.Error, match="audit"):
        ampinspect.watch(**options)
