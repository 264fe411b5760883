// The thread pool. It shares its cores with the event loop and other programs, so any thread may be absent.
//
// There is no leader: whoever finishes a kernel's last task starts the next kernel. Each thread works through its own
// run of tasks, which keeps its reads sequential, then takes from the far end of the others' runs. So only a thread
// that holds a task can delay the rest. Idle threads spin briefly, then sleep.
#define _GNU_SOURCE
#include "pool.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "placement.h"

#define IDLE_SPIN_NS 1000000  // longer than the gap between two steps, since waking from sleep is slow
#define TASK_SPIN_NS 60000    // a thread whose task takes longer has probably lost its core, and could use ours

typedef struct {
    _Alignas(128) _Atomic uint64_t unclaimed;  // first task in the low half, end in the high half
    _Alignas(128) _Atomic int processor;       // where it was last seen
    Pool *pool;
    pthread_t thread;
} Member;

struct Pool {
    _Alignas(128) _Atomic int64_t stage;  // rises when a kernel starts, a program ends or the pool closes
    _Atomic int sleepers;
    _Atomic bool finished, closing;
    const Kernel *kernel;
    const char *arguments, *next_call, *end;
    int64_t tasks;
    _Alignas(128) _Atomic int64_t unfinished;
    _Alignas(128) int threads;
    pthread_mutex_t lock;
    pthread_cond_t advanced;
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

// Gives false if the thread has to share its processor with another of the pool. The caller's is not ours to move.
static bool keep_apart(Member *self) {
    Pool *pool = self->pool;
    int here = current_processor(), taken[pool->threads], sharing = 0;
    if (self->processor != here) self->processor = here;
    if (self == pool->members || here < 0) return true;
    for (int member = 0; member < pool->threads; member++) {
        taken[member] = pool->members[member].processor;
        sharing += taken[member] == here;
    }
    if (sharing == 1) return true;
    if (!move_away_from(taken, pool->threads)) return false;
    self->processor = current_processor();
    return true;
}

static void advance(Pool *pool) {
    pool->stage++;
    if (!pool->sleepers) return;
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->advanced);
}

static void await_stage_after(Pool *pool, int64_t seen, int64_t spin_ns) {
    for (int64_t deadline = 0; !deadline || now_ns() < deadline; deadline = deadline ?: now_ns() + spin_ns)
        for (int spin = 0; spin < 64; spin++, relax())
            if (pool->stage != seen) return;
    pthread_mutex_lock(&pool->lock);
    pool->sleepers++;
    while (pool->stage == seen) pthread_cond_wait(&pool->advanced, &pool->lock);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

// Runs calls up to one that is worth sharing out, and shares it out.
static void start_next_kernel(Pool *pool) {
    for (const char *call = pool->next_call; call < pool->end;) {
        const Kernel *kernel = *(const Kernel *const *)call;
        const char *arguments = call + sizeof kernel;
        call = arguments + kernel->argument_bytes;
        int threads = pool->threads;
        int64_t tasks = kernel->count_tasks(arguments, threads);
        if (tasks <= 1 || threads == 1) {
            for (int64_t task = 0; task < tasks; task++) kernel->run_task(arguments, task, tasks);
            continue;
        }
        pool->kernel = kernel, pool->arguments = arguments, pool->tasks = tasks, pool->next_call = call;
        pool->unfinished = tasks;
        // The last run is never empty, so the kernel cannot finish before this loop does.
        for (int member = 0; member < threads; member++) {
            Range run = share(tasks, member, threads);
            pool->members[member].unclaimed = (uint64_t)run.end << 32 | run.start;
        }
        return advance(pool);
    }
    pool->finished = true;
    advance(pool);
}

static int64_t claim_from(Member *owner, bool front) {
    uint64_t range = owner->unclaimed;
    while ((uint32_t)range < range >> 32)
        if (atomic_compare_exchange_weak(&owner->unclaimed, &range, front ? range + 1 : range - (1ULL << 32)))
            return front ? (uint32_t)range : (range >> 32) - 1;
    return -1;
}

// The kernel is read only after a claim, and cannot change until the claimed task is reported.
static void run_tasks(Member *self) {
    Pool *pool = self->pool;
    int64_t done = 0;
    for (int offset = 0; offset < pool->threads; offset++) {
        Member *owner = &pool->members[(self - pool->members + offset) % pool->threads];
        for (int64_t task; (task = claim_from(owner, owner == self)) >= 0; done++)
            pool->kernel->run_task(pool->arguments, task, pool->tasks);
    }
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done) start_next_kernel(pool);
}

static void take_part(Member *self, const _Atomic bool *until) {
    for (int64_t seen; seen = self->pool->stage, !*until;) {
        bool apart = keep_apart(self);
        run_tasks(self);
        await_stage_after(self->pool, seen, !apart ? 0 : self->pool->finished ? IDLE_SPIN_NS : TASK_SPIN_NS);
    }
}

static void *serve(void *member) {
    Member *self = member;
    take_part(self, &self->pool->closing);
    return NULL;
}

void pool_run(Pool *pool, const char *program, size_t bytes) {
    pool->next_call = program, pool->end = program + bytes, pool->finished = false;
    start_next_kernel(pool);
    take_part(&pool->members[0], &pool->finished);
}

static void stop(Pool *pool, int running) {
    pool->closing = true;
    advance(pool);
    for (int member = 1; member < running; member++) pthread_join(pool->members[member].thread, NULL);
    free(pool);
}

Pool *pool_create(int threads) {
    size_t bytes = sizeof(Pool) + threads * sizeof(Member);
    Pool *pool = aligned_alloc(_Alignof(Pool), bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pool->advanced = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pool->threads = threads;
    for (int member = 0; member < threads; member++)
        pool->members[member].pool = pool, pool->members[member].processor = -1;

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 1 << 20);  // attention keeps its tiles there
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);  // signals belong to Python's threads
    int running = 1, error = 0;
    while (running < threads && !error) {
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
