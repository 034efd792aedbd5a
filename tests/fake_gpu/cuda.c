/* A stand-in for the CUDA driver.
 *
 * A launch only joins a queue and returns. Whoever synchronises works out when each queued operation ends, and
 * waits until then. As with the real driver, the queue has a limit, cuInit starts a thread, and a child of an
 * initialised process cannot use CUDA. Every stream is non-blocking. GPU 2 is the fastest, so it is cuda:0 unless
 * CUDA_DEVICE_ORDER is set. With OLD_DRIVER, the calls that came with CUDA 12.5 are missing.
 */
#include <pthread.h>
#include <time.h>

#include "shared.h"

enum { OK = 0, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, NO_JIT = 221, ILLEGAL_ADDRESS = 700, DESTROYED = 709 };
enum { GPUS = 3, STREAMS = 4, QUEUE = 1024 };
typedef enum { WORK, HOLD, RECORD, WAIT, RECORD_ALL, WAIT_ALL } Kind;
typedef struct { Kind kind; int stream; double queued_at, seconds, *event; volatile uint32_t* flags; } Operation;
typedef struct { int references, queued, is_faulty, was_reset; double free_at[STREAMS]; Operation queue[QUEUE]; } Context;

static Context contexts[GPUS];
static __thread Context* stack[8];
static __thread int depth;
static pid_t initialised_by;

#define CURRENT stack[depth]
#define NEED_INIT if (initialised_by != getpid()) return NOT_INITIALIZED
#define NEED_CONTEXT NEED_INIT; if (!CURRENT) return INVALID_CONTEXT; if (!CURRENT->references) return DESTROYED

static double later(double one, double other) { return one > other ? one : other; }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void wait_until(double time) {
    if (time - now() > 1e-3) usleep((time - now() - 5e-4) * 1e6);
    while (now() < time) {}
}

static void note(const char* word) {
    FILE* log = fopen(path_of("log"), "a");
    fprintf(log, "%d %s\n", getpid(), word);
    fclose(log);
}

static double all_free_at(Context* context) {
    double time = 0;
    for (int stream = 0; stream < STREAMS; stream++) time = later(time, context->free_at[stream]);
    return time;
}

/* The kernel that holds a stream ends when flags[0] is set, or else after its limit, and then sets flags[1]. */
static double end_of_hold(Operation* hold, double start) {
    if (hold->flags[0] && now() < start + hold->seconds) return later(start, now());
    hold->flags[1] = 1;
    return start + hold->seconds;
}

static void schedule(Context* context) {
    for (Operation* each = context->queue; each < context->queue + context->queued; each++) {
        double* free_at = &context->free_at[each->stream];
        double start = later(*free_at, each->queued_at);
        if (each->kind == WORK) *free_at = start + each->seconds;
        if (each->kind == HOLD) *free_at = end_of_hold(each, start);
        if (each->kind == RECORD) *free_at = *each->event = start + 1e-6;
        if (each->kind == WAIT) *free_at = later(start, *each->event);
        if (each->kind == RECORD_ALL) *each->event = later(start, all_free_at(context));
        for (int stream = 0; stream < STREAMS && each->kind == WAIT_ALL; stream++)
            context->free_at[stream] = later(context->free_at[stream], *each->event);
    }
    context->queued = 0;
}

static int enqueue(Context* context, Operation operation) {
    if (context->queued == QUEUE) {
        schedule(context);
        wait_until(all_free_at(context));
    }
    operation.queued_at = now();
    context->queue[context->queued++] = operation;
    return OK;
}

static const char* only(void) { return getenv("CUDA_VISIBLE_DEVICES"); }

static int physical(int device) {
    if (only()) return only()[strlen(only()) - 1] - '0';
    return getenv("CUDA_DEVICE_ORDER") ? device : GPUS - 1 - device;
}

static void* idle(void* nothing) { for (;;) pause(); }

int cuInit(unsigned flags) {
    if (!initialised_by && setting("init_error", OK)) return setting("init_error", OK);
    if (!initialised_by) {
        pthread_t thread;
        pthread_create(&thread, NULL, idle, NULL);
        initialised_by = getpid();
    }
    NEED_INIT;
    return OK;
}

int cuGetErrorName(int code, const char** name) {
    *name = code == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : NULL;
    return OK;
}

int cuDeviceGetCount(int* count) { NEED_INIT; *count = only() ? *only() != 0 : GPUS; return OK; }
int cuDeviceGet(int* device, int index) { *device = index; return OK; }
int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "Fake %d", physical(device)); return OK; }
int cuDeviceGetUuid(char* uuid, int device) { uuid[15] = physical(device); return OK; }
int cuDeviceGetUuid_v2(char* uuid, int device) { uuid[0] = setting("mig", 0); return cuDeviceGetUuid(uuid, device); }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = 16384 * MIB; return OK; }

int cuDeviceGetAttribute(int* value, int which, int device) {
    *value = which == 20 ? setting("compute_mode", 0) : which == 75 ? 8 : physical(device);
    return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
    NEED_INIT;
    *is_active = contexts[device].references > 0;
    return OK;
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
    NEED_INIT;
    *context = &contexts[device];
    if (!contexts[device].references++ && !contexts[device].was_reset) {
        char name[64];
        snprintf(name, sizeof name, "context-%d-%d", physical(device), getpid());
        flock(open(path_of(name), O_CREAT | O_RDWR | O_CLOEXEC, 0600), LOCK_EX);
        note("context");
    }
    return OK;
}

int cuDevicePrimaryCtxRelease_v2(int device) { contexts[device].references--; return OK; }
int cuCtxGetCurrent(Context** context) { NEED_INIT; *context = CURRENT; return OK; }
int cuCtxGetDevice(int* device) { NEED_CONTEXT; *device = CURRENT - contexts; return OK; }
int cuCtxPushCurrent_v2(Context* context) { stack[++depth] = context; return OK; }
int cuCtxPopCurrent_v2(Context** context) { *context = stack[depth--]; return OK; }

int cuCtxSynchronize(void) {
    NEED_CONTEXT;
    schedule(CURRENT);
    wait_until(all_free_at(CURRENT));
    return CURRENT->is_faulty ? ILLEGAL_ADDRESS : OK;
}

int cuMemAlloc_v2(uint64_t* address, size_t size) { NEED_CONTEXT; *address = 1ull << 40; note("allocate"); return OK; }
int cuMemFree_v2(uint64_t address) { NEED_CONTEXT; note("free"); return address != 1ull << 40; }

int cuMemsetD8Async(uint64_t address, unsigned char value, size_t size, void* stream) {
    NEED_CONTEXT;
    note("fill");
    return address != 1ull << 40 || enqueue(CURRENT, (Operation){WORK, .seconds = size / 1e10});
}

int cuMemHostAlloc(void** memory, size_t size, unsigned flags) { NEED_CONTEXT; *memory = malloc(size); return OK; }
int cuMemHostGetDevicePointer_v2(uint64_t* address, void* memory, unsigned flags) { *address = (size_t)memory; return OK; }
int cuMemFreeHost(void* memory) { free(memory); return OK; }
int cuModuleLoadData(void** module, const void* image) { NEED_CONTEXT; return setting("no-jit", 0) ? NO_JIT : OK; }
int cuModuleGetFunction(void** function, void* module, const char* name) { return OK; }
int cuModuleUnload(void* module) { return OK; }

int cuLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared, void* stream, void** parameters, void** extra) {
    NEED_CONTEXT;
    double limit = *(uint64_t*)parameters[1] / 1e9;
    return enqueue(CURRENT, (Operation){HOLD, .flags = *(uint32_t**)parameters[0], .seconds = limit});
}

int cuEventCreate(double** event, unsigned flags) { NEED_CONTEXT; *event = calloc(1, sizeof(double)); return OK; }
int cuEventDestroy_v2(double* event) { schedule(CURRENT); free(event); return OK; }
int cuEventRecord(double* event, void* stream) { NEED_CONTEXT; return enqueue(CURRENT, (Operation){RECORD, .event = event}); }
int cuEventSynchronize(double* event) { schedule(CURRENT); wait_until(*event); return OK; }
int cuEventElapsedTime(float* milliseconds, double* start, double* end) { *milliseconds = 1e3 * (*end - *start); return OK; }
int cuStreamWaitEvent(void* stream, double* event, unsigned flags) { return enqueue(CURRENT, (Operation){WAIT, .event = event}); }

#ifndef OLD_DRIVER
int cuCtxRecordEvent(Context* context, double* event) { return enqueue(context, (Operation){RECORD_ALL, .event = event}); }
int cuCtxWaitEvent(Context* context, double* event) { return enqueue(context, (Operation){WAIT_ALL, .event = event}); }
#endif

/* As cudaDeviceReset does, it destroys the context and leaves it current. */
void fake_reset(void) { CURRENT->references = CURRENT->queued = 0; CURRENT->was_reset = 1; }

/* What a library does to run a kernel. One of a negative length faults. */
int fake_launch(int microseconds, int stream, int device) {
    Context* context = &contexts[device];
    if (cuInit(0)) return NOT_INITIALIZED;
    if (!context->references) cuDevicePrimaryCtxRetain(&context, device);
    if (!stream) CURRENT = context; /* as the CUDA runtime does, and a library with threads of its own does not */
    context->is_faulty |= microseconds < 0;
    return enqueue(context, (Operation){WORK, stream, .seconds = microseconds / 1e6});
}
