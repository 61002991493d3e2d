// After decoding: nvCOMP's statuses and sizes, and the digests that it does not check.
// CRC-32 comes from nvCOMP. No GPU library has the other two.

__device__ const u64 ADLER_MODULUS = 65521;
__device__ const u64 P1 = 0x9e3779b185ebca87, P2 = 0xc2b2ae3d27d4eb4f, P3 = 0x165667b19e3779f9,
                     P4 = 0x85ebca77c2b2ae63, P5 = 0x27d4eb2f165667c5;

__device__ inline u64 rotate(u64 x, int bits) { return x << bits | x >> (64 - bits); }
__device__ inline u64 absorb(u64 state, u64 word) { return rotate(state + word * P2, 31) * P1; }

// XXH64 with seed 0, which is zstd's content checksum. It is serial by design.
__device__ inline u64 xxh64(const u8* data, i64 nbytes) {
    i64 at = 0;
    u64 hash = P5;
    if (nbytes >= 32) {
        u64 lanes[4] = {P1 + P2, P2, 0, 0 - P1};
        for (; at + 32 <= nbytes; at += 32)
            for (int i = 0; i < 4; ++i) lanes[i] = absorb(lanes[i], load(data + at + 8 * i, 8));
        hash = rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18);
        for (int i = 0; i < 4; ++i) hash = (hash ^ absorb(0, lanes[i])) * P1 + P4;
    }
    hash += nbytes;
    for (; at + 8 <= nbytes; at += 8) hash = rotate(hash ^ absorb(0, load(data + at, 8)), 27) * P1 + P4;
    for (; at + 4 <= nbytes; at += 4) hash = rotate(hash ^ load(data + at, 4) * P1, 23) * P2 + P3;
    for (; at < nbytes; ++at) hash = rotate(hash ^ data[at] * P5, 11) * P1;
    hash = (hash ^ hash >> 33) * P2;
    hash = (hash ^ hash >> 29) * P3;
    return hash ^ hash >> 32;
}

// Adler-32 is a plain sum and a sum weighted by distance from the end, so any thread can add any
// byte. `slices` thread blocks per bitstream.
extern "C" __global__ void adler_sums(
    Bitstream* bitstreams, i64 slices, const u8* decoded, const i64* targets, const i64* target_nbytes) {
    const i64 number = blockIdx.x / slices, nbytes = target_nbytes[number];
    if (bitstreams[number].digest != ADLER32) return;
    const u8* data = decoded + (targets[number] - (i64)decoded);
    u64 sum = 0, weighted = 0;
    for (i64 i = blockIdx.x % slices * blockDim.x + threadIdx.x; i < nbytes; i += slices * blockDim.x) {
        sum += data[i];
        weighted += (u64)(nbytes - i) * data[i];
    }
    if (sum == 0) return;
    atomicAdd((u64*)&bitstreams[number].sum, sum);
    atomicAdd((u64*)&bitstreams[number].weighted_sum, weighted % ADLER_MODULUS);
}

// One thread per bitstream.
extern "C" __global__ void verify_bitstreams(
    const Bitstream* bitstreams, i64 count, const u8* decoded, const i64* targets,
    const i64* target_nbytes, const i64* actual_nbytes, const int* statuses, const int* crcs,
    Report* report) {
    const i64 i = thread_number();
    if (i >= count) return;
    const Bitstream& bitstream = bitstreams[i];
    const i64 nbytes = target_nbytes[i];
    if (statuses[i] != 0 || actual_nbytes[i] != nbytes) {
        report->fault = statuses[i] != 0 ? BAD_STATUS : BAD_SIZE;
        return;
    }
    u32 digest = 0;
    if (bitstream.digest == CRC32) digest = crcs[i];
    if (bitstream.digest == XXH64) digest = xxh64(decoded + (targets[i] - (i64)decoded), nbytes);
    if (bitstream.digest == ADLER32)
        digest = (bitstream.weighted_sum + nbytes) % ADLER_MODULUS << 16 | (bitstream.sum + 1) % ADLER_MODULUS;
    if (digest != bitstream.expected) report->fault = BAD_CONTENT;
}
