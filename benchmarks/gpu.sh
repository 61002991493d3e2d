#!/usr/bin/env bash
# Run the GPU tests, `gpuload check` and the main benchmarks, and write one results file.
#
#   benchmarks/gpu.sh [RESULTS.json]
#
# It installs nothing and needs no network. $PYTHON must have gpuload's dependencies, its dev extra,
# and its cu12 or cu13 extra. Peers that are absent are left out. Each part has a time limit, and the
# limits add up to under ten minutes.
set -uo pipefail
results=$(realpath -m "${1:-$(dirname "$0")/results/gpu.json}")
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
parts=$(mktemp -d)
trap 'rm -r "$parts"' EXIT

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")' || exit

limited() {
    local name=$1 seconds=$2
    shift 2
    timeout --signal=INT --kill-after=5 "$seconds" "$python" "$@"
    echo $? >"$parts/$name.status"
}
timeout 200 "$python" -c 'from benchmarks import stores; stores.plate()' & # beside the tests, which are not timed
limited tests 200 -m pytest -m gpu -q --tb=short --junitxml="$parts/tests.xml"
wait
limited check 100 -m gpuload check --json | tee "$parts/check.json"
limited benchmarks 260 -m benchmarks plate gpu-path cells3d overlap end-to-end cells3d-profile tiles2d \
    --device cuda --output "$parts/benchmarks.json"
"$python" -m benchmarks.collect "$parts" "$results"
