import sys
from pathlib import Path

import manual
import numpy as np
import pytest
import soundfile
import torch
from fairseq_cli import preprocess, train
from launching import LAUNCHER, diagnosis, python

from ampinspect.checkpoints.reading import read_checkpoint

COMMON = """--cpu --fp16 --optimizer adam --lr 1e-3 --clip-norm 1 --batch-size 8 --num-workers 0 --seed 1
    --valid-subset train --disable-validation --no-epoch-checkpoints --save-interval-updates 2 --log-format none"""
TRANSFORMER = """data --arch transformer --criterion label_smoothed_cross_entropy --label-smoothing 0.1
    --share-decoder-input-output-embed --encoder-normalize-before --decoder-normalize-before
    --encoder-layers 2 --encoder-embed-dim 16 --encoder-ffn-embed-dim 32 --encoder-attention-heads 2
    --decoder-layers 1 --decoder-embed-dim 16 --decoder-ffn-embed-dim 32 --decoder-attention-heads 2"""
# No penalty on the features' size: with it, the planted ones make gradients that no patch and no loss scale can hold.
WAV2VEC2 = """data --task audio_pretraining --arch wav2vec2 --criterion wav2vec --infonce --loss-weights [0.1,0]
    --conv-feature-layers [(16,10,5),(16,3,2),(16,2,2)] --quantize-targets --latent-vars 8 --final-dim 16
    --encoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 32 --encoder-attention-heads 2
    --conv-pos 8 --conv-pos-groups 2 --mask-length 3 --num-negatives 4 --feature-grad-mult 0.1"""
LAST = "checkpoints/checkpoint_last.pt"


@pytest.fixture(autouse=True)
def fp16_on_a_cpu(monkeypatch):
    """fairseq's fp16 code assumes a GPU in two places."""
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)  # the index of a CPU tensor's device
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(train, "Trainer", train.Trainer)  # the manual's script replaces it
    monkeypatch.setattr(sys, "argv", sys.argv)


def make_text():
    sys.argv = ["preprocess", "-s", "src", "-t", "tgt", "--trainpref", "train", "--destdir", "data"]
    preprocess.cli_main()


def make_sounds():
    Path("data").mkdir()
    rng, lines = np.random.default_rng(0), ["data"]
    for number in range(64):
        tone = 0.5 * np.sin(np.arange(800) * rng.uniform(0.05, 1)) + rng.normal(0, 0.1, 800)
        soundfile.write(f"data/{number}.wav", tone, 16_000)
        lines.append(f"{number}.wav\t800")
    Path("data/train.tsv").write_text("\n".join(lines) + "\n")


def command(model, updates):
    sys.argv = ["fairseq-train", *model.split(), *COMMON.split(), "--max-update", str(updates)]


def plant(gains):
    saved = torch.load(LAST)
    for name, gain in gains.items():
        saved["model"][name] *= gain
    for name in saved["model"]:
        if name.endswith("_float_tensor"):
            saved["model"][name].fill_(torch.nan)
    torch.save(saved, LAST)


JOBS = {
    "transformer": (make_text, TRANSFORMER),
    "wav2vec2": (make_sounds, WAV2VEC2),
}
FAULTS = {
    "transformer": ({"encoder.layers.1.fc1.weight": 1e3, "encoder.layers.1.fc2.weight": 1e3}, "encoder.layers.1.fc2"),
    "wav2vec2": (
        {f"feature_extractor.conv_layers.{layer}.0.weight": 400 for layer in (1, 2)},
        "feature_extractor.conv_layers.2.0",
    ),
}


@pytest.fixture(params=JOBS)
def job(request):
    """The name of a job that fairseq has trained for six updates."""
    make_data, model = JOBS[request.param]
    make_data()
    command(model, updates=6)
    train.cli_main()
    return request.param


def test_a_healthy_checkpoint_resumes(job):
    plant({})
    names = manual.run("Inspecting a fairseq run")
    inspector, saved = names["inspector"], torch.load(LAST)["last_optimizer_state"]
    assert inspector.restored == ("weights", "optimizer state", "loss scale", "step")

    def moments():
        return torch.cat([state["exp_avg"].flatten() for state in names["optimizer"].optimizer.state.values()])

    assert moments().equal(saved["state"][0]["exp_avg"])
    assert inspector.run(10) is None and inspector.warnings == []
    assert (inspector.history[0].step, inspector.history[0].scale) == (6, saved["loss_scale"])
    assert not all(record.skipped for record in inspector.history)
    assert 1 / 3 < moments().norm() / saved["state"][0]["exp_avg"].norm() < 3  # the gradients have fairseq's size


def test_an_overflow_is_found_and_fairseq_trains_on_with_the_fix(job):
    gains, culprit = FAULTS[job]
    plant(gains)
    planted = Path(LAST).read_bytes()
    command(JOBS[job][1], updates=12)
    with pytest.raises(Exception, match=r"Minimum loss scale|^$"):  # NanDetector may bury it under a StopIteration
        train.cli_main()
    crash = read_checkpoint("checkpoints/crash.pt")
    assert (crash.step, crash.loss_scale) == (6, 2**-13) and "weights are finite" in str(crash)
    Path(LAST).write_bytes(planted)  # fairseq saved over it while its loss scale fell

    names = manual.run("Finding the fix", manual.run("Inspecting a fairseq run"))
    found = names["diagnosis"]
    assert (found.step, found.cause, found.module, found.fp32_fixes) == (6, "overflow", culprit, True)
    assert "fairseq" in Path(found.file).parts
    assert (names["sweep"].last_healthy.name, names["sweep"].diagnosis.module) == ("checkpoint_1_4.pt", culprit)

    assert names["fix"].modules, names["fix"]
    manual.run("Training on with fairseq")
    assert (last := read_checkpoint(LAST)).step == 12 and last.loss_scale > 1 and "weights are finite" in str(last)


def test_fairseq_train_under_the_launcher(job):
    gains, culprit = FAULTS[job]
    plant(gains)
    planted = Path(LAST).read_bytes()
    command(JOBS[job][1], updates=12)
    launched = python(*LAUNCHER, *sys.argv, shims="fairseq")
    assert (
        diagnosis(launched) == (culprit, "overflow")
        and launched.returncode == 1
        and "ampinspect" not in launched.stdout
    )
    assert Path("ampinspect-out/precision.json").exists(), launched.stderr[-5000:]
    for options in (["--patch", "ampinspect-out/precision.json"], ["--on-failure", "heal"]):
        Path(LAST).write_bytes(planted)
        done = python(*LAUNCHER, *options, *sys.argv, shims="fairseq")
        assert done.returncode == 0 and read_checkpoint(LAST).step == 12, done.stderr[-5000:]
