"""Which of the small jobs `watch` should name."""

from helpers import JOBS

CAUSE_UNKNOWN = {"adam_eps_pure_fp16", "frozen_variance_underflow"}


FAILING = [name for name, job in JOBS.items() if job.EXPECT and not hasattr(job, "DAMAGE")]
