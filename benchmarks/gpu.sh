#!/usr/bin/env bash
# Runs the GPU tests and the GPU benchmark, and writes at most eight files to a folder.
#
#   make gpu-kit                 where there is a network and the reference data
#   benchmarks/gpu.sh RESULTS    on the GPU host, in a copy of the checkout with its .gpu-kit
#
# A step that fails or runs out of time does not stop the others. The limits add up to 570 s.
set -uo pipefail
out=$(realpath -m "${1:-gpu-results}")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} device=${DEVICE:-cuda} status=0
[ -d .gpu-kit/shared ] || { echo "There is no .gpu-kit. Run: make gpu-kit" >&2; exit 2; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"
: > "$out/log.txt"

step() {
    local limit=$(($1 * ${PATIENCE:-1}))
    shift
    echo "== ${SECONDS}s: $*" | tee -a "$out/log.txt"
    timeout --kill-after 2 "$limit" "$python" "$@" 2>&1 | tee -a "$out/log.txt" || {
        echo "== FAILED" | tee -a "$out/log.txt"
        status=1
    }
}

# The checkout's sources come first. The wheel supplies the metadata that names the commands.
"$python" -m zipfile -e .gpu-kit/radedge-*.whl "$work/site"
export PYTHONPATH="$PWD/runtime:$PWD/build:$PWD/calibration:$PWD/benchmarks:$work/site${PYTHONPATH:+:$PYTHONPATH}"
export RADEDGE_SHARED="$PWD/.gpu-kit/shared" RADEDGE_FULL_BUNDLE="$work/gbc"
vectors=$RADEDGE_SHARED/vectors images=$RADEDGE_SHARED/data/ultrasound

step 30 -m radedge doctor
step 20 "$RADEDGE_SHARED/tools/seeded_weights.py" "$vectors/radformer_state_dict.tsv" "$work/weights" \
    --overrides "$vectors/radformer_overrides.npz"
step 90 -m radedge build radformer "$work/weights" -o "$work/gbc"
step 260 -m pytest -m gpu --tb=short -p no:cacheprovider --junitxml "$out/tests.xml" tests/cuda tests/radformer
for precision in fp32 fp16; do
    step 85 -m radedge bench "$work/gbc" "$images" --device "$device" --precision $precision \
        --runs "${RUNS:-300}" --batch 8 --json "$out/bench-$precision.json"
done
exit $status
