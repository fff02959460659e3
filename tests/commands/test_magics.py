# ruff: noqa: F811
import json
import subprocess
import sys

import pytest
from helpers import SILENT, TESTS, fp32_set, healthy_job, overflowing_job
from IPython.core.error import UsageError
from shells import shell  # noqa: F401

import ampinspect


def test_an_audit_and_its_fix(shell, capsys):
    shell.user_ns.update(SILENT["count_stops_at_256"].build())
    shell.run_cell("%amp_inspect model batches loss_fn optimizer precision=bf16").raise_error()
    for cell, said in [
        ("%amp_audit 5", "Rounding in pool"),
        ("%amp_fix --apply 5", "falls from"),
        ("%amp_audit", "no finding"),
    ]:
        shell.run_cell(cell).raise_error()
        assert said in capsys.readouterr().out


LOSS_CELL = """\
def area(model, x):
    p = model(x).sigmoid()
    total = p.expand(200_000, 1).sum()
    return total.log()
"""


def test_a_line_of_a_cell_is_fixed_and_the_edited_cell_is_shown(shell, capsys):
    shell.run_cell(LOSS_CELL, store_history=True)
    shell.run_cell("import torch; net, data = torch.nn.Linear(1, 1), [torch.zeros(1, 1)]; net.bias.data.fill_(2)")
    for cell in [
        "%amp_inspect net data area precision=fp16-true",
        "%amp_step",
        "%amp_fix --apply",
        "%amp_export f.diff",
    ]:
        printed = (shell.run_cell(cell).raise_error(), capsys.readouterr().out)[1]
        assert ("%amp_fix finds the lines" in printed) == (cell == "%amp_step")
        assert (".float()" in printed.partition("In a notebook cell:")[2]) == ("--apply" in cell)
    shell.run_cell(printed[printed.index("# Replace") :], store_history=True).raise_error()
    assert shell.run_cell("area(net, data[0].half())").result.isfinite()


def test_the_whole_path_in_a_terminal(shell, capsys, tmp_path):
    def printed(cell):
        shell.run_cell(cell).raise_error()
        return capsys.readouterr().out

    made = printed("inspector = %amp_inspect model batches loss_fn optimizer precision=fp16-master --init-scale 64")
    assert made.count("No step has run yet") == 1 and "fp16-master" in made
    assert "Step 0: loss" in printed("%amp_step")
    assert "Step 2: fp16 overflow in 0" in printed("%amp_step 10")
    assert "To keep them: %amp_fp32 0" in printed("%amp_fix 3")
    assert "In fp32: 0, 3" in printed("%amp_fp32 0 '[3]'")
    assert "In fp32: 0\n" in printed("%reload_ext ampinspect\n%amp_fp32 --off 3")
    assert "with 1 module in fp32" in printed('%amp_export "my fix.json"')
    assert (
        list(json.loads((tmp_path / "my fix.json").read_text())["modules"]) == shell.user_ns["inspector"].fp32_modules
    )
    assert printed("%amp_inspect model batches loss_fn").count("No step has run yet") == 1


def test_a_dict_and_a_list_are_typed_as_in_python(shell):
    shell.user_ns["first"] = lambda models, batch: shell.user_ns["loss_fn"](models["a b"], batch)
    shell.run_cell('inspector = %amp_inspect {"a b": model} batches first optimizer=[optimizer, ]').raise_error()
    assert shell.user_ns["inspector"].run(3).module == "a b.0"


def test_a_log_in_a_file_or_in_the_cell(shell, capsys, tmp_path):
    (tmp_path / "Ada's run.log").write_bytes((TESTS / "data/logs/opennmt_nan.log").read_bytes())
    shell.user_ns["path"] = "Ada's run.log"
    for line in ("Ada's run.log", '"Ada\'s run.log"', "$path"):
        shell.run_cell(f"log = %amp_log {line}").raise_error()
        assert shell.user_ns.pop("log").first_nan_step == 40
    pasted = shell.run_cell("%%amp_log\n" + (TESTS / "data/logs/hf_trainer_v4.log").read_text())
    assert pasted.result.kind == "nan_loss" and "NaN loss from record 23" in capsys.readouterr().out
    for line, cell, message in [("", "Hello", "format is unknown(?!.*, ,)"), ("a.log", "step 1 loss 2", "Usage")]:
        with pytest.raises(UsageError, match=message):
            shell.run_cell_magic("amp_log", line, cell)


def test_magics_act_on_an_inspector_made_in_python(shell):
    inspector = ampinspect.Inspector(**overflowing_job())
    shell.run_line_magic("amp_step", "5")
    shell.run_line_magic("amp_fix", "--apply 2")
    assert inspector.fp32_modules == ["0"]


@pytest.mark.parametrize(
    ("magic", "line", "message"),
    [
        ("amp_inspect", "", "Usage"),
        ("amp_inspect", "modle batches", "Did you mean 'model'"),
        ("amp_inspect", "model batches precison=bf16", "Did you mean 'precision'"),
        ("amp_inspect", "model batches precision=fp7", "Unknown precision"),
        ("amp_inspect", "model batches loss_fn optimizer model", "Usage"),
        ("amp_step", "", "no inspector yet"),
        ("amp_step", "many", "whole number"),
        ("amp_fp32", "--off", "Usage"),
        ("amp_fp32", "'0", "No closing quotation"),
        ("amp_fix", "0", "Usage"),
        ("amp_export", "", "Usage"),
        ("amp_log", "", "Usage"),
        ("amp_log", "missing.log", "No such file"),
    ],
)
def test_mistakes_take_one_line(shell, magic, line, message):
    with pytest.raises(UsageError, match=message) as raised:
        shell.run_line_magic(magic, line)
    assert "\n" not in str(raised.value)
    assert f"%{magic}" in shell.find_line_magic(magic).__doc__


def test_loading_the_extension_does_not_import_torch(tmp_path):
    script = "%load_ext ampinspect\nimport sys; print('torch' in sys.modules)"
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", "-c", script]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip().endswith("False")


def test_a_watched_cell(shell, capsys, tmp_path):
    loop = """
for batch in batches:
    with torch.autocast("cpu", torch.float16):
        loss = loss_fn(model, batch)
    loss.backward()
"""
    shell.run_cell("import torch")
    shell.run_cell(f"%%amp_watch model out=caught{loop}").raise_error()
    assert "Step 2: fp16 overflow in 0" in capsys.readouterr().out and "loss" in shell.user_ns
    assert list((tmp_path / "caught").glob("capture*")) == [tmp_path / shell.user_ns["amp_watcher"].capture]
    assert isinstance(shell.run_cell("%%amp_watch model\n1 / 0").error_in_exec, ZeroDivisionError)
    with pytest.raises(UsageError, match="Did you mean 'optimizer'"):
        shell.run_cell_magic("amp_watch", "model optimiser", "pass")


def test_an_empty_export_does_not_replace_a_config(shell, tmp_path):
    shell.run_cell("%amp_inspect model batches loss_fn accumulate=2\n%amp_fp32 0\n%amp_export p.json").raise_error()
    good = (tmp_path / "p.json").read_text()
    shell.run_line_magic("amp_fp32", "--off 0")
    with pytest.raises(UsageError, match="left as it is"):
        shell.run_line_magic("amp_export", "p.json")
    assert (tmp_path / "p.json").read_text() == good


LOOP = """
for batch in batches[:STEPS]:
    with torch.autocast("cpu", torch.float16):
        loss = loss_fn(model, batch)
    loss.backward()
"""


@pytest.mark.parametrize("options", ["", "on_failure=raise"])
def test_the_magics_act_on_the_failed_step_of_a_watched_cell(shell, capsys, caplog, tmp_path, options):
    other = ampinspect.Inspector(**healthy_job())
    shell.run_cell("import torch; STEPS = 4")
    shell.run_cell(f"%%amp_watch {options}{LOOP}")
    assert "".join([*capsys.readouterr(), caplog.text]).count("The true value is") == 1
    shell.run_cell("%amp_fix --apply\n%amp_export p.json").raise_error()
    assert list(json.loads((tmp_path / "p.json").read_text())["modules"]) == ["0"]
    assert other.fp32_modules == [] and fp32_set(shell.user_ns["model"]) == {}


@pytest.mark.parametrize(("cell", "reason"), [("STEPS = 2", "No step has failed"), ("STEPS = 4", "replay=False")])
def test_a_watched_cell_with_no_inspector_leaves_none_of_another_model(shell, cell, reason):
    shell.run_cell(f"import torch; {cell}\n%amp_inspect model batches loss_fn")
    shell.run_cell(f"%%amp_watch model replay=False{LOOP}").raise_error()
    shell.run_line_magic("amp_step", "")
    other = ampinspect.Inspector(**healthy_job())
    shell.run_cell(f"%%amp_watch model replay=False{LOOP}").raise_error()
    with pytest.raises(UsageError, match=f"left no inspector.*{reason}"):
        shell.run_line_magic("amp_step", "")
    assert other.history == []


def test_an_export_after_a_search_writes_its_fix(shell, capsys, tmp_path):
    shell.run_cell("inspector = %amp_inspect model batches loss_fn\n%amp_step 5").raise_error()
    with pytest.raises(UsageError, match="Nothing is kept"):
        shell.run_line_magic("amp_export", "p.json")
    assert not (tmp_path / "p.json").exists()

    shell.run_cell("%amp_fix 2\n%amp_export p.json\ninspector.export('q.json')").raise_error()
    assert "this is the suggested fix" in capsys.readouterr().out
    for name in ("p.json", "q.json"):
        assert list(json.loads((tmp_path / name).read_text())["modules"]) == ["0"]

    shell.run_cell("%amp_fp32 3\n%amp_export p.json").raise_error()
    assert "leaves out some of the suggested fix" in capsys.readouterr().out


def test_a_watched_cell_opens_on_its_first_failure_and_lists_the_rest(shell, capsys, monkeypatch):
    monkeypatch.setattr("ampinspect.magics.kernel_shell", lambda: shell)
    shell.run_cell("import torch; batches = batches * 15; STEPS = 60")
    inspector = shell.run_cell_magic("amp_watch", "", LOOP.replace("backward()", "backward(); model.zero_grad()"))
    assert inspector.diagnosis.step == 2
    assert "The dashboard is on step 2. 14 other steps failed too: 6, 10, 14" in capsys.readouterr().out
