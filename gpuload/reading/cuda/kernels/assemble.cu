// Run a wave's copies into the output. Unshuffling happens here, so only wanted elements pay for it.

enum Origin { FROM_VALUE = 0, FROM_FETCHED = 1, FROM_DECODED = 2 };
enum Shuffle { NO_SHUFFLE = 0, BYTE_SHUFFLE = 1, BIT_SHUFFLE = 2 };

struct Copy {
    i64 first_tile;
    i64 count;  // of elements
    i64 origin;
    i64 value;
    i64 span_position;  // in the buffer that `origin` names
    i64 span_nbytes;
    i64 source;  // byte within the span
    i64 target;  // element of the output
    i64 swap;
    i64 shuffle;
    i64 typesize;
    i64 block_nbytes;  // what was shuffled as one: a blosc block, an HDF5 chunk or a row of a TIFF tile
};

struct Axis {
    i64 extent;
    i64 source_stride;
    i64 stride;
};

// `width` bytes from byte `at` of a shuffled span. They must lie within one of blosc's elements,
// whose size need not be the array's. Shuffled chunks are under 2 GiB, so 32 bits suffice.
__device__ inline u64 unshuffle(const Copy& copy, const u8* span, u32 at, int width) {
    const u32 typesize = copy.typesize, within = at % (u32)copy.block_nbytes, start = at - within;
    const u32 left = copy.span_nbytes - start;
    const u32 elements = (left < copy.block_nbytes ? left : (u32)copy.block_nbytes) / typesize;
    const u32 element = within / typesize, byte = within % typesize;
    // Blosc leaves alone the bytes after the last whole element, and skips a bit shuffle whose
    // rows would not be whole bytes.
    if (element >= elements || (copy.shuffle == BIT_SHUFFLE && elements % 8)) return load(span + at, width);
    u64 value = 0;
    if (copy.shuffle == BYTE_SHUFFLE) {
        const u8* column = span + start + byte * elements + element;
        for (int i = 0; i < width; ++i) value |= (u64)column[i * elements] << (8 * i);
        return value;
    }
    const u32 row = elements / 8;
    const u8* column = span + start + byte * elements + element / 8;
    for (int i = 0; i < width; ++i) {
        u32 gathered = 0;
        for (int bit = 0; bit < 8; ++bit, column += row) gathered |= (*column >> (element % 8) & 1) << bit;
        value |= (u64)gathered << (8 * i);
    }
    return value;
}

__device__ inline u64 element_at(const Copy& copy, const u8* span, i64 at, int itemsize) {
    u64 value = 0;
    if (copy.shuffle == NO_SHUFFLE) {
        value = load(span + at, itemsize);
    } else if (((copy.typesize | copy.block_nbytes) & (itemsize - 1)) == 0) {
        value = unshuffle(copy, span, at, itemsize);
    } else {
        for (int i = 0; i < itemsize; ++i) value |= unshuffle(copy, span, at + i, 1) << (8 * i);
    }
    return copy.swap ? swap_bytes(value, itemsize) : value;
}

// One thread block per tile of `tile` elements. `axes` has `ndim` rows per copy.
extern "C" __global__ void assemble(
    const Copy* copies, i64 count, const Axis* axes, i64 ndim, i64 tile, const u8* fetched,
    const u8* decoded, u8* out, i64 itemsize) {
    i64 number = 0;
    for (i64 high = count; high - number > 1;) {
        const i64 middle = (number + high) / 2;
        if (copies[middle].first_tile <= blockIdx.x) number = middle; else high = middle;
    }
    const Copy copy = copies[number];
    const u8* span = (copy.origin == FROM_FETCHED ? fetched : decoded) + copy.span_position;
    const i64 begin = (blockIdx.x - copy.first_tile) * tile;
    const i64 end = begin + tile < copy.count ? begin + tile : copy.count;
    const bool small = copy.count < (1LL << 32);  // a GPU divides 32-bit numbers far faster
    for (i64 i = begin + threadIdx.x; i < end; i += blockDim.x) {
        i64 source = copy.source, target = copy.target, rest = i;
        for (i64 d = ndim - 1; d >= 0; --d) {
            const Axis& axis = axes[number * ndim + d];
            const i64 outer = d == 0 ? 0 : small ? (u32)rest / (u32)axis.extent : rest / axis.extent;
            const i64 index = rest - outer * axis.extent;
            source += index * axis.source_stride;
            target += index * axis.stride;
            rest = outer;
        }
        const u64 value = copy.origin == FROM_VALUE ? copy.value : element_at(copy, span, source, itemsize);
        store(out + target * itemsize, value, itemsize);
    }
}
