// Shared by the whole C core. The files of this folder are joined and compiled as one library.
//
// Python reads the structs from this source and fills them in by name, so every field of a struct
// that it passes is eight bytes wide. A table is a count and the columns of the Python table of the
// same name. A function that returns bool gives false on any fault, and Python then names it.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

enum ChunkKind { PLAIN = 1, BLOCKS = 2, WHOLE = 3 };
enum Shuffle { NO_SHUFFLE = 0, BYTE_SHUFFLE = 1, BIT_SHUFFLE = 2 };
enum Codec { ZSTD = 1, LZ4 = 2, ZLIB = 3, GZIP = 4, LZW = 6, JPEG = 7 };

struct Chunks {
    i64 count;
    const i64 *kind, *file, *offset, *nbytes, *checksum, *codec, *block_nbytes, *swap;
    const i64 *row_nbytes, *delta_nbytes, *delta_step, *tiff_header;
    const i64 *header_start, *typesize, *shuffle, *splits, *first_block;  // of a blosc frame
};
struct Spans { i64 count; const i64 *chunk, *start, *nbytes; };
struct Copies { i64 count; const i64 *source, *source_stride, *extent, *target, *stride; };
struct Ranges { i64 count; i64 *wave, *file, *offset, *nbytes, *position; };

// What a thread keeps from one task to the next.
struct Buffer { u8 *memory; i64 nbytes; };
struct Scratch { struct Buffer fetched, decoded, unshuffled, tiff; void *zstd, *deflate; struct Scratch *next; };

#define INLINE static inline __attribute__((always_inline))  // so that a size becomes a constant

static inline i64 least(i64 a, i64 b) { return a < b ? a : b; }
static inline i64 most(i64 a, i64 b) { return a > b ? a : b; }

// Whether `count` items from `first` on lie within `limit` items.
static inline bool within(i64 first, i64 count, i64 limit) {
    return first >= 0 && count >= 0 && first <= limit && count <= limit - first;
}

static inline u32 little_u32(const u8 *at) { return at[0] | at[1] << 8 | at[2] << 16 | (u32)at[3] << 24; }

// At least `nbytes` of uninitialized memory, or NULL.
static u8 *reserve(struct Buffer *buffer, i64 nbytes) {
    if (nbytes > buffer->nbytes || !buffer->memory) {
        free(buffer->memory);
        buffer->memory = malloc(most(nbytes, 1));
        buffer->nbytes = buffer->memory ? nbytes : 0;
    }
    return buffer->memory;
}
