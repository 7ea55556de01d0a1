#!/usr/bin/env bash
# Trains, builds and measures both demo bundles. Run it again to resume.
#   engines/remake-demos.sh BUSI_LABELS.csv BREAST_LABELS.csv WORK_FOLDER
#
# It needs the extras train and calibrate, takes about an hour on two cores, and replaces both bundles here.
# The shipped weights used 544 images of BUSI, with near-duplicates dropped, of which 117 were val, and 156
# of BrEaST, of which 39 were. Another CPU gives slightly other weights.
set -euo pipefail
busi=$(realpath "${1:?Give the BUSI table: path, label, split, x, y, width, height}")
breast=$(realpath "${2:?Give the BrEaST table: the same, with patient, shape, margin and posterior_features}")
engines=$(realpath "$(dirname "$0")")
mkdir -p "${3:?Give a folder to work in, with room for 3.5 GB}" && cd "$3"

notice='Demonstration weights: for demonstration, not diagnosis.'
licence='Apache-2.0; trained on BUSI (Al-Dhabyani et al., Data in Brief 28, 2020), BrEaST (Pawłowska et al., '
licence+='Scientific Data, 2024, doi:10.1038/s41597-024-02984-z; CC BY 4.0) and phantoms, from ImageNet weights'
export OMP_NUM_THREADS=1  # The two halves run side by side, each on a core.

phantoms() {  # folder, kind, count, seed
    [[ -e $1/labels.csv ]] && return
    local scratch  # A set appears whole, and never in place of someone's folder of that name.
    scratch=$(mktemp -d "$1.XXXXXX")
    radedge train phantoms "$2" -o "$scratch" --count "$3" --seed "$4"
    mv -T "$scratch" "$1"
}

terms() {  # BrEaST's descriptors, as a table for `radedge lexicon`.
    python - "$breast" <<'END'
import csv, sys

shapes = {"irregular": "irregular", "oval": "oval", "round": "round"}
margins = {"circumscribed": "circumscribed", "not circumscribed": "not circumscribed"}
behind = {"shadowing": "posterior shadowing", "enhancement": "posterior enhancement"}
behind["combined"] = behind["shadowing"]
table = csv.writer(sys.stdout)
table.writerow(["path", "split", "terms"])
for row in csv.DictReader(open(sys.argv[1])):
    margin = row["margin"].partition(" - ")[0]
    terms = shapes.get(row["shape"]), margins.get(margin), behind.get(row["posterior_features"])
    table.writerow([row["path"], row["split"], ";".join(filter(None, terms))])
END
}

ultrasound() {
    phantoms scans ultrasound 60 0
    radedge train radformer "$busi" "$breast" scans/labels.csv --preset compact -o radformer
    rm -f radformer/radformer.reference.npz  # The reference gets a set for each source instead.
    [[ ! -e demo-ultrasound/manifest.json ]] || rm -r demo-ultrasound
    radedge build radformer radformer/radformer.safetensors -o built/demo-ultrasound --anatomy breast --half --force \
        --notice "$notice" --licence "$licence"
    radedge reference built/demo-ultrasound "$(dirname "$busi")" --labels "$busi" -o demo-ultrasound
    radedge reference demo-ultrasound "$(dirname "$breast")" --labels "$breast"
    radedge reference demo-ultrasound scans
    terms >terms.csv
    radedge lexicon demo-ultrasound terms.csv --images "$(dirname "$breast")" --epsilon 0.3 ||
        (($? == 1))  # A few images may be declined.
    for precision in fp16 int8; do
        radedge calibrate demo-ultrasound "$(dirname "$busi")" --labels "$busi" --device cpu --precision $precision
    done
    for labels in "$busi" "$breast"; do
        for precision in fp32 int8; do
            radedge classify demo-ultrasound "$(dirname "$labels")" -o classified --precision $precision \
                --no-pictures --force >/dev/null
            radedge evaluate classified --labels "$labels" --split val
        done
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
    local tables=(--paths unseen/paths.csv --labels unseen/labels.csv --device cpu)
    radedge calibrate demo-dbt unseen/volumes "${tables[@]}" --precision fp16
    radedge calibrate demo-dbt unseen/volumes/phantom-3-{40..79}.dcm "${tables[@]}"
    # A bundle that fails with the region is still sound: it searches whole slices.
    radedge calibrate demo-dbt unseen/volumes "${tables[@]}" --region --precision fp32 || (($? == 1))
    for precision in fp32 int8; do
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
