#pragma once

#include "kernel.h"

typedef struct Pool Pool;

// `threads` counts the caller, which works too. Gives NULL, with errno set, on failure.
Pool *pool_create(int threads);
void pool_destroy(Pool *pool);

// Returns when every task is done. One caller at a time.
void pool_run(Pool *pool, const Kernel *kernel, const void *arguments);
