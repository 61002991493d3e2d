// Decode JPEG and LZW through libtiff's public interface. It is shown each tile as a file of one strip:
// a header from `formats/codecs/tiff_header.py`, and then the tile's bytes.

enum HeaderField { ROWS_AT = 30, START_AT = 78, NBYTES_AT = 102 };  // where that header has these values
enum Outcome { DECODED = 0, REFUSED = 1, DAMAGED = 2 };  // Python asks tifffile about what is refused
enum Message { MESSAGE_BYTES = 200 };

// The functions that imagecodecs' libtiff exports.
struct Libtiff {
    void *(*TIFFOpenOptionsAlloc)(void);
    void (*TIFFOpenOptionsFree)(void *options);
    void (*TIFFOpenOptionsSetErrorHandlerExtR)(void *options, void *handler, void *file);
    void (*TIFFOpenOptionsSetWarningHandlerExtR)(void *options, void *handler, void *file);
    void *(*TIFFClientOpenExt)(const char *name, const char *mode, void *file, void *read, void *write, void *seek,
                               void *close, void *size, void *map, void *unmap, void *options);
    int (*TIFFSetField)(void *tiff, u32 tag, ...);
    ssize_t (*TIFFReadEncodedStrip)(void *tiff, u32 strip, void *target, ssize_t nbytes);
    void (*TIFFClose)(void *tiff);
};

struct Tile {
    const struct Libtiff *libtiff;
    i64 codec;
    const u8 *header, *source;
    i64 nbytes, row_nbytes;
    u8 *target;
    i64 decoded;
    char *message;  // NULL, or room for what is wrong with a damaged tile
};

struct MemoryFile { u8 *memory; u64 nbytes, position; enum Outcome outcome; char *message; };

static ssize_t memory_read(struct MemoryFile *file, void *target, ssize_t nbytes) {
    if (file->position >= file->nbytes) return 0;
    nbytes = least(nbytes, file->nbytes - file->position);
    memcpy(target, file->memory + file->position, nbytes);
    file->position += nbytes;
    return nbytes;
}
static u64 memory_seek(struct MemoryFile *file, u64 offset, int whence) {
    return file->position = offset + (whence == SEEK_CUR ? file->position : whence == SEEK_END ? file->nbytes : 0);
}
static ssize_t memory_write(struct MemoryFile *file, void *source, ssize_t nbytes) { return -1; }
static int memory_close(struct MemoryFile *file) { return 0; }
static u64 memory_size(struct MemoryFile *file) { return file->nbytes; }
static int memory_map(struct MemoryFile *file, void **memory, u64 *nbytes) {
    *memory = file->memory, *nbytes = file->nbytes;
    return true;
}

// For errors and warnings alike: libjpeg only warns of damage, and fills in grey. Other warnings are harmless.
static int on_message(void *tiff, struct MemoryFile *file, const char *module, const char *format, va_list values) {
    char text[MESSAGE_BYTES];
    vsnprintf(text, sizeof text, format, values);
    if (file->outcome == DAMAGED) return true;
    if (strstr(text, "Corrupt JPEG data") || strstr(text, "Premature end") || strstr(text, "code not yet in table")) {
        file->outcome = DAMAGED;
        if (file->message) strcpy(file->message, text);
    } else if (strstr(text, "Improper JPEG")) {  // a stream that is smaller than its tile
        file->outcome = REFUSED;
    }
    return true;
}

static void put_little_u32(u8 *at, u32 value) { for (int i = 0; i < 4; ++i) at[i] = value >> 8 * i; }

static enum Outcome decode_in_libtiff(const struct Tile *tile, struct Buffer *buffer) {
    enum { JPEG_COLOR_MODE = 65538, AS_RGB = 1 };
    const struct Libtiff *lib = tile->libtiff;
    const i64 start = little_u32(tile->header + START_AT), nbytes = start + tile->nbytes;
    struct MemoryFile file = {reserve(buffer, nbytes), nbytes, 0, DECODED, tile->message};
    void *options = file.memory && nbytes <= INT_MAX ? lib->TIFFOpenOptionsAlloc() : NULL;
    if (!options) return REFUSED;
    memcpy(file.memory, tile->header, start);
    memcpy(file.memory + start, tile->source, tile->nbytes);
    put_little_u32(file.memory + ROWS_AT, tile->decoded / tile->row_nbytes);
    put_little_u32(file.memory + NBYTES_AT, tile->nbytes);

    lib->TIFFOpenOptionsSetErrorHandlerExtR(options, on_message, &file);
    lib->TIFFOpenOptionsSetWarningHandlerExtR(options, on_message, &file);
    void *tiff = lib->TIFFClientOpenExt("tile", "r", &file, memory_read, memory_write, memory_seek, memory_close,
                                        memory_size, memory_map, NULL, options);
    lib->TIFFOpenOptionsFree(options);
    if (!tiff) return REFUSED;
    if (tile->codec == JPEG) lib->TIFFSetField(tiff, JPEG_COLOR_MODE, AS_RGB);
    const bool filled = lib->TIFFReadEncodedStrip(tiff, 0, tile->target, tile->decoded) == tile->decoded;
    lib->TIFFClose(tiff);
    return filled || file.outcome == DAMAGED ? file.outcome : REFUSED;
}

// For Python, which decodes single tiles.
enum Outcome decode_tile(const struct Tile *tile) {
    struct Buffer buffer = {0};
    const enum Outcome outcome = decode_in_libtiff(tile, &buffer);
    free(buffer.memory);
    return outcome;
}
