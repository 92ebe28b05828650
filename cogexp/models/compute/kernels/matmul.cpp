// Matrix products in bf16. Unlike torch's, they read fp32 weights as they are, and add into fp32.
#include <memory>

#include "amx.h"

namespace {

constexpr long DEPTH = 2048;  // a panel of the right matrix fills part of L2

#ifdef __AMX_BF16__

constexpr long STRIP = 32, PANEL_PAIRS = 1 << 17;

struct alignas(64) Tile {
    Pair pairs[256];
};

// 32 rows of the left matrix, or columns of the right, as two tiles for each 32 of the depth.
template <class T>
void pack(const T* from, long stride, bool by_line, bool is_left, long lines, long depth, long k, Tile* to) {
    for (long line = 0; line < STRIP; line += 16, to++) {
        __m512i rows[16];
        for (long i = 0; i < 16; i++)
            rows[i] = by_line ? adjacent(from + (line + i) * stride + k, line + i < lines ? depth - k : 0)
                              : paired(from + (k + 2 * i) * stride + line, stride, k + 2 * i < depth ? lines - line : 0,
                                       k + 2 * i + 1 < depth);
        if (by_line != is_left) transpose(rows);
        std::memcpy(to, rows, sizeof rows);
    }
}

// Several strips, in the order in which they lie in memory.
template <class T>
void pack_strips(const T* from, long stride, bool by_line, bool is_left, long lines, long depth, Tile* to) {
    long strips = (lines + STRIP - 1) / STRIP, steps = (depth + 31) / 32;
    for (long at = 0; at < strips * steps; at++) {
        long strip = by_line ? at / steps : at % strips, step = by_line ? at % steps : at / strips, line = strip * STRIP;
        // What comes next lies in one run, which memory delivers faster than 32 short ones.
        long run = (by_line ? steps : strips) * 32, outer = at / (run / 32) + 1;
        for (long i = at % (run / 32) * 1024, end = i + 1024; i < end; i += 64 / sizeof(T))
            __builtin_prefetch(from + (32 * outer + uint32_t(i) / uint32_t(run)) * stride + uint32_t(i) % uint32_t(run), 0, 2);
        pack(from + line * (by_line ? stride : 1), stride, by_line, is_left, lines - line, depth, 32 * step,
             to + 2 * (strip * steps + step));
    }
}

template <class B, class C>
void product(long threads, long rows, long columns, long depth, const bf16* a, long a_stride, bool a_by_row, const B* b,
             long b_stride, bool by_column, C* c, long c_row, bool add) {
    long strips = (rows + STRIP - 1) / STRIP, most = (std::min(depth, DEPTH) + 31) / 32;
    long wide = std::min(PANEL_PAIRS / (512 * most), 16L) * STRIP, work = strips * ((columns + wide - 1) / wide);
    std::unique_ptr<Tile[]> left(new Tile[2 * strips * most]);
#pragma omp parallel num_threads(threads)
    for (long start = 0; start < depth; start += DEPTH) {
        long deep = std::min(DEPTH, depth - start), steps = (deep + 31) / 32;
#pragma omp for
        for (long r = 0; r < rows; r += 4 * STRIP)
            pack_strips(a + (a_by_row ? r * a_stride + start : start * a_stride + r), a_stride, a_by_row, true,
                        std::min(4 * STRIP, rows - r), deep, &left[r / 16 * steps]);
        static thread_local Tile panel[PANEL_PAIRS / 256];
        Amx amx;
        long packed = -1, share = std::max(1L, std::min(strips, work / (4 * omp_get_num_threads())));
#pragma omp for schedule(dynamic, share)
        for (long at = 0; at < work; at++) {
            long first = at / strips * wide, last = std::min(columns, first + wide), r = at % strips * STRIP;
            if (packed != first)
                pack_strips(b + (by_column ? first * b_stride + start : start * b_stride + first), b_stride, by_column,
                            false, last - first, deep, panel);
            packed = first;
            long lines = std::min(8L, 1024 / (last - first));  // of the next strip, fetched in each step
            for (long j = first; j < last; j += STRIP) {
                const Tile *own = &left[r / 16 * steps], *other = panel + (j - first) / 16 * steps;
                alignas(64) float sums[STRIP * STRIP];
                C* to = c + r * c_row + j;
                long height = std::min(STRIP, rows - r);
                for (long i = 0; i < 2 * height; i++) __builtin_prefetch(to + i / 2 * c_row + i % 2 * 16, 1);
                amx.clear();
                auto next = (const char*)(own + 2 * steps) + (j - first) / STRIP * steps * lines * 64;
                for (long k = 0; k < 2 * steps; k += 2) {
                    amx.add(own[k].pairs, own[k + 1].pairs, 16, other[k].pairs, other[k + 1].pairs, 16);
                    for (long i = 0; i < lines; i++, next += 64) __builtin_prefetch(next, 0, 2);
                }
                amx.write(sums, STRIP);
                for (long i = 0; i < 2 * height; i++) {
                    auto lanes = within(last - j - i % 2 * 16);
                    C* place = to + i / 2 * c_row + i % 2 * 16;
                    store(place, add || start ? load(sums + 16 * i) + load(place, lanes) : load(sums + 16 * i), lanes);
                }
            }
        }
    }
}

#else

constexpr long ROWS = 8, COLUMNS = 48;

// panel [depth / 2, COLUMNS] from b, which is [columns, depth] if `by_column`, else [depth, columns].
template <class T>
void pack(const T* b, long stride, bool by_column, long depth, long columns, Pair* panel) {
    if (!by_column) {
        for (long k = 0; k < depth; k += 2)
            for (long j = 0; j < COLUMNS; j += 16) {
                __builtin_prefetch(b + (k + 16) * stride + j), __builtin_prefetch(b + (k + 17) * stride + j);
                _mm512_store_si512(panel + k / 2 * COLUMNS + j, paired(b + k * stride + j, stride, columns - j, k + 1 < depth));
            }
        return;
    }
    for (long j = 0; j < COLUMNS; j += 16)
        for (long k = 0; k < depth; k += 32) {
            __m512i rows[16];
            for (long i = 0; i < 16; i++) rows[i] = adjacent(b + (j + i) * stride + k, j + i < columns ? depth - k : 0);
            transpose(rows);
            for (long i = 0; i < 16; i++) _mm512_store_si512(panel + (k / 2 + i) * COLUMNS + j, rows[i]);
        }
}

template <long STEP, class T>
void tile(const Pair* a, long a_row, long rows, const Pair* panel, long pairs, T* c, long c_row, long columns, bool add) {
    V sums[ROWS][3] = {};
    const Pair* own[ROWS];
    for (long r = 0; r < ROWS; r++) own[r] = a + std::min(r, rows - 1) * a_row;
    for (long k = 0; k < pairs; k++) {
        const __m512bh* right = (const __m512bh*)(panel + k * COLUMNS);
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++) {
            auto value = (__m512bh)_mm512_set1_epi32(own[r][k * STEP]);
#pragma GCC unroll 3
            for (int j = 0; j < 3; j++) sums[r][j] = _mm512_dpbf16_ps(sums[r][j], value, right[j]);
        }
    }
#pragma GCC unroll 24
    for (int i = 0; i < 3 * ROWS; i++) {
        auto lanes = i / 3 < rows ? within(columns - i % 3 * 16) : 0;
        T* to = c + i / 3 * c_row + i % 3 * 16;
        store(to, add ? sums[i / 3][i % 3] + load(to, lanes) : sums[i / 3][i % 3], lanes);
    }
}

template <class B, class C>
void product(long threads, long rows, long columns, long depth, const bf16* a, long a_stride, bool a_by_row, const B* b,
             long b_stride, bool by_column, C* c, long c_row, bool add) {
    long tiles = (rows + ROWS - 1) / ROWS, work = tiles * ((columns + COLUMNS - 1) / COLUMNS);
    static thread_local std::vector<Pair> kept;  // [rows / 16, pairs, 16], where `a` is [depth, rows]
    if (!a_by_row) kept.resize(std::max<size_t>(kept.size(), (rows + 15) * (std::min(depth, DEPTH) / 2 + 1)));
    Pair* turned = kept.data();
#pragma omp parallel num_threads(threads)
    for (long start = 0; start < depth; start += DEPTH) {
        long deep = std::min(DEPTH, depth - start), pairs = (deep + 1) / 2;
        if (!a_by_row) {
#pragma omp for
            for (long strip = 0; strip < rows; strip += 256)
                for (long k = 0; k < deep; k += 2)
                    for (long r = strip; r < std::min(rows, strip + 256); r += 16)
                        _mm512_storeu_si512(turned + r * pairs + k * 8,
                                            paired(a + (start + k) * a_stride + r, a_stride, rows - r, k + 1 < deep));
        }
        alignas(64) static thread_local Pair panel[DEPTH / 2 * COLUMNS];
        long packed = -1, share = std::min(tiles, std::max(16L, work / (8 * omp_get_num_threads())));
#pragma omp for schedule(dynamic, share)
        for (long at = 0; at < work; at++) {
            long j = at / tiles * COLUMNS, r = at % tiles * ROWS;
            if (packed != j)
                pack(b + (by_column ? j * b_stride + start : start * b_stride + j), b_stride, by_column, deep, columns - j, panel);
            packed = j;
            C* to = c + r * c_row + j;
            bool adds = add || start;
            if (a_by_row) tile<1>((const Pair*)(a + r * a_stride + start), a_stride / 2, rows - r, panel, pairs, to, c_row, columns - j, adds);
            else tile<16>(turned + r / 16 * 16 * pairs + r % 16, 1, rows - r, panel, pairs, to, c_row, columns - j, adds);
        }
    }
}

#endif

}  // namespace

// c [rows, columns] (+)= a [rows, depth] times b [depth, columns]. Either may be stored transposed.
// An `a` that is stored by row has an even depth and stride.
extern "C" void matmul(long threads, long rows, long columns, long depth, const bf16* a, long a_stride, long a_by_row,
                       const void* b, long b_stride, long by_column, long b_is_wide, void* c, long c_row, long c_is_wide,
                       long add) {
    auto run = [&](auto* right, auto* out) {
        product(threads, rows, columns, depth, a, a_stride, a_by_row, right, b_stride, by_column, out, c_row, add);
    };
    if (b_is_wide) c_is_wide ? run((const float*)b, (float*)c) : run((const float*)b, (bf16*)c);
    else c_is_wide ? run((const bf16*)b, (float*)c) : run((const bf16*)b, (bf16*)c);
}
