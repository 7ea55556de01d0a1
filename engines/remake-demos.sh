#!/usr/bin/env bash
# Trains, builds and measures both demo bundles. Run it again to resume.
#   engines/remake-demos.sh BUSI_LABELS.csv WORK_FOLDER
set -euo pipefail
labels=$(realpath "${1:?Give the BUSI table: path, label, split, x, y, width, height}")
engines=$(realpath "$(dirname "$0")")
mkdir -p "${2:?Give a folder to work in, with room for 3.5 GB}" && cd "$2"

notice='Demonstration weights: for demonstration, not diagnosis.'
export OMP_NUM_THREADS=1  # The two halves run side by side, each on a core.

phantoms() {  # folder, kind, count, seed
    [[ -e $1/labels.csv ]] && return
    local scratch  # A set appears whole, and never in place of someone's folder of that name.
    scratch=$(mktemp -d "$1.XXXXXX")
    radedge train phantoms "$2" -o "$scratch" --count "$3" --seed "$4"
    mv -T "$scratch" "$1"
}

ultrasound() {
    phantoms scans ultrasound 75 0
    radedge train radformer "$labels" scans/labels.csv --preset compact -o radformer
    radedge build radformer radformer/radformer.safetensors -o demo-ultrasound --half --force --notice "$notice" \
        --licence 'Apache-2.0; trained on BUSI (Al-Dhabyani et al., Data in Brief 28, 2020) and phantoms, from ImageNet weights'
    for precision in fp16 int8; do
        radedge calibrate demo-ultrasound "$(dirname "$labels")" --labels "$labels" --device cpu --precision $precision
    done
    for precision in fp32 int8; do
        radedge classify demo-ultrasound "$(dirname "$labels")" -o busi --precision $precision --no-pictures --force >/dev/null
        radedge evaluate busi --labels "$labels" --split val
    done
}

dbt() {
    phantoms volumes dbt 150 0
    phantoms unseen dbt 80 3
    local data=(volumes/boxes.csv --paths volumes/paths.csv --preset compact)
    radedge train detector "${data[@]}" --family yolov5u -o v5u
    radedge train detector "${data[@]}" --family yolov8 -o v8
    radedge train protopnet "${data[@]}" -o protopnet
    radedge build dbt --detector v5u/detector-v5u.pt --detector v8/detector-v8.pt \
        --classifier protopnet/protopnet.safetensors --prototypes protopnet/prototypes \
        -o demo-dbt --confidence 0.5 --half --force --notice "$notice" \
        --classifier-licence 'Apache-2.0; trained on phantoms, from ImageNet weights'
    radedge reference demo-dbt volumes/volumes --paths volumes/paths.csv --device cpu
    local unseen=(unseen/volumes --paths unseen/paths.csv --labels unseen/labels.csv --device cpu)
    radedge calibrate demo-dbt "${unseen[@]}" --precision fp16 --region
    radedge calibrate demo-dbt "${unseen[@]}"
    for precision in fp32 int8; do
        # A bundle that fails with the region is still sound: it searches whole slices.
        radedge calibrate demo-dbt "${unseen[@]}" --region --precision $precision || (($? == 1))
        radedge screen demo-dbt unseen/volumes --paths unseen/paths.csv -o screened --precision $precision \
            --no-pictures --force >/dev/null
        radedge evaluate screened --boxes unseen/boxes.csv --labels unseen/labels.csv
    done
}

ultrasound & first=$!
dbt & second=$!
wait $first
wait $second

for name in demo-ultrasound demo-dbt; do
    mkdir -p "$engines/$name"
    find "$engines/$name" -mindepth 1 -maxdepth 1 -type d -exec rm -r {} +
    cp -r "$name"/. "$engines/$name"
done
