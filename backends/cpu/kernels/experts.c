// Mixture of experts: choose each row's experts, gather an expert's rows, and add its results back.
#include <math.h>

#include "kernel.h"

#define NOT_CHOSEN (-INFINITY)

typedef struct {
    Matrix logits;
    int64_t per_token, normalise, sigmoid, groups, kept_groups;  // see `Routing` of ops.py
    const float *bias, *scales;                                  // for each expert, or NULL
    Matrix ranks;                                                // scratch: what the experts are chosen by
    Matrix shares;                                               // [row][expert], or NOT_CHOSEN
} Route;

static int64_t route_tasks(const Route *op, int threads) { return least(ceiling(*op->logits.rows, 4), 2 * threads); }

// A softmax's is yet to be divided by the sum of them all.
static float score(const Route *op, float logit, float highest) {
    return op->sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - highest);
}

// Puts last the experts outside the groups whose two best rank highest. `merits` is scratch.
static void drop_groups(const Route *op, float *ranks, float *merits) {
    int64_t size = op->logits.width / op->groups;
    for (int64_t group = 0; group < op->groups; group++) {
        float first = -INFINITY, second = -INFINITY;
        for (int64_t i = group * size; i < (group + 1) * size; i++)
            second = fmaxf(second, fminf(first, ranks[i])), first = fmaxf(first, ranks[i]);
        merits[group] = first + second;
    }
    for (int64_t group = 0; group < op->groups; group++) {
        int64_t ahead = 0;
        for (int64_t other = 0; other < op->groups; other++)
            ahead += other < group ? merits[other] >= merits[group] : merits[other] > merits[group];
        for (int64_t i = 0; ahead >= op->kept_groups && i < size; i++) ranks[group * size + i] = -INFINITY;
    }
}

static void route(const Route *op, int64_t task, int64_t tasks) {
    int64_t experts = op->logits.width;
    FOR_ROWS(row, op->logits) {
        const float *logits = row_of(&op->logits, row), *ranks = logits;
        float *shares = row_of(&op->shares, row), highest = -INFINITY, all = op->sigmoid, chosen = 1e-20f;
        for (int64_t i = 0; i < experts; i++) highest = fmaxf(highest, logits[i]);
        for (int64_t i = 0; !op->sigmoid && i < experts; i++) all += score(op, logits[i], highest);
        if (op->bias || op->groups > 1) {
            float *scores = row_of(&op->ranks, row);
            for (int64_t i = 0; i < experts; i++)
                scores[i] = score(op, logits[i], highest) / all + (op->bias ? op->bias[i] : 0);
            if (op->groups > 1) drop_groups(op, scores, shares);
            ranks = scores;
        }
        for (int64_t i = 0; i < experts; i++) shares[i] = NOT_CHOSEN;
        for (int64_t place = 0; place < op->per_token; place++) {
            int64_t best = -1;
            for (int64_t i = 0; i < experts; i++)
                if (shares[i] == NOT_CHOSEN && (best < 0 || ranks[i] > ranks[best])) best = i;
            chosen += shares[best] = score(op, logits[best], highest);
        }
        for (int64_t i = 0; i < experts; i++)
            if (shares[i] != NOT_CHOSEN)
                shares[i] = shares[i] / (op->normalise ? chosen : all) * (op->scales ? op->scales[i] : 1);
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
    FOR_ROWS(row, op->all) if (*row_of(&op->shares, row) != NOT_CHOSEN)
        memcpy(row_of(&op->own, count++), row_of(&op->all, row), op->all.width * sizeof(float));
    *op->own.rows = count;
}

KERNEL(gather, Exchange);

static int64_t scatter_tasks(const Exchange *op, int threads) { return *op->own.rows > 0; }

static void scatter(const Exchange *op, int64_t task, int64_t tasks) {
    int64_t count = 0;
    FOR_ROWS(row, op->all) {
        float share = *row_of(&op->shares, row), *total = row_of(&op->all, row);
        if (share == NOT_CHOSEN) continue;
        const float *result = row_of(&op->own, count++);
        for (int64_t i = 0; i < op->all.width; i++) total[i] += share * result[i];
    }
}

KERNEL(scatter, Exchange);
