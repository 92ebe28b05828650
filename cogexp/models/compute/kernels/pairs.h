// Laying bf16 values out in pairs, as the instructions that multiply them read them.
#pragma once
#include "vectors.h"

inline __mmask16 within(long count) { return first(std::max<long>(count, 0)); }
inline __m256i narrow(const bf16* from, long count) { return _mm256_maskz_loadu_epi16(within(count), from); }
inline __m256i narrow(const float* from, long count) { return (__m256i)_mm512_cvtneps_pbh(load(from, within(count))); }

// Sixteen values of a row, each paired with the one below it.
template <class T>
__m512i paired(const T* from, long stride, long count, bool has_next) {
    auto low = _mm512_cvtepu16_epi32(narrow(from, count));
    auto high = _mm512_cvtepu16_epi32(narrow(from + stride, has_next ? count : 0));
    return _mm512_or_si512(low, _mm512_slli_epi32(high, 16));
}

inline void transpose(__m512i (&rows)[16]) {
    const auto low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const auto high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {  // four perfect shuffles
        __m512i next[16];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            next[2 * i] = _mm512_permutex2var_epi32(rows[i], low, rows[i + 8]);
            next[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], high, rows[i + 8]);
        }
        std::copy(next, next + 16, rows);
    }
}

// Thirty-two neighbours.
template <class T>
__m512i adjacent(const T* from, long count) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(narrow(from, count)), narrow(from + 16, count - 16), 1);
}
