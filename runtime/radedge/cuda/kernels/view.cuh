// A picture in device memory, and the square that is cut from it after resizing.
#pragma once
#include "overlap.cuh"

typedef unsigned char u8;
typedef long long i64;

constexpr int THREADS = 256;  // In every block.

// VIEW in staging.py.
struct View {
    u8* pixels;
    i64 row_stride, column_stride, channel_stride;  // In bytes, of any sign. Grey has channel stride 0.
    const u8* upload_from;                          // Mapped pinned memory.
    i64 upload_bytes;                               // 0 if the pixels are already there.
    int width, height;
    int resized_width, resized_height;
    int left, top;
};
static_assert(sizeof(View) == 72, "VIEW in staging.py must change too");

struct Box {
    int x0, y0, x1, y1;
};

// Window.box_to_frame: the least box of the view's pixels that covers a box of the square.
__device__ inline Box box_to_view(const View& v, Box b) {
    return {int(i64(b.x0 + v.left) * v.width / v.resized_width),
            int(i64(b.y0 + v.top) * v.height / v.resized_height),
            int((i64(b.x1 + v.left) * v.width + v.resized_width - 1) / v.resized_width),
            int((i64(b.y1 + v.top) * v.height + v.resized_height - 1) / v.resized_height)};
}
