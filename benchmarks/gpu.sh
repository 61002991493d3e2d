#!/usr/bin/env bash
# Run the README's program, the demo, the GPU tests, the benchmarks and `gpuload check`.
#
#   benchmarks/gpu.sh [OPTIONS] [RESULTS.json]
#
#   --demo STORE  run the demo on a temporary copy of this OME-Zarr image or plate
#   --only A,B    run these parts: readme demo data tests streaming train layouts transforms check others
#   --seconds N   end within N seconds; without it, only each part has a limit
#   --cpu         rehearse with the CPU as the device
#   --small       rehearse on small data, whose figures mean nothing
#
# It installs nothing and needs no network. $PYTHON must have gpuload's dependencies, SciPy, pytest,
# pytest-xdist and the cu12 or cu13 extra. Peers, workloads and tests that need more are left out.
#
# Each figure is appended to a file as it is measured, in a new folder beside RESULTS.json.
# RESULTS.json joins those files, and is rewritten after each part.
set -uo pipefail

fail() {
    echo "gpu.sh: $1" >&2
    exit 2
}

names=readme,demo,data,tests,streaming,train,layouts,transforms,check,others
results=$(dirname "$0")/results/gpu.json store= only=$names budget=86400 device=cuda small=
while [ $# -gt 0 ]; do
    case $1 in
    --demo) store=${2:?needs a store} && shift ;;
    --only) only=${2:?needs names of parts} && shift ;;
    --seconds) budget=${2:?needs a number} && shift ;;
    --cpu) device=cpu ;;
    --small) small=1 ;;
    -*) fail "there is no option $1: see the top of $0" ;;
    *) results=$1 ;;
    esac
    shift
done
for name in ${only//,/ }; do
    [[ ,$names, == *,$name,* ]] || fail "there is no part $name: choose from $names"
done
[[ $budget =~ ^[1-9][0-9]*$ ]] || fail "--seconds $budget must be a whole number"
[ -z "$store" ] || [ -d "$store" ] || fail "--demo $store must be the folder of an OME-Zarr store"

results=$(realpath -m "$results") store=${store:+$(realpath "$store")}
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo "$PWD/.venv/bin/python" || echo python3)}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 GPULOAD_BENCH_SMALL=$small

if [ $device = cpu ]; then
    export CUDA_VISIBLE_DEVICES=
    tests=(-m simulated_cuda)
else
    "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
        fail "torch sees no GPU: pass --cpu to rehearse without one"
    tests=(-m gpu)
fi
if [ -n "$small" ]; then
    tests+=(tests/tools/test_stitch_writer.py) rounds=1
else
    tests+=(--numprocesses=auto --maxprocesses=6) rounds=5
fi

mkdir -p "$(dirname "$results")" && parts=$(mktemp -d "${results%.json}.parts.XXXX") || exit
scratch=$(mktemp -d) || exit
collect() { "$python" benchmarks/collect.py "$parts" "$results" >&2; }
wanted() { [[ ,$only, == *,$1,* ]]; }
# Ctrl-C lets the parts that are running end, and starts no more.
trap 'wait; collect; exit 130' INT TERM
trap 'rm -rf "$scratch"' EXIT

# part NAME SECONDS ARGUMENTS... runs Python. Its output goes to NAME.log, and is shown at its end.
part() {
    local name=$1 seconds=$2 grace=10
    local left=$((budget - SECONDS - grace))
    shift 2
    wanted "$name" || return 0
    : >"$parts/$name.status"
    if [ $left -le 0 ]; then
        echo 124 >"$parts/$name.status"
    else
        timeout --signal=INT --kill-after=$grace $((seconds < left ? seconds : left)) \
            "$python" "$@" </dev/null >>"${stdout:-$parts/$name.log}" 2>>"$parts/$name.log"
        echo $? >"$parts/$name.status"
        cat "$parts/$name.log"
    fi
    collect
}
bench() {
    local name=$1 seconds=$2
    shift 2
    part "$name" "$seconds" -m benchmarks "$@" --device $device --rounds $rounds \
        --output "$parts/$name.jsonl"
}
readme() {
    sed -n '/^```python$/,/^```$/{/^```/!p}' README.md >"$scratch/readme.py"
    part readme 150 -c 'import os, runpy, sys; os.chdir(sys.argv[1]); runpy.run_path("readme.py")' \
        "$scratch"
}
# The demo adds a label to its store, so it gets a copy.
demo() {
    local copy=${store:+$scratch/demo/$(basename "$store")}
    if [ -n "$copy" ] && wanted demo; then
        mkdir "$scratch/demo" && cp -rL --no-preserve=mode "$store" "$copy"
    fi
    part demo 150 examples/segment.py ${copy:+"$copy"}
}

# Parts that are not timed run side by side, while the data is written.
readme &
demo &
part data 150 -m benchmarks.stores &
part tests 150 -m pytest "${tests[@]}" -q --tb=short --skip-missing --junitxml="$parts/tests.xml" &
wait

# The most valuable come first.
bench streaming 120 streaming
bench train 240 train
bench layouts 240 streaming-layouts
bench transforms 120 cells3d cells3d-profile
stdout=$parts/check.json part check 330 -m gpuload check --json # it may need five minutes
bench others 300 plate end-to-end overlap tiles2d spacing dino
collect
