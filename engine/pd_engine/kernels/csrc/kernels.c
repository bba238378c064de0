// setup.py compiles this file once for each instruction set and dtype, and names the result.
#include "kernels.h"

#include "attention.h"
#include "experts.h"
#include "heads.h"
#include "linear.h"
#include "look_up.h"
#include "norm.h"
#include "rotate.h"
#include "route.h"

const struct kernels VARIANT = {
    .panel = PANEL,
    .element_bytes = sizeof(element),
    .pack = pack,
    .linear = linear,
    .norm = norm,
    .add = add,
    .rotate = rotate,
    .store = store_kv,
    .attend = attention,
    .router_logits = router_logits,
    .route = route,
    .experts = experts,
    .linear_heads = linear_heads,
    .look_up = look_up,
};
