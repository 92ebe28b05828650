// Attention over a packed row in bf16, where token i sees token j if j <= i < ends[j].
//
// A block of 32 queries meets only the tiles of 32 keys that one of them sees. The query heads
// that share a key head are further rows of the block. The backward pass computes the weights again.
#include <numeric>

#include "amx.h"

namespace {

constexpr long TILE = 32;

// A row of a tile that lies across two cache lines takes twice as long to read.
template <class T>
struct Aligned {
    using value_type = T;
    T* allocate(size_t count) { return (T*)operator new(count * sizeof(T), std::align_val_t(64)); }
    void deallocate(T* values, size_t) { operator delete(values, std::align_val_t(64)); }
};
template <class T>
using Buffer = std::vector<T, Aligned<T>>;

// c [rows, 32] (+)= a [rows, pairs] times b [pairs, 32], with `rows` a multiple of 32 and `pairs` of 16.
void multiply(long rows, long pairs, const Pair* a, long a_row, const Pair* b, long b_pair, float* c, long c_row, bool add) {
#ifdef __AMX_BF16__
    for (long top = 0; top < rows; top += 32, a += 32 * a_row, c += 32 * c_row) {
        add ? Amx::read(c, c_row) : Amx::clear();
        for (long k = 0; k < pairs; k += 16)
            Amx::add(a + k, a + 16 * a_row + k, a_row, b + k * b_pair, b + k * b_pair + 16, b_pair);
        Amx::write(c, c_row);
    }
#else
    for (long top = 0; top < rows; top += 8, a += 8 * a_row, c += 8 * c_row) {
        V sums[16];
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) sums[i] = add ? load(c + i / 2 * c_row + i % 2 * 16) : all(0);
        for (long k = 0; k < pairs; k++) {
            auto left = (__m512bh)_mm512_loadu_si512(b + k * b_pair);
            auto right = (__m512bh)_mm512_loadu_si512(b + k * b_pair + 16);
#pragma GCC unroll 8
            for (int r = 0; r < 8; r++) {
                auto value = (__m512bh)_mm512_set1_epi32(a[r * a_row + k]);
                sums[2 * r] = _mm512_dpbf16_ps(sums[2 * r], value, left);
                sums[2 * r + 1] = _mm512_dpbf16_ps(sums[2 * r + 1], value, right);
            }
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) store(c + i / 2 * c_row + i % 2 * 16, sums[i]);
    }
#endif
}

// [rows, width] becomes [rows / 2, width], each pair from two neighbouring rows.
void pair_rows(const bf16* from, long rows, long width, Pair* to) {
    for (long r = 0; r < rows; r += 2)
        for (long i = 0; i < width; i += 16) {
            auto high = _mm512_slli_epi32(widened(from + (r + 1) * width + i), 16);
            _mm512_storeu_si512(to + r / 2 * width + i, _mm512_or_si512(widened(from + r * width + i), high));
        }
}

template <class T>
T* room(Buffer<T>& buffer, long size) {
    if ((long)buffer.size() < size) buffer.resize(size);
    return buffer.data();
}

struct Row {
    long tokens, heads, group, width, window;  // `heads` counts the key heads
    float scaling;
    const int *ends, *positions;  // padded with zeros to whole tiles
    long tiles() const { return (tokens + TILE - 1) / TILE; }
    long rows() const { return TILE * group; }
};

// Keys or values, laid out for both kinds of product.
struct Tiles {
    Buffer<Pair> by_width, by_token;  // [head, tile, width / 2, 32] and [head, tile, 16, width]
    long size, count;

    Tiles(const Row& row, const bf16* from, long threads) : size(row.width * TILE / 2), count(row.tiles()) {
        by_width.resize(row.heads * count * size), by_token.resize(by_width.size());
#pragma omp parallel for num_threads(threads)
        for (long at = 0; at < row.heads * count; at++) {
            long head = at / count, start = at % count * TILE, half = row.width / 2;
            Buffer<Pair> tile(size);
            for (long t = 0; t < std::min(TILE, row.tokens - start); t++)
                std::memcpy(&tile[t * half], from + ((start + t) * row.heads + head) * row.width, 4 * half);
            for (long k = 0; k < half; k++)
                for (long t = 0; t < TILE; t++) by_width[at * size + k * TILE + t] = tile[t * half + k];
            pair_rows((const bf16*)tile.data(), TILE, row.width, &by_token[at * size]);
        }
    }
    long place(long head, long tile) const { return (head * count + tile) * size; }
};

// One key head's share of 32 queries.
struct Block {
    Row row;
    long head, start, keys;
    std::vector<long> tiles;
    Buffer<float> weights, mixed;  // [rows, keys] and [rows, width]
    Buffer<bf16> queries;
    Buffer<Pair> left, right;

    void weigh(long head_, long index, const bf16* q, const Tiles& k) {
        head = head_, start = index * TILE;
        tiles.clear();
        for (long tile = 0; tile <= index; tile++)
            if (*std::max_element(row.ends + tile * TILE, row.ends + (tile + 1) * TILE) > start) tiles.push_back(tile);
        keys = tiles.size() * TILE;
        against(gather(q, queries), k, weights);
        for (long r = 0; r < row.rows(); r++) normalize(start + r / row.group, &weights[r * keys]);
    }

    void normalize(long token, float* scores) const {
        if (token >= row.tokens) return (void)std::fill(scores, scores + keys, 0.0f);
        auto query = _mm512_set1_epi32(token), edge = _mm512_set1_epi32(row.positions[token] - row.window);
        auto lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        V top = all(-INFINITY), total = all(0);
        for (long i = 0; i < keys; i += 16) {
            long key = tiles[i / TILE] * TILE + i % TILE;
            __mmask16 seen = _mm512_cmple_epi32_mask(lanes, _mm512_set1_epi32(token - key)) &
                             _mm512_cmpgt_epi32_mask(_mm512_loadu_si512(row.ends + key), query) &
                             _mm512_cmpgt_epi32_mask(_mm512_loadu_si512(row.positions + key), edge);
            V score = _mm512_mask_mul_ps(all(-INFINITY), seen, load(scores + i), all(row.scaling));
            store(scores + i, score);
            top = _mm512_max_ps(top, score);
        }
        float highest = _mm512_reduce_max_ps(top);
        for (long i = 0; i < keys; i += 16) {
            V raised = exponential(load(scores + i) - highest);
            store(scores + i, raised);
            total += raised;
        }
        float share = 1 / sum(total);
        for (long i = 0; i < keys; i += 16) store(scores + i, load(scores + i) * share);
    }

    long offset(long r) const { return (((start + r / row.group) * row.heads + head) * row.group + r % row.group) * row.width; }
    long real_rows() const { return std::min(TILE, row.tokens - start) * row.group; }

    const bf16* gather(const bf16* from, Buffer<bf16>& to) const {
        to.assign(row.rows() * row.width, 0);
        for (long r = 0; r < real_rows(); r++) std::memcpy(&to[r * row.width], from + offset(r), 2 * row.width);
        return to.data();
    }

    // out [rows, keys] = own [rows, width] times the tiles' transpose
    void against(const bf16* own, const Tiles& other, Buffer<float>& out) const {
        room(out, row.rows() * keys);
        for (long at = 0; at < keys / TILE; at++)
            multiply(row.rows(), row.width / 2, (const Pair*)own, row.width / 2,
                     &other.by_width[other.place(head, tiles[at])], TILE, &out[at * TILE], keys, false);
    }

    // The block's rows of `out` = shares [rows, keys] times the tiles
    void mix(const bf16* shares, const Tiles& other, bf16* out) {
        room(mixed, row.rows() * row.width);
        for (long at = 0, count = tiles.size(), run; at < count; at += run) {
            for (run = 1; run < 4 && at + run < count && tiles[at + run] == tiles[at] + run;) run++;
            for (long i = 0; i < row.width; i += TILE)
                multiply(row.rows(), run * TILE / 2, (const Pair*)(shares + at * TILE), keys / 2,
                         &other.by_token[other.place(head, tiles[at]) + i], row.width, &mixed[i], row.width, at > 0);
        }
        for (long r = 0; r < real_rows(); r++)
            for (long i = 0; i < row.width; i += 16) store(out + offset(r) + i, load(&mixed[r * row.width + i]));
    }

    // The seen tiles of `totals` [head, tile, width, 32] += the transpose of own [rows, width] times shares [rows, keys]
    void spread(const bf16* shares, const bf16* own, float* totals) {
        long pairs = row.rows() / 2;
        room(left, pairs * row.width);
        for (long k = 0; k < pairs; k += 16)
            for (long i = 0; i < row.width; i += 16) {
                __m512i part[16];
                for (long p = 0; p < 16; p++) part[p] = paired(own + 2 * (k + p) * row.width + i, row.width, 16, true);
                transpose(part);
                for (long p = 0; p < 16; p++) _mm512_store_si512(&left[(i + p) * pairs + k], part[p]);
            }
        pair_rows(shares, row.rows(), keys, room(right, pairs * keys));
        for (long at = 0; at < keys / TILE; at++)
            multiply(row.width, pairs, left.data(), pairs, &right[at * TILE], keys,
                     totals + (head * row.tiles() + tiles[at]) * row.width * TILE, TILE, true);
    }

    const bf16* rounded(const Buffer<float>& values, Buffer<bf16>& to) const {
        room(to, row.rows() * keys);
        for (long i = 0; i < row.rows() * keys; i += 16) store(&to[i], load(&values[i]));
        return to.data();
    }
};

}  // namespace

extern "C" {

// q and out are [tokens, heads * group, width]; k and v are [tokens, heads, width].
void attend(long threads, long tokens, long heads, long group, long width, long window, float scaling, const int* ends,
            const int* positions, const bf16* q, const bf16* k, const bf16* v, bf16* out) {
    Row row{tokens, heads, group, width, window, scaling, ends, positions};
    Tiles keys(row, k, threads), values(row, v, threads);
#pragma omp parallel num_threads(threads)
    {
        [[maybe_unused]] Amx amx;
        Block block{row};
        Buffer<bf16> shares;
#pragma omp for schedule(dynamic)
        for (long at = 0; at < heads * row.tiles(); at++) {
            block.weigh(at / row.tiles(), at % row.tiles(), q, keys);
            block.mix(block.rounded(block.weights, shares), values, out);
        }
    }
}

// grad_k and grad_v are zeros, [parts, heads, tiles, width, 32]. The caller adds the parts up.
void attend_back(long threads, long tokens, long heads, long group, long width, long window, float scaling,
                 const int* ends, const int* positions, const bf16* q, const bf16* k, const bf16* v, const bf16* grad,
                 long parts, bf16* grad_q, float* grad_k, float* grad_v) {
    Row row{tokens, heads, group, width, window, scaling, ends, positions};
    Tiles keys(row, k, threads), values(row, v, threads);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < heads * parts; task++) {
        [[maybe_unused]] Amx amx;
        Block block{row};
        Buffer<bf16> outer, shares;
        Buffer<float> slopes;
        long part = task % parts, own = part * row.tiles() * TILE * heads * width;
        for (long index = part; index < row.tiles(); index += parts) {
            block.weigh(task / parts, index, q, keys);
            block.against(block.gather(grad, outer), values, slopes);
            block.spread(block.rounded(block.weights, shares), outer.data(), grad_v + own);
            for (long r = 0; r < row.rows(); r++) {
                float *weight = &block.weights[r * block.keys], *slope = &slopes[r * block.keys];
                V along = all(0);
                for (long i = 0; i < block.keys; i += 16) along += load(weight + i) * load(slope + i);
                float mean = sum(along);
                for (long i = 0; i < block.keys; i += 16)
                    store(&shares[r * block.keys + i], load(weight + i) * (load(slope + i) - mean) * scaling);
            }
            block.mix(shares.data(), keys, grad_q);
            block.spread(shares.data(), block.queries.data(), grad_k + own);
        }
    }
}
}
