// Expand spans into blocks, and join near blocks into ranges.

struct Schedule {
    const struct Chunks *chunks;
    const struct Spans *spans;
    const u32 *block_table;  // an offset in the chunk and a size for each blosc block
    i64 table_rows, alignment, gap;
    const i64 *span_wave, *block_bounds;
    struct Ranges *ranges;  // it comes with room for one range a block
    i64 *block_position, *block_stored_nbytes, *chunk_position, *fetched_nbytes;
};

static int ascending(const void *a, const void *b) { return (*(u64 *)a > *(u64 *)b) - (*(u64 *)a < *(u64 *)b); }

// The range that is growing, and the block that joined it last.
struct Open { i64 row, wave, file, offset, nbytes, position, last_low, last_high; };

static void write_range(const struct Schedule *schedule, struct Open open) {
    struct Ranges *ranges = schedule->ranges;
    if (open.row < 0) return;
    ranges->wave[open.row] = open.wave, ranges->file[open.row] = open.file, ranges->offset[open.row] = open.offset;
    ranges->nbytes[open.row] = open.nbytes, ranges->position[open.row] = open.position;
    schedule->fetched_nbytes[open.wave] = open.position + open.nbytes;
}

bool fill_schedule(const struct Schedule *schedule, i64 unused, struct Scratch *scratch) {
    const struct Chunks chunks = *schedule->chunks;
    const struct Spans spans = *schedule->spans;
    const i64 mask = schedule->alignment - 1, gap = schedule->gap;
    struct Open open = {.row = -1, .wave = -1};
    for (i64 span = 0; span < spans.count; ++span) {
        const i64 chunk = spans.chunk[span], wave = schedule->span_wave[span];
        const i64 first = schedule->block_bounds[span], count = schedule->block_bounds[span + 1] - first;
        if (!within(chunk, 1, chunks.count) || !within(first, count, schedule->ranges->count)) return false;
        const i64 kind = chunks.kind[chunk], base = chunks.offset[chunk], file = chunks.file[chunk];
        const i64 entry = kind == BLOCKS ? chunks.first_block[chunk] + spans.start[span] / chunks.block_nbytes[chunk] : 0;
        if (kind == BLOCKS && !within(entry, count, schedule->table_rows)) return false;
        const u32 *table = schedule->block_table + 2 * entry;
        const i64 whole = chunks.checksum[chunk] ? chunks.nbytes[chunk] : 0;  // a checksum needs all of its chunk
        i64 offset = base, nbytes = chunks.nbytes[chunk] - 4 * chunks.checksum[chunk];
        if (kind == PLAIN) offset += (chunks.header_start[chunk] ? 16 : 0) + spans.start[span], nbytes = spans.nbytes[span];

        // Blosc's threads write blocks in the order in which they finish.
        u64 *order = NULL;
        bool sorted = true;
        for (i64 i = 1; kind == BLOCKS && i < count; ++i) sorted &= table[2 * i] > table[2 * i - 2];
        if (!sorted) {
            if (!(order = (u64 *)reserve(&scratch->decoded, count * sizeof *order))) return false;
            for (i64 i = 0; i < count; ++i) order[i] = (u64)table[2 * i] << 32 | i;
            qsort(order, count, sizeof *order, ascending);
        }

        for (i64 i = 0; i < count; ++i) {
            const i64 number = order ? (u32)order[i] : i;
            if (kind == BLOCKS) offset = base + table[2 * number], nbytes = table[2 * number + 1];
            const i64 low = (whole ? base : offset) & ~mask;
            const i64 high = ((whole ? base + whole : offset + nbytes) + mask) & ~mask;
            if (open.wave != wave || open.file != file || low < open.last_low || low > open.last_high + gap) {
                write_range(schedule, open);
                open = (struct Open){open.row + 1, wave, file, low, 0, open.wave == wave ? open.position + open.nbytes : 0};
            }
            open.last_low = low, open.last_high = high, open.nbytes = most(open.nbytes, high - open.offset);
            schedule->block_position[first + number] = open.position + offset - open.offset;
            schedule->block_stored_nbytes[first + number] = nbytes;
        }
        schedule->chunk_position[span] = whole ? open.position + base - open.offset : 0;
    }
    write_range(schedule, open);
    schedule->ranges->count = open.row + 1;
    return true;
}
