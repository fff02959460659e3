#!/usr/bin/env bash
# Test against real fairseq, OpenNMT-py, DeepSpeed, diffusers, TRL and bitsandbytes. Run it as `make test-frameworks`; arguments go to pytest.
# Their old dependencies rule out the main environment, so they get their own. It needs a C++ compiler.
set -euo pipefail
cd "$(dirname "$0")/.."
env=.venv-frameworks
recipe=$(cat scripts/test_frameworks.sh constraints.txt | cksum)

install() { $env/bin/python -m pip install --quiet --constraint constraints.txt "$@"; }

if [ "$(cat $env/.recipe 2>/dev/null)" != "$recipe" ]; then
    python=${PYTHON:-python3}
    $python -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11) and "Python 3.11 is needed: make PYTHON=python3.11 test-frameworks")'
    $python -m venv --clear $env
    install 'pip<24.1'  # later ones refuse omegaconf 2.0.6's metadata
    install torch==2.13.0 numpy safetensors psutil tqdm chardet xopen pytest
    install hydra-core==1.0.7 omegaconf==2.0.6 bitarray cffi regex sacrebleu soundfile  # for fairseq
    install configargparse pyonmttok rapidfuzz pyahocorasick six  # for OpenNMT-py
    install matplotlib ipywidgets torchviz transformers accelerate peft datasets  # for reports, TRL and diffusers
    install einops hjson msgpack ninja py-cpuinfo pydantic importlib_metadata requests  # for DeepSpeed and diffusers
    install bitsandbytes==0.51.0
    # Their own requirements would replace torch. Keep pip's build isolation: if fairseq's setup.py sees torch,
    # it tries to compile files that its source archive lacks.
    install --no-deps fairseq==0.12.2 OpenNMT-py==3.5.1 deepspeed==0.20.3 diffusers==0.43.0 trl==1.20.0
    echo "$recipe" >$env/.recipe
fi

PYTHONPATH=$PWD exec $env/bin/python -m pytest -c tests/frameworks/pytest.ini tests/frameworks "$@"
