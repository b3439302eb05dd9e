/* Causal attention along paths, forward and backward. `models/attention.py` has it in PyTorch.

A task is one piece of a chain and one key-value head. Its queries lie along the vector lanes, a tile at a
time, so every product has one form and the softmax never sums across a vector. */

#include <math.h>
#include <stdlib.h>

#include "numbers.h"

#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 2 };
#else
enum { LANES = 4, VECTORS = 2 };
#endif
enum { ROWS = 6, TILE = 64 }; /* ROWS by VECTORS sums fit in the registers. */
typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8") for

/* Queries `start` to `end` are the last of `length` keys: rows `first` onwards, or `paths[first]` onwards. */
typedef struct { count start, end, first, length; } Piece;
typedef struct { stored *data; count head, row, member; } View;
typedef struct {
    count heads, group, width, window, pieces, longest;
    const Piece *piece;
    const count *paths;
    View query, key, value, output, grad_query; /* Going backward, `output` holds its gradient. */
    float *grad_key, *grad_value;               /* These have the strides of `key`. */
} Attention;

typedef struct { const float *data; count row, column; } Strided;

static count round_up(count size) { return (size + LANES - 1) / LANES * LANES; }

INLINE void multiply_block(int rows, int vectors, count depth, Strided a, const float *b, count b_row, float *c,
                           count c_row, int add) {
    vector sums[ROWS][VECTORS];
    UNROLLED (int i = 0; i < rows; i++) UNROLLED (int v = 0; v < vectors; v++)
        sums[i][v] = add ? ((vector *)(c + i * c_row))[v] : (vector){0};
    for (count k = 0; k < depth; k++)
        UNROLLED (int i = 0; i < rows; i++) UNROLLED (int v = 0; v < vectors; v++)
            sums[i][v] += a.data[i * a.row + k * a.column] * ((const vector *)(b + k * b_row))[v];
    UNROLLED (int i = 0; i < rows; i++) UNROLLED (int v = 0; v < vectors; v++)
        ((vector *)(c + i * c_row))[v] = sums[i][v];
}

INLINE void multiply_strip(int vectors, count rows, count depth, Strided a, const float *b, count b_row, float *c,
                           count c_row, int add) {
    for (count done; rows; rows -= done, a.data += done * a.row, c += done * c_row) {
        if (rows >= ROWS) multiply_block(done = ROWS, vectors, depth, a, b, b_row, c, c_row, add);
        else if (rows >= 2) multiply_block(done = 2, vectors, depth, a, b, b_row, c, c_row, add);
        else multiply_block(done = 1, vectors, depth, a, b, b_row, c, c_row, add);
    }
}

/* c = a b, or c += a b. Both b and c have `columns` to a row, a multiple of LANES. */
static void multiply(count rows, count depth, count columns, Strided a, const float *b, float *c, int add) {
    count at = 0;
    for (; at + VECTORS * LANES <= columns; at += VECTORS * LANES)
        multiply_strip(VECTORS, rows, depth, a, b + at, columns, c + at, columns, add);
    for (; at < columns; at += LANES) multiply_strip(1, rows, depth, a, b + at, columns, c + at, columns, add);
}

/* One tile: `queries` of a piece's (token, member) pairs from `offset`, in `lanes`, which see `seen` keys. */
typedef struct { const Attention *job; Piece piece; count head, offset, queries, lanes, seen; } Tile;

static Tile tile_at(const Attention *job, count task, count offset) {
    Piece piece = job->piece[task / job->heads];
    count tokens = piece.end - piece.start, left = tokens * job->group - offset;
    count queries = left < TILE ? left : TILE;
    count seen = piece.length - tokens + (offset + queries - 1) / job->group + 1;
    return (Tile){job, piece, task % job->heads, offset, queries, round_up(queries), seen};
}

static count key_at(Tile t, View view, count index) {
    count row = t.job->paths ? t.job->paths[t.piece.first + index] : t.piece.first + index;
    return t.head * view.head + row * view.row;
}

static stored *query_at(Tile t, View view, count lane) {
    count token = t.piece.start + (t.offset + lane) / t.job->group, member = (t.offset + lane) % t.job->group;
    return view.data + t.head * view.head + token * view.row + member * view.member;
}

/* Return the path's keys or values as dense fp32: where they lie if they already are, or else in `to`. */
static const float *gather_keys(Tile t, View view, float *restrict to) {
#ifndef BF16
    if (!t.job->paths && view.row == t.job->width) return view.data + key_at(t, view, 0);
#endif
    for (count j = 0, width = t.job->width; j < t.piece.length; j++) {
        const stored *from = view.data + key_at(t, view, j);
        for (count i = 0; i < width; i++) to[j * width + i] = load(from[i]);
    }
    return to;
}

/* Copy a tile's queries by column, and by row too if `by_row` is given. Spare lanes are zero. */
static void gather_queries(Tile t, View view, float *restrict by_column, float *restrict by_row) {
    count width = t.job->width;
    if (t.queries < t.lanes) memset(by_column, 0, width * t.lanes * sizeof(float));
    for (count lane = 0; lane < t.queries; lane++) {
        const stored *from = query_at(t, view, lane);
        for (count i = 0; i < width; i++) by_column[i * t.lanes + lane] = load(from[i]);
        for (count i = 0; by_row && i < width; i++) by_row[lane * width + i] = load(from[i]);
    }
}

/* Mix the rows of `source` by `weights`, scale each query's result, and write it to `view`. */
static void mix(Tile t, const float *source, const float *weights, const float *scale, float *mixed, View view) {
    count width = t.job->width;
    multiply(width, t.seen, t.lanes, (Strided){source, 1, width}, weights, mixed, 0);
    for (count lane = 0; lane < t.queries; lane++) {
        stored *to = query_at(t, view, lane);
        for (count i = 0; i < width; i++) to[i] = store(mixed[i * t.lanes + lane] * scale[lane]);
    }
}

#define EACH_WEIGHT(from) for (count j = from; j < t.seen; j++) _Pragma("omp simd") for (count l = 0; l < t.lanes; l++)

/* Fill `weights` [seen, lanes] with the softmax's numerators, and `scale` with one over their sums. */
static void weigh(Tile t, const float *keys, const float *queries, float *restrict weights, float *restrict scale) {
    count width = t.job->width, group = t.job->group, past = t.piece.length - (t.piece.end - t.piece.start);
    count window = t.job->window;
    float highest[TILE], sums[TILE] = {0};
    multiply(t.seen, width, t.lanes, (Strided){keys, width, 1}, queries, weights, 0);
    EACH_WEIGHT(past + t.offset / group + 1)
        weights[j * t.lanes + l] = t.offset + l < (j - past) * group ? -INFINITY : weights[j * t.lanes + l];
    if (window && t.seen > window) EACH_WEIGHT(0) /* Spare lanes stay unmasked, and so finite. */
        weights[j * t.lanes + l] = l < t.queries && t.offset + l >= (j - past + window) * group
            ? -INFINITY : weights[j * t.lanes + l];
    memcpy(highest, weights, t.lanes * sizeof(float));
    EACH_WEIGHT(1) highest[l] = weights[j * t.lanes + l] > highest[l] ? weights[j * t.lanes + l] : highest[l];
    EACH_WEIGHT(0) sums[l] += weights[j * t.lanes + l] = exponential(weights[j * t.lanes + l] - highest[l]);
    for (count l = 0; l < t.lanes; l++) scale[l] = 1 / sums[l];
}

/* Both return whether memory ran out. `width` is a multiple of 16. */
int attend(const Attention *job) {
    count width = job->width, path = job->longest * width, failed = 0;
#pragma omp parallel reduction(| : failed)
    {
        float *room = aligned_alloc(64, (2 * path + (job->longest + width) * TILE) * sizeof(float));
        float *queries = room + 2 * path, *weights = queries + width * TILE, scale[TILE];
        failed = !room;
#pragma omp for schedule(dynamic) nowait
        for (count task = 0; task < job->pieces * job->heads; task++) {
            if (failed) continue;
            Tile t = tile_at(job, task, 0);
            const float *keys = gather_keys(t, job->key, room), *values = gather_keys(t, job->value, room + path);
            for (; t.queries > 0; t = tile_at(job, task, t.offset + TILE)) {
                gather_queries(t, job->query, queries, NULL);
                weigh(t, keys, queries, weights, scale);
                mix(t, values, weights, scale, queries, job->output);
            }
        }
        free(room);
    }
    return failed;
}

/* `spare` has room for two tiles of weights, and four of queries. */
static void tile_backward(Tile t, const float *keys, const float *values, float *grad_keys, float *grad_values,
                          float *spare) {
    count width = t.job->width, size = width * TILE;
    float *queries = spare, *query_rows = queries + size, *grads = query_rows + size, *grad_rows = grads + size;
    float *restrict weights = grad_rows + size, *restrict scores = weights + t.seen * t.lanes;
    float scale[TILE], along[TILE] = {0};
    gather_queries(t, t.job->query, queries, query_rows);
    gather_queries(t, t.job->output, grads, grad_rows);
    weigh(t, keys, queries, weights, scale);
    multiply(t.seen, width, t.lanes, (Strided){values, width, 1}, grads, scores, 0);
    EACH_WEIGHT(0) along[l] += (weights[j * t.lanes + l] *= scale[l]) * scores[j * t.lanes + l];
    EACH_WEIGHT(0) scores[j * t.lanes + l] = weights[j * t.lanes + l] * (scores[j * t.lanes + l] - along[l]);
    multiply(t.seen, t.queries, width, (Strided){weights, t.lanes, 1}, grad_rows, grad_values, 1);
    multiply(t.seen, t.queries, width, (Strided){scores, t.lanes, 1}, query_rows, grad_keys, 1);
    for (count l = 0; l < t.lanes; l++) scale[l] = 1;
    mix(t, keys, scores, scale, queries, t.job->grad_query);
}

int attend_backward(const Attention *job) {
    count width = job->width, path = job->longest * width, failed = 0;
#pragma omp parallel reduction(| : failed)
    {
        float *room = aligned_alloc(64, (4 * path + (2 * job->longest + 4 * width) * TILE) * sizeof(float));
        float *grad_keys = room + 2 * path, *grad_values = grad_keys + path;
        failed = !room;
#pragma omp for ordered schedule(dynamic) nowait
        for (count task = 0; task < job->pieces * job->heads; task++) {
            if (failed) continue;
            Tile t = tile_at(job, task, 0);
            const float *keys = gather_keys(t, job->key, room), *values = gather_keys(t, job->value, room + path);
            memset(grad_keys, 0, t.piece.length * width * sizeof(float));
            memset(grad_values, 0, t.piece.length * width * sizeof(float));
            for (; t.queries > 0; t = tile_at(job, task, t.offset + TILE))
                tile_backward(t, keys, values, grad_keys, grad_values, grad_values + path);
#pragma omp ordered /* Pieces share keys, and a fixed order of sums makes a run repeat bit for bit. */
            for (count j = 0; j < t.piece.length; j++) {
                count at = key_at(t, job->key, j);
                for (count i = 0; i < width; i++) job->grad_key[at + i] += grad_keys[j * width + i];
                for (count i = 0; i < width; i++) job->grad_value[at + i] += grad_values[j * width + i];
            }
        }
        free(room);
    }
    return failed;
}
