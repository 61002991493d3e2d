// Before decoding: validate framing, and fill nvCOMP's tables.
//
// nvCOMP's behaviour on corrupt input is undefined, and the length of its batch is fixed on the
// host. So a bitstream that it must not see (damaged, or stored uncompressed) is replaced by a
// placeholder: a valid bitstream that decodes to one byte.

struct Span {
    i64 first_block;
    i64 first_bitstream;
    i64 decoded_position;
    i64 decoded_nbytes;
    i64 block_nbytes;
    i64 splits;  // bitstreams in a whole block; 0 for a span that is not compressed
    i64 codec;
    i64 in_blosc;     // each bitstream has a four-byte length in front
    i64 placeholder;  // in `placeholders`
    i64 placeholder_nbytes;
    i64 row_nbytes;
    i64 delta_nbytes;  // 0, or the width of the differences that TIFF's predictor left in each row
    i64 delta_step;
    i64 swap;
};

// The part of a bitstream that nvCOMP takes, and the digest that the rest of it gives.
struct Payload {
    i64 skip, nbytes, digest, expected;
};

// RFC 8878. Exactly one frame with no dictionary; the host decodes anything else.
__device__ inline bool zstd_payload(const u8* data, i64 nbytes, i64 decoded, Payload& payload) {
    if (nbytes < 6 || load(data, 4) != 0xfd2fb528 || (data[4] & 0x0b)) return false;
    const int single_segment = data[4] >> 5 & 1;
    const int width = data[4] >> 6 ? 1 << (data[4] >> 6) : single_segment;
    i64 at = 6 - single_segment;
    if (at + width > nbytes) return false;
    if (width && load(data + at, width) + (width == 2 ? 256 : 0) != (u64)decoded) return false;
    at += width;
    for (bool last = false; !last;) {
        if (at + 3 > nbytes) return false;
        const u32 header = data[at] | data[at + 1] << 8 | data[at + 2] << 16;
        const u32 type = header >> 1 & 3, size = header >> 3;
        if (type == 3 || size > 128 * 1024) return false;
        at += 3 + (type == 1 ? 1 : size);
        last = header & 1;
    }
    const bool has_digest = data[4] & 4;
    if (at + 4 * has_digest != nbytes) return false;
    payload = {0, nbytes, has_digest ? XXH64 : NO_DIGEST, has_digest ? (i64)load(data + at, 4) : 0};
    return true;
}

// RFC 1950.
__device__ inline bool zlib_payload(const u8* data, i64 nbytes, Payload& payload) {
    if (nbytes < 8 || (data[0] & 15) != 8 || (data[1] & 32)) return false;
    payload = {2, nbytes - 6, ADLER32, (i64)swap_bytes(load(data + nbytes - 4, 4), 4)};
    return (data[0] << 8 | data[1]) % 31 == 0;
}

// RFC 1952. The size in the trailer exposes truncation.
__device__ inline bool gzip_payload(const u8* data, i64 nbytes, i64 decoded, Payload& payload) {
    if (nbytes < 20 || data[0] != 0x1f || data[1] != 0x8b || data[2] != 8 || data[3] > 31) return false;
    const i64 end = nbytes - 8;
    i64 at = 10;
    if (data[3] & 4) at += 2 + load(data + at, 2);
    for (int text = 8; text <= 16; text *= 2) {  // a name and a comment, each ending in zero
        if (!(data[3] & text)) continue;
        while (at < end && data[at]) ++at;
        ++at;
    }
    if (data[3] & 2) at += 2;
    payload = {at, end - at, CRC32, (i64)load(data + end, 4)};
    return at < end && load(data + end + 4, 4) == (u32)decoded;
}

__device__ inline bool find_payload(
    const Span& span, const u8* data, i64 nbytes, i64 decoded, Payload& payload) {
    if (span.codec == ZSTD) return zstd_payload(data, nbytes, decoded, payload);
    if (span.codec == ZLIB) return zlib_payload(data, nbytes, payload);
    if (span.codec == GZIP) return gzip_payload(data, nbytes, decoded, payload);
    const i64 skip = span.in_blosc ? 0 : 4;  // numcodecs puts the decoded size first
    payload = {skip, nbytes - skip, NO_DIGEST, 0};
    return nbytes > skip && (span.in_blosc || load(data, 4) == (u64)decoded);
}

// One thread per chunk. `ends` gives where each stored crc32c lies.
extern "C" __global__ void compare_crcs(
    const u8* fetched, const i64* ends, const int* crcs, i64 count, Report* report) {
    const i64 i = thread_number();
    if (i < count && (u32)crcs[i] != load(fetched + ends[i], 4)) report->crc_fault = BAD_CRC32C;
}

// One thread per block. `positions` and `sizes` give each block's place in the fetch buffer.
extern "C" __global__ void parse_bitstreams(
    const Span* spans, i64 span_count, const i64* positions, const i64* sizes, i64 count,
    const u8* fetched, const u8* aligned, const u8* decoded, const u8* placeholders,
    Bitstream* bitstreams, i64* sources, i64* source_nbytes, i64* targets, i64* target_nbytes,
    Report* report) {
    const i64 block = thread_number();
    if (block >= count) return;
    i64 array_id = 0;
    for (i64 high = span_count; high - array_id > 1;) {
        const i64 middle = (array_id + high) / 2;
        if (spans[middle].first_block <= block) array_id = middle; else high = middle;
    }
    const Span span = spans[array_id];
    if (span.splits == 0) return;
    // Blosc never splits a short last block.
    const i64 before = block - span.first_block, left = span.decoded_nbytes - before * span.block_nbytes;
    const i64 decoded_nbytes = left < span.block_nbytes ? left : span.block_nbytes;
    const i64 splits = left < span.block_nbytes ? 1 : span.splits;
    const i64 each = decoded_nbytes / splits, end = positions[block] + sizes[block];
    bool ok = !report->crc_fault && each * splits == decoded_nbytes;
    i64 at = positions[block];
    for (i64 number = 0; number < splits; ++number) {
        const i64 i = span.first_bitstream + before * span.splits + number;
        const i64 to = span.decoded_position + before * span.block_nbytes + number * each;
        Bitstream bitstream = {};
        sources[i] = (i64)(placeholders + span.placeholder);
        source_nbytes[i] = span.placeholder_nbytes;
        targets[i] = (i64)&bitstreams[i].sink;
        target_nbytes[i] = 1;

        i64 nbytes = sizes[block];
        if (ok && span.in_blosc) {
            nbytes = at + 4 <= end ? (i64)load(fetched + at, 4) : 0;
            at += 4;
            ok = nbytes > 0 && nbytes <= end - at;
        }
        Payload payload;
        if (ok && span.in_blosc && nbytes == each) {  // it did not compress
            bitstream = {at, to, nbytes};
        } else if (ok && (ok = find_payload(span, fetched + at, nbytes, each, payload))) {
            const i64 from = at + payload.skip;
            sources[i] = (i64)(fetched + from);
            if (span.codec == ZLIB || span.codec == GZIP) {
                // Deflate wants four-byte alignment. A header and a trailer lie between any two
                // payloads, so moving each back by up to three bytes makes none overlap.
                bitstream = {from, from & ~3LL, payload.nbytes, 1};
                sources[i] = (i64)(aligned + bitstream.move_to);
            }
            source_nbytes[i] = payload.nbytes;
            targets[i] = (i64)(decoded + to);
            target_nbytes[i] = each;
            bitstream.digest = payload.digest;
            bitstream.expected = payload.expected;
        }
        bitstreams[i] = bitstream;
        at += nbytes;
    }
    if (!ok) report->fault = BAD_FRAMING;
}

// `slices` thread blocks per bitstream.
extern "C" __global__ void move_bitstreams(
    const Bitstream* bitstreams, i64 slices, const u8* fetched, u8* aligned, u8* decoded) {
    const Bitstream& bitstream = bitstreams[blockIdx.x / slices];
    const i64 nbytes = bitstream.move_nbytes, step = slices * blockDim.x;
    const u8* from = fetched + bitstream.move_from;
    u8* to = (bitstream.realign ? aligned : decoded) + bitstream.move_to;
    for (i64 i = blockIdx.x % slices * blockDim.x + threadIdx.x; i < nbytes; i += step) to[i] = from[i];
}
