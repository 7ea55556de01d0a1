#pragma once

// From Hopper on, a kernel starts while the one before it still runs. Until it has called this, it
// may read only constants. Then the next may start in turn.
__device__ inline void await_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
