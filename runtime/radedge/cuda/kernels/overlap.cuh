// From Hopper on, a kernel can start while the one before it still runs.
#pragma once

__device__ inline void await_end_of_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Until a kernel has called this, it may read only constants.
__device__ inline void await_previous() { await_end_of_previous(), let_next_start(); }
