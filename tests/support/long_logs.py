"""Endless logs in the formats that `read_log` knows, from one seeded run with noisy numbers of uneven widths."""

import io
import itertools
import json
import math
import random
from typing import NamedTuple


class Step(NamedTuple):
    step: int
    epoch: float
    loss: float
    norm: float
    lr: float
    scale: float
    overflow: bool
    speed: float

    @property
    def clock(self):
        return f"{self.step // 3600 % 24:02}:{self.step // 60 % 60:02}:{self.step % 60:02}"


EPOCH = 5000  # steps
TOTAL = 9_999_999


def training(seed=0):
    """A healthy run. Its scale is halved at every thousandth step, and doubled 500 steps later."""
    rng = random.Random(seed)
    for step in itertools.count(1):
        loss = (2 + 8 / math.log(step + 2)) * rng.lognormvariate(0, 0.05)
        scale = 8192.0 if step > 500 and step % 1000 < 500 else 16384.0
        norm = rng.lognormvariate(0, 0.3)
        yield Step(step, step / EPOCH, loss, norm, 0.05 / math.sqrt(step), scale, step % 1000 == 0, rng.gauss(10, 1))


def troubled_training(seed):
    """The same run, in which something happens every 150 steps or so, and may last."""
    rng = random.Random(seed)
    steps = training(seed)
    yield next(steps)
    scale = 2.0**14
    past = []
    while True:
        for s in itertools.islice(steps, rng.choice([3, 9, 30, 60, 200, 700])):
            past.append(s._replace(scale=scale, overflow=False, epoch=s.step / 900))
            yield past[-1]
        trouble = rng.choice(["loss", "spike", "norm", "fall", "rise", "again", "leap"])
        length = rng.choice([1, 1, 2, 9, 20, 90])
        loss = rng.choice([math.nan, math.inf, 0.0, -1.5])
        if trouble == "again":
            yield from past[-length:]
            continue
        for s in itertools.islice(steps, length):
            scale = min(max(scale * {"fall": 0.5, "rise": 2}.get(trouble, 1), 2**-9), 2**16)
            s = s._replace(scale=scale, overflow=trouble == "fall", epoch=s.step / 900)
            if trouble in ("loss", "spike"):
                yield s._replace(loss=loss if trouble == "loss" else 9 * s.loss)
            elif trouble != "leap":
                yield s._replace(norm=math.nan) if trouble == "norm" else s


def _fairseq_numbers(s):
    return dict(
        loss=f"{round(s.loss, 3):g}",
        nll_loss=f"{round(s.loss * 0.8, 3):g}",
        ppl=f"{round(2**s.loss, 2):g}" if s.loss < 99 else "inf",
        wps=f"{round(s.speed * 5000, 1):g}",
        ups=f"{round(s.speed, 2):g}",
        wpb=f"{round(27000 + s.speed * 7, 1):g}",
        bsz=f"{round(900 + s.speed * 3, 1):g}",
        num_updates=str(s.step),
        lr=f"{s.lr:g}",
        gnorm=f"{round(s.norm, 3):g}",
        loss_scale=f"{s.scale:g}",
        train_wall=str(round(s.speed)),
        wall=str(s.step // 3),
    )


def _fairseq_line(s, record):
    prefix = f"2024-05-01 {s.clock} | INFO | "
    notice = f"fairseq.trainer | NOTE: gradient overflow detected, ignoring gradient, setting loss scale to: {s.scale}"
    return (f"{prefix}{notice}\n" if s.overflow else "") + f"{prefix}train_inner | {record}\n"


def fairseq(s):
    numbers = ", ".join(f"{name}={text}" for name, text in _fairseq_numbers(s).items())
    return _fairseq_line(s, f"epoch {int(s.epoch) + 1:03}: {s.step % EPOCH:6} / {EPOCH} {numbers}")


def fairseq_json(s):
    return _fairseq_line(s, json.dumps({"epoch": int(s.epoch) + 1, "update": round(s.epoch, 3), **_fairseq_numbers(s)}))


def opennmt(s):
    return (
        f"[2024-05-01 {s.clock},120 INFO] Step {s.step}/{TOTAL}; acc: {40 + s.speed:.1f}; ppl: {s.loss * 9:5.1f}; "
        f"xent: {s.loss:.1f}; lr: {s.lr:7.5f}; sents: {s.speed * 300:7.0f}; bsz: 3500/3800/120; "
        f"{s.speed * 900:.0f}/{s.speed * 1100:.0f} tok/s; {s.step // 3:6} sec;\n"
    )


def _bar(s, label="", postfix=""):
    filled = "█" * (s.step // 1000 % 10)
    times = f"{s.clock}<9:10:00, {s.speed:5.2f}it/s"
    return f"\r{label}{s.step * 100 // TOTAL:3}%|{filled:10}| {s.step}/{TOTAL} [{times}{postfix}]"


def _trainers_record(s):
    return {"loss": round(s.loss, 4), "grad_norm": s.norm, "learning_rate": s.lr, "epoch": round(s.epoch, 2)}


def hugging_face(s):
    record = f"\r{' ' * 60}\r{_trainers_record(s)}\n{_bar(s)}"
    return _bar(s) + (record if s.step % 10 == 0 else "")


def trainer_state(s):
    start = '{\n  "log_history": [\n' if s.step == 1 else ",\n"
    return start + json.dumps({**_trainers_record(s), "step": s.step}, indent=6, sort_keys=True)


def deepspeed(s):
    prefix = f"[2024-05-01 {s.clock},330] [INFO] "
    notice = f"OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {2 * s.scale:.0f}, reducing to {s.scale:.0f}"
    return (f"{prefix}[loss_scaler.py:181:update_scale] [deepspeed] {notice}\n" if s.overflow else "") + (
        f"{prefix}[logging.py:96:log_dist] [Rank 0] step={s.step}, skipped={s.step // 1000}, lr=[{s.lr}], "
        f"mom=[(0.9, 0.95)]\n{prefix}[timer.py:260:stop] epoch=0/micro_step={s.step}/global_step={s.step}, "
        f"RunningAvgSamplesPerSec={s.speed}, CurrSamplesPerSec={s.speed * 1.1}, MemAllocated=5.1GB\n"
    )


def megatron(s):
    return (
        f" iteration {s.step:8}/{TOTAL:8} | consumed samples: {s.step * 32:12} | elapsed time per iteration (ms): "
        f"{s.speed * 40:.1f} | learning rate: {s.lr:.3E} | global batch size:    32 | lm loss: {s.loss:.6E} | "
        f"loss scale: {s.scale:.1f} | grad norm: {s.norm:.3f} | number of skipped iterations: {s.overflow:3} | "
        "number of nan iterations:   0 |\n"
    )


def mmengine(s):
    return (
        f"03/04 {s.clock} - mmengine - INFO - Epoch(train) [{int(s.epoch) + 1}][{s.step % EPOCH + 1:4}/{EPOCH}]  "
        f"lr: {s.lr:.4e}  eta: 0:22:10  time: {s.speed / 9:.4f}  memory: 5210  grad_norm: {s.norm:.4f}  "
        f"loss: {s.loss:.4f}  loss_cls: {s.loss / 3:.4f}  loss_bbox: {s.loss / 4:.4f}\n"
    )


def progress_bar(s):
    return _bar(s, "steps: ", f", avr_loss={s.loss:.3g}")


def short_lines(s):
    return f"iter {s.step}: loss {s.loss:.4f}, time {s.speed * 3:.2f}ms, mfu {s.speed:.2f}%\n"


def four_ranks(s):
    line = (
        f"2024-05-01 {s.clock} INFO step: {s.step}  loss: {s.loss:.4f}  grad_norm: {s.norm:.4f}  tps: {s.speed:.0f}\n"
    )
    return "".join(f"[rank{rank}]: {line}" for rank in range(4))


def json_lines(s):
    record = dict(step=s.step, epoch=s.epoch, loss=s.loss, aux_loss=s.loss / 7, grad_norm=s.norm, lr=s.lr)
    return json.dumps({**record, "loss_scale": s.scale, "tokens_per_second": s.speed * 1000}) + "\n"


def csv_table(s):
    header = "step,train_loss,aux_loss,loss_scale,lr\n" if s.step == 1 else ""
    return f"{header}{s.step},{s.loss},{s.loss / 3},{s.scale:g},{s.lr:.2g}\n"


def lightning_table(s):
    header = "epoch,grad_norm,step,train_loss,val_loss\n" if s.step == 1 else ""
    validation = f"{int(s.epoch)},,{s.step},,{s.loss}\n" if s.step % 500 == 0 else ""
    return f"{header}{int(s.epoch)},{s.norm},{s.step},{s.loss},\n{validation}"


def spreadsheet(s):
    header = "Step;Run name;Loss;Grad norm;Learning rate\n" if s.step == 1 else ""
    return header + f'{s.step};"base line";{s.loss:.9f};{s.norm:.9f};{s.lr:.9f}\n'.replace(".", ",")


def aligned_table(s):
    header = "    step   train_loss    grad_norm           lr\n" if s.step == 1 else ""
    return f"{header}{s.step:8} {s.loss:12.6f} {s.norm:12.6f} {s.lr:12.3e}\n"


def wide_table(s):
    names = [f"train/head_{number}_loss" for number in range(20)]
    header = ",".join(["step", "train/loss", *names]) + "\n" if s.step == 1 else ""
    return f"{header}{s.step},{s.loss},{','.join(str(s.norm / (part + 3)) for part in range(20))}\n"


def events(s):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    block = io.BytesIO()
    writer = RecordWriter(block)
    if s.step == 1:
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
    for tag, value in {"train/loss": s.loss, "amp/loss_scale": s.scale}.items():
        summary = {"value": [{"tag": tag, "simple_value": value}]}
        writer.write(Event(wall_time=1.7e9 + s.step, step=s.step, summary=summary).SerializeToString())
    return block.getvalue()


TEXT_FORMATS = {
    "fairseq": fairseq,
    "fairseq, JSON": fairseq_json,
    "fairseq, on one line": lambda s: fairseq(s).replace("\n", " "),
    "OpenNMT-py": opennmt,
    "Hugging Face, with its bar": hugging_face,
    "trainer_state.json": trainer_state,
    "DeepSpeed": deepspeed,
    "Megatron": megatron,
    "MMEngine": mmengine,
    "a progress bar with the loss": progress_bar,
    "short lines": short_lines,
    "four ranks": four_ranks,
    "JSON lines": json_lines,
    "CSV": csv_table,
    "CSV, Lightning": lightning_table,
    "CSV, decimal commas": spreadsheet,
    "CSV, 22 columns": wide_table,
    "aligned table": aligned_table,
}
