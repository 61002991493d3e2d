// Shared by all kernels. The files of this folder are joined and compiled as one module.
//
// No kernel uses shared memory or a barrier, so a plain loop over its threads runs it on a CPU.
// Python reads the structs and signatures from this source, and fills them in by name: a struct
// has only i64 fields, one to a line.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

enum Codec { RAW = 0, ZSTD = 1, LZ4 = 2, ZLIB = 3, GZIP = 4 };
enum Fault { BAD_CRC32C = 1, BAD_FRAMING = 2, BAD_STATUS = 3, BAD_SIZE = 4, BAD_CONTENT = 5 };
enum Digest { NO_DIGEST = 0, XXH64 = 1, ADLER32 = 2, CRC32 = 3 };

// Zero until something goes wrong. The host reads it once the wave has ended.
struct Report {
    i64 crc_fault;
    i64 fault;
};

// What the kernels pass on about one compressed bitstream, beside nvCOMP's own tables.
struct Bitstream {
    i64 move_from;  // in the fetch buffer
    i64 move_to;    // in the aligned buffer if `realign`, else in the decode buffer
    i64 move_nbytes;
    i64 realign;
    i64 digest;
    i64 expected;
    i64 sum;
    i64 weighted_sum;
    i64 sink;  // where a placeholder decodes to
};

__device__ inline i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// A little-endian number at any alignment.
__device__ inline u64 load(const u8* at, int width) {
    if (((u64)at & (width - 1)) == 0) {
        if (width == 8) return *(const u64*)at;
        if (width == 4) return *(const u32*)at;
        if (width == 2) return *(const u16*)at;
    }
    u64 value = 0;
    for (int i = 0; i < width; ++i) value |= (u64)at[i] << (8 * i);
    return value;
}

// The address must be a multiple of the width.
__device__ inline void store(u8* at, u64 value, int width) {
    if (width == 1) *at = value;
    else if (width == 2) *(u16*)at = value;
    else if (width == 4) *(u32*)at = value;
    else *(u64*)at = value;
}

__device__ inline u64 swap_bytes(u64 value, int width) {
    u64 swapped = 0;
    for (int i = 0; i < width; ++i, value >>= 8) swapped = swapped << 8 | (value & 0xff);
    return swapped;
}
