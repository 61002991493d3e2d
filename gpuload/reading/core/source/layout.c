// Expand spans into blocks, and join near blocks into ranges. `schedule.py` does the same in NumPy.

struct Layout {
    const struct Chunks *chunks;
    const struct Spans *spans;
    const u32 *block_table;  // an offset in the chunk and a size for each blosc block
    i64 table_rows, alignment, gap;
    const i64 *span_wave, *block_bounds;
    struct Ranges *ranges;  // it comes with room for one range a block
    i64 *block_position, *block_nbytes, *chunk_position, *fetched_nbytes;
};

static int ascending(const void *a, const void *b) { return (*(u64 *)a > *(u64 *)b) - (*(u64 *)a < *(u64 *)b); }

bool lay_out(const struct Layout *layout, i64 unused, struct Scratch *scratch) {
    const struct Chunks *chunks = layout->chunks;
    const struct Spans *spans = layout->spans;
    struct Ranges *ranges = layout->ranges;
    const i64 mask = layout->alignment - 1;
    i64 row = -1, last_low = 0, last_high = 0;
    for (i64 span = 0; span < spans->count; ++span) {
        const i64 chunk = spans->chunk[span], wave = layout->span_wave[span];
        const i64 first = layout->block_bounds[span], count = layout->block_bounds[span + 1] - first;
        if (!within(chunk, 1, chunks->count) || !within(first, count, ranges->count)) return false;
        const i64 kind = chunks->kind[chunk], base = chunks->offset[chunk], file = chunks->file[chunk];
        const i64 entry = chunks->first_block[chunk] + spans->start[span] / chunks->block_nbytes[chunk];
        if (kind == BLOCKS && !within(entry, count, layout->table_rows)) return false;

        // Blosc's threads write blocks in the order in which they finish.
        u64 *order = (u64 *)reserve(&scratch->decoded, count * sizeof *order);
        if (!order) return false;
        bool sorted = true;
        for (i64 i = 0; i < count; ++i) {
            order[i] = kind == BLOCKS ? (u64)layout->block_table[2 * (entry + i)] << 32 | i : 0;
            sorted &= i == 0 || order[i] > order[i - 1];
        }
        if (!sorted) qsort(order, count, sizeof *order, ascending);

        for (i64 i = 0; i < count; ++i) {
            const i64 number = (u32)order[i];
            i64 offset = base, nbytes = chunks->nbytes[chunk] - 4 * chunks->checksum[chunk];
            if (kind == BLOCKS) offset += order[i] >> 32, nbytes = layout->block_table[2 * (entry + number) + 1];
            if (kind == PLAIN) offset += (chunks->blosc_word[chunk] ? 16 : 0) + spans->start[span], nbytes = spans->nbytes[span];
            // A checksum covers its whole chunk, so all of that is fetched.
            const bool whole = chunks->checksum[chunk];
            const i64 low = (whole ? base : offset) & ~mask;
            const i64 high = ((whole ? base + chunks->nbytes[chunk] : offset + nbytes) + mask) & ~mask;
            if (row < 0 || ranges->wave[row] != wave || ranges->file[row] != file || low < last_low || low > last_high + layout->gap) {
                ++row;
                ranges->wave[row] = wave, ranges->file[row] = file, ranges->offset[row] = low;
                ranges->position[row] = layout->fetched_nbytes[wave], ranges->nbytes[row] = 0;
            }
            last_low = low, last_high = high;
            ranges->nbytes[row] = most(ranges->nbytes[row], high - ranges->offset[row]);
            layout->fetched_nbytes[wave] = ranges->position[row] + ranges->nbytes[row];
            const i64 shift = ranges->position[row] - ranges->offset[row];
            layout->block_position[first + number] = offset + shift;
            layout->block_nbytes[first + number] = nbytes;
            layout->chunk_position[span] = whole ? base + shift : 0;
        }
    }
    ranges->count = row + 1;
    return true;
}
