"""A tiny OpenNMT-py transformer, and an overflow to plant in its checkpoint."""

from pathlib import Path

import torch

CONFIG = """
data: {corpus: {path_src: train.src, path_tgt: train.tgt}}
src_vocab: vocab.txt
tgt_vocab: vocab.txt
save_model: checkpoints/model
save_checkpoint_steps: 2
model_dtype: fp16
optim: adam
learning_rate: 0.001
batch_size: 8
bucket_size: 64
num_workers: 0
seed: 1
encoder_type: transformer
decoder_type: transformer
position_encoding: true
layers: 2
heads: 2
hidden_size: 16
word_vec_size: 16
transformer_ff: 32
label_smoothing: 0.1
param_init: 0
param_init_glorot: true
"""
LAST, CULPRIT = "checkpoints/model_step_6.pt", "decoder.transformer_layers.0.feed_forward.w_2"


def write_config():
    Path("config.yaml").write_text(CONFIG)
    Path("vocab.txt").write_text("".join(f"w{number}\t1\n" for number in range(20)))


def plant_an_overflow():
    saved = torch.load(LAST)
    for name in ("w_1", "w_2"):
        saved["model"][f"decoder.transformer_layers.0.feed_forward.{name}.weight"] *= 500
    torch.save(saved, LAST)
