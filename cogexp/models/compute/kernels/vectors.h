// Sixteen lanes at a time, for processors with AVX512-BF16.
#pragma once
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

using bf16 = uint16_t;
using Pair = uint32_t;  // two bf16 values, which one instruction multiplies and adds
using V = __m512;

inline V all(float value) { return _mm512_set1_ps(value); }
inline float sum(V values) { return _mm512_reduce_add_ps(values); }

// The first `count` lanes, or all.
inline __mmask16 first(long count) { return count >= 16 ? 0xffff : (1 << count) - 1; }

inline V load(const float* from, __mmask16 lanes = 0xffff) { return _mm512_maskz_loadu_ps(lanes, from); }
inline __m512i widened(const bf16* from, __mmask16 lanes = 0xffff) {
    return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, from));
}
inline V load(const bf16* from, __mmask16 lanes = 0xffff) {
    return (V)_mm512_slli_epi32(widened(from, lanes), 16);
}
inline void store(float* to, V values, __mmask16 lanes = 0xffff) { _mm512_mask_storeu_ps(to, lanes, values); }
inline void store(bf16* to, V values, __mmask16 lanes = 0xffff) {
    _mm256_mask_storeu_epi16(to, lanes, (__m256i)_mm512_cvtneps_pbh(values));
}

// To about 1e-7. NaN stays NaN, so that a training that diverges still says so.
inline V exponential(V x) {
    x = _mm512_min_ps(all(88.0f), _mm512_max_ps(all(-200.0f), x));
    V twos = _mm512_roundscale_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT);
    V r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    V series = all(1.0f / 720);
    for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
    // Results too small to be normal are slow to make, and count for nothing.
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, all(-80.0f), _CMP_NLT_UQ), series, twos);
}
