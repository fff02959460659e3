"""The general reader on trainers that have no entry, and the rule that a dead run is never called healthy.

The logs are made up, in the shapes that these trainers print. The verdicts expected here are model-labelled.
"""

import math
import re

import pytest

import ampinspect
from ampinspect.log_report import read_pasted

HEALTHY = ("no_failure", "normal_backoff")


def paste(*parts):
    lines = (line for part in parts for line in ([part] if isinstance(part, str) else part))
    return read_pasted("\n".join(lines) + "\nend")


def run_of(record, losses):
    """Records number 1, 2, ... at steps 100, 200, ..."""
    return [record.format(n=n, s=100 * n, loss=loss) for n, loss in enumerate(losses, 1)]


FALLING, DYING = ["2.5310", "2.2047", "1.9862", "1.7019", "1.6403"], ["2.5310", "2.2047", "1.9862", "nan", "nan"]
BAR = "|###   | {s}/900 [01:10<02:00,  3.10it/s"
WITH_STEPS = {
    "timm": "Train: 4 [ {s}/1251 ( 8%)]  Loss: {loss} (2.61)  Time: 0.31s, 820.1/s  LR: 1.0e-03  Data: 0.01 (0.02)",
    "torchtitan": "[rank0]:[titan] 2025-02-01 10:00:01,120 - root - INFO - step: {s}  loss:  {loss}  tps: 7,120",
    "Keras 2": "Epoch 3/9\n{s}/900 [=====>......] - ETA: 12s - loss: {loss} - accuracy: 0.4100",
    "Keras 3": "{s}/900 ━━━━━━━━━━ 4s 12ms/step - accuracy: 0.4100 - loss: {loss}",
    "Lightning": "Epoch 2:  11%" + BAR + ", v_num=3, train_loss_step={loss}, val_loss=2.100, train_loss_epoch=2.400]",
    "NeMo": "Epoch 0: :  5%|# | 7/90 [00:09<01:00, 1.0it/s, reduced_train_loss={loss}, global_step={s}.0]",
    "NeMo 2": "Training epoch 0, iteration {s}/899 | lr: 1e-05 | global_batch_size: 8 | reduced_train_loss: {loss}",
    "diffusers": "Steps:  11%" + BAR + ", lr=0.0001, step_loss={loss}]",
    "SpeechBrain": " 11%" + BAR + ", train_loss={loss}]",
    "torchtune": "1|{s}|Loss: {loss}:  11%" + BAR + "]",
    "a bar whose loss has no name": " 11%" + BAR + ", recon={loss}, kl=0.01]",
    "DETR": "Epoch: [2]  [ {s}/7393]  eta: 1:10:02  lr: 0.0001 class_error: 6.1 loss: {loss} (3.1) loss_ce: 0.8 (0.9)",
    "maskrcnn": "2020-01-02 10:00:00,100 trainer INFO: eta: 1 day, 2:00:00  iter: {s}  loss: {loss} (2.2)",
    "PaddleOCR": "[2024/01/02 10:00:00] ppocr INFO: epoch: [1/50], global_step: {s}, lr: 0.001, loss: {loss}",
    "BasicSR": "INFO: [sr][epoch:  1, iter:     {s}, lr:(2.0e-04,)] [time (data): 0.2 (0.0)] l_pix: {loss}",
    "pix2pix": "(epoch: 1, iters: {s}, time: 0.051, data: 0.002) G_GAN: {loss} G_L1: 31.200 D_real: 0.600",
    "DCGAN": "[1/25][{s}/1583] Loss_D: 0.6100 Loss_G: {loss} D(x): 0.8000 D(G(z)): 0.2000 / 0.1000",
    "the CIFAR tutorial": "[2,  {s}] loss: {loss}",
    "word language model": "| epoch   1 |   {s}/ 2983 batches | lr 20.00 | ms/batch 30.10 | loss  {loss} | ppl   12.50",
    "StyleTTS": "Epoch [1/50], Step [{s}/900], Mel Loss: 0.41000, Gen Loss: {loss}, Norm Loss: 0.70000",
    "llm.c": "step  {s}/1900 | loss {loss} (+nanz)| norm 1.2000 (+nanz)| lr 3.00e-04 | 310.1 ms | 40.1% bf16 MFU",
    "litgpt": "Epoch 1 | iter {s} step {s} | loss train: {loss}, val: n/a | iter time: 120.31 ms",
    "WeNet": "2024-01-02 10:00:00,100 DEBUG TRAIN Batch 4/{s} loss {loss} loss_att 1.9 loss_ctc 2.8 lr 0.0003 rank 0",
    "ESPnet": "[n1] 2024-01-02 10:00:00,100 (trainer:7) INFO: 2epoch:train:1-{s}batch: iter_time=1.0e-04, loss={loss}",
    "Coqui": "  --> STEP: 7/40 -- GLOBAL_STEP: {s}\n   | > loss_gen: {loss}  (2.1)\n   | > loss_mel: 20.5  (21.0)",
    "OLMo": "[step={s}/9000]\n    train/CrossEntropyLoss={loss}\n    throughput/total_tokens=4,096",
    "Composer": "[batch={s}/9000]:\n\t Train time/batch: {n}\n\t Train loss/train/total: {loss}",
    "ms-swift": "{{'loss': {loss}, 'learning_rate': 1e-05, 'epoch': 0.1, 'global_step/max_steps': '{s}/900'}}",
    "JSON lines": '{{"mode": "train", "epoch": 1, "iter": {s}, "lr": 0.01, "loss_cls": 0.5, "loss": {loss}}}',
    "Marian": "[2024-01-02 10:00:00] Ep. 1 : Update {s} : Sen. 9,100 : Cost {loss} : Time 12.1s",
    "Caffe": "I0102 10:00:00.100 41 solver.cpp:218] Iteration {s} (5.1 iter/s, 19s/100 iters), loss = {loss}",
    "TensorFlow": "INFO:tensorflow:loss = {loss}, step = {s} (10.100 sec)",
    "Whisper's script": "Step... ({s} / 9000 | Loss: {loss}, Learning Rate: 1e-05)",
    "verl": "step:{s} - actor/pg_loss:{loss} - actor/lr:1e-06 - perf/throughput:812.1",
    "a rich bar": "Epoch 3/9 ━━━━━╸━━━━ {s}/900 0:00:12 • 0:00:40 9.51it/s v_num: 0.000 train_loss: {loss}",
    "a bar with no total": "Epoch 0: : {s}it [00:30,  4.00it/s, loss={loss}, v_num=1]",
    "a list of losses": "iter {s}: loss=[0.5, {loss}]",
    "no loss and no colons": "iter {s} rpn_cls 0.31 rpn_box {loss}",
    "MiniMind": "Epoch:[1/5]({s}/2000) loss:{loss} lr:0.0005 epoch_Time:5min:",
    "full-width colons": "第1轮 step\uff1a{s} loss\uff1a{loss}",
    "a run named test": "INFO test epoch 1 step {s} loss {loss} lr 0.001",
    "nanoGPT": "step {s}: train loss 2.4000, val loss 2.5000\niter {s}: loss {loss}, time 31.00ms, mfu 9.10%",
}
WITHOUT_STEPS = {
    "MNIST example": "Train Epoch: 1 [{s}/60000 (3%)]\tLoss: {loss}",
    "open_clip": "Train Epoch: 0 [ {s}/9000 (3%)] Logit Scale: 16.000 Contrastive_loss: {loss} (2.5) Loss: {loss}",
    "SpeechBrain's summary": "epoch: {n}, lr: 2.00e-04 - train loss: {loss} - valid loss: 2.10, valid WER: 31.20",
    "ESPnet's summary": "INFO: {n}epoch results: [train] loss={loss}, acc=0.5, [valid] loss=2.100, acc=0.4",
    "nnU-Net": "10:00:00.1: Epoch {n}\n10:00:01.1: train_loss {loss}\nval_loss 2.1\nEpoch time: 9.1 s",
    "RVC": "INFO:me:Train Epoch: {n} [1%]\nINFO:me:loss_disc=3.100, loss_gen={loss}, loss_mel=21.500",
    "transfer learning tutorial": "Epoch {n}/24\n-------\ntrain Loss: {loss} Acc: 0.7000\nval Loss: 0.3000 Acc: 0.9000",
    "guided-diffusion": "| grad_norm | 0.14 |\n| lg_loss_scale | 20.1 |\n| loss | {loss} |\n| step | {s} |",
    "a bare print": "loss: {loss}",
}
TABLES = {
    "YOLOv5": (
        "     Epoch   gpu_mem       box       obj       cls    labels  img_size",
        "     {s}/999     2.64G    {loss}    0.0310    0.0120        14       640: 100%|###| 7/7 [00:15, 2.27s/it]",
    ),
    "ultralytics": (
        "      Epoch    GPU_mem   box_loss   cls_loss  Instances       Size",
        "\x1b[K    {s}/900      3.41G      1.075     {loss}         37        640: 100% ━━━━ 55/55 2.5it/s 21.0s",
    ),
    "fastai": ("epoch     train_loss  valid_loss  accuracy  time", "{s}       {loss}    2.100000    0.410000  00:12"),
    "squeezed": ("Step Training Loss Validation Loss", "{s} {loss} 2.100000"),
    "aligned with spaces in its names": ("Step   Gen Len   Training Loss", "{s}    19.0      {loss}"),
    "Markdown": ("| Step | **Loss** | Grad norm |\n|--:|--:|--:|", "| {s} | {loss} | 1.5 |"),
    "Markdown without edges": ("iteration | loss_g | loss_d\n--- | --- | ---", "{s} | 0.5 | {loss}"),
    "with a logger's prefix": ("10:00:00 INFO   step   loss", "10:00:01 INFO   {s}    {loss}"),
    "TensorBoard's download": ("Wall time,Step,Value", "1700000000.5,{s},{loss}"),
    "Keras' CSVLogger": ("epoch,accuracy,loss,val_accuracy,val_loss", "{s},0.41,{loss},0.4,2.1"),
    "pandas": (",loss,learning_rate,epoch,step", "{n},{loss},1e-05,0.5,{s}"),
    "the loss in its last column": ("step,aux_loss,z_loss,lm_loss", "{s},0.01,0.001,{loss}"),
}


@pytest.mark.parametrize("trainer", [*WITH_STEPS, *TABLES])
def test_a_log_with_steps(trainer):
    header, record = TABLES.get(trainer) or ("Starting the first epoch", WITH_STEPS[trainer])
    well, dead = (paste(header, run_of(record, losses)) for losses in (FALLING, DYING))
    assert (well.kind, well.last_step, well.first_nan_step, well.last_loss_scale) == ("no_failure", 500, None, None)
    assert (dead.kind, dead.last_step, dead.first_nan_step) == ("nan_loss", 500, 400)
    assert "NaN loss from step 400" in dead.verdict and "from step 300" in dead.verdict


@pytest.mark.parametrize("trainer", WITHOUT_STEPS)
def test_a_log_without_steps(trainer):
    well, dead = (paste(run_of(WITHOUT_STEPS[trainer], losses)) for losses in (FALLING, DYING))
    assert (well.kind, well.last_step, well.last_loss_scale) == ("no_failure", None, None)
    assert dead.kind == "nan_loss" and "NaN loss from record" in dead.verdict


WELL = run_of("step {s} loss {loss}", FALLING)
ERRORS = {
    "FloatingPointError: Predicted boxes or scores contain Inf/NaN. Training has diverged.": "nan_loss",
    "AssertionError: loss become infinite or NaN!": "nan_loss",
    "ValueError: Loss is not finite and patience is exhausted.": "nan_loss",
    "RuntimeError:  [!] NaN loss with decoder_loss.": "nan_loss",
    "[rank3]: ValueError: matrix contains invalid numeric entries": "nan_loss",
    "ValueError: cannot convert float NaN to integer": "nan_loss",
    "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0": "nan_loss",
    "Exception: Loss is NaN": "nan_loss",
    "WARNING: non-finite loss, ending training": "nan_loss",
    "Batch 12: Invalid loss, terminating training": "nan_loss",
    "Loss is inf, stopping training": "nan_loss",
    "NanLossDuringTrainingError: NaN loss during training.": "nan_loss",
    "RuntimeError: The total norm of order 2.0 for gradients from `parameters` is non-finite": "nan_gradients",
    "RuntimeError: Function 'MseLossBackward0' returned nan values in its 0th output.": "nan_gradients",
    "WARNING:root:NaN or Inf found in input tensor.": "inconclusive",
    "    assert not torch.isnan(loss).any()\nAssertionError": "nan_loss",
    "WARNING: The grad norm is nan. Skipping updating the model.": "inconclusive",
    "Validation loss 500:  nan": "inconclusive",
    "RuntimeError: the loss is NaN, so we cannot go on": "nan_loss",
    "Loss is NaN": "inconclusive",
    "ValueError: the loss is nan, perhaps from an overflow": "nan_loss",
    "AssertionError: Rank 0: found NaN in local grad norm in backward pass": "nan_gradients",
    "RuntimeError: all elements of input should be between 0 and 1": "range_error",
    "Loss.cu:94: block: [0,0,0] Assertion `input_val >= zero && input_val <= one` failed.": "range_error",
    "BCECriterion.cu:42: Assertion `*input >= 0. && *input <= 1.` failed.": "range_error",
    "RuntimeError: Assertion failed. input value should be between 0~1, but got 1.5": "range_error",
    "RuntimeError: NaN/Inf in train/loss, see /home/nan/dump.pt": "nan_loss",
    "RuntimeError: NaN/overflow in the loss": "nan_loss",
    "my.errors.TrainingError: non-finite loss": "nan_loss",
    "Loss is NaN.Stopping": "nan_loss",
    "RuntimeError: Loss scale underflow, cannot go on": "inconclusive",
    "RuntimeError: grad_scale is too small, exiting: 9.5367431640625e-07": "inconclusive",
}


@pytest.mark.parametrize("error", ERRORS)
def test_a_log_that_ends_in_a_nan_error_is_not_healthy(error):
    assert paste(WELL, error).kind == ERRORS[error]
    assert paste(error).kind not in HEALTHY


@pytest.mark.parametrize(
    "line",
    [
        "logging_nan_inf_filter=True,",
        "No NaN found in the gradients",
        "number of skipped iterations:   0 | number of nan iterations:   0 |",
        "| wall | nan | nan |",
        "Saving the checkpoint of step 500 to /data/nan/run.pt",
        "Epoch 00005: val_loss improved from inf to 2.10000, saving model",
        "Validation loss decreased (inf --> 2.100000).  Saving model",
        "best_val_loss: inf",
        "step 500: precision nan, recall 0.5",
        "Why would the loss be nan, and how do I stop it?",
        "    if not math.isfinite(loss_value):",
        "OverflowError: int too big to convert",
        "ZeroDivisionError: float division by zero",
        "AttributeError: `np.NaN` was removed in the NumPy 2.0 release. Use `np.nan` instead.",
        "AttributeError: module 'numpy' has no attribute 'NaN'",
        "ImportError: cannot import name 'NaN' from 'numpy'",
        "KeyError: 'nan'",
        "FileNotFoundError: [Errno 2] No such file or directory: 'data/nan'",
        "TypeError: clip() got an unexpected keyword argument 'nan'",
        "RuntimeError: cannot open /home/nan/data/1.jpg",
        r"RuntimeError: cannot open C:\Users\Nan\data",
        "RuntimeError: cannot open runs/diverged/last",
        "RuntimeError: cannot open nan.jpg",
        "ValueError: np.nan is an invalid document",
        "ConnectionError: no route to gpu-nan-01",
        "Stopping, and saving step 500 to /runs/loss/nan/last.pt",
        "[nan@node1 ~]$ ls",
        "/nan/data/1.jpg",
        "steps=9000, aux_loss=None",
        "loss_scale: 0",
        "min_loss_scale: 0.0001",
        "loss_weight: 0.01",
        "{'learning_rate': 0.001, 'cls_loss': 1.0, 'grad_norm': 5.0}",
        '  "simple_loss_scale": 0.5,',
        '  "best_train_loss": Infinity,',
    ],
)
def test_lines_that_only_look_alarming(line):
    log = paste(line, WELL, line)
    assert (log.kind, log.last_step, log.last_loss_scale) == ("no_failure", 500, None)


def test_a_warning_is_over_once_training_goes_on():
    assert paste(WELL[:2], "NaN or Inf found in input tensor.", WELL[2:]).kind == "no_failure"
    skipping = paste(WELL[:2], "Non-finite gradients, skipping this batch", WELL[2:])
    assert (skipping.kind, skipping.overflow_events) == ("normal_backoff", 1)


def test_the_text_of_an_error_stays_text():
    log = paste(WELL, "ValueError: <script>alert(1)</script> loss is nan \x07")
    assert "&lt;script&gt;" in log._repr_html_() and "<script" not in log._repr_html_() and "\x07" not in str(log)


def test_every_step_skipped_under_a_finite_loss():
    skips = ["The grad norm is nan. Skipping updating the model."] * 100
    log = paste(WELL[0], *([*skips, line] for line in WELL[1:]))
    assert (log.kind, log.overflow_events) == ("sudden_collapse", 400) and "from step 100 or before" in log.verdict


def test_a_nan_in_lines_that_are_otherwise_ignored():
    records = run_of("{{'loss': {loss}, 'learning_rate': 1e-05, 'epoch': 0.{n}}}", FALLING)
    assert paste(records, "step 600 aux_loss nan").kind == "inconclusive"
    assert paste("step 600 aux_loss nan", records).kind == "no_failure"


# How a log ends


def with_norms(*norms, scale=""):
    return paste([f"step {100 * n} loss 2.5 grad_norm {norm} {scale}" for n, norm in enumerate(norms, 1)])


def test_ending_on_bad_norms():
    assert with_norms(1, 1, 1, "nan").kind == with_norms(1, 1, "inf", "inf").kind == "inconclusive"
    assert with_norms(1, *["nan"] * 9, scale="loss_scale 1024").kind == "inconclusive"
    assert with_norms(1, 1, 1, "inf").kind == with_norms("nan", "nan", 1, "inf", 1).kind == "no_failure"
    start = [f"step {n} loss 9.5 grad_norm nan loss_scale {2 ** (16 - n)}" for n in range(15)]
    assert [paste(start[:n]).kind for n in (1, 5, 15)] == ["no_failure", "normal_backoff", "inconclusive"]


@pytest.mark.parametrize("name", ["grad", "| grad", "gn", "|g|", "||g|| ="])
def test_short_names_of_the_gradient_norm(name):
    log = paste(run_of(f"step {{s}} loss 2.5 {name} {{loss}}", ["1.1"] * 3 + ["nan"] * 10))
    assert (log.kind, log.first_nan_step) == ("nan_gradients", 400)


@pytest.mark.parametrize(
    ("record", "gone"),
    [
        ('{{"step": {s}, "train_loss": {loss}, "grad_norm": {loss}}}', "null"),
        ('{{"step": {s}, "loss": 2.5, "grad_norm": {loss}}}', "null"),
        ('{{"step": {s}, "loss": {loss}, "grad_norm": 1.5}}', "null"),
        ("{{'step': {s}, 'loss': {loss}, 'grad_norm': {loss}}}", "None"),
        ("step {s} loss {loss}", "N/A"),
        ("STEP: {s}\n  loss: {loss}", "n/a"),
        ("step {s} loss_D 0.5 errG {loss}", "nan"),
        ("step {s} loss 0.5 kl {loss}", "inf"),
        ("{s},0.5,{loss}", "nan"),
    ],
)
def test_a_number_that_stops_being_finite(record, gone):
    def read(values):
        return paste("step,loss,kl", run_of(record, values))

    doubtful = read([*FALLING, gone])
    assert (doubtful.kind, doubtful.last_step) == ("inconclusive", 600) and "was finite" in doubtful.verdict
    dead = read([*FALLING[:3], gone, gone, gone])
    is_the_loss = re.search(r"loss\W+\{loss", record)
    assert (dead.kind, dead.last_step) == ("nan_loss" if is_the_loss else "inconclusive", 600)
    assert read([*FALLING, gone, "1.5"]).kind == read(["1.5", gone, gone] * 4).kind == "no_failure"


@pytest.mark.parametrize("extra", ["kl nan", "f1 nan", "aux_loss null", "val_loss N/A", "grad_norm None"])
def test_a_number_that_never_was_finite(extra):
    assert paste([f"{line} {extra}" for line in WELL]).kind == "no_failure"


def test_a_part_of_the_loss_that_never_was_finite():
    well, dead = (paste(run_of("step {s} loss {loss} mask_loss nan", losses)) for losses in (FALLING, DYING))
    assert (well.kind, well.first_nan_step) == ("inconclusive", None) and "'mask_loss'" in well.verdict
    assert (dead.kind, dead.first_nan_step) == ("nan_loss", 400)
    assert paste(run_of("step {s} loss_d {loss} loss_g nan", FALLING)).kind == "nan_loss"


def test_a_loss_and_a_norm_stuck_at_zero():
    zeros = [*FALLING, "0.000", "0.000"]
    assert paste(run_of("step {s} loss {loss} grad_norm {loss}", zeros)).kind == "inconclusive"
    assert paste(run_of("step {s} loss {loss} grad_norm 0.3", zeros)).kind == "no_failure"
    assert paste(run_of("step {s} loss {loss} grad_norm {loss}", zeros[::-1])).kind == "no_failure"


@pytest.mark.parametrize(
    "record",
    [
        "Epoch {n}/9\n469/469 ━━━━━━━━ 3s 6ms/step - loss: {loss}",
        "Epoch {n}/9\n469/469 - 3s - loss: {loss}",
        "Epoch {n}: 100%|###| 469/469 [00:03<00:00, 9it/s, loss={loss}]",
        "Epoch [{n}/9], Step [400/469], Loss: {loss}",
    ],
)
def test_a_count_that_is_the_same_in_every_epoch_is_no_step(record):
    log = paste(run_of(record, DYING), "Epoch 6/9\n12/469 - 1s - loss: nan")
    assert (log.kind, log.last_step, log.first_nan_step) == ("nan_loss", None, None)
    assert "NaN loss from record 4 (epoch 4)" in log.verdict and "(epoch 3) or before" in log.verdict


def falling(start, stop):
    return [
        f"Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to {2.0**n}"
        for n in range(start, stop, -1)
    ]


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        (falling(15, 1), "normal_backoff"),
        (["step 0 loss 9.5", *falling(15, 4)], "normal_backoff"),
        ([*WELL, *falling(15, 12)], "normal_backoff"),
        ([*WELL, *falling(4, 3)], "normal_backoff"),
        ([*WELL[:2], *falling(6, 1), *WELL[2:]], "normal_backoff"),
        ([*WELL, *falling(6, 1)], "inconclusive"),
        ([*WELL, *falling(15, 7)], "inconclusive"),
        (falling(7, 0), "inconclusive"),
        ([f"NOTE: overflow detected, setting loss scale to: {2.0**n}" for n in range(6, 0, -1)], "normal_backoff"),
        ([*WELL, *falling(15, 14), '    "loss_scale": 0,'], "normal_backoff"),
        (["epoch 7 loss 1.5", *falling(6, 1)], "inconclusive"),
        (
            [f"{line} loss_scale {scale}" for line, scale in zip(WELL, [512, 512, 512, 64, 4], strict=True)],
            "inconclusive",
        ),
        ([*WELL, *(f"loss_scale: {2.0**n}" for n in range(16, -12, -1))], "sudden_collapse"),
        ([*WELL, *(f"Found NaN, decreased lg_loss_scale to {n}.5" for n in range(19, -12, -1))], "sudden_collapse"),
        (
            [*WELL, *(f"Overflow in gradients, lowering the scale to {2.0**n}" for n in range(9, -9, -1))],
            "sudden_collapse",
        ),
    ],
)
def test_ending_inside_a_fall(lines, kind):
    assert paste(lines).kind == kind


def test_zero_division_is_the_end_of_the_scale_only_in_apex():
    error = "ZeroDivisionError: float division by zero"
    assert paste(
        WELL, r'  File "C:\env\apex\amp\scaler.py", line 9, in unscale', "    1./scale)", error
    ).reached_minimum
    assert not paste(WELL, '  File "metrics.py", line 9, in mean', error).reached_minimum


def test_one_record_gets_what_it_can_show():
    assert paste("loss: nan").kind == "nan_loss"
    assert paste("val_loss: nan").kind == "inconclusive"
    assert paste("Step\tTraining Loss\tValidation Loss", "41\tNo log\t0.5").kind == "no_failure"
    assert paste("Epoch 0", "train_loss 0.41").kind == paste("loss 2.5, grad_norm 1.5").kind == "no_failure"


# Losses


def test_only_the_same_loss_is_a_recovery():
    dead = paste("iter 10: loss 2.5", "iter 20: loss nan", "step 25: train loss 2.4, val loss 2.6", "Test: loss 2.6")
    assert dead.verdict.startswith("NaN loss from step 20.") and "from step 10 or before" in dead.verdict
    assert "finite again" in paste("iter 10: loss nan", "iter 20: loss 2.5").verdict
    assert "finite again" in paste("iter 1: aux_loss nan", [f"iter {n}: loss 2.5" for n in range(2, 99)]).verdict


def test_a_bar_that_is_set_back_for_the_next_epoch():
    bars = [(0, 5), (0, 10), (0, 0), (1, 0), (1, 5)]
    log = paste([f"Epoch {epoch}: 5%|# | {step}/10 [00:01<00:01, 9it/s, loss=2.5]" for epoch, step in bars])
    assert "goes back" not in str(log) and [point.step for point in log._points] == [5, 10, 11, 12, 17]


def test_validation_beside_the_training_loss():
    record = "Epoch {n}/5\n90/90 - 3s - loss: 0.5000 - val_loss: {loss}"
    assert paste(run_of(record, DYING)).kind == paste(run_of(record, ["nan"] * 5)).kind == "inconclusive"
    assert paste(run_of(record, DYING[::-1])).kind == "no_failure"


def test_a_zero_beside_a_finite_validation_loss():
    records = run_of("{{'loss': {loss}, 'learning_rate': 1e-05, 'epoch': {n}.0}}", ["0.18", "0.0", "0.0"])
    evaluation = "{{'eval_loss': {}, 'epoch': 2.0}}".format
    assert paste(records).kind == paste(records[:2], evaluation(math.nan), records[2]).kind == "nan_loss"
    assert paste(records[:2], evaluation(0.05), records[2]).kind == "no_failure"
    table = "Step\tTraining Loss\tValidation Loss\n1\t0.5\t0.4\n2\t0.000000\t0.3\n3\t0.000000\tnan"
    assert paste(table).first_nan_step == 3
    by_degrees = paste("Step\tTraining Loss\tValidation Loss\n1\t0.004\t\n2\t0.000000\t\n3\t0.000000\tnan")
    assert by_degrees.first_nan_step == 3 and "from step 2 or before" in by_degrees.verdict


# Cells


@pytest.mark.parametrize("row", ["3,nan,0.5,extra", "3k,nan", "76980 nan", "[2.5, 1e-3, nan, 400]"])
def test_a_nan_in_a_row_that_does_not_fit(row):
    log = paste("step,loss", "1,2.5", "2,2.4", row)
    assert log.kind == "inconclusive" and row in log.verdict


def test_a_sentence_is_no_header():
    rows = ["epoch  box_loss  size", "1/9  1.5  640", "Closing epoch early", "Next epoch now", "2/9  nan  640"]
    assert paste(rows).first_nan_step == 2


def test_a_loss_column_that_falls_silent():
    rows = [f"{step},{2.5 if step < 9 else ''},0.001" for step in range(20)]
    assert paste("step,loss,lr", rows).kind == "nan_loss"
    assert paste("step,loss,lr", [f"{step},{'' if step % 5 else 2.5},0.001" for step in range(20)]).kind == "no_failure"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("step,loss\n1,2.5\n2,#NUM!", "'#num!' under 'loss' is not a number"),
        ("step;loss_scale\n1;65.536", "'65.536' under 'loss_scale' has decimals or thousands"),
    ],
)
def test_a_cell_that_cannot_be_read_is_named(table, message):
    with pytest.raises(ampinspect.Error, match=message):
        paste(table)


@pytest.mark.parametrize(
    "table",
    [
        "step;loss\n1.200;2,5\n1.300;nan",
        "step\tloss\n1,200\t2.500\n1,300\tNaN",
        "step;loss\n1\xa0200;2,500\n1\xa0300;nan",
        'step,loss\n"1,200","2.5"\n"1,300",NAN.',
        'step,loss\n1200,"2,5"\n1300,nan',
        "Step ,Train Loss \n１２００,2.5\n1.3e3,-nan",  # noqa: RUF001
        '[{"step": 1200, "loss": 2.5}, {"step": 1300, "loss": NaN}]',
    ],
)
def test_numbers_as_people_write_them(table):
    log = paste(table)
    assert [(point.step, str(point.loss)) for point in log._points] == [(1200, "2.5"), (1300, "nan")]
