"""Python runs this at its start, in a process that has `pretend_gpu.environment()`."""

import pretend_gpu

pretend_gpu.install()
