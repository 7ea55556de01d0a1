// RadFormer's image steps. host_steps.py and host_roi.py define the right answers.
//
// Compile without contraction (--fmad=false, -ffp-contract=off): the answers are exact only if
// each operation rounds where it is written.
#include "blank.cuh"
#include "crop.cuh"
#include "resample.cuh"
#include "roi.cuh"
#include "words.cuh"
