// After verification: undo TIFF's predictor in place. The sums keep the file's byte order.

// `slices` thread blocks per span. A thread sums one sample, such as the red one, along one row.
extern "C" __global__ void undo_differences(const Span* spans, i64 slices, u8* decoded) {
    const Span& span = spans[blockIdx.x / slices];
    const int width = span.delta_nbytes;
    if (width == 0) return;
    const i64 step = span.delta_step, count = span.decoded_nbytes / span.row_nbytes * step;
    for (i64 i = blockIdx.x % slices * blockDim.x + threadIdx.x; i < count; i += slices * blockDim.x) {
        u8* row = decoded + span.decoded_position + i / step * span.row_nbytes;
        u64 sum = 0;
        for (i64 at = i % step * width; at < span.row_nbytes; at += step * width) {
            const u64 difference = load(row + at, width);
            sum += span.swap ? swap_bytes(difference, width) : difference;
            store(row + at, span.swap ? swap_bytes(sum, width) : sum, width);
        }
    }
}
