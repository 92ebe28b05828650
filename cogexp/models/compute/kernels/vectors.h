// What the kernels share: sixteen lanes at a time, bf16 values in pairs, and the multiply loop.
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

// The first `count` lanes: all at most, and none at least.
inline __mmask16 within(long count) { return count >= 16 ? 0xffff : (1 << std::max(count, 0L)) - 1; }

inline V load(const float* from, __mmask16 lanes = 0xffff) { return _mm512_maskz_loadu_ps(lanes, from); }
inline V load(const bf16* from, __mmask16 lanes = 0xffff) {
    return (V)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, from)), 16);
}
inline void store(float* to, V values, __mmask16 lanes = 0xffff) { _mm512_mask_storeu_ps(to, lanes, values); }
inline void store(bf16* to, V values, __mmask16 lanes = 0xffff) {
    _mm256_mask_storeu_epi16(to, lanes, (__m256i)_mm512_cvtneps_pbh(values));
}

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

constexpr long ROWS = 8;  // times three vectors of sums, which with the factors fill the registers

// c [rows, columns] (+)= a [rows, pairs] times b [pairs, 16 * VECTORS], for up to ROWS rows.
// A row's pairs lie STEP apart in `a`. The other strides count elements too.
template <int VECTORS, long STEP, class T>
inline void multiply(long rows, long columns, long pairs, const Pair* a, long a_row, const Pair* b, long b_pair, T* c,
                     long c_row, bool add) {
    V sums[ROWS][VECTORS] = {};
    const Pair* own[ROWS];
    for (long r = 0; r < ROWS; r++) own[r] = a + std::min(r, rows - 1) * a_row;
    for (long k = 0; k < pairs; k++) {
        __m512bh right[VECTORS];
#pragma GCC unroll 3
        for (int j = 0; j < VECTORS; j++) right[j] = (__m512bh)_mm512_loadu_si512(b + k * b_pair + 16 * j);
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++) {
            auto value = (__m512bh)_mm512_set1_epi32(own[r][k * STEP]);
#pragma GCC unroll 3
            for (int j = 0; j < VECTORS; j++) sums[r][j] = _mm512_dpbf16_ps(sums[r][j], value, right[j]);
        }
    }
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * VECTORS; i++) {
        int r = i / VECTORS, j = i % VECTORS;
        auto lanes = r < rows ? within(columns - 16 * j) : 0;
        T* to = c + r * c_row + 16 * j;
        store(to, add ? sums[r][j] + load(to, lanes) : sums[r][j], lanes);
    }
}
