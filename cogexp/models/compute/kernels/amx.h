// Intel's matrix unit, which multiplies bf16 many times as fast as its AVX-512 does.
#pragma once
#include "pairs.h"

#ifdef __AMX_BF16__

// A thread's tile registers: four hold 32 × 32 sums, and four the factors. Strides count 4 bytes.
struct Amx {
    Amx() {
        struct Shapes {
            uint8_t palette, unused[15];
            uint16_t bytes[16];
            uint8_t rows[16];
        };
        static const Shapes shapes{1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
        _tile_loadconfig(&shapes);
    }
    ~Amx() { _tile_release(); }

    // g++ does not know that these instructions touch memory.
    static void fence() { asm volatile("" ::: "memory"); }

    static void clear() {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    static void read(const float* sums, long stride) {
        fence();
        _tile_loadd(0, sums, 4 * stride);
        _tile_loadd(1, sums + 16, 4 * stride);
        _tile_loadd(2, sums + 16 * stride, 4 * stride);
        _tile_loadd(3, sums + 16 * stride + 16, 4 * stride);
    }
    // `top` and `bottom` are [16 rows, 16 pairs], and `left` and `right` are [16 pairs, 16 columns].
    static void add(const Pair* top, const Pair* bottom, long row, const Pair* left, const Pair* right, long pair) {
        fence();
        _tile_loadd(4, top, 4 * row);
        _tile_stream_loadd(6, left, 4 * pair);
        _tile_dpbf16ps(0, 4, 6);
        _tile_stream_loadd(7, right, 4 * pair);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, bottom, 4 * row);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    static void write(float* sums, long stride) {
        _tile_stored(0, sums, 4 * stride);
        _tile_stored(1, sums + 16, 4 * stride);
        _tile_stored(2, sums + 16 * stride, 4 * stride);
        _tile_stored(3, sums + 16 * stride + 16, 4 * stride);
        fence();
    }
};

#else

struct Amx {};

#endif
