// Matrix products in bf16. Unlike torch's, they read fp32 weights as they are, and add into fp32.
#include "vectors.h"

namespace {

constexpr long DEPTH = 2048;  // a panel of the right matrix fills part of L2
constexpr long COLUMNS = 48;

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
            if (a_by_row)
                multiply<3, 1>(rows - r, columns - j, pairs, (const Pair*)(a + r * a_stride + start), a_stride / 2, panel,
                               COLUMNS, to, c_row, adds);
            else
                multiply<3, 16>(rows - r, columns - j, pairs, turned + r / 16 * 16 * pairs + r % 16, 1, panel, COLUMNS, to,
                                c_row, adds);
        }
    }
}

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
