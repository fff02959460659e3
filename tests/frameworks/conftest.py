import random
import sys

import manual
import pytest
import torch

IS_OLD = sys.version_info < (3, 11)
if not IS_OLD:
    manual.run("Importing them today")
torch.set_num_threads(1)


def pytest_ignore_collect(collection_path):
    """One file is for the environment with Python 3.10, and the others are not."""
    if collection_path.name.startswith("test_") and (collection_path.name == "test_own_ranks.py") != IS_OLD:
        return True
    return None


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's folder, with a corpus whose translation is the sentence backwards."""
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    sentences = [[f"w{rng.randrange(20)}" for _ in range(rng.randint(3, 8))] for _ in range(64)]
    (tmp_path / "train.src").write_text("".join(" ".join(words) + "\n" for words in sentences))
    (tmp_path / "train.tgt").write_text("".join(" ".join(words[::-1]) + "\n" for words in sentences))
