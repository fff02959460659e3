#!/usr/bin/env bash
# Run the suite on another torch release, in an environment of its own: scripts/test_torch.sh 2.11.0 [PYTEST ARGUMENTS]
set -euo pipefail
cd "$(dirname "$0")/.."
version=${1:?Give a torch version, such as 2.11.0}
shift
environment=.venv/torch-$version

if [ ! -e "$environment/.ready" ]; then
    "${PYTHON:-python3}" -m venv "$environment"
    { grep -Ev '^(torch|accelerate)==' constraints.txt; echo "torch==$version"; } >"$environment/constraints.txt"
    if [[ $version == 2.5.* ]]; then # newer transformers need torch 2.6
        sed -i.bak -E '/^(huggingface_hub|tokenizers)==/d; s/^transformers==.*/transformers==4.57.6/' "$environment/constraints.txt"
    fi
    "$environment/bin/pip" install --quiet --no-compile --constraint "$environment/constraints.txt" --editable '.[dev]'
    if [[ $version == 2.5.* ]]; then # torchao cannot be imported there, and transformers would try
        "$environment/bin/pip" uninstall --quiet --yes torchao
    fi
    touch "$environment/.ready"
fi

# The browser tests and the tutorials do not depend on torch's internals, and take most of the time.
PATH="$PWD/$environment/bin:$PATH"
pytest -m 'not browser and not tutorial and not packaging and not slow' "$@"
[ $# -gt 0 ] || OMP_NUM_THREADS=1 nbdev-test --n-workers 2 --skip-folder-re '^([_.]|tutorials)'
