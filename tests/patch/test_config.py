"""The precision config and the snippet."""

import inspect
import json
import runpy
import subprocess
import sys
from functools import partial

import pytest
import torch
from helpers import TESTS, assert_same, fp32_set, overflowing_job
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ampinspect
from ampinspect import Inspector
from ampinspect.patch.config import PrecisionConfig, parse_config
from ampinspect.patch.rules import Patch
from ampinspect.patch.runtime import PatchedForward

SAMPLE = TESTS / "data/released/precision_v1.json"


def applied(path):
    return fp32_set(ampinspect.apply(overflowing_job()["model"], path))


def test_version_1_opens_whole():
    assert applied(SAMPLE) == {"0": "Step 2: fp16 overflow in 0 (forward, addmm)", "3": "chosen by hand"}
    assert parse_config(SAMPLE.read_bytes()).precision == "fp16-mixed"


def test_export_writes_the_current_format(tmp_path):
    inspector = Inspector(**overflowing_job())
    inspector.run(5)
    inspector.keep_fp32("3", "0")
    assert inspector.export(tmp_path / "new/precision.json").read_text() == SAMPLE.read_text()


def test_an_applied_config_is_the_inspectors_fp32_set():
    job = overflowing_job()
    ampinspect.apply(job["model"], str(SAMPLE))
    with Inspector(**job) as inspector:
        assert inspector.fp32_modules == ["0", "3"] and inspector.run(4) is None
        inspector.release("*")
    assert list(fp32_set(job["model"])) == ["0", "3"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hand_edited_file_works(encoding, tmp_path):
    (path := tmp_path / "p.json").write_bytes('{\r\n\t"version": 1,\r\n\t"modules": ["[03]"]\r\n}\r\n'.encode(encoding))
    assert list(applied(path)) == ["0", "3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1, "modules": ["0", "33"]}', "No module matches '33'"),
        ('{"version": 1, "module": ["0"]}', "Unknown key 'module'. Did you mean 'modules'"),
        ('{"verison": 1, "modules": ["0"]}', "Did you mean 'version'"),
        ('{"version": 1, "modules": ["0",]}', "not valid JSON.*line 1"),
        ('{"version": 2, "modules": ["0"], "new": 1}', "version 2.*Upgrade"),
        ('{"version": "1", "modules": ["0"]}', 'needs "version": 1'),
        ('{"modules": ["0"]}', 'needs "version": 1'),
        ('{"version": 1}', 'needs "modules"'),
        ('{"version": 1, "modules": "0"}', "a list of names"),
        ('{"version": 1, "modules": ["0"], "modules": ["3"]}', "appears twice"),
        ('{"version": 1, "modules": ["0"], "precision": "fp15"}', "Unknown precision"),
        ('{"format": "other", "version": 1}', "not a precision config"),
        ("[]", "not a precision config"),
        ("", "not valid JSON"),
        ("\xff\xd8 a picture", "not UTF-8"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(" " * 2**24 + "{}", "larger than 16 MiB", id="huge"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_applied(text, message, tmp_path):
    (path := tmp_path / "p.json").write_text(text, encoding="latin-1")
    model = overflowing_job()["model"]
    with pytest.raises(ampinspect.Error, match=f"p.json.*{message}"):
        ampinspect.apply(model, path)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_missing_file_and_swapped_arguments(tmp_path):
    with pytest.raises(ampinspect.Error, match="No such file"):
        ampinspect.apply(nn.ReLU(), tmp_path / "p.json")
    with pytest.raises(ampinspect.Error, match="Module, then the path"):
        ampinspect.apply("p.json", nn.ReLU())


def test_a_failed_write_keeps_the_old_file(tmp_path):
    inspector = Inspector(**overflowing_job())
    path = inspector.export(tmp_path / "precision.json")
    old = path.read_text()
    inspector.keep_fp32("0")

    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        with pytest.raises(ampinspect.Error, match="File too large"):
            inspector.export(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == old and list(tmp_path.iterdir()) == [path]


def test_a_name_that_looks_like_a_glob_means_itself(tmp_path):
    def build():
        return nn.ModuleDict({name: nn.Linear(1, 1) for name in ("w[0]", "w0", "größe")})

    inspector = Inspector(build(), [1])
    inspector.keep_fp32("w[0]", "größe")
    assert list(fp32_set(ampinspect.apply(build(), inspector.export(tmp_path / "p.json")))) == ["w[0]", "größe"]


def test_prefixes_of_wrappers_do_not_reach_the_file(tmp_path):
    job = overflowing_job()
    inspector = Inspector(**job | dict(model=torch.compile(job["model"], backend="eager")))
    inspector.keep_fp32("0")
    assert list(json.loads(inspector.export(tmp_path / "p.json").read_text())["modules"]) == ["0"]


@given(st.dictionaries(st.text(), st.text(), max_size=3))
def test_names_and_reasons_stay_text(modules):
    config, namespace = PrecisionConfig(Patch.of(modules), "fp32"), {}
    assert parse_config(config.to_json().encode()) == config
    exec(config.to_snippet(), namespace)
    assert namespace["FP32_MODULES"] == modules


def test_the_snippet_needs_only_torch(tmp_path):
    inspector = Inspector(**overflowing_job(precision="fp16-master"))
    inspector.keep_fp32("0")
    snippet = inspector.export(tmp_path / "fix.py").read_text()
    assert inspect.getsource(PatchedForward) in snippet and "def apply(model)" in "".join(snippet.splitlines()[:40])
    script = """
import copy, pickle, sys
sys.modules["ampinspect"] = None
import torch, fix
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 3))
model[0].weight.data *= 100
x = torch.full((1, 4), 5000.0)
with torch.autocast("cpu", torch.float16):
    print(model(x).isfinite().all().item(), fix.apply(fix.apply(model))(x).isfinite().all().item())
output = pickle.loads(pickle.dumps(copy.deepcopy(model))).half()(x.half())
print(output.isfinite().all().item(), output.dtype)
"""
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert printed.stdout.split() == ["False", "True", "True", "torch.float16"]


class Nested(nn.Module):
    """Its child `module` is no wrapper, and both it and the root have an `fc`."""

    def __init__(self):
        super().__init__()
        self.module, self.fc = nn.ModuleDict(dict(fc=nn.Linear(2, 2))), nn.Linear(2, 2)

    def forward(self, x):
        return self.fc(self.module.fc(x))


WRAPPERS = {
    "bare": lambda model: model,
    "parallel": nn.DataParallel,
    "compiled": partial(torch.compile, backend="eager"),
}


@pytest.mark.parametrize("form", ["p.json", "fix.py"])
@pytest.mark.parametrize("trained_as", WRAPPERS)
@pytest.mark.parametrize("inspected_as", WRAPPERS)
@pytest.mark.parametrize("name", ["module.fc", "module", "fc"])
def test_a_child_named_module_keeps_its_name(name, inspected_as, trained_as, form, tmp_path):
    wrapped = WRAPPERS[inspected_as](model := Nested())
    inspector = Inspector(wrapped, [1])
    inspector.keep_fp32(next(own for own, module in wrapped.named_modules() if module is model.get_submodule(name)))
    path, fresh = inspector.export(tmp_path / form), Nested()
    patch = runpy.run_path(path)["apply"] if form == "fix.py" else lambda model: ampinspect.apply(model, path)
    patch(WRAPPERS[trained_as](fresh))
    if form == "p.json":
        assert list(fp32_set(fresh)) == [name]
    else:
        assert next(own for own, module in fresh.named_modules() if "forward" in vars(module)) == name


@pytest.mark.parametrize(
    ("listed", "build", "kept"),
    [
        ("module.*", Nested, "module.fc"),
        ("module.module.fc", Nested, "module.fc"),
        ("_orig_mod.module.0", lambda: nn.Sequential(nn.ReLU()), "0"),
        ("fc", lambda: nn.ModuleDict(dict(module=Nested().module)), "module.fc"),  # as the release exported it
    ],
)
def test_prefixes_in_a_config_are_dropped_only_as_far_as_needed(listed, build, kept, tmp_path):
    (path := tmp_path / "p.json").write_text(json.dumps({"version": 1, "modules": [listed]}))
    assert list(fp32_set(ampinspect.apply(build(), path))) == [kept]


@pytest.mark.parametrize("loaded_as", WRAPPERS)
@pytest.mark.parametrize("saved_as", WRAPPERS)
def test_so_do_its_weights_in_a_checkpoint(saved_as, loaded_as):
    saved, model = Nested(), Nested()
    Inspector(WRAPPERS[loaded_as](model), [1], checkpoint=WRAPPERS[saved_as](saved).state_dict())
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("form", ["precision.json", "fix.py"])
def test_no_export_loses_a_good_config(form, tmp_path, caplog):
    inspector, path = Inspector(**overflowing_job()), tmp_path / form
    inspector.export(path)  # an empty one is nothing to lose
    inspector.keep_fp32("0")
    first = inspector.export(path).read_text()
    inspector.export(path)
    assert list(tmp_path.iterdir()) == [path] and not caplog.records

    inspector.release("0")
    with pytest.warns(UserWarning, match="left as it is"):
        assert inspector.export(path).read_text() == first
    inspector.keep_fp32("3")
    second = inspector.export(path).read_text()
    inspector.keep_fp32("1")
    inspector.export(path)
    assert [backup.read_text() for backup in sorted(tmp_path.glob("*.bak*"))] == [first, second]
    assert f"{form}.bak1" in caplog.text


def test_a_snippet_under_a_licence_is_still_a_snippet(tmp_path):
    content = b"# Copyright 2026\r\n" * 30 + b"\r\n" + (SAMPLE.parent / "snippet_v1.py").read_bytes()
    (tmp_path / "fix.py").write_bytes(content)
    with pytest.warns(UserWarning, match="left as it is"):
        assert Inspector(**overflowing_job()).export(tmp_path / "fix.py").read_bytes() == content


@pytest.mark.parametrize(
    ("form", "content"),
    [
        ("fix.py", (SAMPLE.parent / "snippet_v1.py").read_bytes()),
        ("fix.py", (SAMPLE.parent / "snippet_v1.py").read_bytes().replace(b"\n", b"\r\n")),
        ("p.json", '{"version": 1, "modules": ["0"]}'.encode("utf-16")),
        ("p.json", b'{"version": 2, "modules": ["0"]}'),
        ("p.json", b'{"version": 1, "modules": ["0",]}'),
    ],
    ids=["released snippet", "CRLF", "by hand", "newer", "with a typo"],
)
@pytest.mark.filterwarnings("ignore:No module is kept")
def test_an_empty_export_loses_no_other_kind_of_config_either(form, content, tmp_path):
    (tmp_path / form).write_bytes(content)
    Inspector(**overflowing_job()).export(tmp_path / form)
    assert content in [path.read_bytes() for path in tmp_path.iterdir()]
