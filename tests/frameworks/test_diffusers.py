from launching import HERE, LAUNCHER, diagnosis, python


def test_the_launcher_names_the_overflow_and_its_patch_cures_the_loop():
    script = HERE / "train_diffusion.py"
    plain, launched = python(script), python(*LAUNCHER, script)
    assert diagnosis(launched) == ("mid_block.resnets.0.conv1", "overflow")
    assert launched.stdout == plain.stdout and plain.stdout.endswith("nan\n")
    patched = python(*LAUNCHER, "--patch", "ampinspect-out/precision.json", script)
    assert len(patched.stdout.split()) == 20 and "nan" not in patched.stdout, patched.stderr
