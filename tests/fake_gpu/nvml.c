/* A stand-in for NVIDIA's management library, under the real pynvml.
 *
 * It lists the processes that have a context in cuda.c, by other ids than their own, as it would in a container.
 * A handle is the GPU's number plus 1, or plus 11 for a MIG slice of it.
 */
#include <dirent.h>

#include "shared.h"

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, SLICE = 10 };
typedef struct { unsigned pid; uint64_t memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } Memory;

#define CONTEXT_BYTES (500 * MIB)
#define RESERVED_BYTES (600 * MIB)

static unsigned list(size_t handle, Process* processes) {
    unsigned count = 0, gpu, pid;
    DIR* folder = opendir(path_of(""));
    for (struct dirent* entry; (entry = readdir(folder));) {
        if (sscanf(entry->d_name, "context-%u-%u", &gpu, &pid) != 2 || gpu != handle % SLICE - 1) continue;
        int file = open(path_of(entry->d_name), O_RDONLY | O_CLOEXEC);
        if (flock(file, LOCK_SH | LOCK_NB)) {
            if (processes) processes[count] = (Process){pid + 5000000, setting("sizes_unknown", 0) ? 0 : CONTEXT_BYTES};
            count++;
        }
        close(file);
    }
    closedir(folder);
    return count;
}

static uint64_t used(size_t handle) { return list(handle, NULL) * CONTEXT_BYTES + setting("leaked_mib", 1) * MIB; }

/* While it is open, nobody can lock the file `nvml`, just as nobody could reset a GPU. */
static int open_file;
int nvmlInitWithFlags(unsigned flags) { return flock(open_file = open(path_of("nvml"), O_RDONLY | O_CLOEXEC), LOCK_SH); }
int nvmlShutdown(void) { return close(open_file); }

int nvmlDeviceGetNumaNodeId(size_t handle, unsigned* node) { *node = 1; return setting("numa", 0) ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(size_t slice, size_t* handle) { *handle = slice - SLICE; return OK; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(size_t handle, unsigned* count, Process* processes) { return OK; }
int nvmlDeviceGetClockInfo(size_t handle, int kind, unsigned* mhz) { *mhz = 1980; return OK; }

int nvmlDeviceGetHandleByUUID(const char* uuid, size_t* handle) {
    *handle = uuid[strlen(uuid) - 1] - '0' + 1 + (*uuid == 'M' ? SLICE : 0);
    return setting("no_uuids", 0) ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(size_t handle, unsigned* count, Process* processes) {
    *count = list(handle, processes);
    return *count && !processes ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceGetMemoryInfo(size_t handle, uint64_t total_free_used[3]) {
    total_free_used[0] = 16384 * MIB;
    total_free_used[2] = RESERVED_BYTES + used(handle);
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(size_t handle, Memory* memory) { memory->used = used(handle); return OK; }

int nvmlDeviceGetUtilizationRates(size_t handle, unsigned* use) {
    *use = 10 * (handle - 1);
    return handle > SLICE ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetTemperature(size_t handle, int sensor, unsigned* degrees) {
    *degrees = setting("temperature", 60);
    return handle > SLICE ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(size_t handle, uint64_t* reasons) {
    *reasons = setting("throttle_reasons", 1);
    return OK;
}
