// setup.py compiles this file once for each instruction set and dtype, and names the result.
#include "kernels.h"

#include "attention.h"
#include "layers.h"
#include "linear.h"
#include "norm.h"

const struct kernels VARIANT = {PANEL, pack, linear, norm, attention, layers};
