#!/usr/bin/env bash
# Run the README's program, the benchmarks, `gpuload check` and the GPU tests, into one results file.
#
#   benchmarks/gpu.sh [RESULTS.json]
#
# It installs nothing and needs no network. $PYTHON must have gpuload's dependencies, SciPy, pytest,
# pytest-xdist and the cu12 or cu13 extra. Peers and tests whose packages are absent are left out.
# The most valuable parts come first, and the file is rewritten after each. All of it ends within
# $SECONDS_IN_ALL, which is 580 unless set.
set -uo pipefail
results=$(realpath -m "${1:-$(dirname "$0")/results/gpu.json}")
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python=${PYTHON:-$([ -x .venv/bin/python ] && echo "$PWD/.venv/bin/python" || echo python3)}
parts=$(mktemp -d)
trap 'rm -r "$parts"' EXIT

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")' || exit

# part NAME SECONDS ARGUMENTS...
part() {
    local name=$1 seconds=$2 left=$((${SECONDS_IN_ALL:-580} - SECONDS))
    shift 2
    if [ "$left" -lt 10 ]; then
        echo 124 >"$parts/$name.status"
    else
        timeout --signal=INT --kill-after=5 $((seconds < left ? seconds : left)) "$python" "$@"
        echo $? >"$parts/$name.status"
    fi
    flock "$parts" "$python" benchmarks/collect.py "$parts" "$results" >&2
}
bench() {
    local name=$1 seconds=$2
    shift 2
    part "$name" "$seconds" -m benchmarks "$@" --device cuda --output "$parts/$name.json"
}

# Parts that are not timed run side by side, while the data is written.
mkdir "$parts/readme"
sed -n '/^```python$/,/^```$/{/^```/!p}' README.md >"$parts/readme/program.py"
part readme 120 -c "import os; os.chdir('$parts/readme'); exec(open('program.py').read())" &
part demo 120 examples/segment.py &
part data 120 -m benchmarks.stores &
part tests 150 -m pytest -m gpu -n 6 -q --tb=short --skip-missing --junitxml="$parts/tests.xml" &
wait

bench streaming 90 streaming
bench train 150 train
bench transforms 60 cells3d cells3d-profile
bench layouts 100 streaming-layouts
part check 100 -m gpuload check --json | tee "$parts/check.json"
bench others 200 plate end-to-end overlap tiles2d spacing dino
"$python" benchmarks/collect.py "$parts" "$results"
