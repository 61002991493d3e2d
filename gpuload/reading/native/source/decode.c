// Decode bitstreams and blosc blocks, through the libraries that numcodecs and google-crc32c bring.

enum { ZSTD_BLOCK_BYTES = 128 << 10 };
// With this much room after its target, zstd keeps a block's literals there, and decodes faster.
enum { SPARE_BYTES = 2 * ZSTD_BLOCK_BYTES + 128 };

struct ZstdBuffer { const void *memory; size_t nbytes, position; };
struct ZlibStream {
    const u8 *next_in; u32 avail_in; unsigned long total_in;
    u8 *next_out; u32 avail_out; unsigned long total_out;
    void *unused[5]; int data_type; unsigned long adler, reserved;
};

struct Codecs {
    void *(*ZSTD_createDCtx)(void);
    size_t (*ZSTD_DCtx_reset)(void *context, int directive);
    size_t (*ZSTD_decompressDCtx)(void *context, void *target, size_t room, const void *source, size_t nbytes);
    size_t (*ZSTD_decompressStream)(void *context, struct ZstdBuffer *target, struct ZstdBuffer *source);
    u64 (*ZSTD_getFrameContentSize)(const void *source, size_t nbytes);
    size_t (*ZSTD_findFrameCompressedSize)(const void *source, size_t nbytes);
    int (*LZ4_decompress_safe)(const void *source, void *target, int nbytes, int room);
    int (*blosclz_decompress)(const void *source, int nbytes, void *target, int room);
    int (*inflateInit2_)(struct ZlibStream *stream, int window_bits, const char *version, int nbytes);
    int (*inflate)(struct ZlibStream *stream, int flush);
    int (*inflateReset)(struct ZlibStream *stream);
    int (*inflateEnd)(struct ZlibStream *stream);
    u32 (*crc32c_extend)(u32 crc, const void *data, size_t nbytes);
};

// The functions that imagecodecs' libdeflate exports. It is twice as fast as zlib.
struct Libdeflate {
    void *(*libdeflate_alloc_decompressor)(void);
    int (*libdeflate_zlib_decompress_ex)(void *context, const void *source, size_t nbytes, void *target, size_t room, size_t *used, size_t *made);
};

// Compressed bytes, and the target that they must fill exactly. Only its first `needed` bytes are
// used, and `spare` bytes after it may be overwritten.
struct Bitstream { const u8 *source; i64 nbytes; u8 *target; i64 decoded, needed, spare; };

static bool decode_zstd(const struct Codecs *codecs, struct Bitstream s, struct Scratch *scratch) {
    if (!scratch->zstd && !(scratch->zstd = codecs->ZSTD_createDCtx())) return false;
    // A whole frame of the right size and with no checksum need not be decoded to its end.
    // zstd keeps a window for that, which must stay small.
    if (s.needed <= s.decoded - ZSTD_BLOCK_BYTES && s.nbytes > 5 && !(s.source[4] & 4)
        && (s.source[4] & 32 ? s.decoded <= 8 << 20 : s.source[5] >> 3 <= 13)
        && codecs->ZSTD_getFrameContentSize(s.source, s.nbytes) == (u64)s.decoded
        && codecs->ZSTD_findFrameCompressedSize(s.source, s.nbytes) == (size_t)s.nbytes) {
        struct ZstdBuffer source = {s.source, s.nbytes}, target = {s.target, s.needed};
        codecs->ZSTD_DCtx_reset(scratch->zstd, 1);
        const i64 status = codecs->ZSTD_decompressStream(scratch->zstd, &target, &source);
        return status >= 0 && target.position == target.nbytes;
    }
    return codecs->ZSTD_decompressDCtx(scratch->zstd, s.target, s.decoded + s.spare, s.source, s.nbytes) == (size_t)s.decoded;
}

// A gzip file may hold several members, with zeros between them.
static bool decode_deflate(const struct Codecs *codecs, struct Bitstream s, int window_bits) {
    enum { FINISH = 4, STREAM_END = 1 };
    struct ZlibStream z = {.next_in = s.source, .avail_in = s.nbytes, .next_out = s.target, .avail_out = s.decoded};
    if (codecs->inflateInit2_(&z, window_bits, "1", sizeof z)) return false;
    bool ok = true;
    while (ok && z.avail_in) {
        ok = codecs->inflate(&z, FINISH) == STREAM_END && !codecs->inflateReset(&z);
        while (z.avail_in && !*z.next_in) ++z.next_in, --z.avail_in;
    }
    codecs->inflateEnd(&z);
    return ok && z.avail_out == 0;
}

// False also for several streams in a row, which zlib then takes.
static bool decode_in_libdeflate(const struct Libdeflate *lib, struct Bitstream s, struct Scratch *scratch) {
    if (!scratch->deflate && !(scratch->deflate = lib->libdeflate_alloc_decompressor())) return false;
    size_t used;
    return !lib->libdeflate_zlib_decompress_ex(scratch->deflate, s.source, s.nbytes, s.target, s.decoded, &used, NULL)
        && used == (size_t)s.nbytes;
}

static bool decode_bitstream(const struct Codecs *codecs, i64 codec, struct Bitstream s, struct Scratch *scratch) {
    if (codec == ZSTD) return decode_zstd(codecs, s, scratch);
    if (s.nbytes > INT_MAX || s.decoded > INT_MAX) return false;
    if (codec == ZLIB || codec == GZIP) return decode_deflate(codecs, s, codec == GZIP ? 31 : 15);
    if (codec == LZ4) return codecs->LZ4_decompress_safe(s.source, s.target, s.nbytes, s.decoded) == s.decoded;
    return codecs->blosclz_decompress(s.source, s.nbytes, s.target, s.decoded) == s.decoded;
}

// A block is `splits` bitstreams, each after its length. It stays shuffled.
static bool decode_block(const struct Codecs *codecs, i64 codec, struct Bitstream block, i64 splits, struct Scratch *scratch) {
    const i64 each = block.decoded / splits;
    for (i64 i = 0, at = 0; i < splits; ++i) {
        if (!within(at, 4, block.nbytes)) return false;
        const struct Bitstream s = {block.source + at + 4, little_u32(block.source + at), block.target + i * each, each, each};
        if (!within(at + 4, s.nbytes, block.nbytes)) return false;
        if (s.nbytes == each) memcpy(s.target, s.source, each);  // it did not compress
        else if (!decode_bitstream(codecs, codec, s, scratch)) return false;
        at += 4 + s.nbytes;
    }
    return each * splits == block.decoded;
}

// TIFF's predictor stores differences along a row. Their sums keep the file's byte order.
INLINE void sum_row(u8 *row, i64 nbytes, int width, i64 step, bool swap) {
    for (i64 first = 0; first < step * width; first += width) {
        u64 sum = 0;
        for (i64 at = first; at < nbytes; at += step * width) {
            u64 number = 0;
            memcpy(&number, row + at, width);
            sum += swap ? __builtin_bswap64(number) >> (64 - 8 * width) : number;
            number = swap ? __builtin_bswap64(sum << (64 - 8 * width)) : sum;
            memcpy(row + at, &number, width);
        }
    }
}

static void undo_differences(u8 *row, i64 nbytes, i64 width, i64 step, bool swap) {
    if (width == 1) sum_row(row, nbytes, 1, step, false);
    else if (width == 2) sum_row(row, nbytes, 2, step, swap);
    else if (width == 4) sum_row(row, nbytes, 4, step, swap);
    else sum_row(row, nbytes, 8, step, swap);
}
