// The Python module. It is built once for each instruction level, and named after it.
#include <Python.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "cache.h"
#include "panels.h"
#include "pool.h"

#define EACH_KERNEL(X) \
    X(apart) X(attend) X(clamp) X(clear) X(codes_inputs) X(codes_matmul) X(combine) X(convolve) X(copy_heads) X(draw) X(embed) X(embed_codes) \
    X(gate) X(gather) X(gelu) X(matmul) X(norm) X(nucleus) X(pack_codes) X(pack_runs) X(pack_weights) X(quantize) \
    X(quantize_int4) X(rotate) X(route) X(scale) X(scan) X(scan_gates) X(scatter) X(squash) X(store_kv) \
    X(tile_rows) X(top)

#define DECLARE(name) extern const Kernel name##_kernel;
EACH_KERNEL(DECLARE)

static PyObject *kernels(PyObject *module, PyObject *unused) {
#define FORMAT(name) "s(Kn)"
#define ENTRY(name) , #name, (unsigned long long)&name##_kernel, (Py_ssize_t)name##_kernel.argument_bytes
    return Py_BuildValue("{" EACH_KERNEL(FORMAT) "}" EACH_KERNEL(ENTRY));
}

static PyObject *processor_features(PyObject *module, PyObject *unused) {
    bool avx2 = false, avx512 = false, vnni = false, bf16 = false, dotprod = false;
#if defined(__x86_64__)
    avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    unsigned eax, ebx, ecx, edx;  // older compilers have no names for these two
    vnni = avx512 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ecx >> 11 & 1;
    bf16 = vnni && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 5 & 1;
#elif defined(__aarch64__) && defined(__linux__)
    dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
    return Py_BuildValue("{sisisisisi}", "avx2", avx2, "avx512", avx512, "avx512vnni", vnni, "bf16", bf16, "dotprod", dotprod);
}

static void drop_pool(PyObject *capsule) { pool_destroy(PyCapsule_GetPointer(capsule, "pool")); }

static PyObject *create_pool(PyObject *module, PyObject *arguments) {
    int threads;
    if (!PyArg_ParseTuple(arguments, "i", &threads)) return NULL;
    if (threads < 1) return PyErr_Format(PyExc_ValueError, "a pool needs at least one thread");
    Pool *pool = pool_create(threads);
    return pool ? PyCapsule_New(pool, "pool", drop_pool) : PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *program;
    if (!PyArg_ParseTuple(arguments, "OS", &capsule, &program)) return NULL;
    Pool *pool = PyCapsule_GetPointer(capsule, "pool");
    if (!pool) return NULL;
    const char *calls = PyBytes_AsString(program);
    size_t bytes = PyBytes_Size(program);
    Py_BEGIN_ALLOW_THREADS
    pool_run(pool, calls, bytes);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"kernels", kernels, METH_NOARGS, "Each kernel's address, and the size of its arguments."},
    {"processor_features", processor_features, METH_NOARGS, "Which instructions this processor has."},
    {"create_pool", create_pool, METH_VARARGS, "Start a thread pool."},
    {"run", run, METH_VARARGS, "Run a program on a pool, without the GIL."},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kernels", .m_size = -1, .m_methods = functions};

#define JOIN(a, b) a##b
#define INITIALISER(level) JOIN(PyInit__, level)

PyMODINIT_FUNC INITIALISER(LEVEL)(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, BLOCK) || PyModule_AddIntMacro(module, CHUNK) ||
                   PyModule_AddIntMacro(module, MAX_HEAD_SIZE) || PyModule_AddIntMacro(module, PANEL)))
        Py_CLEAR(module);
    return module;
}
