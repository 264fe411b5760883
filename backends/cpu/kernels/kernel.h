// What every kernel looks like to the thread pool and to Python.
#pragma once

#include <stddef.h>

#include "vector.h"

// A kernel splits into tasks that may run in any order, on any thread, with the same result.
// Every field of its arguments is 8 bytes wide, so that Python can lay them out by order alone.
typedef struct {
    size_t argument_bytes;
    int64_t (*count_tasks)(const void *arguments, int threads);
    void (*run_task)(const void *arguments, int64_t task, int64_t tasks);
} Kernel;

#define KERNEL(name, Arguments)                                                                                  \
    static int64_t count_##name(const void *arguments, int threads) { return name##_tasks(arguments, threads); } \
    static void run_##name(const void *arguments, int64_t task, int64_t tasks) { name(arguments, task, tasks); } \
    const Kernel name##_kernel = {sizeof(Arguments), count_##name, run_##name}

// Float32, row-major. The number of rows is read when the kernel runs, since programs are recorded once.
typedef struct {
    float *data;
    int64_t stride, width;
    int64_t *rows;
} Matrix;

// The batch in flight. See `Batch` in batch.py.
typedef struct {
    int64_t sequences, table_width;
    const int32_t *tokens, *positions, *adapters, *starts, *token_sequences, *block_tables;
    const int32_t *state_sources, *state_targets, *token_types;
    const int32_t *last_seen;  // [cache groups, tokens], or none
} Step;

typedef struct {
    int64_t start, end;
} Range;

INLINE float *row_of(const Matrix *matrix, int64_t row) { return matrix->data + row * matrix->stride; }

// Part `index` of `count` things split evenly into `parts`.
INLINE Range share(int64_t count, int64_t index, int64_t parts) {
    return (Range){count * index / parts, count * (index + 1) / parts};
}

// For a kernel that passes once over each row: a task must be worth more than handing it to another core.
INLINE int64_t row_tasks(const Matrix *matrix, int threads) {
    return least(least(ceiling(*matrix->rows * matrix->width, 8192), *matrix->rows), 2 * threads);
}

#define FOR_ROWS(row, matrix) \
    for (int64_t row = *(matrix).rows * task / tasks, end = *(matrix).rows * (task + 1) / tasks; row < end; row++)
