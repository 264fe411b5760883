// Work on each head of a row: moving heads between layouts, and running a small program for each.
#include "kernel.h"

typedef struct {
    Matrix in, out;  // of `out`, only the start and the stride count
    int64_t heads;   // equal runs of `in`
    int64_t step;    // from one head of `out` to the next
} CopyHeads;

static int64_t copy_heads_tasks(const CopyHeads *op, int threads) { return row_tasks(&op->in, threads); }

static void copy_heads(const CopyHeads *op, int64_t task, int64_t tasks) {
    int64_t size = op->in.width / op->heads;
    FOR_ROWS(row, op->in) for (int64_t head = 0; head < op->heads; head++)
        memcpy(row_of(&op->out, row) + head * op->step, row_of(&op->in, row) + head * size, size * sizeof(float));
}

KERNEL(copy_heads, CopyHeads);

// Programs that do not depend on each other, and are each too small to share out between threads.
typedef struct {
    const char *calls;
    const int64_t *edges;  // where each program starts in `calls`, and the last ends
    int64_t programs;
} Apart;

static int64_t apart_tasks(const Apart *op, int threads) { return op->programs; }

static void apart(const Apart *op, int64_t task, int64_t tasks) {
    for (const char *call = op->calls + op->edges[task]; call < op->calls + op->edges[task + 1];) {
        const Kernel *kernel = *(const Kernel *const *)call;
        const char *arguments = call + sizeof kernel;
        for (int64_t own = 0, count = kernel->count_tasks(arguments, 1); own < count; own++)
            kernel->run_task(arguments, own, count);
        call = arguments + kernel->argument_bytes;
    }
}

KERNEL(apart, Apart);
