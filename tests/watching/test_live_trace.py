"""`watch(trace=True)` and `ampinspect run --trace`: what they name, and that the program does not notice them."""

import contextlib
import gc
import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ampinspect
from ampinspect.cli import main
from ampinspect.errors import UsageError
from ampinspect.torch_internals import dispatch_mode_active
from ampinspect.trace.backlog import Backlog
from ampinspect.trace.blame import Node
from ampinspect.trace.graph import Graph
from ampinspect.watching.tracing import LiveTrace

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def small():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
    return model, torch.optim.Adam(model.parameters(), 0.01)


def train(steps=4, change=lambda step, loss: loss, job=None):
    model, optimizer = job or small()
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = change(step, model(torch.randn(6, 4)).square().mean())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def log_of_negative_at(bad_step):
    def change(step, loss):
        return (loss - 100 * (step == bad_step)).log()  # origin

    return change


def in_the_set_up():
    spread = torch.zeros(4) / torch.zeros(4)  # origin
    train(change=lambda step, loss: loss + spread.sum() if step == 2 else loss)


def in_the_data():
    class Clips(torch.utils.data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            clip = torch.randn(4) * (index != 13)
            return clip / clip.abs().max()  # origin

    model, optimizer = small()
    for x in torch.utils.data.DataLoader(Clips(), 6):
        model(x).mean().backward()
        optimizer.step()


def in_an_update_by_hand():
    model, _ = small()
    for x in (torch.randn(6, 4), torch.zeros(6, 4), torch.randn(6, 4)):
        model.zero_grad()
        model(x).square().mean().backward()
        weight = model[0].weight
        weight.data -= 0.1 * weight.grad / weight.grad.norm()  # origin


def in_a_moving_average():
    average = nn.BatchNorm1d(4).eval().requires_grad_(False)
    average.running_var.fill_(1e6)
    average.half()  # origin
    assert average(torch.ones(2, 4).half()).isfinite().all()


def in_inference():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).half()
    model[1].weight.data.fill_(60000)
    model[0].bias.data.fill_(10)
    with torch.inference_mode():
        model(torch.ones(1, 4).half())  # origin


def in_a_transform():
    def loss(weight, x):
        return (weight * x).sum().sqrt()  # origin

    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.func.vmap(torch.func.grad(loss), (None, 0))(weight.detach(), torch.eye(2) - 0.5).mean(0)
    torch.optim.SGD([weight], 0.1).step()


def in_a_metric():
    predicted = torch.zeros(3, dtype=torch.float64)
    precision = predicted.sum() / predicted.sum()  # origin
    precision.item()


def behind_a_refusal():
    logits = torch.full((1, 3), 300.0).half().square()  # origin
    torch.multinomial(logits.float().softmax(-1), 1)


def behind_an_assert():
    spread = torch.ones(2, 3).sub(2).sqrt()  # origin
    assert spread.isfinite().all(), "bad spread"


def in_a_constant():
    torch.ones(2).half().masked_fill(torch.tensor([True, False]), -1e9)  # origin


def where_a_mask_grows():
    future = torch.full((2, 2), -torch.inf).half().triu(1)
    mask = future + torch.tensor([torch.finfo(torch.float16).min, 0]).half()
    scores = torch.full((2, 2), -20.0).half() + mask  # origin
    scores.softmax(-1).sum().item()


def in_compiled_code():
    @torch.compile(fullgraph=True, backend="eager")
    def activation(x):
        return (x - 5).log()  # origin

    train(change=lambda _, loss: activation(loss))


def traced(program, **options):
    raises = program in (behind_a_refusal, behind_an_assert, in_a_constant)
    with (
        pytest.raises((RuntimeError, AssertionError)) if raises else contextlib.nullcontext(),
        ampinspect.watch(trace=True, **options) as watcher,
    ):
        program()
    assert any(failure.raised for failure in watcher.failures) == raises
    assert not dispatch_mode_active()
    return watcher


def read_in_batches(monkeypatch):
    monkeypatch.setattr("ampinspect.trace.live.plan_of", lambda _: None)
    monkeypatch.setattr(Backlog, "is_all_on_cpu", property(lambda _: False, lambda *_: None), raising=False)


def source_of(diagnosis):
    return Path(diagnosis.file).read_text().splitlines()[diagnosis.line - 1]


@pytest.mark.parametrize(
    ("program", "cause", "op", "reached"),
    [
        (in_the_set_up, "invalid_op", "div", "the loss, 2 steps later"),
        (in_the_data, "invalid_op", "div", "the loss"),
        (in_an_update_by_hand, "invalid_op", "div", "0.weight"),
        (in_a_moving_average, "overflow", "to_copy", "running_var"),
        (in_inference, "overflow", "linear", "the model's output"),
        (in_a_transform, "invalid_op", "sqrt", "a weight"),
        (in_a_metric, "invalid_op", "div", "a Python number"),
        (behind_a_refusal, "overflow", "pow", "an exception"),
        (behind_an_assert, "invalid_op", "sqrt", "an exception"),
        (in_a_constant, "overflow", "masked_fill", "an exception"),
        (where_a_mask_grows, "overflow", "add", "a Python number"),
        (in_compiled_code, "invalid_op", "log", "the loss"),
    ],
)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_line_is_named_wherever_it_is(program, cause, op, reached, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        read_in_batches(monkeypatch)
    (found,) = traced(program).failures
    assert (found.cause, found.op, found.fp32_fixes) == (cause, op, None)
    assert source_of(found).endswith("# origin") and f"It reaches {reached}" in str(found)


def test_healthy_ops_on_a_cpu_skip_the_backlog(monkeypatch):
    events = []
    add = Graph.add
    with ampinspect.watch(trace=True):
        model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
        job = model, torch.optim.AdamW(model.parameters())
        train(2, job=job)
        monkeypatch.setattr(Graph, "add", lambda graph, event: events.append(event) or add(graph, event))
        train(2, job=job)
    assert not events


def test_an_overflow_has_its_module_and_true_value():
    found = traced(in_inference).diagnosis
    assert found.module == "1" and found.magnitude == pytest.approx(4 * 10 * 60000, rel=0.2)


def test_after_half_precision_the_cause_is_left_open():
    found = traced(lambda: torch.tensor(1e-9).half().float().log().item()).diagnosis
    assert (found.cause, found.op) == (None, "log") and "Rounding" in found.advice


def test_a_value_from_numpy_has_no_invented_origin():
    found = traced(lambda: train(change=lambda _, loss: loss * torch.from_numpy(np.array([1, np.nan])).sum())).diagnosis
    assert found.cause is None and "unknown origin" in str(found)


def test_a_value_that_went_through_a_list_points_back():
    def program():
        returns = torch.zeros(2) / 0
        train(change=lambda _, loss: loss * torch.tensor([returns[0]]).sum())

    assert "In the same step div in" in str(traced(program).diagnosis)


def test_a_failed_step_has_a_capture_that_replays():
    watcher = traced(lambda: train(change=log_of_negative_at(2)))
    with ampinspect.Inspector.from_capture(watcher.capture, small()[0]) as inspector:
        assert (inspector.diagnosis.step, inspector.diagnosis.line) == (2, watcher.diagnosis.line)


def test_harmless_infinities_are_no_failure():
    def change(_, loss):
        best = torch.tensor(torch.inf)
        scores = loss.expand(3).masked_fill(torch.tensor([True, False, False]), -torch.inf)
        unused = torch.zeros(2) / 0
        assert best.item() > 0 and unused.isnan().all()
        return loss + scores.softmax(0)[1] + unused.nan_to_num().sum()

    watcher = traced(lambda: train(change=change))
    assert not watcher.failures and str(watcher).startswith("Watched 4 steps without a failure. Traced")


def test_an_exception_about_a_shape_is_not_blamed_on_a_nan():
    with pytest.raises(RuntimeError, match="size"), ampinspect.watch(trace=True) as watcher:
        (torch.zeros(2) / 0) + torch.ones(3)
    assert not watcher.failures and "No NaN or inf was seen to lead to RuntimeError" in str(watcher)


def test_the_numbers_are_the_same_and_nothing_runs_twice():
    calls = []

    @torch.library.custom_op("live_trace::logged", mutates_args=())
    def logged(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x / 0 * 0

    def change(step, loss):
        return loss + logged(loss.detach()) if step == 3 else loss

    with ampinspect.watch(trace=True) as watcher:
        losses = train(change=change)
    assert len(calls) == 1 and watcher.diagnosis.cause is None
    assert repr(losses) == repr(train(change=change))


def with_fake_tensors(model, x):
    with torch._subclasses.FakeTensorMode():
        nn.Linear(4, 1)(torch.ones(2, 4))
    return model(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: torch.jit.trace(model, x)(x),
        lambda model, x: torch.export.export(model, (x,), strict=False).module()(x),
        lambda model, x: torch.compile(model, backend="eager")(x),
        lambda model, x: torch.func.hessian(lambda x: model(x).sin().sum())(x),
        lambda model, x: torch.sparse.mm(x.to_sparse(), model.weight.T),
        with_fake_tensors,
    ],
    ids=["jit", "export", "compile", "hessian", "sparse", "fake"],
)
def test_torchs_own_tracers_still_work(call):
    model, x = nn.Linear(4, 1), torch.randn(2, 4)
    with ampinspect.watch(trace=True) as watcher:
        result = call(model, x)
    assert result.equal(call(model, x)) and not watcher.failures and "verdict" not in str(watcher)


def test_both_half_formats_under_autocast():
    with ampinspect.watch(trace=True) as watcher, torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        torch.ones(2).half()
        train()
    assert "without a failure" in str(watcher)


@pytest.mark.parametrize("trace", [False, True])
def test_a_first_call_on_the_meta_device(trace):
    with ampinspect.watch(trace=trace) as watcher:
        with torch.device("meta"):
            nn.Linear(4, 1)(torch.ones(2, 4))
        train(change=log_of_negative_at(2))
    assert (watcher.diagnosis.step, watcher.diagnosis.op) == (2, "log")


def test_without_the_trace_a_value_from_before_the_step_points_to_it(caplog):
    with ampinspect.watch():
        in_the_data()
    assert "ampinspect run --trace" in caplog.text


def test_a_printed_nan_is_in_the_last_line():
    def program():
        train()
        print(torch.ones(0).mean())

    assert "At step 4, mean at test_live_trace.py" in str(traced(program))


def test_compiled_code_is_said_to_run_eagerly(caplog):
    watcher = traced(lambda: train(change=lambda _, loss: torch.compile(torch.sin, backend="eager")(loss)))
    assert "ran eagerly" in str(watcher) and caplog.text.count("compiled code eagerly") == 1


def test_a_learning_rate_of_nan():
    model, optimizer = small()
    optimizer.param_groups[0]["lr"] = torch.nan
    (found,) = traced(lambda: train(job=(model, optimizer))).failures
    assert (found.step, found.phase, found.cause) == (0, "optimizer", None) and "learning rate" in found.advice


def test_a_loss_that_the_loop_skips_is_named():
    def program():
        model, optimizer = small()
        for step in range(4):
            loss = log_of_negative_at(1)(step, model(torch.randn(6, 4)).square().mean())
            if loss.isfinite():
                loss.backward()
                optimizer.step()

    (found,) = traced(program).failures
    assert found.op == "log"


def test_a_closure_is_no_part_of_the_update():
    def program():
        model, _ = small()
        torch.optim.LBFGS(model.parameters(), max_iter=1).step(lambda: closure(model))

    def closure(model):
        loss = model(torch.randn(6, 4)).sub(100).log().mean()
        loss.backward()
        return loss

    found = traced(program).diagnosis
    assert (found.phase, found.op) == ("forward", "log")


def test_a_cell_that_is_run_again_replaces_its_trace():
    first = ampinspect.watch(small()[0], trace=True)
    with ampinspect.watch(trace=True) as second:
        in_a_metric()
    assert (len(first.failures), len(second.failures), dispatch_mode_active()) == (0, 1, False)


@pytest.mark.parametrize("options", ["", "trace=True"])
def test_a_traced_script_may_have_its_own_watcher(options, launcher_leaves_no_trace, capsys):
    Path("train.py").write_text(
        "import ampinspect\n"
        "from test_live_trace import log_of_negative_at, train\n"
        f"with ampinspect.watch({options}) as watcher:\n"
        "    train(3, log_of_negative_at(1))\n"
        "print(watcher.diagnosis.op)\n"
    )
    assert main(["run", "--trace", "train.py"]) == 0 and not dispatch_mode_active()
    assert capsys.readouterr().out == "log\n"
    assert json.loads(Path("ampinspect-out/diagnosis.json").read_text())["op"] == "log"


def test_a_fault_of_ours_reaches_neither_the_program_nor_a_verdict(monkeypatch):
    expected = train()
    monkeypatch.setattr(Graph, "add", next)  # a TypeError with no frame of this file
    with ampinspect.watch(trace=True) as watcher:
        assert train() == expected
    assert str(watcher).startswith("There is no verdict") and "TypeError" in str(watcher)


def test_the_exception_of_a_signal_handler_reaches_the_program(monkeypatch):
    def preempt(*_):
        raise TimeoutError

    earlier = signal.signal(signal.SIGTERM, preempt)
    try:
        monkeypatch.setattr(Graph, "add", lambda *_: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(TimeoutError), ampinspect.watch(trace=True):
            torch.zeros(2).log()
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_a_healthy_step_does_not_walk_the_weights(monkeypatch):
    walked, found = [], []
    monkeypatch.setattr("ampinspect.watching.harms.unsaved_buffers", lambda model: walked.append(model) or set())
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trace = LiveTrace(found.append)
    try:
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        assert not walked
        model.bias.data.sub_(100).sqrt_()
        model(torch.ones(2))
    finally:
        trace.close(None)
    assert walked and [one.op for one in found] == ["sqrt"]


def test_another_thread_is_left_alone():
    results = []
    with ampinspect.watch(trace=True) as watcher:
        model, _ = small()
        thread = threading.Thread(target=lambda: results.append(model.eval().requires_grad_(False)(torch.ones(2, 4))))
        thread.start()
        thread.join()
    assert results[0].isfinite().all() and not watcher.failures


@pytest.mark.parametrize("change", [lambda _, loss: loss, log_of_negative_at(1)], ids=["healthy", "nan"])
def test_what_is_kept_does_not_grow(change):
    def nodes():
        gc.collect()
        return sum(type(one) is Node for one in gc.get_objects())

    with ampinspect.watch(trace=True):
        job = small()
        train(5, change, job)
        early = nodes()
        train(30, change, job)
        assert nodes() < 1.2 * early


@pytest.mark.parametrize(("steps", "is_named"), [(range(2, 3), True), (range(0, 2), False), (range(4, 5), False)])
def test_only_the_chosen_steps_are_traced(steps, is_named):
    active = []

    def change(step, loss):
        active.append(dispatch_mode_active())
        return log_of_negative_at(2)(step, loss)

    found = traced(lambda: train(6, change), steps=steps).diagnosis
    assert active == [step in steps for step in range(6)]
    assert found.step == 2 and (found.op == "log") == is_named


def test_steps_that_never_come_are_said_not_to_be_traced():
    assert "Nothing was traced" in str(traced(train, steps=range(50, 60)))


def test_it_can_stop_the_run():
    with pytest.raises(ampinspect.TrainingFailure, match="div"), ampinspect.watch(trace=True, on_failure="raise"):
        in_an_update_by_hand()
    assert not dispatch_mode_active()


@pytest.mark.parametrize(
    "options",
    [dict(trace=1), dict(trace=True, on_failure="heal"), dict(steps=range(3)), dict(trace=True, steps=(1, 2))],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match=r"trace|steps"):
        ampinspect.watch(**options)


@pytest.mark.parametrize("options", ["--steps 1:2", "--trace --on-failure heal", "--no-replay --on-failure heal"])
def test_the_launcher_refuses_them_too(options, capsys):
    Path("train.py").write_text("")
    assert main(["run", *options.split(), "train.py"]) == 2 and "--trace" in capsys.readouterr().err


SCRIPT = """
import sys, torch
model = torch.nn.Linear(2, 2).half()
model.weight.data.fill_(60000)
for x in torch.utils.data.DataLoader(torch.ones(2, 2), num_workers=1):
    with torch.no_grad():
        print(model(x.half()).tolist())
sys.exit(7)
"""


def test_a_script_keeps_its_output_and_status():
    Path("infer.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "-m", "ampinspect", "run", "--trace", "infer.py"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (7, "[[inf, inf]]\n" * 2)
    assert "fp16 overflow" in done.stderr.splitlines()[-1] and Path("ampinspect-out/report.html").exists()
    assert json.loads(Path("ampinspect-out/diagnosis.json").read_text())["line"] == 7


def test_no_replay_runs_the_model_once_a_step(launcher_leaves_no_trace, capsys):
    Path("train.py").write_text(
        "from test_live_trace import log_of_negative_at, small, train\n"
        "job = small()\n"
        "job[0].register_forward_hook(lambda *_: print('called'))\n"
        "train(3, log_of_negative_at(1), job)\n"
    )
    assert main(["run", "--no-replay", "train.py"]) == 0
    assert capsys.readouterr().out == "called\n" * 3 and Path("ampinspect-out/diagnosis.json").exists()


def test_a_buffer_that_only_tells_the_dtype_may_overflow():
    model = nn.Linear(2, 1)
    with ampinspect.watch(trace=True) as watcher:
        model.register_buffer("like", torch.full([1], 1e9))
        model.half()(torch.ones(2).half()).backward()
    assert not watcher.failures


def test_a_weight_may_be_freed_right_after_its_op():
    model = nn.Linear(2, 1, bias=False)
    with ampinspect.watch(trace=True) as watcher:
        gathered = torch.zeros(2) / 0
        scaled = gathered * 2
        gathered.untyped_storage().resize_(0)
        model(scaled).backward()
    assert watcher.diagnosis.op == "div" and "resize_" not in vars(torch.UntypedStorage)


def test_an_overflow_that_vanishes_is_not_called_harmless():
    with ampinspect.watch(trace=True) as watcher:
        train(change=lambda _, loss: loss / torch.full((2,), 60_000.0).half().sum())
    assert not watcher.failures and str(watcher).endswith("what was computed from it may be wrong.")
