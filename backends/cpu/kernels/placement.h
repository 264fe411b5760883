// Keeps a pool's threads on separate processors.
//
// Linux can wake a thread on its waker's processor and leave the two there for seconds, beside an idle one. That halves
// the rate. Pinning would cure it, but would also hold a thread to a processor that something else has filled.
#pragma once

#include <sched.h>
#include <stdbool.h>

#if defined(__linux__)

static inline int current_processor(void) { return sched_getcpu(); }

// Moves the calling thread to a processor that it may use and that is not among `taken`, if there is one.
static inline bool move_away_from(const int *taken, int count) {
    cpu_set_t allowed, vacant;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return false;
    vacant = allowed;
    for (int i = 0; i < count; i++)
        if (taken[i] >= 0) CPU_CLR(taken[i], &vacant);
    if (!CPU_COUNT(&vacant) || sched_setaffinity(0, sizeof vacant, &vacant)) return false;
    sched_setaffinity(0, sizeof allowed, &allowed);
    return true;
}

#else

static inline int current_processor(void) { return -1; }
static inline bool move_away_from(const int *taken, int count) { return false; }

#endif
