"""fairseq and OpenNMT-py start two ranks by themselves, on Python 3.10 and torch 2.5, with no import workaround."""

import re
import sys
from pathlib import Path

import torch
from launching import HERE, LAUNCHER, diagnosis, free_port, last_line, python, source_line
from opennmt_job import CULPRIT, LAST, plant_an_overflow, write_config

BIN = Path(sys.executable).parent
FAIRSEQ = """data --arch moe_transformer --cpu --fp16 --ddp-backend fully_sharded --min-params-to-wrap 0
    --distributed-world-size 2 --distributed-backend gloo
    --encoder-layers 2 --encoder-embed-dim 16 --encoder-ffn-embed-dim 32 --encoder-attention-heads 2
    --decoder-layers 1 --decoder-attention-heads 2 --optimizer adam --lr 1e-3 --clip-norm 1 --batch-size 8
    --seed 1 --max-update 12 --valid-subset train --disable-validation --no-save --log-format simple --log-interval 1"""


def test_the_versions():
    assert sys.version_info[:2] == (3, 10) and torch.__version__.startswith("2.5.")


def test_fairseq_train_with_sharding_and_a_mixture_of_experts():
    def train(*first):
        ranks = ["--distributed-init-method", f"tcp://127.0.0.1:{free_port()}"]
        return python(*first, *FAIRSEQ.split(), "--user-dir", HERE / "moe", *ranks, shims="two_gpus.fairseq")

    def losses(done):
        return re.findall(r"loss=[\d.]+", done.stdout)

    python(BIN / "fairseq-preprocess", "-s", "src", "-t", "tgt", "--trainpref", "train", "--destdir", "data")
    bare = train(BIN / "fairseq-train")
    assert "Minimum loss scale reached" in bare.stderr, bare.stderr[-5000:]

    done = train(*LAUNCHER, "fairseq-train")
    assert diagnosis(done) == ("encoder.layers.1.gate", "overflow") and source_line().endswith("# origin")
    assert last_line(done).startswith("[ampinspect] Step 4: fp16 overflow in encoder.layers.1.gate (forward, exp)")
    assert (done.returncode, losses(done)) == (bare.returncode, losses(bare)) and len(losses(bare)) == 4


def test_onmt_train_with_a_world_size_of_2():
    write_config()
    python(BIN / "onmt_train", "-config", "config.yaml", "-train_steps", 6, shims="two_gpus.opennmt")
    plant_an_overflow()
    with Path("config.yaml").open("a") as config:
        config.write("world_size: 2\ngpu_ranks: [0, 1]\ngpu_backend: gloo\nmaster_ip: 127.0.0.1\nreport_every: 1\n")

    def train(*options):
        command = ["onmt_train", "-config", "config.yaml", "-train_steps", 12, "-train_from", LAST]
        return python(*LAUNCHER, *options, *command, "-master_port", free_port(), shims="two_gpus.opennmt")

    done = train()
    assert diagnosis(done) == (CULPRIT, "overflow") and "f(x)" in source_line()  # the lambda that calls w_2
    assert f"fp16 overflow in {CULPRIT}" in last_line(done) and done.returncode == 0 and "xent: nan" in done.stderr

    patched = train("--patch", "ampinspect-out/precision.json")
    assert "without a failure" in patched.stderr and "All 2 processes" in patched.stderr, patched.stderr[-5000:]
    assert patched.returncode == 0 and "xent: nan" not in patched.stderr
