// A thread pool for jobs of a few microseconds, on cores that other processes also want.
//
// There is no barrier. Each thread has a contiguous share of the tasks, so that it streams through
// memory in order, and then steals from the other shares. A helper that is asleep
// or descheduled holds nothing, and the caller finishes without it.
#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_THREADS = 256,
    STACK_BYTES = 4 << 20,
    // Longer than the Python between two kernels, and far shorter than a time slice.
    HELPER_SPIN_NANOSECONDS = 200 * 1000,
    // About one task. A helper that takes longer may be waiting for this very core.
    CALLER_SPIN_NANOSECONDS = 50 * 1000,
};

// A count that wraps, and that threads can sleep on. It is a bare futex, because signalling a
// condition variable can block on a waiter that has been descheduled.
struct counter {
    _Alignas(64) _Atomic uint32_t value;
    atomic_int sleepers;
};

static struct counter posted_jobs, finished_tasks;
static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER;
static atomic_int thread_count = 1;

// The unclaimed tasks of each thread: the first in the low half, the end in the high half.
static struct {
    _Alignas(64) _Atomic uint64_t range;
} shares[MAX_THREADS];

// Read only by a thread that has claimed a task, which keeps the job from ending under it.
static task_fn *current_run;
static const void *current_job;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

// Tells the core that this is a spin.
static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

static void advance(struct counter *counter, uint32_t by) {
    counter->value += by;
    if (counter->sleepers) syscall(SYS_futex, &counter->value, FUTEX_WAKE_PRIVATE, INT_MAX);
}

// A helper yields as it spins: whoever else wants its core gets it now, while it holds no task,
// instead of preempting it in the middle of one.
static void wait_for_change(struct counter *counter, uint32_t seen, bool helper) {
    int64_t deadline = nanoseconds() + (helper ? HELPER_SPIN_NANOSECONDS : CALLER_SPIN_NANOSECONDS);
    do {
        if (counter->value != seen) return;
        if (helper) sched_yield();
        else relax();
    } while (nanoseconds() < deadline);

    counter->sleepers++;
    syscall(SYS_futex, &counter->value, FUTEX_WAIT_PRIVATE, seen, NULL);
    counter->sleepers--;
}

// Runs tasks from a share until it is empty, and returns how many.
//
// A task prefetches for the one after it, so the front is the better end. A thief leaves that to
// the owner, and takes from the back, unless the front has stood still since its last claim.
static long drain(_Atomic uint64_t *share, bool own) {
    long done = 0, last_front = -1;
    for (uint64_t range = *share;;) {
        uint32_t front = (uint32_t)range, end = range >> 32;
        if (front == end) return done;
        bool forwards = own || front == last_front;
        uint64_t rest = forwards ? range + 1 : range - (UINT64_C(1) << 32);
        if (!atomic_compare_exchange_weak(share, &range, rest)) continue;
        current_run(current_job, forwards ? front : end - 1);
        done++;
        last_front = (uint32_t)rest;
        range = *share;
    }
}

static void work(int self) {
    long done = 0;
    for (int step = 0, threads = thread_count; step < threads; step++)
        done += drain(&shares[(self + step) % threads].range, step == 0);
    if (done) advance(&finished_tasks, done);
}

static void *help(void *self) {
    pthread_setname_np(pthread_self(), "pd-kernels");
    for (;;) {
        uint32_t seen = posted_jobs.value;
        work((int)(intptr_t)self);
        wait_for_change(&posted_jobs, seen, true);
    }
    return NULL;
}

int pool_grow(int threads) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    // Helpers inherit this mask, so that signals go to a thread that Python knows.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);

    pthread_mutex_lock(&caller);
    for (pthread_t helper; thread_count < threads && thread_count < MAX_THREADS; thread_count++)
        if (pthread_create(&helper, &attributes, help, (void *)(intptr_t)thread_count)) break;
    pthread_mutex_unlock(&caller);

    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return thread_count;
}

void pool_run(task_fn *run, const void *job, long tasks, bool worth_sharing) {
    if (!worth_sharing || tasks < 2 || thread_count < 2 || pthread_mutex_trylock(&caller)) {
        for (long task = 0; task < tasks; task++) run(job, task);
        return;
    }
    current_run = run;
    current_job = job;
    uint32_t all_finished = finished_tasks.value + tasks;
    for (uint64_t share = 0, threads = thread_count; share < threads; share++)
        shares[share].range = tasks * share / threads | tasks * (share + 1) / threads << 32;
    advance(&posted_jobs, 1);
    work(0);
    for (uint32_t seen; (seen = finished_tasks.value) != all_finished;)
        wait_for_change(&finished_tasks, seen, false);
    pthread_mutex_unlock(&caller);
}
