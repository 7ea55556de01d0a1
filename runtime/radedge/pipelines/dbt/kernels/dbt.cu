// The DBT image steps. Each gives the same bits as its twin on the host.
#include "boxes.cuh"
#include "contrast.cuh"
#include "letterbox.cuh"
#include "prototypes.cuh"
#include "resample.cuh"
#include "slices.cuh"
