// The token-wise steps of a layer in bf16, each in one pass over memory.
#include "vectors.h"

#define EACH_ROW _Pragma("omp parallel for num_threads(threads)") for (long t = 0; t < rows; t++)
#define EACH_LANE(width) for (long i = 0, m = first(width); i < (width); i += 16, m = first(std::max<long>((width) - i, 0)))

template <class T>
void norm(long threads, long rows, long width, const T* x, const float* weight, float epsilon, bf16* out, float* scales) {
    EACH_ROW {
        V squares = all(0);
        EACH_LANE(width) squares += load(x + t * width + i, m) * load(x + t * width + i, m);
        float scale = scales[t] = 1 / std::sqrt(sum(squares) / width + epsilon);
        EACH_LANE(width) store(out + t * width + i, load(x + t * width + i, m) * scale * load(weight + i, m), m);
    }
}

// `grad_weights` has a row for each thread, which the caller adds up.
template <class T>
void norm_back(long threads, long rows, long width, const T* x, const float* weight, const float* scales,
               const bf16* grad, T* grad_x, float* grad_weights) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long t = 0; t < rows; t++) {
        float* own = grad_weights + omp_get_thread_num() * width;
        V along = all(0);
        EACH_LANE(width) {
            V product = load(grad + t * width + i, m) * load(x + t * width + i, m) * scales[t];
            store(own + i, load(own + i, m) + product, m);
            along += product * load(weight + i, m);
        }
        float shrink = sum(along) / width * scales[t];
        EACH_LANE(width) {
            V straight = load(grad + t * width + i, m) * load(weight + i, m);
            store(grad_x + t * width + i, (straight - load(x + t * width + i, m) * shrink) * scales[t], m);
        }
    }
}

inline V sigmoid(V x) { return 1.0f / (1.0f + exponential(-x)); }

extern "C" {

void rms_norm(long threads, long rows, long width, long is_wide, const void* x, const float* weight, float epsilon,
              bf16* out, float* scales) {
    if (is_wide) norm(threads, rows, width, (const float*)x, weight, epsilon, out, scales);
    else norm(threads, rows, width, (const bf16*)x, weight, epsilon, out, scales);
}

void rms_norm_back(long threads, long rows, long width, long is_wide, const void* x, const float* weight,
                   const float* scales, const bf16* grad, void* grad_x, float* grad_weights) {
    if (is_wide) norm_back(threads, rows, width, (const float*)x, weight, scales, grad, (float*)grad_x, grad_weights);
    else norm_back(threads, rows, width, (const bf16*)x, weight, scales, grad, (bf16*)grad_x, grad_weights);
}

// The rows of `gate` and of `up` lie `stride` apart.
void silu_gate(long threads, long rows, long width, long stride, const bf16* gate, const bf16* up, bf16* out) {
    EACH_ROW EACH_LANE(width) {
        V g = load(gate + t * stride + i, m);
        store(out + t * width + i, g * sigmoid(g) * load(up + t * stride + i, m), m);
    }
}

// Also gives the forward pass's product again, for the gradient of the matrix that reads it.
void silu_gate_back(long threads, long rows, long width, long stride, const bf16* gate, const bf16* up,
                    const bf16* grad, bf16* grad_gate, bf16* grad_up, bf16* product) {
    EACH_ROW EACH_LANE(width) {
        V g = load(gate + t * stride + i, m), u = load(up + t * stride + i, m), s = sigmoid(g);
        V outer = load(grad + t * width + i, m);
        store(grad_gate + t * width + i, outer * u * s * (1.0f + g * (1.0f - s)), m);
        store(grad_up + t * width + i, outer * g * s, m);
        if (product) store(product + t * width + i, g * s * u, m);
    }
}

// x is [rows, heads, width]. The first `turned` values of each head turn, half against half.
void rotate(long threads, long rows, long heads, long width, long turned, const bf16* x, const float* cos,
            const float* sin, float direction, bf16* out) {
    long half = turned / 2;
    EACH_ROW for (long at = t * heads * width; at < (t + 1) * heads * width; at += width) {
        EACH_LANE(half) {
            V a = load(x + at + i, m), b = load(x + at + half + i, m);
            V c = load(cos + t * turned + i, m), s = load(sin + t * turned + i, m) * direction;
            store(out + at + i, a * c - b * s, m);
            store(out + at + half + i, b * c + a * s, m);
        }
        std::memcpy(out + at + turned, x + at + turned, (width - turned) * sizeof(bf16));
    }
}

// Logits become probabilities, and `totals` takes each row's log-sum-exp.
void softmax(long threads, long rows, long width, bf16* logits, float* totals) {
    EACH_ROW {
        static thread_local std::vector<float> raised;
        raised.resize(width);
        bf16* row = logits + t * width;
        V top = all(-INFINITY), total = all(0);
        EACH_LANE(width) top = _mm512_mask_max_ps(top, m, top, load(row + i, m));
        float highest = _mm512_reduce_max_ps(top);
        EACH_LANE(width) {
            V value = exponential(load(row + i, m) - highest);
            total = _mm512_mask_add_ps(total, m, total, value);
            store(&raised[i], value, m);
        }
        float share = 1 / sum(total);
        EACH_LANE(width) store(row + i, load(&raised[i], m) * share, m);
        totals[t] = highest - std::log(share);
    }
}
}
