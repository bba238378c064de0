// The threads that share a kernel's tasks.
#pragma once

#include <stdbool.h>

typedef void task_fn(const void *job, long task);

// Grows the pool to `threads`, the caller included, and returns how many it has.
int pool_grow(int threads);

// Returns once `run(job, task)` has run for every task below `tasks`. Unless the job is
// `worth_sharing`, they all run on the calling thread.
void pool_run(task_fn *run, const void *job, long tasks, bool worth_sharing);
