"""No command destroys a file that it did not write, and a folder shows one run's results."""

import json
import os
import threading
from pathlib import Path

import pytest
import torch
from helpers import TESTS, overflowing_job
from launched import BAD_INPUT, OUT, OVERFLOWS, launching, train  # noqa: F401
from loops import batch, loud_model

import ampinspect
from ampinspect.cli import main
from ampinspect.disk import sealed, write_atomically
from ampinspect.results import Results

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir() if not path.name.startswith("capture"))


def write_report():
    with ampinspect.watch() as watcher:
        train(loud_model(), batch(loud=True))
    assert main(["report", str(watcher.capture), "--out", "here/report.html"]) == 0


def write_inspectors_report():
    with ampinspect.Inspector(**overflowing_job()) as inspector:
        inspector.report("here/report.html")


def write_plot():
    log = "apex_2ranks.log" if Path("here/plot.png.bak").exists() else "megatron.log"
    main(["log", str(TESTS / "data/logs" / log), "--plot", "here/plot.png"])


def write_check():
    main(["check", str(TESTS / "cases/healthy_causal_mask.py"), "--steps", "1", "--out", "here"])


@pytest.mark.parametrize("write", [write_report, write_inspectors_report, write_plot, write_check])
def test_only_what_the_user_wrote_or_edited_is_backed_up(write, caplog):
    path = Path("here", "plot.png" if write is write_plot else "report.html")
    path.parent.mkdir()
    path.write_text("mine")
    path.chmod(0o640)
    write()
    write()
    assert names_in("here") == [path.name, f"{path.name}.bak"] and f"{path.name}.bak" in caplog.text
    assert Path(f"{path}.bak").read_text() == "mine" and Path(f"{path}.bak").stat().st_mode & 0o777 == 0o640

    edited = path.read_bytes() + b"my note"
    path.write_bytes(edited)
    write()
    assert Path(f"{path}.bak1").read_bytes() == edited


def test_a_sealed_picture_is_a_valid_one():
    from PIL import Image

    write_plot()
    with Image.open("here/plot.png") as picture:
        picture.verify()


def test_one_command_does_not_replace_the_report_of_another():
    write_atomically("report.html", first := sealed(b"with the fix", "run"))
    write_atomically("report.html", sealed(b"without", "report"))
    assert Path("report.html.bak").read_bytes() == first


def test_a_pipe_is_not_replaced():
    os.mkfifo("report.html")
    with pytest.raises(ampinspect.Error, match="not a plain file"):
        write_atomically("report.html", "text")
    assert Path("report.html").is_fifo()


def test_the_demo_keeps_an_edited_job_and_a_runs_results():
    OUT.mkdir()
    theirs = {"moe_job.py": "edited", "diagnosis.json": '{"step": 1, "cause": null}', "report.html": "mine"}
    for name, text in theirs.items():
        (OUT / name).write_text(text)
    assert main(["demo"]) == 0
    assert {name: (OUT / f"{name}.bak").read_text() for name in theirs} == theirs
    assert not (OUT / "diagnosis.json").exists()


@pytest.mark.parametrize(("case", "disowned"), [("silent_clip_in_batch", True), ("healthy_causal_mask", False)])
def test_check_leaves_the_projects_fix_and_does_not_pass_it_off_as_its_own(case, disowned, capsys):
    Path("precision.json").write_text(content := '{"version": 1, "modules": ["gate"]}')
    main(["check", str(TESTS / f"cases/{case}.py")])
    assert names_in(".") == ["precision.json", "report.html"] and Path("precision.json").read_text() == content
    assert ("precision.json was there before" in capsys.readouterr().out) == disowned


@pytest.mark.parametrize("edited", [False, True])
def test_a_second_heal_backs_up_only_an_edited_config(edited):
    model = torch.nn.Sequential(loud_model()[:3], loud_model())
    with ampinspect.watch(model, on_failure="heal"):
        train(model, batch(loud=True))
        if edited:
            (OUT / "precision.json").write_text("mine")
        model[1][1].weight.data *= 1000
        train(model, batch())
    assert list(json.loads((OUT / "precision.json").read_text())["modules"]) == ["0.1", "1.1"]
    assert [path.read_text() for path in OUT.glob("*.bak*")] == (["mine"] if edited else [])


def files_of(job, fixed=True):
    files = {"diagnosis.json": json.dumps({"step": 0, "cause": job}), "report.html": f"<title>ampinspect: {job}"}
    return files | ({"precision.json": json.dumps({"version": 1, "modules": [job]})} if fixed else {})


def publish(results, files):
    for name, content in files.items():
        results.add(name, content)
    results.publish()


def sets_in(folder):
    """The files by their backups' suffix."""
    sets = {}
    for path in folder.iterdir():
        name = path.name.partition(".bak")[0]
        sets.setdefault(path.name.removeprefix(name), {})[name] = path.read_text()
    return sets


def test_a_job_that_fails_again_takes_the_folder_back():
    first, second = Results(OUT), Results(OUT)
    publish(first, files_of("a"))
    publish(second, files_of("b", fixed=False))
    assert sets_in(OUT) == {"": files_of("b", fixed=False), ".bak": files_of("a")}
    assert first.path_of("precision.json") == OUT / "precision.json.bak"

    later = {"report.html": "<title>ampinspect: a, twice"}
    publish(first, later)
    assert sets_in(OUT) == {"": files_of("a") | later, ".bak": files_of("a"), ".bak1": files_of("b", fixed=False)}


def test_jobs_that_fail_at_the_same_moment():
    jobs = [files_of(f"job{number}", fixed=number % 2) for number in range(8)]
    threads = [threading.Thread(target=publish, args=(Results(OUT), files)) for files in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(sets_in(OUT).values(), key=lambda files: files["report.html"]) == jobs


def test_a_rank_adds_its_fix_to_the_files_of_another():
    files = files_of("a")
    guilty, other = Results(OUT), Results(OUT)
    publish(guilty, files_of("a", fixed=False))
    publish(other, {name: files[name] for name in ("diagnosis.json", "precision.json")})
    assert sets_in(OUT) == {"": files}


def test_runs_in_turn(launch, capsys):
    assert launch(OVERFLOWS) == launch(OVERFLOWS) == launch("train(model, batch())") == 0
    assert names_in(OUT) == ["diagnosis.json", "precision.json", "report.html", "repro.py"]
    fix = (OUT / "precision.json").read_text()

    launch(BAD_INPUT)
    assert json.loads((OUT / "diagnosis.json").read_text())["cause"] == "bad_input"
    assert not (OUT / "precision.json").exists() and (OUT / "precision.json.bak").read_text() == fix
    assert "precision.json.bak" in capsys.readouterr().err


def test_a_run_that_uses_the_folders_fix(launch, capsys):
    launch(OVERFLOWS)
    config = OUT / "precision.json"
    fix = config.read_text()
    launch(BAD_INPUT, patch=config)
    assert config.read_text() == fix and "does not cure it" in capsys.readouterr().err
    launch(f"ampinspect.apply(model, '{config}')\ntrain(model, batch())\n" + BAD_INPUT)
    assert config.read_text() == fix

    launch("model[1][1].weight.data *= 1000\n" + OVERFLOWS, patch=config)
    assert list(json.loads(config.read_text())["modules"]) == ["0.1", "1.1"]
    assert (OUT / "precision.json.bak").read_text() == fix


def test_a_clean_run_says_that_the_folders_diagnosis_is_not_its_own(launch, capsys):
    launch("train(model, batch())")
    assert "another run" not in capsys.readouterr().err
    launch(OVERFLOWS)
    capsys.readouterr()
    launch("train(model, batch())")
    assert capsys.readouterr().err.endswith("by another run: diagnosis.json, report.html.\n")


def test_a_loss_that_was_not_seen_is_not_said_to_be_checked(launch, capsys):
    launch("output = model(batch())\noutput.backward(torch.ones_like(output))")
    assert "Not checked: the loss" in capsys.readouterr().err
