// A thread pool for jobs of a few microseconds, on cores that other processes also want.
//
// There is no barrier. Each thread has a contiguous share of the tasks, so that it streams through
// memory in order, and then steals from the far end of the other shares. A helper that is asleep
// or descheduled holds nothing, and the caller finishes without it.
#define _GNU_SOURCE
#include "pool.h"

#include <immintrin.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

enum {
    MAX_THREADS = 256,
    STACK_BYTES = 4 << 20,
    // Longer than the Python between two kernels, and far shorter than a time slice.
    SPIN_NANOSECONDS = 200 * 1000,
};

// A number that threads can sleep on. Changing it costs no system call while none does.
struct signal {
    _Alignas(64) atomic_long value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
};

static struct signal posted = {.lock = PTHREAD_MUTEX_INITIALIZER,
                               .changed = PTHREAD_COND_INITIALIZER};
static struct signal finished = {.lock = PTHREAD_MUTEX_INITIALIZER,
                                 .changed = PTHREAD_COND_INITIALIZER};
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

static void advance(struct signal *signal, long by) {
    signal->value += by;
    if (signal->sleepers) {
        pthread_mutex_lock(&signal->lock);
        pthread_mutex_unlock(&signal->lock);
        pthread_cond_broadcast(&signal->changed);
    }
}

// A helper waits `politely`: whoever else wants its core gets it now, while it holds no task,
// instead of preempting it in the middle of one.
static void wait_for(struct signal *signal, long value, bool politely) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    do {
        if (signal->value >= value) return;
        if (politely) sched_yield();
        else _mm_pause();
    } while (nanoseconds() < deadline);

    pthread_mutex_lock(&signal->lock);
    signal->sleepers++;
    while (signal->value < value) pthread_cond_wait(&signal->changed, &signal->lock);
    signal->sleepers--;
    pthread_mutex_unlock(&signal->lock);
}

// Returns -1 when the share is empty.
static long claim(int share, bool own) {
    uint64_t range = shares[share].range;
    for (;;) {
        uint32_t first = (uint32_t)range, end = range >> 32;
        if (first == end) return -1;
        uint64_t rest = own ? range + 1 : range - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&shares[share].range, &range, rest))
            return own ? first : end - 1;
    }
}

static void work(int self) {
    long done = 0;
    for (int step = 0, threads = thread_count; step < threads; step++)
        for (long task; (task = claim((self + step) % threads, step == 0)) >= 0; done++)
            current_run(current_job, task);
    if (done) advance(&finished, done);
}

static void *help(void *self) {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "pd-kernels");
#endif
    for (;;) {
        long seen = posted.value;
        work((int)(intptr_t)self);
        wait_for(&posted, seen + 1, true);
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
    long all_finished = finished.value + tasks;
    for (uint64_t share = 0, threads = thread_count; share < threads; share++)
        shares[share].range = tasks * share / threads | tasks * (share + 1) / threads << 32;
    advance(&posted, 1);
    work(0);
    wait_for(&finished, all_finished, false);
    pthread_mutex_unlock(&caller);
}
