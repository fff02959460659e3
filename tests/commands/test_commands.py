"""Under the launcher, a command or a child that does not train runs as it would without it."""

import os
import select
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
LAUNCHER = (sys.executable, "-m", "ampinspect", "run")
SHOWS_ITSELF = """
import sys
print(sys.path, [name for name in sys.modules if name.startswith(("ampinspect", "torch", "multiprocessing"))])
print([getattr(sys.modules.get(name), "__file__", None) for name in ("sitecustomize", "usercustomize")])
"""


def run(*command, **variables):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=120)


def assert_same(*command, **variables):
    """Returns the output."""
    plain = run(*command, **variables)
    launched = run(*LAUNCHER, *command, **variables)
    *lines, last = launched.stderr.splitlines(True)
    assert (launched.stdout, launched.returncode, "".join(lines)) == (plain.stdout, plain.returncode, plain.stderr)
    assert last.startswith("[ampinspect] No training was seen")
    return plain.stdout


def path_with(folder):
    return os.pathsep.join(filter(None, [str(Path(folder).absolute()), os.environ.get("PYTHONPATH")]))


def shell_script(text):
    Path("job").write_text(f"#!/bin/sh\n{text}\n")
    Path("job").chmod(0o755)
    return "./job"


@pytest.mark.parametrize("arguments", [["-u", "show.py"], ["-m", "show"], ["-I", "show.py"], ["-c", "import absent"]])
def test_a_python_child_cannot_tell(arguments):
    Path("show.py").write_text(SHOWS_ITSELF)
    assert "torch" not in assert_same(sys.executable, *arguments)


@pytest.mark.parametrize("hook", ["print('mine')", "print('mine'); import absent", "print('mine'); 1 / 0"])
def test_the_users_own_sitecustomize_runs(hook):
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text(f"import sys\nif 'run' not in sys.argv:\n    {hook}")
    assert assert_same(sys.executable, "-c", SHOWS_ITSELF, PYTHONPATH=path_with("own")).startswith("mine\n")


def test_a_shell_that_extends_an_empty_pythonpath():
    Path("code").mkdir()
    Path("code/show.py").write_text(SHOWS_ITSELF)
    script = shell_script(f"PYTHONPATH=$PYTHONPATH:lib {sys.executable} code/show.py; {sys.executable} code/show.py")
    empties = "import os, sys, ampinspect.cli; os.environ.pop('PYTHONPATH', 0); sys.exit(ampinspect.cli.main())"
    launched = run(sys.executable, "-c", empties, "run", script)
    assert launched.stdout == run(script, PYTHONPATH="").stdout != ""


def test_an_interpreter_that_lacks_ampinspect():
    venv.create("other", system_site_packages=True, symlinks=True)
    site = run("other/bin/python", "-m", "site", "--user-site", PYTHONUSERBASE="user").stdout.strip()
    Path(site).mkdir(parents=True)
    Path(site, "usercustomize.py").write_text("import sys; sys.modules['ampinspect'] = None")
    assert "usercustomize.py" in assert_same("other/bin/python", "-c", SHOWS_ITSELF, PYTHONUSERBASE="user")

    Path("torch.py").touch()
    done = run(*LAUNCHER, "other/bin/python", "-c", "import torch; print('trained')", PYTHONUSERBASE="user")
    assert (done.stdout, done.returncode) == ("trained\n", 0)
    (line,) = done.stderr.splitlines()
    assert "no verdict" in line and "could not be watched" in line


@pytest.mark.parametrize("text", ['echo "$0" "$@"; exit 7', "kill -TERM $$", "kill -KILL $$"])
def test_a_shell_scripts_output_and_status(text):
    assert_same(shell_script(text), "--out", "a b")


def test_a_shell_script_that_cannot_be_run():
    Path("job.sh").write_text("true")
    done = run(*LAUNCHER, "job.sh")
    assert done.returncode == 2 and "ampinspect run bash job.sh" in done.stderr


COUNTS_SIGNALS = """
import signal
numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR2]
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
while (number := signal.sigwait(numbers)) != signal.SIGUSR2:
    print(signal.Signals(number).name, flush=True)
print(*signal.sigpending(), end="")
"""


def started(*arguments, **variables):
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return subprocess.Popen([*LAUNCHER, *arguments], start_new_session=True, env=os.environ | variables, **pipes)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_a_command_once(send):
    with started(sys.executable, "-c", COUNTS_SIGNALS) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        send(launcher.pid, signal.SIGTERM)
        assert launcher.stdout.readline() == "SIGTERM\n"
        launcher.send_signal(signal.SIGUSR2)
        assert (launcher.stdout.read(), launcher.wait()) == ("", 0)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the ledger is a file")
@pytest.mark.parametrize("command", [["waits.py"], [sys.executable, "waits.py"]])
def test_a_launcher_that_is_killed_leaves_nothing(command):
    Path("temporary").mkdir()
    Path("waits.py").write_text("import time\nprint('ready', flush=True)\ntime.sleep(200)")
    with started(*command, TMPDIR=str(Path("temporary").absolute())) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        launcher.kill()
        assert select.select([launcher.stdout], [], [], 100)[0] and launcher.stdout.read() == ""
    assert not list(Path("temporary").iterdir())


@pytest.mark.parametrize("ending", ["import sys; sys.exit('no data')", "raise KeyboardInterrupt"])
def test_the_last_line_follows_the_scripts_own_last_words(ending):
    Path("train.py").write_text(ending)
    plain = run(sys.executable, "train.py")
    launched = run(*LAUNCHER, "train.py")
    assert launched.returncode == plain.returncode
    assert launched.stderr.splitlines()[:-1] == plain.stderr.splitlines()
