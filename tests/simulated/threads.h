// Lets the host's compiler build CUDA kernels, and runs their threads in a loop.
#include <cstddef>
#include <type_traits>
#include <utility>

#define __global__
#define __device__

struct Dimension { unsigned x; };
static thread_local Dimension blockIdx, blockDim, threadIdx;

template <class T> T atomicAdd(T* at, T value) { return std::exchange(*at, *at + value); }

// Backwards, so that a kernel cannot lean on the obvious order.
template <class... P, std::size_t... I>
void run(void (*kernel)(P...), int blocks, int threads, const long long* words, std::index_sequence<I...>) {
    blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x--;)
        for (threadIdx.x = threads; threadIdx.x--;) kernel((P)words[I]...);
}

template <class... P> void launch(void (*kernel)(P...), int blocks, int threads, const long long* words) {
    run(kernel, blocks, threads, words, std::index_sequence_for<P...>{});
}

// One letter per parameter: a pointer that is read, one that is written, or a 64-bit integer.
template <class... P> const char* kinds(void (*)(P...)) {
    static const char letters[] = {
        (std::is_pointer_v<P> ? (std::is_const_v<std::remove_pointer_t<P>> ? 'r' : 'w')
                              : (std::is_same_v<P, long long> ? 'i' : '?'))..., 0};
    return letters;
}

#define EXPORT(name) \
    extern "C" void launch_##name(int b, int t, const long long* w) { launch(name, b, t, w); } \
    extern "C" const char* kinds_##name() { return kinds(name); }
