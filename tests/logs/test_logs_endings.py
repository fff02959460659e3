"""A run that died gets a failing verdict, in whatever words it died, and a sparse log does not."""

import json
import math

import pytest
import torch
from helpers import TESTS

import ampinspect
from ampinspect.cli import log_command
from ampinspect.log_report import read_pasted

LOGS = TESTS / "data" / "logs"
WELL = [f"step {step} loss 1.5 grad_norm 1.2" for step in range(1, 21)]
MORE = [f"step {step} loss 1.5 grad_norm 1.2" for step in range(21, 41)]
TRACEBACK = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>', "    main()"]
KERNEL = "../aten/src/ATen/native/cuda/{}: operator(): block: [0,0,0], thread: [3,0,0] Assertion `{}` failed.".format
DEVICE_ASSERT = "RuntimeError: CUDA error: device-side assert triggered"
BCE_ON_CUDA = KERNEL("Loss.cu:94", "input_val >= zero && input_val <= one")
HALF_OVERFLOW = "RuntimeError: value cannot be converted to type at::Half without overflow"
NAN = torch.full((2,), math.nan)


def paste(*lines):
    return read_pasted("\n".join(lines) + "\nend")


def clip_nan():
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = NAN
    torch.nn.utils.clip_grad_norm_([weight], 1, error_if_nonfinite=True)


@pytest.mark.parametrize(
    ("die", "kind"),
    [
        (lambda: torch.zeros(2).half().masked_fill(torch.ones(2).bool(), -1e9), "range_error"),
        (lambda: torch.zeros(2).bfloat16().masked_fill(torch.ones(2).bool(), -3.4e38), "range_error"),
        (lambda: torch.nn.functional.binary_cross_entropy(NAN, torch.ones(2)), "range_error"),
        (lambda: torch.nn.functional.nll_loss(torch.ones(1, 2), torch.tensor([5])), "range_error"),
        (lambda: torch.multinomial(torch.zeros(2), 1), "range_error"),
        (lambda: torch.bernoulli(NAN), "range_error"),
        (lambda: math.exp(1000), "range_error"),
        (lambda: 2.0**5000, "range_error"),
        (lambda: torch.multinomial(NAN, 1), "nan_loss"),
        (lambda: torch.distributions.Normal(NAN, 1), "nan_loss"),
        (lambda: torch.distributions.Categorical(logits=NAN), "nan_loss"),
        (lambda: torch.linalg.svd(NAN.expand(2, 2)), "nan_loss"),
        (lambda: torch.histc(NAN), "nan_loss"),
        (lambda: int(math.inf), "nan_loss"),
        (lambda: json.dumps(math.nan, allow_nan=False), "nan_loss"),
        (clip_nan, "nan_gradients"),
    ],
)
def test_the_errors_that_torch_and_python_raise(die, kind):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        die()
    error = f"{raised.typename}: {raised.value}"
    assert paste(*WELL, error).kind == paste(*WELL, *TRACEBACK, error).kind == kind


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ([BCE_ON_CUDA] * 32 + [*TRACEBACK, DEVICE_ASSERT], "range_error"),
        ([BCE_ON_CUDA, *MORE, *TRACEBACK, DEVICE_ASSERT], "range_error"),
        ([*TRACEBACK, "    return torch._C._nn.binary_cross_entropy(input, target)", DEVICE_ASSERT], "range_error"),
        ([KERNEL("Loss.cu:95", "target_val >= zero && target_val <= one"), DEVICE_ASSERT], "range_error"),
        ([KERNEL("MultinomialKernel.cu:214", "!(val < zero)"), DEVICE_ASSERT], "range_error"),
        (
            [KERNEL("TensorCompare.cu:112", "probability tensor contains either `inf`, `nan` or element < 0")],
            "nan_loss",
        ),
        (["RuntimeError: value cannot be converted to type c10::Half without overflow: -1e+09"], "range_error"),
        (["FloatingPointError: overflow encountered in exp"], "range_error"),
        (["RuntimeError: fp16 overflow in layer 3"], "range_error"),
        (["ValueError: cost matrix is infeasible"], "range_error"),
        ([*TRACEBACK, "    assert (boxes1[:, 2:] >= boxes1[:, :2]).all()", "AssertionError"], "range_error"),
        ([*TRACEBACK, "    assert torch.isfinite(loss)", "AssertionError"], "nan_loss"),
        (["ValueError: Input contains infinity or a value too large for dtype('float16')."], "nan_loss"),
        (["Exception: Loss exploded"], "nan_loss"),
        ([*TRACEBACK, HALF_OVERFLOW, *TRACEBACK, "errors.ChildFailedError:"], "range_error"),
        ([*TRACEBACK, HALF_OVERFLOW, MORE[0]], "range_error"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "[rank1]: "])
def test_a_run_that_died_exits_with_1(ending, kind, prefix, tmp_path):
    (tmp_path / "log").write_text("".join(f"{prefix}{line}\n" for line in [*WELL, *ending]))
    assert ampinspect.read_log(tmp_path / "log").kind == kind
    assert log_command(str(tmp_path / "log"), None) == 1


def test_the_verdict_on_an_error_says_when_and_what():
    text = str(paste(*WELL, HALF_OVERFLOW))
    assert "after step 20" in text and "finfo" in text and HALF_OVERFLOW in text
    assert paste(HALF_OVERFLOW).kind == "range_error"


@pytest.mark.parametrize(
    "ending",
    [
        [*TRACEBACK, "OSError: [Errno 28] No space left on device"],
        [*TRACEBACK, "KeyError: 'nan'"],
        [*TRACEBACK, "_queue.Empty"],
        [*TRACEBACK, DEVICE_ASSERT],
        TRACEBACK,
        ["torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"],
        ["Segmentation fault (core dumped)"],
    ],
)
def test_any_other_crash_is_not_called_healthy(ending):
    log = paste(*WELL, *ending)
    assert log.kind == "inconclusive" and "crashed after step 20" in log.verdict
    assert paste(*WELL, *ending, *MORE).kind == "no_failure"


@pytest.mark.parametrize(
    "ending",
    [
        [*TRACEBACK, "KeyboardInterrupt"],
        ["Exception ignored in: <function Pool.__del__>", *TRACEBACK, "OSError: [Errno 9] Bad file descriptor"],
        [*TRACEBACK, HALF_OVERFLOW, *MORE],
    ],
)
def test_what_did_not_end_the_run(ending):
    assert paste(*WELL, *ending).kind == "no_failure"


# Losses that are null or empty

RECORDS = {
    "JSON lines": ("", '{{"step": {step}, "loss": {loss}}}', "null"),
    "with a norm": ("", '{{"step": {step}, "loss": {loss}, "grad_norm": 1.5, "lr": 0.1}}', "null"),
    "a part stays finite": ("", '{{"step": {step}, "box_loss": 0.5, "loss": {loss}}}', "null"),
    "others are null too": ("", '{{"step": {step}, "acc": {loss}, "loss": {loss}}}', "null"),
    "strings": ("", '{{"step": {step}, "loss": "{loss}"}}', ""),
    "a dict": ("", "{{'loss': {loss}, 'learning_rate': 0.1, 'step': {step}}}", "None"),
    "text": ("", "step {step} | train loss {loss}", "None"),
    "CSV": ("step,loss,lr", "{step},{loss},0.1", ""),
    "CSV with a part": ("step,box_loss,loss", "{step},0.5,{loss}", ""),
    "CSV with a norm": ("step,train_loss,grad_norm", "{step},{loss},1.5", "null"),
    "aligned": ("step   loss", "{step}   {loss}", "None"),
}


def with_losses(form, is_finite, steps=30):
    header, record, nothing = RECORDS[form]
    return paste(header, *(record.format(step=step, loss=1.5 if is_finite(step) else nothing) for step in range(steps)))


@pytest.mark.parametrize("form", RECORDS)
def test_a_loss_that_goes_missing(form):
    dead = with_losses(form, lambda step: step < 20)
    assert (dead.kind, dead.first_nan_step, dead.last_step) == ("nan_loss", 20, 29)
    assert "from step 19 or before" in dead.verdict
    assert with_losses(form, lambda step: False).kind == "nan_loss"
    assert with_losses(form, lambda step: step < 29).kind == "inconclusive"
    assert with_losses(form, lambda step: step == 0).kind == "inconclusive"


@pytest.mark.parametrize("form", RECORDS)
def test_a_loss_that_is_logged_now_and_then(form):
    assert with_losses(form, lambda step: step % 10 == 0).kind == "no_failure"
    assert with_losses(form, lambda step: step > 20).kind == "no_failure"
    assert with_losses(form, lambda step: step % 10 == 0 and step < 50, steps=100).kind == "nan_loss"


def test_null_losses_in_the_trainers_state(tmp_path):
    state = json.loads((LOGS / "trainer_state.json").read_text())
    for record in state["log_history"]:
        if record["step"] > 30 and "loss" in record:
            record.update(loss=None, grad_norm=None)
    (tmp_path / "trainer_state.json").write_text(json.dumps(state, indent=2))
    log = ampinspect.read_log(tmp_path)
    assert (log.kind, log.first_nan_step) == ("nan_loss", 31)


def test_a_summary_is_no_recovery():
    rows = [f"{step},{1.5 if step < 9 else ''},," for step in range(20)]
    assert paste("step,loss,train_loss,train_runtime", *rows, "20,,0.7,31.5").first_nan_step == 9


@pytest.mark.parametrize("last_rows", ["{},,,0.5,", "{},,,,0.9", "{},,0.01,,"], ids=["val_loss", "test_acc", "lr"])
def test_rows_about_something_else(last_rows):
    rows = [f"{step},1.5,,," for step in range(20)] + [last_rows.format(step) for step in range(20, 40)]
    assert paste("step,train_loss,lr-Adam,val_loss,test_acc", *rows).kind == "no_failure"


def test_json_records_of_evaluation_only():
    records = [{"step": step, "loss": 1.5, "eval_loss": None} for step in range(20)]
    records += [{"step": step, "loss": None, "eval_loss": 1.4} for step in range(20, 30)]
    assert paste(*map(json.dumps, records)).kind == "no_failure"


def test_a_table_of_evaluation_only():
    with pytest.raises(ampinspect.Error, match="no training progress"):
        paste("step,train_loss,val_acc", *(f"{step},,0.9" for step in range(9)))


def test_an_accuracy_outlives_the_losses():
    rows = [f"{epoch},1.5,1.4,0.6" if epoch < 5 else f"{epoch},,,0.1" for epoch in range(9)]
    assert paste("epoch,loss,val_loss,val_accuracy", *rows).first_nan_step == 5


def test_epochs_that_never_had_a_loss():
    assert paste(*(json.dumps({"epoch": epoch, "train_loss": None}) for epoch in range(9))).kind == "nan_loss"


def test_two_runs_of_different_lengths():
    rows = [f"{step},{1.5 if step < 9 else ''},1.5" for step in range(20)]
    assert paste("Step,short - loss,long - loss", *rows).kind == "no_failure"
