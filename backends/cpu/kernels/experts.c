// Mixture of experts: choose each row's experts, gather an expert's rows, and add its results back.
#include <math.h>

#include "kernel.h"

typedef struct {
    Matrix logits;
    int64_t per_token, normalise;
    Matrix shares;  // [row][expert], and negative where the expert is not chosen
} Route;

static int64_t route_tasks(const Route *op, int threads) { return least(ceiling(*op->logits.rows, 4), 2 * threads); }

static void route(const Route *op, int64_t task, int64_t tasks) {
    int64_t experts = op->logits.width;
    FOR_ROWS(row, op->logits) {
        const float *logits = row_of(&op->logits, row);
        float *shares = row_of(&op->shares, row), highest = -INFINITY, all = 0, chosen = 0;
        for (int64_t i = 0; i < experts; i++) highest = fmaxf(highest, logits[i]), shares[i] = -1;
        for (int64_t i = 0; i < experts; i++) all += expf(logits[i] - highest);
        for (int64_t rank = 0; rank < op->per_token; rank++) {
            int64_t best = -1;
            for (int64_t i = 0; i < experts; i++)
                if (shares[i] < 0 && (best < 0 || logits[i] > logits[best])) best = i;
            chosen += shares[best] = expf(logits[best] - highest);
        }
        for (int64_t i = 0; i < experts; i++)
            if (shares[i] > 0) shares[i] /= op->normalise ? chosen : all;
    }
}

KERNEL(route, Route);

// Zeros, for `scatter` to add to.
static int64_t clear_tasks(const Matrix *total, int threads) { return row_tasks(total, threads); }

static void clear(const Matrix *total, int64_t task, int64_t tasks) {
    FOR_ROWS(row, *total) memset(row_of(total, row), 0, total->width * sizeof(float));
}

KERNEL(clear, Matrix);

typedef struct {
    Matrix shares;  // one expert's column
    Matrix all;     // a row for each token
    Matrix own;     // a row for each token that chose this expert
} Exchange;

static int64_t gather_tasks(const Exchange *op, int threads) { return 1; }

static void gather(const Exchange *op, int64_t task, int64_t tasks) {
    int64_t count = 0;
    FOR_ROWS(row, op->all) if (!(*row_of(&op->shares, row) < 0))
        memcpy(row_of(&op->own, count++), row_of(&op->all, row), op->all.width * sizeof(float));
    *op->own.rows = count;
}

KERNEL(gather, Exchange);

static int64_t scatter_tasks(const Exchange *op, int threads) { return *op->own.rows > 0; }

static void scatter(const Exchange *op, int64_t task, int64_t tasks) {
    int64_t count = 0;
    FOR_ROWS(row, op->all) {
        float share = *row_of(&op->shares, row), *total = row_of(&op->all, row);
        if (share < 0) continue;
        const float *result = row_of(&op->own, count++);
        for (int64_t i = 0; i < op->all.width; i++) total[i] += share * result[i];
    }
}

KERNEL(scatter, Exchange);
