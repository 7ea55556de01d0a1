#!/usr/bin/env bash
# Tests, gates and times a pipeline on a GPU, with trained weights, and writes at most eight files.
#
#   make gpu-kit                                     where there is a network and the reference data
#   benchmarks/gpu.sh RESULTS PIPELINE [STEP...]     on the GPU host, in a checkout with its .gpu-kit
#
# PIPELINE is radformer or dbt. The steps are the functions named step_*, and by default all run.
# Steps joined by + run side by side. One that fails or runs out of time does not stop the others.
# All share a work folder, which is kept, and each makes there what it needs and does not find.
# That folder is .gpu-kit/work-PIPELINE or $WORK. Delete it to start afresh, or source its env to run more.
#
# Run bench, screen and doctor alone, as they take timings, and gate apart from int8, as both rewrite
# the bundle. TESTS, GATE, INT8, BENCH, SCREEN and DOCTOR give those steps' options; RUNS, SOURCES and
# SLICES size the timings. PATIENCE=10 multiplies the time limits, as TensorRT's builds or a Jetson need.
#
# The host needs no network, but it needs NumPy, cuda-bindings, NVRTC, PyTorch, torchvision, Triton, onnx,
# onnxruntime, safetensors, OpenCV, Pillow, Typer, Rich, matplotlib, psutil, PyYAML, pytest and pytest-xdist.
# The kit brings the DICOM readers, Ultralytics and nvImageCodec, for the Makefile's GPU_PYTHON.
# DBT's classifier has made-up weights, so it can fail a gate that the trained detectors pass.
set -uo pipefail
out=$(realpath -m "${1:-gpu-results}") pipeline=${2:-radformer} steps=("${@:3}")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} device=${DEVICE:-cuda} kit=.gpu-kit/$pipeline/kit.zip
work=$(realpath -m "${WORK:-.gpu-kit/work-$pipeline}")
bundle=$work/bundle shared=$work/shared cores=$(nproc)

# Takes a limit in seconds, and Python's arguments. Lines are marked, as steps may run side by side.
run() {
    local limit=$(($1 * ${PATIENCE:-1})) start=$SECONDS status=0
    shift
    {
        echo "== ${SECONDS}s: $*"
        timeout --kill-after 2 "$limit" "$python" -u "$@" 2>&1 || status=$?
        echo "== exit status $status after $((SECONDS - start))s"
        exit $status
    } | sed -u "s/^/[$name] /" | tee -a "$out/log.txt"
}

# Calls functions side by side, and fails if any does.
together() {
    local each jobs=() status=0
    for each in "$@"; do $each & jobs+=($!); done
    for each in "${jobs[@]}"; do wait "$each" || status=1; done
    return $status
}

once() {
    local name=$1
    { flock 9 && { [ -e "$work/$name.done" ] || { "make_$name" && touch "$work/$name.done"; }; }; } 9> "$work/$name.lock"
}

need() { together "${@/#/once }"; }

make_kit() {
    run 60 -m zipfile -e "$kit" "$work" || return
    ln -sfn "$PWD/engines/demo-ultrasound" "$work/site/radedge_demo_ultrasound"
    ln -sfn "$PWD/engines/demo-dbt" "$work/site/radedge_demo_dbt"
}

make_bundle() {
    rm -rf "$bundle"
    if [ "$pipeline" = dbt ]; then
        gunzip -c "$shared/vectors/protopnet_upstream.pth.gz" > "$work/protopnet.pth"
        run 40 "$shared/tools/trained_weights.py" detectors "$work" &&
            run 90 -m radedge build dbt --detector "$work/detector-v5u.pt" --detector "$work/detector-v8.pt" \
                --classifier "$work/protopnet.pth" --prototypes "$shared/vectors/protopnet_img/epoch-10" -o "$bundle"
    else
        run 30 tests/support/gpu_kit.py weights "$shared" "$work/trained.safetensors" &&
            run 90 -m radedge build radformer "$work/trained.safetensors" -o "$bundle"
    fi
}

# The authors' outputs, to which the parity tests hold RadFormer, are for seeded weights.
make_seeded() {
    [ "$pipeline" = radformer ] || return 0
    rm -rf "$work/seeded"
    run 30 "$shared/tools/seeded_weights.py" "$shared/vectors/radformer_state_dict.tsv" "$work/seeded.safetensors" \
        --overrides "$shared/vectors/radformer_overrides.npz" &&
        run 90 -m radedge build radformer "$work/seeded.safetensors" -o "$work/seeded"
}

# Each volume is made from another real slice.
make_volumes() {
    [ "$pipeline" = dbt ] || return 0
    mkdir -p "$work/volumes"
    local slices=("$work"/gate/*) makers=() number
    for number in $(seq 0 $((${SOURCES:-6} - 1))); do makers+=("volume $number"); done
    together "${makers[@]}"
}

volume() {
    OMP_NUM_THREADS=1 OPENCV_FOR_THREADS_NUM=1 run 120 "$shared/tools/make_dbt_volume.py" "${slices[3 * $1]}" \
        "$work/volumes/$1.dcm" --drift --slices "${SLICES:-73}" --seed "$1"
}

calibrate() {
    local labels=()
    [ "$pipeline" = dbt ] || labels=(--labels "$work/gate/labels.csv")
    run "$1" -m radedge calibrate "$bundle" "$work/gate" "${labels[@]}" --device "$device" "${@:2}"
    local status=$?
    cp "$bundle/manifest.json" "$out/manifest.json"
    return $status
}

bench() {
    local inputs=("$shared/data/ultrasound" --runs "${RUNS:-500}")
    [ "$pipeline" = radformer ] || inputs=("$work/volumes/0.dcm" --runs "${RUNS:-5}" --budget 10)
    run 400 -m radedge bench "$bundle" "${inputs[@]}" --device "$device" --patience $((240 * ${PATIENCE:-1})) "$@"
}

step_prepare() { need bundle volumes; }

step_tests() {
    local folders=(tests/{cuda,radformer,bench,engines,calibration})
    [ "$pipeline" = radformer ] || folders=(tests/dbt)
    need seeded &&
        RADEDGE_FULL_BUNDLE=$work/seeded run 200 -m pytest -m gpu -n $(((cores + 1) / 2)) --tb=short \
            -p no:cacheprovider --junitxml "$out/tests.xml" ${TESTS:-"${folders[@]}"}
}

# FP16 as built is judged first, which is quick. Only if it fails are layers raised.
step_gate() {
    need bundle || return
    calibrate 120 --precision fp16 ${GATE:---gate-only} || { [ -z "${GATE:-}" ] && calibrate 200 --precision fp16; }
}

step_int8() { need bundle && calibrate 400 --precision int8 ${INT8:-}; }

# Fills PyTorch's caches, so that bench need not wait for max-autotune.
step_autotune() {
    local graphs=(global local fusion)
    [ "$pipeline" = radformer ] || graphs=(detector0 detector1 classifier)
    need bundle && together "${graphs[@]/#/autotune }"
}

autotune() { name=$1 && run 300 -m radedge_bench.tuned "$bundle" "$1"; }

step_bench() {
    need bundle volumes &&
        bench --json "$out/bench.json" --chart "$out/bench.svg" ${BENCH:---skip compiled-fp32}
}

step_screen() {
    need bundle volumes &&
        run 400 -m radedge_bench.screen "$bundle" "$work/volumes" --json "$out/screen.json" --device "$device" ${SCREEN:-}
}

step_doctor() { run 300 -m radedge doctor --test --device "$device" -o "$out/doctor.json" ${DOCTOR:-}; }

step() { name=$1 && "step_$1"; }

[ -f "$kit" ] || { echo "There is no $kit. Give radformer or dbt, and first run: make gpu-kit" >&2; exit 2; }
if [ ${#steps[@]} = 0 ]; then
    steps=(prepare+tests gate int8+autotune bench doctor)
    [ "$pipeline" = radformer ] || steps=(prepare+tests gate+autotune bench screen doctor)
fi
for each in ${steps[*]//+/ }; do
    declare -F "step_$each" > /dev/null ||
        { echo "There is no step $each. Choose from:" $(compgen -A function step_ | cut -c6-) >&2; exit 2; }
done

# The checkout's sources come first. The kit supplies the metadata that names the commands.
mkdir -p "$out" "$work"
export PYTHONPATH="$PWD/runtime:$PWD/build:$PWD/calibration:$PWD/benchmarks:$work/site${PYTHONPATH:+:$PYTHONPATH}"
export RADEDGE_SHARED=$shared
declare -p PYTHONPATH RADEDGE_SHARED > "$work/env"
need kit || exit
status=0
for group in "${steps[@]}"; do
    IFS=+ read -ra names <<< "$group"
    together "${names[@]/#/step }" || { echo "== FAILED: $group" | tee -a "$out/log.txt"; status=1; }
done
exit $status
