// A kernel call written down as data, so that one call and a recorded list of them run alike.
#pragma once

#include "kernels.h"

// The order is that of native_calls.py's `Operation`.
enum operation {
    LINEAR,
    NORM,
    ADD,
    ROTATE,
    STORE,
    ATTEND,
    ROUTER,
    ROUTE,
    EXPERTS,
    LINEAR_HEADS,
    LOOK_UP
};

enum { CALL_TENSORS = 10, CALL_SIZES = 10, CALL_SCALARS = 4 };

// Laid out as native_calls.py's `CALL`. calls.c says what each operation's tensors and sizes are.
struct call {
    long operation;
    // A tensor lies `offsets[i]` bytes into buffer `buffers[i]` of the step. Buffer 0 starts at
    // address 0, so an offset into it is an address.
    long buffers[CALL_TENSORS], offsets[CALL_TENSORS];
    long sizes[CALL_SIZES];
    long cache_layer;
    double scalars[CALL_SCALARS];
};

// All that may differ between two runs of the same calls.
struct step {
    long tokens;
    const uintptr_t *buffers;
    struct cache cache;  // of layer 0
    long cache_layer_stride;
    struct batch batch;
};

// Returns why a call would reach outside its tensors, or NULL.
const char *find_fault(const struct kernels *, const struct call *, const struct step *);

void run_call(const struct kernels *, const struct call *, const struct step *);
