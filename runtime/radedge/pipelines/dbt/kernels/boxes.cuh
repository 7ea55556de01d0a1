// From a detector's cells to a short list of boxes, and from two lists to one.
// Every grid is: 1, 1, slices.
#pragma once
#include "letterbox.cuh"

typedef unsigned long long u64;

constexpr int MAX_BOXES = 300;
constexpr int FULL = 1, NOT_FINITE = 2;
constexpr int BY_CLASS = 0, AGNOSTIC = 1;  // With any other value of `nms`, no box is suppressed.

struct Thresholds {
    double confidence, nms_iou, ensemble_iou, ensemble_confidence;
};

template <class T> struct Scored {
    T x0, y0, x1, y1, confidence;
};
typedef Scored<double> Row;

template <class T> __device__ inline T overlap(const Scored<T>& a, const Scored<T>& b) {
    const T shared = fmax(fmin(a.x1, b.x1) - fmax(a.x0, b.x0), T(0)) * fmax(fmin(a.y1, b.y1) - fmax(a.y0, b.y0), T(0));
    return shared / ((a.x1 - a.x0) * (a.y1 - a.y0) + (b.x1 - b.x0) * (b.y1 - b.y0) - shared);
}

// Greedy suppression with no sort: each round finds the best box that is left, and the next round
// strikes out what it overlaps. Few boxes survive, so that is less work than sorting.
// A detector with one class gives 0 for `classes`, and neither `by_class` nor `kept_classes`.
extern "C" __global__ void select_boxes(const View* views, int rows, int columns, const Thresholds* thresholds,
                                        const float* boxes, const float* confidence, int cells, int* candidates,
                                        Row* kept, int* flags, int nms, int classes, const float* by_class,
                                        int* kept_classes) {
    __shared__ u64 best[MAX_BOXES + 1];  // The confidence's bits, then the cell's, inverted. 0 is none.
    __shared__ int count, broken;
    const int thread = threadIdx.x, slice = blockIdx.z;
    boxes += i64(slice) * 4 * cells, confidence += slice * cells, candidates += slice * cells, kept += slice * MAX_BOXES;
    const float least = float(thresholds->confidence), most_overlap = float(thresholds->nms_iou);
    auto decode = [&](int cell) {
        const float x = boxes[cell], y = boxes[cells + cell];
        const float across = boxes[2 * cells + cell] / 2, down = boxes[3 * cells + cell] / 2;
        return Scored<float>{x - across, y - down, x + across, y + down, confidence[cell]};
    };
    auto score = [&](int kind, int cell) { return by_class[(i64(slice) * classes + kind) * cells + cell]; };
    auto class_of = [&](int cell) {
        int first = 0;
        for (int kind = 1; kind < classes; ++kind)
            if (score(kind, cell) > score(first, cell)) first = kind;
        return first;
    };
    auto rivals = [&](int a, int b) { return nms == AGNOSTIC || (nms == BY_CLASS && class_of(a) == class_of(b)); };
    for (int round = thread; round <= MAX_BOXES; round += THREADS) best[round] = 0;
    if (thread == 0) count = broken = 0;
    __syncthreads();
    for (int cell = thread; cell < cells; cell += THREADS) {
        bool sound = isfinite(confidence[cell]);
        if (confidence[cell] > least) {
            candidates[atomicAdd(&count, 1)] = cell;
            for (int part = 0; part < 4; ++part) sound &= bool(isfinite(boxes[part * cells + cell]));
            for (int kind = 0; kind < classes; ++kind) sound &= bool(isfinite(score(kind, cell)));
        }
        if (!sound) atomicMax(&broken, 1);
    }
    __syncthreads();
    for (int round = 0; round <= MAX_BOXES && !broken; ++round) {
        const int winner = round ? int(~unsigned(best[round - 1])) : -1;
        const Scored<float> box = decode(max(winner, 0));
        u64 own = 0;
        for (int i = thread; i < count; i += THREADS) {
            const int cell = candidates[i];
            if (cell < 0) continue;
            if (round && (cell == winner || (overlap(box, decode(cell)) > most_overlap && rivals(winner, cell))))
                candidates[i] = -1;
            else own = max(own, u64(__float_as_uint(confidence[cell])) << 32 | ~unsigned(cell));
        }
        if (own) atomicMax(&best[round], own);
        __syncthreads();
        if (!best[round]) break;
    }
    const Letterbox place = placed(views[slice], rows, columns, rows, columns);
    auto across = [&](double x) { return fmin(fmax((x - place.left) / place.width, 0.0), 1.0); };
    auto down = [&](double y) { return fmin(fmax((y - place.top) / place.height, 0.0), 1.0); };
    for (int row = thread; row < MAX_BOXES; row += THREADS) {
        kept[row] = {};
        if (classes) kept_classes[slice * MAX_BOXES + row] = best[row] ? class_of(int(~unsigned(best[row]))) : 0;
        if (!best[row]) continue;
        const Scored<float> box = decode(int(~unsigned(best[row])));
        kept[row] = {across(box.x0), down(box.y0), across(box.x1), down(box.y1), box.confidence};
    }
    if (thread == 0) flags[slice] = broken ? NOT_FINITE : best[MAX_BOXES] ? FULL : 0;
}

// A thread writes only the rows whose numbers it has, modulo THREADS, in each half of `found`.
extern "C" __global__ void ensemble(const Thresholds* thresholds, const Row* partners, const Row* seekers, Row* found) {
    __shared__ u64 least[MAX_BOXES];
    __shared__ int nearest[MAX_BOXES];
    __shared__ bool unused[MAX_BOXES];
    const int thread = threadIdx.x, slice = blockIdx.z;
    partners += slice * MAX_BOXES, seekers += slice * MAX_BOXES, found += slice * 2 * MAX_BOXES;
    auto write = [&](int row, Row box, double confidence) {
        box.confidence = confidence;
        found[row] = confidence < thresholds->ensemble_confidence ? Row{} : box;
    };
    for (int row = thread; row < MAX_BOXES; row += THREADS) {
        least[row] = ~0ull, nearest[row] = MAX_BOXES, unused[row] = partners[row].confidence > 0;
        write(row, seekers[row], seekers[row].confidence / 2);
        write(MAX_BOXES + row, partners[row], partners[row].confidence / 2);
    }
    __syncthreads();
    for (int row = 0; row < MAX_BOXES && seekers[row].confidence > 0; ++row) {
        const Row a = seekers[row];
        auto distance = [&](const Row& b) {  // The bits of doubles that are not negative sort as they do.
            const double x = (b.x0 + b.x1) - (a.x0 + a.x1), y = (b.y0 + b.y1) - (a.y0 + a.y1);
            return u64(__double_as_longlong(x * x + y * y));
        };
        for (int i = thread; i < MAX_BOXES; i += THREADS)
            if (unused[i]) atomicMin(&least[row], distance(partners[i]));
        __syncthreads();
        for (int i = thread; i < MAX_BOXES; i += THREADS)
            if (unused[i] && distance(partners[i]) == least[row]) atomicMin(&nearest[row], i);
        __syncthreads();
        const int partner = nearest[row];
        if (partner == MAX_BOXES || !(overlap(a, partners[partner]) >= thresholds->ensemble_iou)) continue;
        const Row b = partners[partner];
        if (thread == partner % THREADS) unused[partner] = false, found[MAX_BOXES + partner] = {};
        if (thread == row % THREADS)
            write(row, {fmin(a.x0, b.x0), fmin(a.y0, b.y0), fmax(a.x1, b.x1), fmax(a.y1, b.y1)},
                  (a.confidence + b.confidence) / 2);
    }
}
