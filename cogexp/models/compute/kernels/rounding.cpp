// The tuner's inner step: a block of weights is rounded under up to 16 trial scales, one to a lane.
#include "vectors.h"

// aim and levels are [tiles, rows, block]; scale and offset [tiles, rows, trials]; passing
// [tiles, block, block]; cost [tiles, block]. `best` takes the trial that does the least harm.
extern "C" void best_trial(long threads, long tiles, long rows, long block, long trials, const float* aim,
                           const float* scale, const float* offset, const float* passing, const float* cost,
                           const float* grid, long count, float* levels, long* best) {
    bool is_even = grid[count - 1] - grid[0] == count - 1;
#pragma omp parallel for num_threads(threads)
    for (long at = 0; at < tiles * rows; at++) {
        __mmask16 tried = within(trials);
        V size = _mm512_mask_loadu_ps(all(1), tried, scale + at * trials), shift = load(offset + at * trials, tried);
        V errors[128], found[128], harm = all(0), inverse = 1.0f / size;
        const float* shares = passing + at / rows * block * block;
        for (long j = 0; j < block; j++) {
            V own = (aim[at * block + j] - shift) * inverse, moved = own, level = all(grid[0]);
            for (long i = 0; i < j; i++) moved += errors[i] * shares[i * block + j];
            if (is_even)
                level = _mm512_min_ps(all(grid[count - 1]),
                                      _mm512_max_ps(level, _mm512_roundscale_ps(moved, _MM_FROUND_TO_NEAREST_INT)));
            else
                for (long i = 1; i < count; i++) level = moved > (grid[i - 1] + grid[i]) / 2 ? all(grid[i]) : level;
            found[j] = level, errors[j] = own - level;
            harm += (moved - level) * (moved - level) * cost[at / rows * block + j];
        }
        harm *= size * size;
        long least = 0;
        for (long trial = 1; trial < trials; trial++)
            if (harm[trial] < harm[least]) least = trial;
        best[at] = least;
        for (long j = 0; j < block; j++) levels[at * block + j] = found[j][least];
    }
}
