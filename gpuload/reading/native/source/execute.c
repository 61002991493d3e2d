// The host route: a task fetches one wave, then verifies, decodes and copies it span by span.

struct Read {
    const struct Codecs *codecs;
    const struct Libtiff *libtiff;        // NULL if no chunk needs it
    const struct Libdeflate *libdeflate;  // or NULL
    struct Fetch *fetch;
    const struct Chunks *chunks;
    const struct Spans *spans;
    const struct Copies *copies;
    const struct Output *out;
    const i64 *span_bounds, *range_bounds, *fetched_nbytes;  // by wave
    const i64 *block_bounds, *copy_bounds, *chunk_position;   // by span
    const i64 *block_position, *block_stored_nbytes;
};

// Copies from bytes that need no decoding: fill values, or chunks that are held.
struct Fill { const struct Copies *copies; const struct Output *out; const u8 *values; i64 nbytes; };

bool run_fill(const struct Fill *fill, i64 copy, struct Scratch *scratch) {
    const struct Decoded values = {fill->values, fill->nbytes};
    return run_copy(fill->copies, copy, values, fill->out, 0, scratch);
}

static bool decompress_whole(const struct Read *read, i64 chunk, struct Bitstream s, struct Scratch *scratch) {
    const struct Chunks *chunks = read->chunks;
    const i64 codec = chunks->codec[chunk];
    if (codec == JPEG || codec == LZW) {
        const u8 *header = (const u8 *)chunks->tiff_header[chunk];
        const struct Tile tile = {read->libtiff, codec, header, s.source, s.nbytes, chunks->row_nbytes[chunk], s.target, s.decoded};
        return decode_in_libtiff(&tile, &scratch->tiff) == DECODED;
    }
    if (codec == ZLIB && read->libdeflate && decode_in_libdeflate(read->libdeflate, s, scratch)) return true;
    if (codec == LZ4) {  // numcodecs puts the decoded size first
        if (s.nbytes < 4 || little_u32(s.source) != s.decoded) return false;
        s.source += 4, s.nbytes -= 4;
    }
    return decode_bitstream(read->codecs, codec, s, scratch);
}

// A chunk that is one bitstream. Only the rows under the span's copies are made ready.
static bool decode_whole(const struct Read *read, i64 span, struct Bitstream s, struct Scratch *scratch) {
    const struct Chunks *chunks = read->chunks;
    const i64 chunk = read->spans->chunk[span], row = most(chunks->row_nbytes[chunk], 1), width = chunks->delta_nbytes[chunk];
    i64 low = s.decoded;
    for (i64 copy = read->copy_bounds[span]; copy < read->copy_bounds[span + 1]; ++copy) {
        low = least(low, read->copies->source[copy]);
        s.needed = most(s.needed, read->copies->source[copy] + source_reach(read->copies, copy, read->out));
    }
    s.needed = (s.needed + row - 1) / row * row;
    if (!within(low, s.needed - low, s.decoded) || !decompress_whole(read, chunk, s, scratch)) return false;
    for (i64 at = low - low % row; width && at < s.needed; at += row)
        undo_differences(s.target + at, row, width, chunks->delta_step[chunk], chunks->swap[chunk]);
    return true;
}

static bool decode_span(const struct Read *read, i64 span, const u8 *fetched, i64 fetched_nbytes, struct Decoded *result, struct Scratch *scratch) {
    const struct Chunks *chunks = read->chunks;
    const i64 chunk = read->spans->chunk[span], nbytes = read->spans->nbytes[span], kind = chunks->kind[chunk];
    const i64 codec = chunks->codec[chunk], block_nbytes = chunks->block_nbytes[chunk];
    const i64 first = read->block_bounds[span], end = read->block_bounds[span + 1];
    for (i64 block = first; block < end; ++block)
        if (!within(read->block_position[block], read->block_stored_nbytes[block], fetched_nbytes)) return false;
    struct Bitstream s = {fetched + read->block_position[first], read->block_stored_nbytes[first], NULL, nbytes, 0, kind == WHOLE ? SPARE_BYTES : TILE};
    *result = (struct Decoded){s.source, s.nbytes};
    if (kind == PLAIN) return true;
    if (!(s.target = reserve(&scratch->decoded, nbytes + s.spare))) return false;
    *result = (struct Decoded){s.target, nbytes, chunks->shuffle[chunk], chunks->typesize[chunk], chunks->row_nbytes[chunk]};
    if (kind == WHOLE) return decode_whole(read, span, s, scratch);

    const i64 typesize = chunks->typesize[chunk], splits = chunks->splits[chunk];
    if (typesize < 1 || typesize > 255 || splits < 1) return false;
    if (block_nbytes < 1 || end - first != (nbytes + block_nbytes - 1) / block_nbytes) return false;
    for (i64 block = first, at = 0; block < end; ++block, at += block_nbytes) {
        const struct Bitstream b = {fetched + read->block_position[block], read->block_stored_nbytes[block], s.target + at, least(block_nbytes, nbytes - at)};
        // Blosc never splits a short last block.
        if (!decode_block(read->codecs, codec, b, b.decoded == block_nbytes ? splits : 1, scratch)) return false;
    }
    result->block_nbytes = block_nbytes;
    return true;
}

bool run_wave(const struct Read *read, i64 wave, struct Scratch *scratch) {
    const struct Chunks *chunks = read->chunks;
    const i64 nbytes = read->fetched_nbytes[wave], first = read->span_bounds[wave], end = read->span_bounds[wave + 1];
    u8 *fetched = reserve(&scratch->fetched, nbytes);
    if (!fetched || !within(first, end - first, read->spans->count)) return false;
    if (!read_ranges(read->fetch, read->range_bounds[wave], read->range_bounds[wave + 1], (struct Part){fetched, nbytes, 0, nbytes})) return false;
    for (i64 span = first; span < end; ++span) {
        const i64 chunk = read->spans->chunk[span], copies = read->copy_bounds[span];
        if (!within(chunk, 1, chunks->count) || !within(copies, read->copy_bounds[span + 1] - copies, read->copies->count)) return false;
        if (chunks->checksum[chunk] && (span == first || read->spans->chunk[span - 1] != chunk)) {
            const i64 at = read->chunk_position[span], covered = chunks->nbytes[chunk] - 4;
            if (covered < 0 || !within(at, covered + 4, nbytes)) return false;
            if (read->codecs->crc32c_extend(0, fetched + at, covered) != little_u32(fetched + at + covered)) return false;
        }
        struct Decoded decoded;
        if (!decode_span(read, span, fetched, nbytes, &decoded, scratch)) return false;
        for (i64 copy = copies; copy < read->copy_bounds[span + 1]; ++copy)
            if (!run_copy(read->copies, copy, decoded, read->out, chunks->swap[chunk], scratch)) return false;
    }
    return true;
}
