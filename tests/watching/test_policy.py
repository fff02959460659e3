"""When `watch` runs the user's code again, and what it says until then."""

import contextlib
import copy
import gc
import itertools
import json
import math
import signal
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from helpers import Apply, assert_same
from launched import train
from loops import batch, half, loud_model, square_loss, tools, update
from torch import nn

import ampinspect
from ampinspect.torch_internals import dispatch_mode_active
from ampinspect.watching import budget
from ampinspect.watching.policy import Action, Run, Sign, Streak, decide, sign_of_skip

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
OUT = Path("ampinspect-out")


@pytest.mark.parametrize(
    ("sign", "run", "streak", "action"),
    [
        (Sign.NONE, Run.MAY_REPLAY, (1, 1), Action.RECORD),
        (Sign.SUSPECT, Run.GOES_ON, (1, 1), Action.HOLD),
        (Sign.SUSPECT, Run.GOES_ON, (3, 1), Action.RECORD),
        (Sign.SUSPECT, Run.GOES_ON, (64, 8), Action.HOLD),
        (Sign.SUSPECT, Run.NEVER_REPLAYS, (1, 1), Action.RECORD),
        (Sign.SUSPECT, Run.MAY_REPLAY, (3, 1), Action.REPLAY),
        (Sign.FAILED, Run.GOES_ON, (1, 1), Action.REPORT),
        (Sign.FAILED, Run.GOES_ON, (1, 2), Action.TRACE),
        (Sign.FAILED, Run.GOES_ON, (1, 4), Action.RECORD),
        (Sign.FAILED, Run.GOES_ON, (5, 1), Action.HOLD),
        (Sign.FAILED, Run.GOES_ON, (5, 2), Action.RECORD),
        (Sign.FAILED, Run.GOES_ON, (17, 1), Action.RECORD),
        (Sign.FAILED, Run.NEVER_REPLAYS, (1, 1), Action.REPORT),
        (Sign.FAILED, Run.NEVER_REPLAYS, (1, 2), Action.TRACE),
        (Sign.FAILED, Run.MAY_REPLAY, (1, 4), Action.REPLAY),
        (Sign.FAILED, Run.MAY_REPLAY, (1, 5), Action.RECORD),
    ],
)
def test_the_table(sign, run, streak, action):
    assert decide(sign, run, Streak(*streak)) is action


def test_nothing_is_replayed_in_a_run_that_may_go_on():
    streaks = [Streak(*pair) for pair in itertools.product(range(1, 40), repeat=2)]
    actions = {decide(*case) for case in itertools.product(Sign, [Run.GOES_ON, Run.NEVER_REPLAYS], streaks)}
    assert actions == set(Action) - {Action.REPLAY}


@pytest.mark.parametrize(
    ("scale", "earlier", "with_replay", "without"),
    [
        (1024, [4096, 2048], Sign.NONE, Sign.NONE),
        (8, [], Sign.SUSPECT, Sign.NONE),
        (1, [4, 2], Sign.SUSPECT, Sign.FAILED),
        (128, [128] * 3, Sign.SUSPECT, Sign.FAILED),
        (128, [128] * 15, Sign.FAILED, Sign.FAILED),
        (2**-13, [2**-11, 2**-12], Sign.FAILED, Sign.FAILED),
    ],
)
def test_the_sign_of_a_skipped_step(scale, earlier, with_replay, without):
    assert [sign_of_skip(scale, earlier, False, can) for can in (True, False)] == [with_replay, without]


class Counted(nn.Sequential):
    """No copy of it can hide a call."""

    def __init__(self):
        super().__init__(*loud_model())
        self.numbers = (number for number in itertools.count())

    def forward(self, x):
        next(self.numbers)
        return super().forward(x)

    def calls(self):
        made = next(self.numbers)
        self.numbers = (number for number in itertools.count(made))
        return made


def batches(*loud, steps=8):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(4, 8, generator=generator) * (1000 if step in loud else 1) for step in range(steps)]


def written():
    return json.loads((OUT / "diagnosis.json").read_text())


def test_a_failure_is_written_at_once_and_replayed_at_the_end():
    model = Counted()
    with ampinspect.watch() as watcher:
        train(model, *batches(3))
        assert (written()["step"], written()["cause"], written()["line"]) == (3, None, None)
        assert "not known yet" in str(watcher) and "--trace" in written()["advice"]
        capture = watcher.capture
        assert watcher.history[3].failed and watcher.metrics() and model.calls() == 8
        assert ampinspect.Inspector.from_capture(capture, Counted()).diagnosis.module == "1"
    assert (written()["step"], written()["cause"], written()["module"]) == (3, "overflow", "1")
    assert set(OUT.iterdir()) == {capture, OUT / "diagnosis.json", OUT / "repro.py"} and watcher.diagnosis.fp32_fixes


@pytest.mark.parametrize("ask", [lambda one: one.failures[0], lambda one: one.inspect().diagnosis])
def test_asking_replays_the_step_with_the_weights_that_it_had(ask):
    model = loud_model()
    with ampinspect.watch() as watcher:
        train(model, *batches(3))
        nn.init.zeros_(model[1].weight)
        before = copy.deepcopy(model.state_dict())
        found = ask(watcher)
        assert (found.step, found.module, found.fp32_fixes) == (3, "1", True)
        assert_same(model.state_dict(), before)


def test_two_failed_steps_in_a_row_are_traced_and_nothing_runs_twice():
    torch.manual_seed(0)
    train(bare := Counted(), *batches(2, 3, 4, 5))
    torch.manual_seed(0)
    model = Counted()
    with ampinspect.watch():
        train(model, *batches(2, 3, 4, 5))
        assert model.calls() == 8 and not dispatch_mode_active()
        found = written()
        assert (found["step"], found["module"], found["op"], found["fp32_fixes"]) == (2, "1", "addmm", None)
        assert found["magnitude"] > 65504
    assert_same(model.state_dict(), bare.state_dict())
    assert written()["fp32_fixes"] is True


@pytest.mark.parametrize("steps", [4, 5, 8])
def test_the_trace_ends_with_the_streak_or_with_the_run(steps):
    with ampinspect.watch() as watcher:
        train(loud_model(), *batches(2, 3, steps=steps))
        assert not dispatch_mode_active()
    assert [found.step for found in watcher.failures] == [2]


@pytest.mark.filterwarnings("ignore")
def test_compiled_code_is_not_made_eager_unasked():
    runs = []
    model = torch.compile(loud_model(), backend=lambda graph, _: lambda *given: runs.append(1) or graph(*given))
    with ampinspect.watch() as watcher:
        train(model, *batches(2, 3, 4, 5))
        assert len(runs) == 8
    assert watcher.diagnosis.module == "1"


def test_an_update_that_ruins_the_weights_is_replayed_before_it_is_made():
    model = loud_model()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with ampinspect.watch():
        for x in batches(2):
            optimizer.zero_grad()
            with half():
                square_loss(model, x).backward()
            optimizer.step()
        assert (written()["step"], written()["fp32_fixes"]) == (2, True)
    assert len(list(OUT.glob("capture*"))) == 1


def test_a_pre_empted_run_is_not_held_up_by_replays():
    class Preempted(Exception):
        pass

    def preempt(number, frame):
        raise Preempted

    def run():
        train(model, *batches(3))
        signal.raise_signal(signal.SIGTERM)

    model, earlier = Counted(), signal.signal(signal.SIGTERM, preempt)
    try:
        with pytest.raises(Preempted), ampinspect.watch() as watcher:
            run()
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert model.calls() == 8 and watcher.diagnosis.module == "1"


STEP = 0


def test_a_late_replay_sees_the_variables_of_its_step():
    global STEP
    gain, settings = torch.ones(()), {"gain": 1}

    def loud_at_three(x):
        return x * (10 if STEP == 3 else 1) * gain * settings["gain"]

    model = nn.Sequential(Apply(loud_at_three), *loud_model())
    optimizer, scaler = tools(model)
    with ampinspect.watch() as watcher:
        for STEP in range(6):
            settings["gain"] = 10 if STEP == 3 else 1
            gain.fill_(settings["gain"])
            with half():
                update(square_loss(model, batch()), optimizer, scaler)
    assert (watcher.diagnosis.step, watcher.diagnosis.module) == (3, "2")
    assert (STEP, gain.item(), settings) == (5, 1, {"gain": 1})


@pytest.mark.parametrize("loud", [0, 4])
def test_a_hook_that_logs_and_a_print_are_not_repeated(loud, capsys):
    model = nn.Sequential(Apply(lambda x: print("forward") or x), *loud_model())
    with open("peaks.csv", "w") as file, ampinspect.watch() as watcher:
        model[1].register_forward_hook(lambda _, __, output: print(output.max().item(), file=file))
        train(model, *batches(loud))
    assert watcher.diagnosis.module == "2" and capsys.readouterr().out == "forward\n" * 8
    assert len(Path("peaks.csv").read_text().splitlines()) == 8


def louder_in_place(model):
    model[0].register_forward_hook(lambda _, __, output: [output.mul_(1000), None][1])


def through_a_skip_connection(model):
    skips = {}
    model[0].register_forward_hook(lambda _, __, output: skips.update(first=output * 1000))
    model.insert(1, Apply(lambda x: x + skips["first"]))
    return "2"


def in_the_gradient(model):
    def hook(_, __, output):
        output.register_hook(lambda gradient: gradient / 0)

    model[1].register_forward_hook(hook)


@pytest.mark.parametrize("add_hook", [louder_in_place, through_a_skip_connection])
def test_a_hook_that_returns_nothing_and_changes_the_result_is_replayed(add_hook):
    model = loud_model()
    guilty = add_hook(model) or "1"
    with ampinspect.watch() as watcher:
        train(model, batch())
    assert (watcher.diagnosis.cause, watcher.diagnosis.module, watcher.diagnosis.fp32_fixes) == (
        "overflow",
        guilty,
        True,
    )


def test_so_is_one_without_which_the_step_does_not_fail():
    in_the_gradient(model := loud_model())
    with ampinspect.watch() as watcher:
        train(model, *batches())
    assert (watcher.diagnosis.phase, watcher.diagnosis.op) == ("backward", "div")


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("loud", [(), (2,)])
def test_a_deleted_model_is_freed_and_its_failure_is_still_diagnosed(given, loud):
    model = loud_model()
    weight = weakref.ref(model[1].weight)
    with ampinspect.watch(model if given else None) as watcher:
        train(model, *batches(*loud))
        del model
        gc.collect()
        assert weight() is None
        train(loud_model(), *batches())
    assert [found.module for found in watcher.failures] == ["1"] * len(loud)
    assert len(watcher.history) == (8 if given else 16)


def test_a_model_that_is_collected_leaves_no_nan_unread():
    def job():
        train(model := loud_model(), batch())
        with half():
            assert square_loss(model, batch(loud=True)).isnan()

    with ampinspect.watch() as watcher:
        job()
        gc.collect()
    assert watcher.diagnosis.module == "1"


def warns_in_forward(x):
    return x + torch.tensor(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_torchs_warnings_have_the_places_that_they_have_unwatched(dtype):
    def places(watcher):
        model = nn.Sequential(nn.Linear(8, 1), Apply(warns_in_forward)).to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        with warnings.catch_warnings(record=True) as caught, watcher:
            warnings.simplefilter("always")
            for _ in range(4):
                output = model(batch().to(dtype)).float()
                nn.functional.mse_loss(output, torch.tensor(output)[:, 0]).backward()
                optimizer.step()
        return [(one.filename, one.lineno) for one in caught]

    assert places(ampinspect.watch()) == places(contextlib.nullcontext()) != []


def test_a_step_that_does_not_fit_in_memory_is_left_to_the_trace(monkeypatch):
    monkeypatch.setattr(budget, "free_memory", lambda: 1000)
    model = Counted()
    with ampinspect.watch() as watcher:
        train(model, *batches(2))
        assert "of host memory" in str(watcher) and "--trace" in watcher.diagnosis.advice
        train(model, *batches(2, 3, 4))
    assert model.calls() == 16 and watcher.capture is None
    assert [(found.step, found.module) for found in watcher.failures] == [(2, None), (10, "1")]


def test_the_ranks_of_a_node_share_its_memory(monkeypatch):
    monkeypatch.setattr(budget, "free_memory", lambda: 200 * 10**9)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    budget.check_memory(28 * 10**9, torch.device("cpu"))
    with pytest.raises(MemoryError):
        budget.check_memory(28 * 10**9, torch.device("cpu"), holders=8)


NODE = budget.Room(memory=900e9, device=80e9, seconds=200, ranks_here=8)  # NCCL's time-out is 600 s


@pytest.mark.parametrize("ranks", [8, 512])
@pytest.mark.parametrize(
    ("billions", "room", "holders", "is_sharded", "refusal"),
    [
        (7, NODE, "one", True, None),
        (7, NODE._replace(memory=50e9), "one", True, "of host memory"),
        (7, NODE._replace(device=40e9), "one", True, "one device"),
        (7, NODE._replace(seconds=20), "one", True, "time out"),
        (7, NODE, "all", False, None),
        (7, NODE._replace(memory=400e9), "one", False, None),
        (7, NODE._replace(memory=400e9), "all", False, "of host memory"),
        (70, NODE, "one", True, "one device"),
        (70, NODE._replace(memory=400e9), "one", True, "of host memory"),
    ],
)
def test_the_budget_of_a_large_job(ranks, billions, room, holders, is_sharded, refusal):
    why_not = budget.why_not_held(4 * billions * 10**9, room, ranks if holders == "all" else 1, ranks * is_sharded)
    assert refusal in why_not if refusal else why_not is None


def test_many_ranks_take_longer_to_gather_from():
    room = NODE._replace(seconds=40)
    assert budget.why_not_held(28 * 10**9, room, gathered_from=8) is None
    assert "time out" in budget.why_not_held(28 * 10**9, room, gathered_from=512)


def test_a_control_groups_limit_counts_and_its_cache_does_not(monkeypatch, tmp_path):
    monkeypatch.setattr(budget, "_CGROUPS", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert budget.free_memory() == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert budget.free_memory() > 10**6


def test_a_run_that_skips_its_steps_holds_its_weights_once():
    model = nn.Sequential(nn.Linear(8, 1), Apply(lambda x: (x * 0).sqrt()))
    with ampinspect.watch() as watcher:
        train(model, *batches(steps=12))
        held = [one.held.captures[0].state["0.weight"] for one in watcher._run.examiner.waiting]
        assert len(held) == 2 and held[0].data_ptr() == held[1].data_ptr() != model[0].weight.data_ptr()
        assert "without a failure" not in str(watcher)
    assert watcher.diagnosis.op == "sqrt" and all(record.failed for record in watcher.history[watcher.diagnosis.step :])


def test_a_scale_that_collapses_is_reported_before_the_end():
    model = nn.Sequential(nn.Linear(8, 1), Apply(lambda x: (x * 0).sqrt()))
    with ampinspect.watch():
        train(model, *batches(steps=24))
        assert (written()["phase"], written()["op"]) == ("backward", "sqrt")


def test_a_low_scale_that_works_is_no_failure():
    model = nn.Linear(1, 1)
    optimizer, scaler = tools(model)
    with ampinspect.watch() as watcher:
        for _ in range(16):
            with half():
                update(model(torch.ones(1)).float().sum() * 200_000, optimizer, scaler)
    assert scaler.get_scale() < 1 and not watcher.failures and "without a failure" in str(watcher)
    assert not OUT.exists() and math.isfinite(watcher.history[-1].grad_norm)


def test_a_late_replay_sees_the_counters_of_a_librarys_object():
    def by_the_schedule(x):
        return x * (1000 if schedule.last_epoch == 3 else 1) / (schedule.last_epoch < 6)

    model = nn.Sequential(Apply(by_the_schedule), *loud_model())
    optimizer, scaler = tools(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    with ampinspect.watch() as watcher:
        for _ in range(6):
            with half():
                update(square_loss(model, batch()), optimizer, scaler)
            schedule.step()
    assert (watcher.diagnosis.module, watcher.diagnosis.cause, schedule.last_epoch) == ("2", "overflow", 6)


def test_what_a_replay_cannot_rewind_is_named():
    with ampinspect.watch() as watcher:
        train(Counted(), *batches(3))
    assert "could not rewind numbers" in str(watcher.diagnosis)
