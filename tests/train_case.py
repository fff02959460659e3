"""A training script that knows nothing of ampinspect: `python train_case.py CASE.py` prints the case's losses."""

import sys

import plain_loop

if __name__ == "__main__":
    outcome = plain_loop.train(plain_loop.load(sys.argv[1]))
    print(outcome.losses, outcome.failure)
