#!/usr/bin/env bash
# Test against real fairseq, OpenNMT-py, DeepSpeed, diffusers, TRL and bitsandbytes. Run it as `make test-frameworks`; arguments go to pytest.
# Their old dependencies rule out the main environment, so they get two of their own. It needs a C++ compiler.
set -euo pipefail
cd "$(dirname "$0")/.."
recipe=$(cat scripts/test_frameworks.sh constraints.txt settings.ini | cksum)

# create FOLDER PYTHON VERSION VARIABLE
create() {
    [ "$("$2" -c 'import sys; print(*sys.version_info[:2], sep=".")')" = "$3" ] ||
        { echo "Python $3 is needed: make $4=/path/to/python$3 test-frameworks" >&2; exit 1; }
    "$2" -m venv --clear "$1"
    "$1/bin/python" -m pip install --quiet 'pip<24.1'  # later ones refuse omegaconf 2.0.6's metadata
}

# Today's Python and torch, on which fairseq and OpenNMT-py import only with workarounds.
build_new() {
    install() { $new/bin/python -m pip install --quiet --constraint constraints.txt "$@"; }
    create $new "${PYTHON:-python3}" 3.11 PYTHON
    install torch==2.13.0 numpy safetensors psutil tqdm chardet xopen pytest
    install hydra-core==1.0.7 omegaconf==2.0.6 bitarray cffi regex sacrebleu soundfile  # for fairseq
    install configargparse pyonmttok rapidfuzz pyahocorasick six  # for OpenNMT-py
    install matplotlib ipywidgets torchviz transformers accelerate peft datasets  # for reports, TRL and diffusers
    install einops hjson msgpack ninja py-cpuinfo pydantic importlib_metadata requests  # for DeepSpeed and diffusers
    install bitsandbytes==0.51.0
    # Their own requirements would replace torch. Keep pip's build isolation: if fairseq's setup.py sees torch,
    # it tries to compile files that its source archive lacks.
    install --no-deps fairseq==0.12.2 OpenNMT-py==3.5.1 deepspeed==0.20.3 diffusers==0.43.0 trl==1.20.0
}

# What their users have. Both import as they are.
build_old() {
    install() { $old/bin/python -m pip install --quiet "$@"; }
    create $old "${PYTHON310:-python3.10}" 3.10 PYTHON310
    install torch==2.5.1 torchaudio==2.5.1 fairseq==0.12.2 fairscale==0.4.13 pytest --editable .
    install configargparse ctranslate2 pyonmttok rapidfuzz pyahocorasick fasttext-wheel spacy six
    install --no-deps OpenNMT-py==3.5.1  # it asks for a torch below 2.3
}

new=.venv-frameworks
old=.venv-frameworks-3.10
for age in ${ENVIRONMENTS:-new old}; do
    if [ "$(cat "${!age}/.recipe" 2>/dev/null)" != "$recipe" ]; then
        "build_$age"
        echo "$recipe" >"${!age}/.recipe"
    fi
    # conftest.py gives each environment its tests. Status 5 says that the arguments select none of those.
    PYTHONPATH=$PWD "${!age}/bin/python" -m pytest -c tests/frameworks/pytest.ini tests/frameworks "$@" || [ $? = 5 ]
done
