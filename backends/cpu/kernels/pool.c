// The thread pool. It shares its cores with the event loop, so it never waits for a thread that holds no task.
//
// Each thread works through its own run of tasks, which keeps its reads sequential, then takes from the far end of
// the others' runs. Idle threads spin briefly, then sleep.
#include "pool.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#define IDLE_SPIN_NS 1000000    // longer than the gap between two steps, since waking from sleep is slow
#define FINISH_SPIN_NS 400000   // a task that takes longer has probably lost its core, and could use ours

typedef struct {
    _Alignas(128) _Atomic uint64_t unclaimed;  // first task in the low half, end in the high half
    Pool *pool;
    pthread_t thread;
} Member;

// A condition that threads spin on for a while before they sleep on it.
typedef struct {
    _Alignas(128) _Atomic int64_t value;
    _Atomic int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Counter;

struct Pool {
    Counter started, finished;  // kernels
    _Alignas(128) _Atomic int64_t unfinished;  // tasks
    const Kernel *kernel;
    const void *arguments;
    int64_t tasks;
    _Alignas(128) int threads;
    _Atomic bool closing;
    Member members[];
};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void advance(Counter *counter) {
    counter->value++;
    if (!counter->sleepers) return;
    pthread_mutex_lock(&counter->lock);
    pthread_mutex_unlock(&counter->lock);
    pthread_cond_broadcast(&counter->changed);
}

static void await_change(Counter *counter, int64_t seen, int64_t spin_ns) {
    for (int64_t deadline = 0; !deadline || now_ns() < deadline; deadline = deadline ?: now_ns() + spin_ns)
        for (int spin = 0; spin < 64; spin++, relax())
            if (counter->value != seen) return;
    pthread_mutex_lock(&counter->lock);
    counter->sleepers++;
    while (counter->value == seen) pthread_cond_wait(&counter->changed, &counter->lock);
    counter->sleepers--;
    pthread_mutex_unlock(&counter->lock);
}

static int64_t claim(Member *owner, bool from_front) {
    uint64_t range = owner->unclaimed;
    while ((uint32_t)range < range >> 32)
        if (atomic_compare_exchange_weak(&owner->unclaimed, &range, from_front ? range + 1 : range - (1ULL << 32)))
            return from_front ? (uint32_t)range : (range >> 32) - 1;
    return -1;
}

// The kernel is read only after a claim, and cannot change until the claimed task is reported.
static void work(Pool *pool, int self) {
    int64_t done = 0;
    for (int offset = 0; offset < pool->threads; offset++)
        for (int64_t task; (task = claim(&pool->members[(self + offset) % pool->threads], offset == 0)) >= 0; done++)
            pool->kernel->run_task(pool->arguments, task, pool->tasks);
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done) advance(&pool->finished);
}

static void *serve(void *argument) {
    Member *self = argument;
    Pool *pool = self->pool;
    for (;;) {
        int64_t seen = pool->started.value;
        if (pool->closing) return NULL;
        work(pool, self - pool->members);
        await_change(&pool->started, seen, IDLE_SPIN_NS);
    }
}

void pool_run(Pool *pool, const Kernel *kernel, const void *arguments) {
    int64_t tasks = kernel->count_tasks(arguments, pool->threads);
    if (tasks <= 1 || pool->threads == 1) {
        for (int64_t task = 0; task < tasks; task++) kernel->run_task(arguments, task, tasks);
        return;
    }
    int64_t finished = pool->finished.value;
    pool->kernel = kernel, pool->arguments = arguments, pool->tasks = tasks, pool->unfinished = tasks;
    for (int member = 0; member < pool->threads; member++) {
        Range run = share(tasks, member, pool->threads);
        pool->members[member].unclaimed = (uint64_t)run.end << 32 | run.start;
    }
    advance(&pool->started);
    work(pool, 0);
    await_change(&pool->finished, finished, FINISH_SPIN_NS);
}

static void stop(Pool *pool, int running) {
    pool->closing = true;
    advance(&pool->started);
    for (int member = 1; member < running; member++) pthread_join(pool->members[member].thread, NULL);
    free(pool);
}

Pool *pool_create(int threads) {
    size_t bytes = sizeof(Pool) + threads * sizeof(Member);
    Pool *pool = aligned_alloc(_Alignof(Pool), bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->started = pool->finished = (Counter){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    pool->threads = threads;

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 1 << 20);  // attention keeps its tiles there
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);  // signals belong to Python's threads
    int running = 1, error = 0;
    while (running < threads && !error) {
        pool->members[running].pool = pool;
        error = pthread_create(&pool->members[running].thread, &attributes, serve, &pool->members[running]);
        running += !error;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    if (!error) return pool;
    stop(pool, running);
    errno = error;
    return NULL;
}

void pool_destroy(Pool *pool) { stop(pool, pool->threads); }
