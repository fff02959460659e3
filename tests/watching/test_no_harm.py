"""`watch` must not crash, change, stall or bloat a run."""

import collections
import contextlib
import gc
import io
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import types
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import Apply
from loops import batch, half, loud_model, tools, update
from torch import nn
from torch.distributed.algorithms.join import Join

import ampinspect
from ampinspect.errors import no_warnings

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def test_a_loss_collected_by_a_hook_survives_back_off():
    def train(watched):
        torch.manual_seed(0)
        model, extra = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)), []
        model[0].register_forward_hook(lambda _, __, out: extra.append(out.float().square().mean()))
        optimizer, scaler = tools(model, 65536.0)
        with ampinspect.watch(model, optimizer, scaler) if watched else nullcontext():
            for _ in range(10):
                with half():
                    loss = (model(batch()).float() - 20).square().mean() + sum(extra)
                extra.clear()
                update(loss, optimizer, scaler)
        return loss.item()

    assert train(True) == train(False)


def _count(state):
    state.n += 1
    return state.n


STATE = {
    "numpy generator": (lambda: np.random.default_rng(0), lambda state: state.random()),
    "random.Random": (lambda: random.Random(0), lambda state: state.random()),
    "helper object": (lambda: types.SimpleNamespace(n=0), _count),
    "deque": (collections.deque, lambda state: state.append(1) or len(state)),
    "tensor in a dict": (lambda: {"load": torch.zeros(())}, lambda state: float(state["load"].add_(1))),
}


@pytest.mark.parametrize("bad_batch", [None, 9])
@pytest.mark.parametrize("kind", STATE)
def test_state_in_a_module_is_not_advanced(kind, bad_batch):
    make, use = STATE[kind]

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x * (1 + 0.01 * use(self.state)))

    def train(watched):
        torch.manual_seed(0)
        model = Net(8, 4)
        model.state = make()
        optimizer, scaler = tools(model, 65536.0)
        with ampinspect.watch(model, optimizer, scaler) if watched else nullcontext():
            for step in range(12):
                with half():
                    loss = (model(batch() * (1e6 if step == bad_batch else 1)).float() - 5).square().mean()
                update(loss, optimizer, scaler)
        return loss.item()

    assert train(True) == train(False)


@pytest.mark.parametrize("trace", [False, True])
def test_a_thread_ends_with_no_mode_on(trace, tmp_path):
    """torch would free that mode after the thread is gone, which aborts a process that is exiting."""
    local, left, watchers = [], [], []

    class LastWords:
        def __del__(self):
            left.append((torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()))

    def train():
        model = nn.Linear(2, 1)
        watchers.append(ampinspect.watch(model, trace=trace, out=tmp_path))
        model(torch.ones(2)).sum().backward()
        local.append(threading.local())  # made last, so freed last
        local[0].words = LastWords()

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    watchers[0].close()
    assert left == [(0, 0)]


def test_another_thread_keeps_its_autocast():
    model, other, seen = nn.Linear(8, 4), nn.Linear(4, 4), set()

    def evaluate():
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            seen.add(torch.nn.functional.linear(torch.ones(1, 4), other.weight).dtype)

    def meanwhile(*_):
        thread = threading.Thread(target=evaluate)
        thread.start()
        thread.join()

    model.register_forward_hook(meanwhile)
    optimizer, scaler = tools(model)
    with ampinspect.watch(model, optimizer, scaler):
        with half():
            loss = model(batch() * 1e6).float().square().mean()
        update(loss, optimizer, scaler)
    assert seen == {torch.bfloat16}


def test_data_parallel_replicas_run_their_own_weights():
    """The Trainer wraps the model in DataParallel on two GPUs, and hands callbacks the inner one."""
    model = nn.Sequential(nn.Linear(2, 1, bias=False))
    _wrapper = nn.DataParallel(model)
    with ampinspect.watch(model):
        replica, inner = model._replicate_for_data_parallel(), model[0]._replicate_for_data_parallel()
        replica._modules["0"], inner.weight, inner.bias = inner, torch.full((1, 2), 100.0), None
        assert replica(torch.ones(1, 2)).item() == 200


def _rank(rank, folder, kind):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    ampinspect.watch(model, optimizer)
    try:
        with Join([model], enable=kind == "uneven inputs"):
            for step in range(6 + 2 * rank):
                model(batch()).sum().backward()
                if (kind, rank, step) == ("a rank dies", 1, 3):
                    os._exit(9)
                optimizer.step()
    finally:
        os._exit(0)


@pytest.mark.parametrize("kind", ["uneven inputs", "a rank dies"])
@pytest.mark.long
def test_no_rank_is_kept_waiting(kind, tmp_path):
    ranks = [multiprocessing.get_context("spawn").Process(target=_rank, args=(r, tmp_path, kind)) for r in (0, 1)]
    end = time.monotonic() + 150  # with the imports, on a busy machine; a real wait would last half an hour
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(max(0, end - time.monotonic()))
    waiting = [process for process in ranks if process.is_alive()]
    for process in waiting:
        process.kill()
    assert not waiting


def test_an_unclosed_watcher_lets_its_model_go():
    def trial():
        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        ampinspect.watch(model, optimizer)
        model(batch()).sum().backward()
        optimizer.step()
        return weakref.ref(model)

    models = [trial() for _ in range(20)]
    gc.collect()
    assert not any(model() is not None for model in models)
    nn.ReLU()(batch())  # the next call of a module takes the interceptors away, as every test checks


class Noisy(nn.Linear):
    """Its print cannot be taken back, so any replay shows."""

    def forward(self, x):
        print("called")
        return super().forward(x)


def run(model, steps, init_scale=65536.0, loud_at=(), **options):
    optimizer, scaler = tools(model, init_scale)
    with ampinspect.watch(model, optimizer, scaler, **options) as watcher:
        for step in range(steps):
            with half():
                loss = (model(batch() * (1e6 if step in loud_at else 1)).float() - 5).square().mean()
            update(loss, optimizer, scaler)
    return watcher


@pytest.mark.parametrize("init_scale", [2.0**16, 2.0**32])
def test_back_off_runs_no_code_again(init_scale, capsys):
    watcher = run(Noisy(8, 1), 30, init_scale)
    skipped = sum(record.skipped for record in watcher.history)
    assert skipped >= 3 and capsys.readouterr().out == "called\n" * 30
    assert f"{skipped} skipped steps counted as ordinary back-off" in str(watcher)


def test_with_replay_false_nor_does_a_failure(capsys):
    watcher = run(Noisy(8, 1), 8, 128.0, loud_at=[3], replay=False)
    assert capsys.readouterr().out == "called\n" * 8 and watcher.diagnosis.step == 3
    assert watcher.inspect().diagnosis.cause == "overflow"


class Steep(Noisy):
    def forward(self, x):
        return (super().forward(x).tanh() * 0.001).abs().rsqrt().clamp(max=10)


def test_skips_that_go_on_are_examined_well_before_a_trainer_gives_up():
    watcher = run(Steep(8, 1), 20)
    assert watcher.diagnosis.op == "rsqrt" and watcher.history[watcher.diagnosis.step].scale >= 8
    assert all(record.failed for record in watcher.history[watcher.diagnosis.step :])


def test_so_are_those_that_a_run_ends_in():
    assert run(Steep(8, 1), 4).diagnosis.op == "rsqrt"


def test_one_nan_gradient_that_is_no_overflow_is_examined_at_once():
    model = nn.Sequential(Noisy(8, 8), Apply(lambda x: torch.where(x > 0, x.float().sqrt(), 0)), nn.Linear(8, 1))
    assert (found := run(model, 1, 8192.0 / 128).diagnosis).cause == "invalid_op" and found.op == "sqrt"


CALLS = 0


class Counting(nn.Linear):
    calls, seen = 0, []

    def forward(self, x):
        global CALLS
        CALLS += 1
        type(self).calls += 1
        self.seen.append(len(x))
        return super().forward(x)


def test_a_real_failure_leaves_globals_classes_and_closures_alone():
    model, numbers, total, drawn, fired = Counting(8, 1), itertools.count(), torch.zeros(()), random.Random(0), 0

    def hook(*_):
        nonlocal fired
        fired += 1
        total.add_(1), next(numbers), drawn.random()

    model.register_forward_hook(hook)
    before = CALLS
    assert run(model, 6, 128.0, loud_at=[2]).diagnosis.cause == "overflow"
    assert [CALLS - before, Counting.calls, len(Counting.seen), fired, total, next(numbers)] == [6] * 6
    assert drawn.random() == [expected.random() for expected in [random.Random(0)] for _ in range(7)][-1]


def test_another_threads_random_numbers_are_not_rewound():
    class Drawing(threading.Thread):
        """Stands for a loader's thread, which draws while the replay runs."""

        def run(self):
            print(random.random(), np.random.random())

    def during_a_replay(module, _, output):
        if module is not live():
            (thread := Drawing()).start()
            thread.join()
        return output

    live = weakref.ref(model := nn.Linear(8, 1))
    model.register_forward_hook(during_a_replay)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run(model, 2, 128.0, loud_at=[1])
    numbers = output.getvalue().split()
    assert len(set(numbers)) == len(numbers) > 4


@pytest.mark.parametrize("watching_it", [True, False])
def test_the_fast_path_stays_on(watching_it):
    def outputs(watched):
        torch.manual_seed(0)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 1).eval()
        model = nn.ModuleDict(dict(head=nn.Linear(8, 1), encoder=encoder if watching_it else None))
        with ampinspect.watch(model) if watched else nullcontext():
            for _ in range(3):
                with torch.no_grad(), no_warnings():
                    states = encoder(torch.randn(2, 4, 8), src_key_padding_mask=torch.arange(8).view(2, 4) > 5)
                model["head"](states).sum().backward()
        return states

    assert outputs(True).equal(outputs(False)) and not outputs(True)[1, 2:].any()  # only that path zeroes the padding


@pytest.mark.skipif(torch.__version__ < "2.6", reason="l1_loss has no weight yet")
def test_an_argument_that_torch_hides_from_function_modes():
    model, x, weight = nn.Linear(8, 8), batch(), torch.rand(4, 8)
    expected = nn.functional.l1_loss(model(x), x, weight=weight)
    with ampinspect.watch(model):
        assert nn.functional.l1_loss(model(x), x, weight=weight) == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("what", ["loss", "teacher", "wrapper", "optimizer"])
def test_code_that_is_compiled_beside_the_model(what):
    def train(watched):
        torch.compiler.reset()
        torch.manual_seed(0)
        graphs, model, teacher = [], loud_model(), nn.Linear(8, 1)

        def compiled(code, kind):
            backend = lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph  # noqa: E731
            return torch.compile(code, backend=backend, fullgraph=kind != "optimizer") if kind == what else code

        teacher, call = compiled(teacher, "teacher"), compiled(model, "wrapper")
        criterion = compiled(lambda y, target: (y.float() - target.float()).square().mean(), "loss")
        optimizer, scaler = tools(model)
        optimizer.step = compiled(optimizer.step, "optimizer")
        with ampinspect.watch(model, optimizer, scaler) if watched else nullcontext() as watcher:
            for step in range(4):
                with half():
                    loss = criterion(call(x := batch(loud=step == 2)), teacher(x).detach())
                update(loss, optimizer, scaler)
        return watcher, loss.item(), graphs

    (watcher, *watched), (_, *bare) = train(True), train(False)
    assert watched == bare and bare[1] and (watcher.diagnosis.step, watcher.diagnosis.module) == (2, "1")


def test_modes_that_open_and_close_around_a_watcher():
    model = nn.Linear(8, 1)
    with torch.device("cpu"):
        watcher = ampinspect.watch(model)
    with torch.device("meta"):
        assert torch.ones(1).is_meta
        watcher.close()
    assert not torch.ones(1).is_meta


@pytest.mark.skipif(torch.__version__ < "2.6", reason="set_default_device(None) breaks get_default_device there")
def test_a_default_device_that_is_set_under_a_watcher():
    model = nn.Linear(8, 1)
    try:
        torch.set_default_device("cpu")
        with ampinspect.watch(model):
            torch.set_default_device("meta")
            assert torch.ones(1).is_meta
    finally:
        torch.set_default_device(None)


def test_features_that_are_kept_do_not_keep_their_inputs(monkeypatch):
    monkeypatch.setattr("ampinspect.watching.tape._MOST_BYTES_WITHOUT_GRAPH", 2**12)
    model = nn.Linear(77, 1).requires_grad_(False)
    with ampinspect.watch(model), torch.no_grad():
        features = [model(torch.randn(4, 77)) for _ in range(200)]
        gc.collect()
        alive = sum(type(thing) is torch.Tensor and thing.shape == (4, 77) for thing in gc.get_objects())
    assert len(features) == 200 and alive < 20


def test_a_job_that_is_killed_in_mid_capture_leaves_only_a_private_draft(tmp_path):
    script = """
import resource, signal, torch, ampinspect
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
model = torch.nn.Linear(1000, 1000)
ampinspect.watch(model, out="out")
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
model(torch.full((1000,), torch.nan)).sum().backward()
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGXFSZ
    [draft] = (tmp_path / "out").iterdir()
    assert draft.match(".*.tmp") and draft.stat().st_mode & 0o777 == 0o700


def test_the_next_capture_removes_an_old_draft(tmp_path):
    old, busy = (tmp_path / f".{digit * 32}.tmp" for digit in "01")
    old.touch(), busy.touch(), os.utime(old, (0, 0))
    watcher = run(nn.Linear(8, 1), 1, loud_at=[0], out=tmp_path)
    assert set(tmp_path.iterdir()) == {busy, watcher.capture, tmp_path / "diagnosis.json", tmp_path / "repro.py"}


class Stop(Exception):
    pass


def test_an_exception_that_the_loop_means_and_catches_is_not_replayed():
    model, calls = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), (n for n in itertools.count())

    def stop_early(_, __, output):
        if next(calls) % 2 == 0:
            raise Stop

    model[0].register_forward_hook(stop_early)
    optimizer, scaler = tools(model)
    with ampinspect.watch(model, optimizer, scaler) as watcher:
        for _ in range(3):
            with half():
                with contextlib.suppress(Stop):
                    model(batch())
                loss = model(batch()).float().square().mean()
            update(loss, optimizer, scaler)
            assert watcher.diagnosis is None
    assert next(calls) == 6


USES = {
    "jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "sparse gradient": lambda model, x: torch.autograd.grad(
        (output := model(x)).gather(0, torch.zeros(1, 1).long(), sparse_grad=True).sum(), output
    )[0].to_dense(),
    "jit.trace": lambda model, x: torch.tensor(len(str(torch.jit.trace(model, x).inlined_graph).splitlines())),
    "save an output": lambda model, x: torch.save(output := model(x), io.BytesIO()) or output,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("use", USES)
def test_other_uses_of_a_watched_model(use, caplog):
    if use == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    model, x = nn.Sequential(nn.Linear(8, 8), Apply(lambda y: y * 2)), batch()
    expected = USES[use](model, x)
    with ampinspect.watch(model):
        for _ in range(3):  # some steps are sampled
            assert USES[use](model, x).equal(expected)
            model(x).sum().backward()
    assert not caplog.records


def test_backward_passes_with_no_update_do_not_pile_up():
    model = nn.Linear(77, 1)
    with ampinspect.watch(model, torch.optim.SGD(model.parameters())):
        for _ in range(100):
            model(torch.randn(4, 77)).sum().backward()
        gc.collect()
        assert sum(type(thing) is torch.Tensor and thing.shape == (4, 77) for thing in gc.get_objects()) < 4


@pytest.mark.parametrize("size", [1, 2**21])
@pytest.mark.parametrize("where", ["closure", "attribute"])
def test_a_tensor_that_forward_writes_to_is_put_back(where, size):
    total = torch.zeros(size)

    class Net(nn.Sequential):
        def forward(self, x):
            (total if where == "closure" else self.total).data.add_(1)
            return super().forward(x)

    model = Net(*loud_model())
    model.total = total if where == "attribute" else None
    with ampinspect.watch(model) as watcher, half():
        model(batch(loud=True)).sum().backward()
    assert watcher.diagnosis.cause == "overflow" and total.max() == 1


def test_a_running_minimum_that_the_loop_resets_is_no_failure():
    model = nn.Linear(8, 1)
    model.register_buffer("best", torch.zeros(2))
    with ampinspect.watch(model) as watcher:
        for _ in range(3):
            model(batch()).sum().backward()
            model.best.fill_(torch.inf)
    assert watcher.failures == []
