// Tells which builds of the kernels this CPU can run. It is a library of its own, compiled for any CPU.
#include "export.h"

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

// Their names, the fastest first.
EXPORT const char* unspool_instruction_sets() {
#if defined(__x86_64__)
    __builtin_cpu_init();
    // Every CPU with AVX2 has F16C, which older compilers cannot ask about.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "";
    bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                __builtin_cpu_supports("avx512vnni");
    return wide ? "avx512 avx2" : "avx2";
#elif defined(__APPLE__)
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present ? "neon" : "";
#else
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "neon" : "";
#endif
}
