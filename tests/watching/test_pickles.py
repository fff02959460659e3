"""A watched model, optimizer or scaler is saved, copied and compiled as an unwatched one is."""

import copy
import gc
import io
import pickle
from contextlib import nullcontext

import pytest
import torch
from loops import batch, half, loud_model, tools, update
from torch import nn

import ampinspect

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


class SavesEverything(torch.optim.SGD):
    def __getstate__(self):
        return vars(self)


def train(model, optimizer, scaler, loud=False):
    with half():
        loss = model(batch(loud)).float().square().mean()
    update(loss, optimizer, scaler)


def saved(*things):
    """The pickle, without the tensors' data: their bytes hold addresses."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing):
            return str(thing.shape) if isinstance(thing, torch.Tensor) else None

    file = io.BytesIO()
    Pickler(file).dump(things)
    return file.getvalue()


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.SGD, SavesEverything])
def test_pickles_and_copies_are_those_of_an_unwatched_run(kind, given):
    def pickles(watched):
        torch.manual_seed(0)
        model = loud_model()
        job = model, kind(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", init_scale=8.0)
        found = []
        with ampinspect.watch(*job if given else ()) if watched else nullcontext():
            for step in range(3):
                train(*job, loud=step == 1)
                found += [saved(*job), saved(*copy.deepcopy(job)), saved(*map(copy.copy, job))]
        return [*found, saved(*job)]

    assert pickles(True) == pickles(False)


def test_a_saved_model_loads_with_the_same_safe_globals():
    model = nn.Linear(8, 1)
    with ampinspect.watch():
        train(model, *tools(model))
        torch.save(model, "model.pt")
    with torch.serialization.safe_globals([nn.Linear, set]):  # torch 2.5 does not allow sets by itself
        assert vars(torch.load("model.pt", weights_only=True)).keys() == vars(nn.Linear(8, 1)).keys()


def test_two_watchers_may_close_in_the_order_that_they_opened():
    model = nn.Linear(8, 1)
    optimizer, scaler = tools(model)
    before = saved(scaler), set(vars(scaler)), set(vars(optimizer))
    first, second = ampinspect.watch(model, optimizer, scaler), ampinspect.watch(nn.Linear(1, 1), optimizer, scaler)
    first.close()
    assert saved(scaler) == before[0]
    second.close()
    assert (saved(scaler), set(vars(scaler)), set(vars(optimizer))) == before


def test_the_model_keeps_a_watcher_alive_that_has_no_name(caplog):
    model = loud_model()
    optimizer, scaler = tools(model)
    ampinspect.watch(model, optimizer, scaler)
    gc.collect()
    train(model, optimizer, scaler, loud=True)
    assert "the loss turned NaN" in caplog.text
    ampinspect.watch(model).close()  # which replaces the first
    assert "fp16 overflow" in caplog.text


def test_no_module_looks_compiled():
    model = nn.Linear(8, 1)
    with ampinspect.watch(model):
        assert [one._compiled_call_impl for one in (model, nn.ReLU(), nn.Module)] == [None] * 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("in_place", [False, True])
def test_a_watched_model_is_compiled_once_and_whole(in_place):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    class Outer(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))

    model = Outer(nn.Linear(8, 8), nn.Linear(8, 1))
    model[0].register_forward_hook(lambda _, __, output: output * 2)  # so the compiler reads the module's call slot
    if in_place:
        model.compile(backend=backend, fullgraph=True)
    else:
        model = torch.compile(model, backend=backend, fullgraph=True)
    optimizer, scaler = tools(model)
    with ampinspect.watch(model, optimizer, scaler) as watcher:
        for _ in range(3):
            train(model, optimizer, scaler)
    assert (len(graphs), len(watcher.history)) == (1, 3)
