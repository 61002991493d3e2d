// Resample planes for `spacing=` on a CPU. Both axes take one pass, through a buffer that stays in the cache.

enum Pixel { uint8 = 0, uint16 = 1, int16 = 2, float32 = 3 };
enum { ROWS = 4 };  // of the output are made at once, each in a lane of a vector
typedef float Lanes __attribute__((vector_size(ROWS * sizeof(float))));

// For each sample and each of `length` outputs along an axis: the `count` voxels that it sums, and their weights.
struct Taps { i64 length, count; const i64 *indices; const float *weights; };

struct Resample {
    const void *source;  // (samples, planes, height, width)
    i64 pixel, planes, height, width;
    const struct Taps *down, *across;
    float *target;
};

static void add_row(float *restrict sums, const struct Resample *job, i64 start, float weight) {
    const void *source = job->source;
    const i64 width = job->width;
    if (job->pixel == uint8) for (i64 x = 0; x < width; ++x) sums[x] += weight * ((const u8 *)source)[start + x];
    if (job->pixel == uint16) for (i64 x = 0; x < width; ++x) sums[x] += weight * ((const unsigned short *)source)[start + x];
    if (job->pixel == int16) for (i64 x = 0; x < width; ++x) sums[x] += weight * ((const short *)source)[start + x];
    if (job->pixel == float32) for (i64 x = 0; x < width; ++x) sums[x] += weight * ((const float *)source)[start + x];
}

// One sample's taps. False if any lies outside `size` voxels.
static bool select_taps(struct Taps *taps, i64 sample, i64 size) {
    const i64 each = taps->length * taps->count;
    taps->indices += sample * each, taps->weights += sample * each;
    bool inside = true;
    for (i64 i = 0; i < each; ++i) inside &= within(taps->indices[i], 1, size);
    return inside;
}

bool resample_plane(const struct Resample *job, i64 plane, struct Scratch *scratch) {
    const i64 width = job->width, sample = plane / job->planes;
    struct Taps down = *job->down, across = *job->across;
    Lanes *columns = (Lanes *)reserve(&scratch->decoded, 2 * width * sizeof(Lanes));
    if (!columns || !select_taps(&down, sample, job->height) || !select_taps(&across, sample, width)) return false;
    float *rows = (float *)(columns + width);
    for (i64 y = 0; y < down.length; y += ROWS) {
        const i64 count = least(ROWS, down.length - y);
        memset(rows, 0, width * sizeof(Lanes));
        for (i64 row = 0, tap = y * down.count; row < count; ++row)
            for (i64 i = 0; i < down.count; ++i, ++tap)
                add_row(rows + row * width, job, (plane * job->height + down.indices[tap]) * width, down.weights[tap]);
        for (i64 x = 0; x < width; ++x)
            for (int row = 0; row < ROWS; ++row) ((float *)columns)[x * ROWS + row] = rows[row * width + x];

        float *target = job->target + (plane * down.length + y) * across.length;
        for (i64 x = 0, tap = 0; x < across.length; ++x) {
            Lanes sum = {0};
            for (i64 i = 0; i < across.count; ++i, ++tap) sum += columns[across.indices[tap]] * across.weights[tap];
            for (int row = 0; row < ROWS; ++row)
                if (row < count) target[row * across.length + x] = sum[row];
        }
    }
    return true;
}
