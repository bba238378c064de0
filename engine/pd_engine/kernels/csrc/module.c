// The Python module. It knows a tensor only by its `data_ptr()`, so it does not link against torch.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "calls.h"
#include "instruction_sets.h"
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

static PyObject *instruction_sets(PyObject *module, PyObject *no_arguments) {
    struct instruction_set sets[MAX_INSTRUCTION_SETS];
    PyObject *found = PyDict_New();
    for (int i = 0, count = usable_instruction_sets(sets); found && i < count; i++) {
        PyObject *builds = Py_BuildValue(
            "NNi", PyCapsule_New((void *)sets[i].bfloat16, "kernels", NULL),
            PyCapsule_New((void *)sets[i].float32, "kernels", NULL), sets[i].float32->panel);
        if (!builds || PyDict_SetItemString(found, sets[i].name, builds)) Py_CLEAR(found);
        Py_XDECREF(builds);
    }
    return found;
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

static int as_cache(PyObject *fields, void *to) {
    struct cache *cache = to;
    return fields == Py_None ||
           PyArg_ParseTuple(fields, "O&llllllll", as_address, &cache->data, &cache->blocks,
                            &cache->kv_heads, &cache->block_size, &cache->head_size,
                            &cache->block_stride, &cache->head_stride, &cache->value_offset,
                            &cache->fp8);
}

static int as_batch(PyObject *fields, void *to) {
    struct batch *batch = to;
    return fields == Py_None ||
           PyArg_ParseTuple(fields, "O&O&O&lll", as_address, &batch->query_starts, as_address,
                            &batch->lengths, as_address, &batch->block_tables, &batch->tokens,
                            &batch->sequences, &batch->table_width);
}

// Checks every call before it runs the first, so that a refused step has written nothing.
static PyObject *run(PyObject *module, PyObject *args) {
    const struct kernels *kernels;
    const char *call_bytes, *buffer_bytes;
    Py_ssize_t calls_size, buffers_size;
    struct step step = {0};
    if (!PyArg_ParseTuple(args, "O&y#ly#O&lO&", as_kernels, &kernels, &call_bytes, &calls_size,
                          &step.tokens, &buffer_bytes, &buffers_size, as_cache, &step.cache,
                          &step.cache_layer_stride, as_batch, &step.batch))
        return NULL;
    step.buffers = (const uintptr_t *)buffer_bytes;
    const struct call *calls = (const struct call *)call_bytes;
    long count = calls_size / sizeof *calls;
    for (long i = 0; i < count; i++) {
        const char *fault = find_fault(kernels, calls + i, &step);
        if (fault) return PyErr_Format(PyExc_ValueError, "%s", fault);
    }
    RETURN_WITHOUT_GIL(for (long i = 0; i < count; i++) run_call(kernels, calls + i, &step));
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS},
    {"grow_pool", grow_pool, METH_VARARGS},
    {"pack", pack, METH_VARARGS},
    {"run", run, METH_VARARGS},
    {NULL},
};

PyMODINIT_FUNC PyInit__native(void) {
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", .m_size = -1,
                                            .m_methods = methods};
    data_ptr_name = PyUnicode_InternFromString("data_ptr");
    return data_ptr_name ? PyModule_Create(&definition) : NULL;
}
