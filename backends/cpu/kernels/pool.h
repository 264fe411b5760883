#pragma once

#include "kernel.h"

typedef struct Pool Pool;

// `threads` counts the caller, which works too. Gives NULL, with errno set, on failure.
Pool *pool_create(int threads);
void pool_destroy(Pool *pool);

// A program is a run of calls: a kernel's address, then its arguments.
// One caller at a time, with 256 KB of stack to spare.
void pool_run(Pool *pool, const char *program, size_t bytes);
