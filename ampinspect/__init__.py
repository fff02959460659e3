"""Find where and why mixed-precision training turns NaN, and prove the fix by replay.

    inspector = ampinspect.Inspector(model, batches, loss_fn, optimizer, precision="fp16-mixed")
    print(inspector.run(100))
    inspector.keep_fp32(*inspector.suggest_fix().modules)
    inspector.export("precision.json")

    ampinspect.apply(fresh_model, "precision.json")  # in the training script

    ampinspect.watch(model, optimizer, scaler)  # in your own loop, to catch a late failure
    print(ampinspect.read_log("train.log"))  # where only the log is left

The names in `__all__` are public. Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from .checkpoints.reading import read_checkpoint
    from .diagnose.diagnosis import Diagnosis
    from .errors import Error, TrainingFailure
    from .fix.suggest import Fix
    from .inspector import Inspector
    from .log_report import read_log
    from .patch.block import fp32
    from .patch.config import apply
    from .watcher import watch

__version__ = "0.1.0"
__all__ = [
    "Diagnosis",
    "Error",
    "Fix",
    "Inspector",
    "TrainingFailure",
    "apply",
    "fp32",
    "read_checkpoint",
    "read_log",
    "watch",
]

# Each name is imported on first use, so that a training job that only calls `apply` loads nothing else.
_HOMES = {
    "Diagnosis": ".diagnose.diagnosis",
    "Error": ".errors",
    "Fix": ".fix.suggest",
    "Inspector": ".inspector",
    "TrainingFailure": ".errors",
    "apply": ".patch.config",
    "fp32": ".patch.block",
    "read_checkpoint": ".checkpoints.reading",
    "read_log": ".log_report",
    "watch": ".watcher",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] not in (".errors", ".log_report"):
        import_module("torch")  # first, since the launcher then imports our modules, and none may be half loaded
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Register the magics. IPython calls this for `%load_ext ampinspect`."""
    from .magics import AmpMagics

    shell.register_magics(AmpMagics)
