"""The names that the manual's snippets take for granted, and the comparison of a quoted output with the real one."""

import copy
import math
import re
import shutil
from pathlib import Path

import plain_loop
import torch
import torch.nn.functional as F
from helpers import CASES, SILENT, overflowing_job
from torch import nn

import ampinspect
from ampinspect.logs.formats import Format


def gan(names):
    generator, discriminator = nn.Linear(64, 4), nn.Linear(4, 1)
    return dict(
        generator=generator,
        discriminator=discriminator,
        g_optimizer=torch.optim.Adam(generator.parameters()),
        d_optimizer=torch.optim.Adam(discriminator.parameters()),
        loader=[torch.randn(8, 4)],
    )


def loud_gpt2(names):
    import transformers

    words = dict(vocab_size=16, bos_token_id=0, eos_token_id=None, pad_token_id=0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, **words))
    model.transformer.h[1].mlp.c_fc.weight.data *= 1e4
    model.transformer.h[1].mlp.c_proj.weight.data *= 1e5
    prompt = torch.tensor([[1, 2, 3]])
    batches = [dict(input_ids=prompt, labels=prompt)]
    return dict(model=model, prompt=prompt, batches=batches, loss_fn=None, optimizer=None)


def trainers(names):
    from trainer_jobs import Task, gpt2, trainer_of

    trainer = trainer_of(gpt2(), max_steps=1, save_strategy="no")
    parts = dict(model=trainer.model, args=trainer.args, dataset=trainer.train_dataset)
    return parts | dict(trainer=trainer, Trainer=type(trainer), module=Task(), batches=overflowing_job()["batches"])


def early_checkpoints(names):
    """Those of a run that will overflow at step 41."""
    job, folder = CASES["wav2vec_conv_drift"].build(), Path("checkpoints")
    fresh = copy.deepcopy(job)
    folder.mkdir()
    with ampinspect.Inspector(**job) as inspector:
        for step in (0, 9, 18, 27):
            inspector.run(step - len(inspector.history))
            torch.save({"model": job["model"].state_dict(), "step": step}, folder / f"step{step}.pt")
    return fresh | dict(inspector=ampinspect.Inspector(**fresh))


def dice_loss(names):
    """A failure in the loss code, in a file that the snippet may edit."""
    job = plain_loop.load(Path(shutil.copy(CASES["dice_sum_overflow"].__file__, "losses.py")).resolve()).build()
    return job | dict(p=torch.rand(4).half(), masks=torch.ones(4).half())


def capture(names):
    plain_loop.train(DEFAULT, around=ampinspect.watch)
    return dict(path=next(Path("ampinspect-out").glob("capture-*")))


def exported_snippet(names):
    (inspector := names["inspector"]).keep_fp32(*inspector.suggest_fix(1).modules)
    inspector.export("fix.py")
    return dict(model=names["build_model"]())


# By page and heading, or by page. Every other snippet gets the job of `DEFAULT`.
DEFAULT = CASES["t5_ffn_overflow"]
SETUPS = {
    "audit.md": lambda names: SILENT["count_stops_at_256"].build(),
    "checkpoints.md": early_checkpoints,
    "inspector.md#evaluating": loud_gpt2,
    "inspector.md#from-a-trainer": trainers,
    "inspector.md#several-models-optimizers-and-batches": gan,
    "patch.md#lines": dice_loss,
    "patch.md#without-ampinspect": exported_snippet,
    "captures.md#opening-a-capture": capture,
    "trainers.md#trainers": trainers,
}


class Names(dict):
    """A snippet's globals. `inspector` has run to the job's failure, and is built only if the snippet does not."""

    def __init__(self, page, anchor):
        super().__init__(ampinspect=ampinspect, torch=torch, nn=nn, F=F, Format=Format, __name__="snippet")
        self.update(DEFAULT.build(), build_model=lambda: DEFAULT.build()["model"], train=self.train)
        torch.manual_seed(0)
        if setup := SETUPS.get(f"{page}#{anchor}", SETUPS.get(page)):
            self.update(setup(self))

    def __missing__(self, name):
        if name != "inspector":
            raise KeyError(name)
        arguments = ("model", "batches", "loss_fn", "optimizer", "precision")
        inspector = self[name] = ampinspect.Inspector(**{key: self[key] for key in arguments})
        if self["optimizer"]:
            inspector.run(20)
        return inspector

    def train(self):
        torch.manual_seed(0)
        plain_loop.train(DEFAULT)


NUMBER = r"(?<![\w.:^-])\d+(?:,\d{3})*(?:\.\d+)?(?![\w.]\w)"  # not one in a name, and not a line number


def _same_line(quoted, printed):
    """`...` stands for any text. Measured numbers may differ by 5%, as they do between CPUs and torch releases."""
    parts = quoted.split("...")
    pattern = ".*".join(r"(\d[\d,]*(?:\.\d+)?)".join(map(re.escape, re.split(NUMBER, part))) for part in parts)
    if not (found := re.fullmatch(pattern, printed)):
        return False
    pairs = zip(re.findall(NUMBER, " ".join(parts)), found.groups(), strict=True)
    return all(math.isclose(*(float(text.replace(",", "")) for text in pair), rel_tol=0.05) for pair in pairs)


def begins_with(printed, quoted):
    """Whether these lines begin as quoted. A quoted line of only `...` stands for any lines."""
    if not quoted:
        return True
    if quoted[0] == "...":
        return any(begins_with(printed[skipped:], quoted[1:]) for skipped in range(len(printed) + 1))
    return bool(printed) and _same_line(quoted[0], printed[0]) and begins_with(printed[1:], quoted[1:])
