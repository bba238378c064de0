// setup.py compiles this file once for each instruction set and dtype, and names the result.
#include "kernels.h"

#include "attention.h"
#include "linear.h"
#include "norm.h"
#include "rotate.h"

const struct kernels VARIANT = {PANEL, sizeof(element), pack,     linear,   norm,
                                add,   rotate,          store_kv, attention};
