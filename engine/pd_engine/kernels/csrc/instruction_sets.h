// Which of setup.py's builds of kernels.c this CPU can run.
#pragma once

#include "kernels.h"

enum { MAX_INSTRUCTION_SETS = 5 };

struct instruction_set {
    const char *name;
    const struct kernels *bfloat16, *float32;
};

#ifdef __x86_64__

#include <cpuid.h>

#ifdef EMULATED
#define HAS(feature) true
static bool has_avx_vnni(void) { return true; }
#else
#define HAS(feature) __builtin_cpu_supports(feature)
// Not every compiler knows this feature by name.
static bool has_avx_vnni(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI;
}
#endif

extern const struct kernels avx512_bf16_bfloat16, avx512_vnni_bfloat16, avx512_bfloat16,
    avx512_float32, avx2_vnni_bfloat16, avx2_bfloat16, avx2_float32;

// Fills `sets`, fastest first, and returns how many there are. Float32 multiplies only in floats,
// so it has one build for each width.
static int usable_instruction_sets(struct instruction_set *sets) {
    if (!HAS("avx2") || !HAS("fma")) return 0;
    struct instruction_set *next = sets;
    if (HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) {
        if (HAS("avx512vnni") && HAS("avx512bf16"))
            *next++ =
                (struct instruction_set){"avx512-bf16", &avx512_bf16_bfloat16, &avx512_float32};
        if (HAS("avx512vnni"))
            *next++ =
                (struct instruction_set){"avx512-vnni", &avx512_vnni_bfloat16, &avx512_float32};
        *next++ = (struct instruction_set){"avx512", &avx512_bfloat16, &avx512_float32};
    }
    if (has_avx_vnni())
        *next++ = (struct instruction_set){"avx2-vnni", &avx2_vnni_bfloat16, &avx2_float32};
    *next++ = (struct instruction_set){"avx2", &avx2_bfloat16, &avx2_float32};
    return next - sets;
}

#else

#include <sys/auxv.h>

extern const struct kernels neon_bfloat16, neon_float32;

static int usable_instruction_sets(struct instruction_set *sets) {
    *sets = (struct instruction_set){"neon", &neon_bfloat16, &neon_float32};
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
}

#endif
