#!/usr/bin/env bash
# Runs the GPU tests and the GPU benchmark, and writes at most eight files to a folder.
#
#   make gpu-kit                     where there is a network and the reference data
#   benchmarks/gpu.sh RESULTS [dbt]  on the GPU host, in a copy of the checkout with its .gpu-kit
#
# A step that fails or runs out of time does not stop the others. The limits add up to 570 s or less.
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

# The checkout's sources come first. The kit supplies the metadata that names the commands.
"$python" -m zipfile -e .gpu-kit/site.zip "$work/site"
ln -s "$PWD/engines/demo-ultrasound" "$work/site/radedge_demo_ultrasound"
export PYTHONPATH="$PWD/runtime:$PWD/build:$PWD/calibration:$PWD/benchmarks:$work/site${PYTHONPATH:+:$PYTHONPATH}"
export RADEDGE_SHARED="$PWD/.gpu-kit/shared" RADEDGE_FULL_BUNDLE="$work/gbc"
vectors=$RADEDGE_SHARED/vectors

step 20 -m radedge doctor
tests=(-m pytest -m gpu -n "$((($(nproc) + 1) / 2))" --tb=short -p no:cacheprovider --junitxml "$out/tests.xml")
if [ "${2:-radformer}" = dbt ]; then
    slice=$(echo "$RADEDGE_SHARED"/data/mammography/malignant/*)
    bundle=$work/dbt input=$work/volume.dcm options=(--runs "${RUNS:-5}" --budget 10)
    gunzip -c "$vectors/protopnet_upstream.pth.gz" > "$work/protopnet.pth"
    step 30 "$RADEDGE_SHARED/tools/make_dbt_volume.py" "$slice" "$input" --slices "${SLICES:-73}"
    step 30 tests/support/detectors.py "$work" "$slice"
    step 40 -m radedge build dbt --detector "$work/v5s.pt" --detector "$work/v8s.pt" \
        --classifier "$work/protopnet.pth" --prototypes "$vectors/protopnet_img/epoch-10" -o "$bundle"
    step 100 "${tests[@]}" tests/dbt
else
    bundle=$work/gbc input=$RADEDGE_SHARED/data/ultrasound options=(--runs "${RUNS:-500}")
    step 20 "$RADEDGE_SHARED/tools/seeded_weights.py" "$vectors/radformer_state_dict.tsv" "$work/weights" \
        --overrides "$vectors/radformer_overrides.npz"
    step 50 -m radedge build radformer "$work/weights" -o "$bundle"
    step 130 "${tests[@]}" tests/{cuda,radformer,bench} tests/engines/test_native.py tests/calibration/test_variants.py
fi
step 350 -m radedge bench "$bundle" "$input" --device "$device" --patience $((180 * ${PATIENCE:-1})) \
    "${options[@]}" --json "$out/bench.json" --chart "$out/bench.svg"
exit $status
