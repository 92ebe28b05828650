// Attention over a packed row in bf16, where token i sees token j if j <= i < ends[j].
//
// A block of 32 queries meets only the tiles of 32 keys that one of them sees. The query heads
// that share a key head are further rows of the block. The backward pass computes the weights again.
#include "vectors.h"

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

// c [rows, 32] (+)= a [rows, pairs] times b [pairs, 32], with `rows` a multiple of ROWS.
// Inlined, it would run short of registers.
[[gnu::noinline]] void product(long rows, long pairs, const Pair* a, long a_row, const Pair* b, long b_pair, float* c,
                               long c_row, bool add) {
    for (long r = 0; r < rows; r += ROWS)
        multiply<2, 1>(ROWS, TILE, pairs, a + r * a_row, a_row, b, b_pair, c + r * c_row, c_row, add);
}

// [rows, width] becomes [rows / 2, width], each pair from two neighbouring rows.
void pair_rows(const bf16* from, long rows, long width, Pair* to) {
    for (long r = 0; r < rows; r += 2)
        for (long i = 0; i < width; i += 16)
            _mm512_storeu_si512(to + r / 2 * width + i, paired(from + r * width + i, width, 16, true));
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
            product(row.rows(), row.width / 2, (const Pair*)own, row.width / 2,
                    &other.by_width[other.place(head, tiles[at])], TILE, &out[at * TILE], keys, false);
    }

    // The block's rows of `out` = shares [rows, keys] times the tiles
    void mix(const bf16* shares, const Tiles& other, bf16* out) {
        room(mixed, row.rows() * row.width);
        for (long at = 0, count = tiles.size(), run; at < count; at += run) {
            for (run = 1; run < 4 && at + run < count && tiles[at + run] == tiles[at] + run;) run++;
            for (long i = 0; i < row.width; i += TILE)
                product(row.rows(), run * TILE / 2, (const Pair*)(shares + at * TILE), keys / 2,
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
            product(row.width, pairs, left.data(), pairs, &right[at * TILE], keys,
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
