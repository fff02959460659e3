"""A script that knows nothing of ampinspect: `python train_case.py CASE.py [DEVICE]` prints the case's losses."""

import sys

import plain_loop

if __name__ == "__main__":
    outcome = plain_loop.train(plain_loop.load(sys.argv[1]), device=sys.argv[2] if len(sys.argv) > 2 else "cpu")
    print(outcome.losses, outcome.failure)
