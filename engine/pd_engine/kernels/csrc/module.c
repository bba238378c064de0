// The Python module. It knows a tensor only by its `data_ptr()`, so it does not link against torch.
// native.py checks shapes and dtypes; the indices inside a batch are checked here.
#include <Python.h>
#include <string.h>

#include "kernels.h"
#include "pool.h"

static PyObject *data_ptr_name;

static int as_address(PyObject *tensor, void *to) {
    void *address = NULL;
    if (tensor != Py_None) {
        PyObject *number = PyObject_CallMethodObjArgs(tensor, data_ptr_name, NULL);
        if (!number) return 0;
        address = PyLong_AsVoidPtr(number);
        Py_DECREF(number);
    }
    memcpy(to, &address, sizeof address);
    return !PyErr_Occurred();
}

static int as_kernels(PyObject *capsule, void *to) {
    return (*(const struct kernels **)to = PyCapsule_GetPointer(capsule, "kernels")) != NULL;
}

#define RETURN_WITHOUT_GIL(call)                \
    PyThreadState *state = PyEval_SaveThread(); \
    call;                                       \
    PyEval_RestoreThread(state);                \
    return Py_NewRef(Py_None)

static PyObject *variant(PyObject *module, PyObject *args) {
    const char *instructions;
    int bfloat16;
    if (!PyArg_ParseTuple(args, "sp", &instructions, &bfloat16)) return NULL;
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512bf16") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl");
    const struct kernels *kernels = NULL;
    if (avx512 && !strcmp(instructions, "avx512"))
        kernels = bfloat16 ? &avx512_bfloat16 : &avx512_float32;
    if (avx2 && !strcmp(instructions, "avx2")) kernels = bfloat16 ? &avx2_bfloat16 : &avx2_float32;
    if (!kernels) return Py_NewRef(Py_None);
    return Py_BuildValue("Ni", PyCapsule_New((void *)kernels, "kernels", NULL), kernels->panel);
}

static PyObject *grow_pool(PyObject *module, PyObject *args) {
    int threads;
    return PyArg_ParseTuple(args, "i", &threads) ? PyLong_FromLong(pool_grow(threads)) : NULL;
}

static PyObject *pack(PyObject *module, PyObject *args) {
    const struct kernels *kernels;
    struct pack_job job;
    if (!PyArg_ParseTuple(args, "O&O&O&O&ll", as_kernels, &kernels, as_address, &job.weight,
                          as_address, &job.up, as_address, &job.packed, &job.outputs, &job.inputs))
        return NULL;
    RETURN_WITHOUT_GIL(kernels->pack(&job));
}

static PyObject *linear(PyObject *module, PyObject *args) {
    const struct kernels *kernels;
    struct linear_job job;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&lllp", as_kernels, &kernels, as_address, &job.x,
                          as_address, &job.packed, as_address, &job.bias, as_address, &job.out,
                          as_address, &job.scratch, &job.tokens, &job.outputs, &job.inputs,
                          &job.gated))
        return NULL;
    RETURN_WITHOUT_GIL(kernels->linear(&job));
}

static PyObject *norm(PyObject *module, PyObject *args) {
    const struct kernels *kernels;
    struct norm_job job;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&llf", as_kernels, &kernels, as_address, &job.x,
                          as_address, &job.residual, as_address, &job.weight, as_address, &job.out,
                          &job.rows, &job.width, &job.eps))
        return NULL;
    RETURN_WITHOUT_GIL(kernels->norm(&job));
}

// Returns why the job would reach outside its tensors, or NULL.
static const char *find_fault(const struct attention_job *job) {
    const struct batch *batch = &job->batch;
    const struct cache *cache = &job->cache;
    if (cache->head_size < 2 || cache->head_size > MAX_HEAD_SIZE || cache->head_size % 2)
        return "the head size must be even, from 2 to 512";
    if (cache->kv_heads < 1 || job->heads < 1 || job->heads % cache->kv_heads)
        return "the heads must be a multiple of the KV heads";
    if (batch->query_starts[0] != 0 || batch->query_starts[batch->sequences] != batch->tokens)
        return "query_starts must run from 0 to the number of tokens";
    for (long token = 0; token < batch->tokens; token++) {
        if (batch->slots[token] >= cache->blocks * cache->block_size)
            return "a slot is outside the cache";
        if (batch->positions[token] < 0 || batch->positions[token] >= job->rope_positions)
            return "a position is outside the rope table";
    }
    for (long sequence = 0; sequence < batch->sequences; sequence++) {
        long tokens = (long)batch->query_starts[sequence + 1] - batch->query_starts[sequence];
        long length = batch->lengths[sequence];
        bool padding = tokens == 1 && length == 0;
        if (tokens < 1 || (tokens > length && !padding))
            return "a sequence must have from one token to its length";
        if (length > batch->table_width * cache->block_size)
            return "a length is beyond its block table";
        const int32_t *table = batch->block_tables + sequence * batch->table_width;
        for (long i = 0; i * cache->block_size < length; i++)
            if (table[i] < 0 || table[i] >= cache->blocks) return "a block is outside the cache";
    }
    return NULL;
}

static int as_attention_job(PyObject *fields, void *to) {
    struct attention_job *job = to;
    struct cache *cache = &job->cache;
    struct batch *batch = &job->batch;
    if (!PyArg_ParseTuple(
            fields, "O&O&O&ll(O&lllllll)(O&O&O&O&O&lll)", as_address, &job->qkv, as_address,
            &job->rope, as_address, &job->out, &job->heads, &job->rope_positions, as_address,
            &cache->data, &cache->blocks, &cache->kv_heads, &cache->block_size, &cache->head_size,
            &cache->block_stride, &cache->head_stride, &cache->value_offset, as_address,
            &batch->positions, as_address, &batch->slots, as_address, &batch->query_starts,
            as_address, &batch->lengths, as_address, &batch->block_tables, &batch->tokens,
            &batch->sequences, &batch->table_width))
        return 0;
    const char *fault = find_fault(job);
    if (fault) PyErr_Format(PyExc_ValueError, "attention: %s", fault);
    return !fault;
}

static PyObject *attention(PyObject *module, PyObject *args) {
    const struct kernels *kernels;
    struct attention_job job;
    if (!PyArg_ParseTuple(args, "O&O&", as_kernels, &kernels, as_attention_job, &job)) return NULL;
    RETURN_WITHOUT_GIL(kernels->attention(&job));
}

static PyObject *layers(PyObject *module, PyObject *args) {
    const struct kernels *kernels;
    struct layers_job job;
    if (!PyArg_ParseTuple(args, "O&O&llllfO&O&O&O&O&", as_kernels, &kernels, as_address,
                          &job.layers, &job.count, &job.width, &job.inner_width, &job.cache_stride,
                          &job.eps, as_address, &job.residual, as_address, &job.x, as_address,
                          &job.inner, as_address, &job.scratch, as_attention_job, &job.attention))
        return NULL;
    RETURN_WITHOUT_GIL(kernels->layers(&job));
}

static PyMethodDef methods[] = {
    {"variant", variant, METH_VARARGS}, {"grow_pool", grow_pool, METH_VARARGS},
    {"pack", pack, METH_VARARGS},       {"linear", linear, METH_VARARGS},
    {"norm", norm, METH_VARARGS},       {"attention", attention, METH_VARARGS},
    {"layers", layers, METH_VARARGS},   {NULL},
};

PyMODINIT_FUNC PyInit__native(void) {
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", .m_size = -1,
                                            .m_methods = methods};
    data_ptr_name = PyUnicode_InternFromString("data_ptr");
    return data_ptr_name ? PyModule_Create(&definition) : NULL;
}
