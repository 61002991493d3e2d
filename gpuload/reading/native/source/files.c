// Look files up, and read ranges of them.

struct Stamp { i64 size, inode, modified, changed; };  // a size of -1 means that there is no file

struct Files {
    i64 count;
    const char *paths;  // end to end, each with a zero after it
    const i64 *path;    // where each begins
    struct Stamp *stamps;
    _Atomic i64 *readers;  // how many threads are at each, for the report of a stall
};

struct Fetch {
    const struct Files *files;
    const struct Ranges *ranges;
    const u8 *const *memory;  // NULL, or for each range its bytes if they are not in a local file
    u8 *buffer;
    i64 nbytes, task_nbytes;
    _Atomic i64 announced;
};

static struct Stamp stamp_of(const struct stat *s) {
    return (struct Stamp){s->st_size, s->st_ino, s->st_mtim.tv_sec * 1000000000ULL + s->st_mtim.tv_nsec,
                          s->st_ctim.tv_sec * 1000000000ULL + s->st_ctim.tv_nsec};
}

// A file is absent only if the nearest thing that exists above it is a folder, not a dangling link.
static bool is_absent(const char *path) {
    char above[PATH_MAX], *slash;
    struct stat status;
    if (errno != ENOENT || strlen(path) >= PATH_MAX) return false;
    for (strcpy(above, path); lstat(above, &status); *slash = 0)
        if (errno != ENOENT || !(slash = strrchr(above, '/'))) return false;
    return !stat(above, &status) && S_ISDIR(status.st_mode);
}

bool stamp_file(const struct Files *files, i64 file, struct Scratch *unused) {
    const char *path = files->paths + files->path[file];
    struct stat status;
    ++files->readers[file];
    const bool found = !stat(path, &status);
    const bool ok = found ? S_ISREG(status.st_mode) : is_absent(path);
    files->stamps[file] = found ? stamp_of(&status) : (struct Stamp){-1};
    --files->readers[file];
    return ok;
}

// A thread has one request in flight, where a disk can serve dozens.
static void announce(const struct Files *files, const struct Ranges *ranges, i64 row) {
    while (row < ranges->count && within(ranges->file[row], 1, files->count)) {
        const i64 file = ranges->file[row];
        const int descriptor = open(files->paths + files->path[file], O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        for (; row < ranges->count && ranges->file[row] == file; ++row)
            posix_fadvise(descriptor, ranges->offset[row], ranges->nbytes[row], POSIX_FADV_WILLNEED);
        if (descriptor >= 0) close(descriptor);
    }
}

static i64 blocks_from_disk(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_inblock;
}

// The part of a buffer that one task fills.
struct Part { u8 *buffer; i64 nbytes, low, high; };

// Rows `first` to `end` are of one file, which must still be the version that was planned for.
static bool read_file(const struct Fetch *fetch, i64 first, i64 end, struct Part part) {
    const struct Ranges *ranges = fetch->ranges;
    const i64 file = ranges->file[first];
    const bool local = !(fetch->memory && fetch->memory[first]);
    const int descriptor = local ? open(fetch->files->paths + fetch->files->path[file], O_RDONLY | O_CLOEXEC) : -1;
    bool ok = !local || descriptor >= 0;
    for (i64 row = first; ok && row < end; ++row) {
        const i64 position = ranges->position[row];
        ok = within(position, ranges->nbytes[row], part.nbytes);
        for (i64 at = most(position, part.low), count; ok; at += count) {
            const i64 offset = ranges->offset[row] + at - position;
            if ((count = least(position + ranges->nbytes[row], part.high) - at) <= 0) break;
            if (!local) memcpy(part.buffer + at, fetch->memory[row] + (at - position), count);
            else count = TEMP_FAILURE_RETRY(pread(descriptor, part.buffer + at, count, offset));
            ok = count > 0;
        }
    }
    if (descriptor < 0) return ok;
    struct stat status = {0};
    ok &= !fstat(descriptor, &status);
    close(descriptor);
    const struct Stamp now = stamp_of(&status), planned = fetch->files->stamps[file];
    return ok && now.size == planned.size && now.inode == planned.inode && now.modified == planned.modified;
}

static bool read_ranges(struct Fetch *fetch, i64 first, i64 end, struct Part part) {
    const struct Files *files = fetch->files;
    const i64 *file = fetch->ranges->file, before = blocks_from_disk();
    bool ok = within(first, end - first, fetch->ranges->count);
    for (i64 row = first, next; ok && row < end; row = next) {
        for (next = row; next < end && file[next] == file[row];) ++next;
        if (!within(file[row], 1, files->count)) return false;
        ++files->readers[file[row]];
        ok = read_file(fetch, row, next, part);
        --files->readers[file[row]];
    }
    if (ok && end > first && blocks_from_disk() > before && !fetch->announced++)
        announce(files, fetch->ranges, end - 1);
    return ok;
}

// Each task fills an equal part of the buffer, whatever ranges lie there. They ascend by position.
bool fetch_part(struct Fetch *fetch, i64 number, struct Scratch *unused) {
    const struct Ranges *ranges = fetch->ranges;
    const i64 low = number * fetch->task_nbytes, high = low + fetch->task_nbytes;
    i64 first = 0, end = ranges->count;
    while (first < end) {
        const i64 middle = (first + end) / 2;
        if (ranges->position[middle] + ranges->nbytes[middle] <= low) first = middle + 1; else end = middle;
    }
    while (end < ranges->count && ranges->position[end] < high) ++end;
    return read_ranges(fetch, first, end, (struct Part){fetch->buffer, fetch->nbytes, low, high});
}
