"""A script that knows nothing of ampinspect: `python train_case.py CASE.py [DEVICE]` prints the case's losses."""

import sys

from support import plain_loop

if __name__ == "__main__":
    device = sys.argv[2] if len(sys.argv) > 2 else "cpu"
    outcome = plain_loop.train(plain_loop.load(sys.argv[1]), device=device, catch=False)
    print(outcome.losses, outcome.failure)
