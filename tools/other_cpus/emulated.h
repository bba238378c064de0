// SIMDe's versions of the intrinsics, and the few that it lacks, as Intel's manual defines them.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <string.h>

static inline simde__m512i emulated_cvtepu8_epi32(simde__m128i bytes) {
    return simde_mm512_cvtepu16_epi32(simde_mm256_cvtepu8_epi16(bytes));
}

static inline float emulated_reduce_add_ps(simde__m512 v) {
    float lanes[16];
    memcpy(lanes, &v, sizeof lanes);
    for (int half = 8; half; half /= 2)
        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
}

// It rounds to the nearest even, keeps a NaN, and takes a subnormal for zero.
static inline simde__m256i emulated_cvtneps_pbh(simde__m512 v) {
    uint32_t wide[16];
    uint16_t narrow[16];
    memcpy(wide, &v, sizeof wide);
    for (int i = 0; i < 16; i++) {
        uint32_t bits = wide[i], magnitude = bits & 0x7fffffff;
        if (magnitude > 0x7f800000) narrow[i] = bits >> 16 | 0x40;
        else if (magnitude < 0x00800000) narrow[i] = bits >> 16 & 0x8000;
        else narrow[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    return simde_mm256_loadu_si256(narrow);
}

#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32
#define _mm512_reduce_add_ps emulated_reduce_add_ps
#define _mm512_cvtneps_pbh emulated_cvtneps_pbh
