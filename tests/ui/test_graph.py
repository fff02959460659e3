"""`plot("graph")` and `to_frame()`."""

import re
import sys

import pytest
import torch
from helpers import JOBS, Apply, assert_same, healthy_job, inspect_case, overflowing_job, state_of
from matplotlib.figure import Figure
from torch import nn

import ampinspect
from ampinspect import Inspector


def boxes_and_edges(graph):
    labels = dict(re.findall(r'^\t(\w+) \[label="?(.*?)["\]]', graph.source, re.M))
    names = {box: re.split(r"\\n| \(", label)[0] for box, label in labels.items()}
    edges = {(names[tail], names[head]) for tail, head in re.findall(r"(\w+) -> (\w+)", graph.source)}
    return {names[box]: label for box, label in labels.items()}, edges


@pytest.mark.parametrize("frozen", [False, True])
def test_the_graph_follows_the_model_and_marks_the_origin(frozen):
    job = overflowing_job()
    job["model"][:2].requires_grad_(not frozen)
    inspector = Inspector(**job)
    with pytest.raises(ampinspect.Error, match="no step"):
        inspector.plot("graph")
    found, before = inspector.run(5), state_of(job)
    boxes, edges = boxes_and_edges(inspector.plot("graph"))
    assert edges == {("0", "1"), ("1", "2"), ("2", "3"), ("3", "the loss code")}
    assert [name for name, label in boxes.items() if "ORIGIN" in label] == ["0"]
    assert f"{found.magnitude:,.0f}" in boxes["0"] and "fp16" in boxes["0"] and "fp32" in boxes["1"]
    assert_same(before, state_of(job))


@pytest.mark.parametrize("name", sorted(JOBS)[::3])
def test_each_kind_of_failure_is_marked_once(name):
    inspector = inspect_case(name)
    found = inspector.run(JOBS[name].STEPS)
    boxes, edges = boxes_and_edges(inspector.plot("graph"))
    marked = [name for name, label in boxes.items() if "ORIGIN" in label]
    origin = found and {None: "the loss code", "": "the root module"}.get(found.module, found.module)
    assert marked == [origin] * bool(found) and edges


def test_an_opened_container_shows_its_own_ops():
    inspector = inspect_case("t5_ffn_overflow")
    inspector.run(20)
    boxes, edges = boxes_and_edges(inspector.plot("graph"))
    assert ("blocks.2.ffn", "blocks.2.ffn.down") in edges and "up to 6,380" in boxes["blocks.2.ffn"]


def test_a_deep_model_is_folded_around_its_tightest_module():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(300)))
    model[150][0].bias.data += 30_000
    inspector, limit = Inspector(model, [torch.ones(2)], lambda m, x: m(x).sum(), init_scale=1), sys.getrecursionlimit()
    inspector.step()
    boxes, edges = boxes_and_edges(inspector.plot("graph"))
    assert list(boxes) == ["0", "1 to 149", "150.0", "150.1", "151 to 298", "299", "the loss code"]
    assert len(edges) == 6 and "bits left: 1.1" in boxes["150.0"] and sys.getrecursionlimit() == limit


def test_a_module_named_graph_keeps_its_plot_and_names_stay_text():
    for name in ("graph", '<b>"\\N'):
        model = nn.ModuleDict({name: nn.Sequential(nn.Linear(1, 1), Apply(torch.exp))})
        inspector = Inspector(model, [torch.ones(1)], lambda model, x, name=name: model[name](x).sum(), init_scale=1)
        inspector.step()
        plot = inspector.plot("graph")
        assert isinstance(plot, Figure) if name == "graph" else 'label="<b>\\"\\\\N.0\\n' in plot.source


def test_history_and_headroom_as_frames(tmp_path, monkeypatch):
    inspector = Inspector(**(job := healthy_job()))
    assert inspector.history.to_frame().shape == (0, 6) and "bits" in inspector.headroom().to_frame()
    inspector.run(3)
    assert list(inspector.history.to_frame().loss) == [record.loss for record in inspector.history]
    assert list(inspector.headroom().to_frame().module) == [row.module for row in inspector.headroom()]
    with ampinspect.watch(job["model"], out=tmp_path) as watcher:
        classify = job["loss_fn"]
        classify(job["model"], job["batches"][0]).backward()
    assert list(watcher.history.to_frame().step) == [0]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        inspector.history.to_frame()
