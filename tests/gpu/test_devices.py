"""Jobs that use the host and a GPU together, or two GPUs, and their captures."""

import pytest
import torch
import torch.nn.functional as F
from gpu_loops import job_with, to, train
from helpers import Apply, assert_same, classify, overflowing_job
from torch import nn

import ampinspect
from ampinspect import Inspector


def test_a_run_heals_and_its_capture_opens_on_any_device():
    watcher = train(overflowing_job(), on_failure="heal")
    assert "Healed: 0" in str(watcher)
    for device in [*range(torch.cuda.device_count()), "cpu"]:
        model = overflowing_job()["model"]
        assert Inspector.from_capture(watcher.capture, model, device=device).suggest_fix().modules == ("0",)
        assert_same(model.state_dict(), overflowing_job()["model"].state_dict())


def test_inspect_opens_a_model_that_has_a_buffer():
    watcher = train(job_with(lambda model: model.append(nn.BatchNorm1d(3))))
    assert watcher.inspect().diagnosis.module == "0"


class Masked(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, lengths):
        return self.body(x) * (torch.arange(3) < lengths[:, None]).to(x.device)


def masked_loss(model, batch):
    return F.cross_entropy(model(batch[0], torch.full([6], 3)).float().cpu(), batch[1].cpu()).cuda()


def led_by_the_host(body):
    return nn.Sequential(to("cpu"), nn.Linear(4, 4), to("cuda"), body.cuda())


def spread(body):
    return nn.Sequential(body[0].cuda(0), to("cuda:1"), body[1:].cuda(1))


def loss_on_the_second(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1].cuda(1))


@pytest.mark.parametrize(
    ("wrap", "loss_fn", "module"),
    [
        (lambda body: Masked(body.cuda()), masked_loss, "body.0"),
        (led_by_the_host, classify, "3.0"),
        pytest.param(spread, loss_on_the_second, "0", marks=pytest.mark.two_gpus),
    ],
    ids=["lengths and loss on the host", "first weight on the host", "two GPUs"],
)
def test_each_tensor_is_replayed_where_it_was(wrap, loss_fn, module):
    watcher = train(job_with(wrap, loss_fn=loss_fn), move=False)
    assert (watcher.diagnosis.module, watcher.diagnosis.fp32_fixes) == (module, True)
    as_built, on_the_host = job_with(wrap)["model"], job_with(wrap)["model"].cpu()
    inspectors = [Inspector.from_capture(watcher.capture, model) for model in (as_built, on_the_host)]
    for inspector in [watcher.inspect(), *inspectors]:
        assert inspector.suggest_fix().modules == (module,)


@pytest.mark.two_gpus
def test_an_inspector_does_not_move_a_model_that_is_on_several_devices():
    job = job_with(spread, loss_fn=loss_on_the_second)
    assert Inspector(**job).run(4).module == "0"
    assert [weight.device.index for weight in job["model"].parameters()] == [0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize(("options", "place"), [({}, "cpu"), ({"fused": True}, "cuda")])
def test_a_step_count_goes_where_the_optimizer_wants_it(options, place):
    job = overflowing_job()
    optimizer = job["optimizer"] = torch.optim.Adam(job["model"].parameters(), **options)
    with Inspector(**job, device="cpu") as inspector:
        inspector.step()
    with Inspector(**job) as inspector:
        assert {state["step"].device.type for state in optimizer.state.values()} == {place}
        assert inspector.run(1) is None
    assert all(value.is_cpu for state in optimizer.state.values() for value in state.values())


def test_a_step_that_ran_on_the_cpu_is_replayed_there():
    model = Masked(overflowing_job()["model"])
    with ampinspect.watch(model) as watcher, torch.autocast("cpu", torch.float16):
        model(torch.full([6, 4], 5000.0), torch.full([6], 3)).sum().backward()
    assert Inspector.from_capture(watcher.capture, model).suggest_fix().modules == ("body.0",)


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x + torch.ones(3),
        lambda x: nn.Linear(3, 3)(x.float()),
        lambda x: x + x.detach().numpy().sum(),
    ],
    ids=["a new tensor", "another model", "numpy"],
)
def test_code_that_expects_the_cpu_is_told_what_to_pass(code):
    job = job_with(lambda model: model.append(Apply(code)))
    with pytest.raises(ampinspect.Error, match='device="cpu"'), Inspector(**job) as inspector:
        inspector.run(1)
    assert Inspector(**job, device="cpu").run(1) is None


def test_state_that_the_optimizer_keeps_on_the_host_stays_there():
    class Offloading(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                self.state[weight].setdefault("total", torch.zeros(weight.shape)).add_(weight.grad.cpu())
            super().step()

    job = overflowing_job()
    optimizer = job["optimizer"] = Offloading(job["model"].cuda().parameters(), 1e-3)
    with Inspector(**job) as inspector:
        inspector.run(2)
        inspector.precision = "bf16-mixed"
        assert inspector.run(2) is None
    assert all(state["total"].is_cpu for state in optimizer.state.values())


class Scaled(nn.Linear):
    """Like `Linear8bitLt` it keeps a scale on its weight, and like Megatron's layers a total that it writes to."""

    def forward(self, x):
        self.weight.calls += 1
        return super().forward(x) * self.weight.scale


def test_a_replay_has_its_own_copy_of_a_weights_attributes():
    layer = Scaled(3, 3)
    layer.weight.scale, layer.weight.calls = 2.0, torch.zeros(())
    assert train(job_with(lambda model: model.append(layer))).diagnosis.module == "0"
    assert layer.weight.calls == 4
