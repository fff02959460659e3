import random

import manual
import pytest
import torch

manual.run("Importing them today")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's folder, with a corpus whose translation is the sentence backwards."""
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    sentences = [[f"w{rng.randrange(20)}" for _ in range(rng.randint(3, 8))] for _ in range(64)]
    (tmp_path / "train.src").write_text("".join(" ".join(words) + "\n" for words in sentences))
    (tmp_path / "train.tgt").write_text("".join(" ".join(words[::-1]) + "\n" for words in sentences))
