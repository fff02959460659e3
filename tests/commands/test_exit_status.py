"""The launcher's options hold whatever the script does, and a broken run does not exit with 0."""

import json
import sys
from pathlib import Path

import pytest
from launched import OUT, OVERFLOWS, launching  # noqa: F401
from loops import batch, half, loud_model, square_loss

import ampinspect

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
SKIPS_ITS_LAST_STEP = "with half():\n    square_loss(model, batch(loud=True)).isfinite().item()\n"


def config(*names):
    Path("p.json").write_text(json.dumps({"version": 1, "modules": names}))
    return Path("p.json")


@pytest.mark.parametrize(
    ("code", "status"),
    [
        (SKIPS_ITS_LAST_STEP, 1),
        (SKIPS_ITS_LAST_STEP + "sys.exit(0)", 1),
        (SKIPS_ITS_LAST_STEP + "sys.exit(7)", 7),
        ("with contextlib.suppress(Exception):\n    " + OVERFLOWS, 1),
        ("with ampinspect.watch(out='own'):\n    " + OVERFLOWS, 1),
        ("ampinspect.watch().close()\n" + OVERFLOWS, 1),
    ],
)
def test_on_failure_raise(code, status, launch, capsys):
    assert launch(code, on_failure="raise") == status
    assert "TrainingFailure" in capsys.readouterr().err
    assert json.loads((OUT / "diagnosis.json").read_text())["module"] == "0.1"


def test_a_clean_exit_from_a_watched_block_raises_too():
    model = loud_model()

    def script():
        with ampinspect.watch(model, on_failure="raise"), half():
            square_loss(model, batch(loud=True)).isfinite().item()
            sys.exit()

    with pytest.raises(ampinspect.TrainingFailure):
        script()


@pytest.mark.parametrize("broken", ["ampinspect.watcher.Watch.__init__", "ampinspect.watching.scouting.Scout._look"])
def test_a_fault_of_ours_is_in_the_last_line(broken, launch, monkeypatch, capsys):
    monkeypatch.setattr(broken, lambda *_: 1 / 0)
    assert launch("train(model, batch())") == 0
    assert "a fault of its own" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("code", ["", "sys.exit()", "train(model, batch())"])
def test_a_patch_that_was_never_applied(code, launch):
    assert launch(code, patch=config("router")) == 2


def test_a_misspelt_patch_trains_nothing(launch, capsys):
    assert launch("train(model, batch())\nprint('trained')", patch=config("0.1", "0.7")) == 2
    printed = capsys.readouterr()
    assert not printed.out and "No module matches '0.7'" in printed.err.splitlines()[-1]


@pytest.mark.parametrize("arguments", ["", "model", "on_failure='heal'"])
@pytest.mark.parametrize("on_failure", ["warn", "heal"])
def test_a_script_with_its_own_watcher(on_failure, arguments, launch):
    code = f"with ampinspect.watch({arguments}) as own:\n    {OVERFLOWS}assert own.diagnosis.cause == 'overflow'"
    assert launch(code, on_failure=on_failure) == 0
    assert json.loads((OUT / "diagnosis.json").read_text())["cause"] == "overflow"
    assert (OUT / "precision.json").exists() and not list(OUT.glob("*.bak*"))


def test_a_script_that_forbids_replays(launch, capsys):
    code = "model.register_forward_hook(lambda *_: print('called'))\nwith ampinspect.watch(replay=False):\n    "
    assert launch(code + OVERFLOWS) == 0 and capsys.readouterr().out == "called\n"
