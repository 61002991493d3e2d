// Run one strided copy out of a span. Blosc's shuffle is undone here, for the wanted elements alone: its own
// library can only unshuffle whole blocks, of which a window often needs a quarter.

enum { MAX_AXES = 40, TILE = 128 };  // elements are unshuffled a tile at a time, and a tile may pass the end

struct Axis { i64 extent, from, to; };  // steps are in bytes
struct Decoded { const u8 *memory; i64 nbytes, shuffle, typesize, block_nbytes; };
struct Output { u8 *memory; i64 nbytes, itemsize, ndim; };

// From eight rows of bits to one row of bytes: three rounds of swaps transpose each 8 x 8 bits.
INLINE void swap_bits(u8 *a, u8 *b, int shift, u8 mask) {
    const u8 differ = (*a >> shift ^ *b) & mask;
    *a ^= differ << shift, *b ^= differ;
}
static void bits_to_bytes(u8 *restrict plane, const u8 *restrict bits, i64 pitch) {
    for (int i = 0; i < TILE / 8; ++i) {
        u8 x[8];
        for (int k = 0; k < 8; ++k) x[k] = bits[k * pitch + i];
        for (int k = 0; k < 4; ++k) swap_bits(x + k, x + k + 4, 4, 0x0f);
        for (int k = 0; k < 4; ++k) swap_bits(x + k + (k & 2), x + k + (k & 2) + 2, 2, 0x33);
        for (int k = 0; k < 4; ++k) swap_bits(x + 2 * k, x + 2 * k + 1, 1, 0x55);
        for (int k = 0; k < 8; ++k) plane[8 * i + k] = x[k];
    }
}

INLINE void interleave(u8 *restrict tile, const u8 *restrict planes, i64 pitch, int typesize) {
    for (int i = 0; i < TILE; ++i)
        for (int byte = 0; byte < typesize; ++byte) tile[i * typesize + byte] = planes[byte * pitch + i];
}

// `nbytes` of a shuffled span, from byte `at` on.
static void unshuffle(u8 *to, const struct Decoded *span, i64 at, i64 nbytes) {
    const u32 typesize = span->typesize;
    const bool bits = span->shuffle == BIT_SHUFFLE;
    u8 planes[TILE * 255], tile[TILE * 255];
    for (i64 count; nbytes > 0; to += count, at += count, nbytes -= count) {
        const u32 inside = (u32)at % (u32)span->block_nbytes, size = least(span->block_nbytes, span->nbytes - at + inside);
        const u32 elements = size / typesize, first = inside / typesize & ~7;
        const u8 *block = span->memory + at - inside;
        // Blosc leaves alone the bytes after the last whole element, and skips a bit shuffle whose
        // rows would not be whole bytes.
        if (inside >= elements * typesize || (bits && elements % 8)) {
            memcpy(to, block + inside, count = least(nbytes, size - inside));
            continue;
        }
        for (u32 byte = 0; bits && byte < typesize; ++byte)
            bits_to_bytes(planes + byte * TILE, block + byte * elements + first / 8, elements / 8);
        const u8 *from = bits ? planes : block + first;
        const i64 pitch = bits ? TILE : elements;
        if (typesize == 1) interleave(tile, from, pitch, 1);
        else if (typesize == 2) interleave(tile, from, pitch, 2);
        else if (typesize == 4) interleave(tile, from, pitch, 4);
        else if (typesize == 8) interleave(tile, from, pitch, 8);
        else interleave(tile, from, pitch, typesize);
        count = least(nbytes, least(first + TILE, elements) * typesize - inside);
        memcpy(to, tile + (inside - first * typesize), count);
    }
}

INLINE void copy_items(u8 *restrict to, const u8 *restrict from, struct Axis axis, int size) {
    if (axis.from == 0 && axis.to == size) for (i64 i = 0; i < axis.extent; ++i) memcpy(to + i * size, from, size);
    else for (i64 i = 0; i < axis.extent; ++i) memcpy(to + i * axis.to, from + i * axis.from, size);
}

// `swap` is 0, or the width of the numbers whose bytes are reversed.
static void copy_axes(u8 *to, const struct Decoded *span, i64 at, const struct Axis *axes, i64 ndim, i64 size, i64 swap) {
    const struct Axis axis = *axes;
    if (ndim > 1) {
        for (i64 i = 0; i < axis.extent; ++i) copy_axes(to + i * axis.to, span, at + i * axis.from, axes + 1, ndim - 1, size, swap);
        return;
    }
    const u8 *from = span->memory + at;
    if (span->shuffle) unshuffle(to, span, at, axis.extent * size);
    else if (axis.from == size && axis.to == size) memcpy(to, from, axis.extent * size);
    else if (size == 1) copy_items(to, from, axis, 1);
    else if (size == 2) copy_items(to, from, axis, 2);
    else if (size == 4) copy_items(to, from, axis, 4);
    else if (size == 8) copy_items(to, from, axis, 8);
    else copy_items(to, from, axis, size);
    for (i64 i = 0; swap && i < axis.extent; ++i, to += axis.to)
        for (u8 *number = to; number < to + size; number += swap)
            for (u8 *a = number, *b = number + swap - 1; a < b; ++a, --b) { const u8 byte = *a; *a = *b, *b = byte; }
}

// How many bytes of its span a copy covers, from its first to its last.
static i64 source_reach(const struct Copies *copies, i64 copy, const struct Output *out) {
    i64 reach = out->itemsize;
    for (i64 i = copy * out->ndim; i < (copy + 1) * out->ndim; ++i) reach += (copies->extent[i] - 1) * copies->source_stride[i];
    return reach;
}

static bool run_copy(const struct Copies *copies, i64 copy, struct Decoded span, const struct Output *out, i64 swap, struct Scratch *scratch) {
    if (!within(copy, 1, copies->count) || out->ndim >= MAX_AXES) return false;
    const i64 size = out->itemsize, target = copies->target[copy] * size, reach = source_reach(copies, copy, out);
    struct Axis axes[MAX_AXES] = {{1, size, size}};
    i64 ndim = 0, at = copies->source[copy], low = target, high = target + size;
    for (i64 i = copy * out->ndim; i < (copy + 1) * out->ndim; ++i) {
        struct Axis axis = {copies->extent[i], copies->source_stride[i], copies->stride[i] * size};
        if (axis.extent < 1 || axis.from < 0) return false;
        if (axis.extent == 1) continue;
        *(axis.to < 0 ? &low : &high) += (axis.extent - 1) * axis.to;
        const bool continues = ndim && axes[ndim - 1].from == axis.extent * axis.from && axes[ndim - 1].to == axis.extent * axis.to;
        if (continues) axis.extent *= axes[--ndim].extent;
        axes[ndim++] = axis;
    }
    if (!within(at, reach, span.nbytes) || !within(low, high - low, out->nbytes)) return false;

    // Rows that are long, and contiguous on both sides, are copied whole. Otherwise the inner loop
    // runs along the longer of the last two axes, and the bytes under the copy are unshuffled first.
    struct Axis *last = axes + (ndim = most(ndim, 1)) - 1;
    if (last->from != size || last->to != size || last->extent < 16) {
        if (ndim > 1 && last[-1].extent > last->extent) { const struct Axis inner = last[-1]; last[-1] = *last, *last = inner; }
        if (span.shuffle) {
            u8 *plain = reserve(&scratch->unshuffled, reach);
            if (!plain) return false;
            unshuffle(plain, &span, at, reach);
            span = (struct Decoded){plain, reach}, at = 0;
        }
    }
    copy_axes(out->memory + target, &span, at, axes, ndim, size, swap);
    return true;
}
