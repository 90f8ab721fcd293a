// Prints what the hardware allows on so many threads: 8-bit products in GOP/s, and reading memory in GB/s.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "simd/simd.h"

using namespace unspool;

// Runs `work(thread)` on each thread. Returns billions of `amount` a second.
template <class Work>
double rate(int threads, double amount, Work work) {
    auto started = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    for (int thread = 0; thread < threads; thread++) pool.emplace_back(work, thread);
    for (std::thread& thread : pool) thread.join();
    std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
    return amount * threads / taken.count() / 1e9;
}

volatile int32_t sink;

// Each thread reads so many streams. Some CPUs are quickest with one, and some with several that are prefetched.
template <int STREAMS>
double read(int threads, const std::vector<Ints>& memory) {
    constexpr int PASSES = 8;  // about as long as a reply that is timed
    size_t length = memory.size() / threads / STREAMS - 9;
    return rate(threads, double(length) * PASSES * STREAMS * sizeof(Ints), [&](int thread) {
        Ints sum{};
        for (int pass = 0; pass < PASSES; pass++) {
            for (size_t i = 0; i < length; i++) {
                UNROLL for (int stream = 0; stream < STREAMS; stream++) {
                    const Ints* at = &memory[(thread * STREAMS + stream) * length + i];
                    if (STREAMS > 1) prefetch_far(uintptr_t(at) + 2048);
                    sum += *at;
                }
            }
        }
        sink = sum_of(sum);
    });
}

int main(int, char** arguments) {
    int threads = std::atoi(arguments[1]);
    constexpr int SUMS = 12, STEPS = 50'000'000;
    double products = rate(threads, 2.0 * SUMS * STEPS * sizeof(Ints), [](int) {
        Ints sums[SUMS], codes = splat(int32_t(sink));
        UNROLL for (Ints& sum : sums) sum = splat(int32_t(sink));
        for (int step = 0; step < STEPS; step++) {
            UNROLL for (Ints& sum : sums) {
#if defined(__x86_64__)
                asm volatile("" : "+x"(codes));  // or the compiler would share one product among the sums
#endif
                sum = dot_bytes(sum, codes, codes);
            }
        }
        UNROLL for (Ints& sum : sums) sink = sum[0];
    });
    std::vector<Ints> memory((size_t(1) << 30) / sizeof(Ints), splat(1));
    std::printf("%f %f\n", products, std::max(read<1>(threads, memory), read<8>(threads, memory)));
}
