/* A stand-in for libnvidia-ml.so.1, so that the real pynvml runs on a machine with no GPU.
 *
 * State is the folder $FAKE_GPU_DIR. Each allocation is a file gpuN/PID-BYTES-SERIAL that its
 * owner keeps flock()ed. The kernel drops the lock when the last process that shares the
 * descriptor ends, which is also when the NVIDIA driver frees a process's memory.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, LOST = 15 };
enum { MAX_PROCESSES = 512 };
static const uint64_t RESERVED = 256ull << 20;

typedef struct { unsigned pid; uint64_t used; unsigned gpu_instance, compute_instance; } process;
typedef struct { uint64_t used; unsigned count; process processes[MAX_PROCESSES]; } usage;
typedef struct { uint64_t total, free, used; } memory_v1;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } memory_v2;
typedef intptr_t handle; /* the device's index plus one */

/* The number in $FAKE_GPU_DIR/NAME, or in gpuN/NAME when a device is given; 0 if absent. */
static uint64_t setting(handle gpu, const char *name) {
    char path[4096];
    unsigned long long value = 0;
    if (gpu) snprintf(path, sizeof path, "%s/gpu%d/%s", getenv("FAKE_GPU_DIR"), (int)gpu - 1, name);
    else snprintf(path, sizeof path, "%s/%s", getenv("FAKE_GPU_DIR"), name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    if (fscanf(file, "%llu", &value) != 1) value = 0;
    fclose(file);
    return value;
}

/* An ownerless block still counts for lag_ms. Its mtime, 0 while owned, is when that began. */
static int still_draining(int fd) {
    struct stat info;
    struct timespec now;
    if (fstat(fd, &info) || (info.st_mtim.tv_sec == 0 && (futimens(fd, NULL) || fstat(fd, &info)))) return 0;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t ms = (now.tv_sec - info.st_mtim.tv_sec) * 1000 + (now.tv_nsec - info.st_mtim.tv_nsec) / 1000000;
    uint64_t lag = setting(0, "lag_ms");
    return lag && ms < (int64_t)lag;
}

static int measure(handle gpu, usage *out) {
    if (setting(gpu, "lost")) return LOST;
    char path[4096];
    snprintf(path, sizeof path, "%s/gpu%d", getenv("FAKE_GPU_DIR"), (int)gpu - 1);
    DIR *folder = opendir(path);
    if (!folder) return INVALID;
    unsigned offset = setting(0, "pid_offset");
    memset(out, 0, sizeof *out);
    for (struct dirent *entry; (entry = readdir(folder));) {
        unsigned pid;
        unsigned long long bytes;
        if (sscanf(entry->d_name, "%u-%llu-", &pid, &bytes) != 2) continue;
        int fd = openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC);
        if (fd < 0) continue;
        if (flock(fd, LOCK_SH | LOCK_NB)) {
            unsigned i = 0;
            while (i < out->count && out->processes[i].pid != pid + offset) i++;
            if (i == out->count && i < MAX_PROCESSES) out->processes[out->count++] = (process){pid + offset, 0, ~0u, ~0u};
            if (i < out->count) out->processes[i].used += bytes;
            out->used += bytes;
        } else if (still_draining(fd)) out->used += bytes;
        else unlinkat(dirfd(folder), entry->d_name, 0);
        close(fd);
    }
    closedir(folder);
    out->used += (setting(gpu, "unlisted_mib") + setting(gpu, "graphics_mib")) << 20;
    for (unsigned i = 0; setting(0, "wddm") && i < out->count; i++) out->processes[i].used = ~0ull;
    return OK;
}

int nvmlInitWithFlags(unsigned flags) { (void)flags; return getenv("FAKE_GPU_DIR") ? OK : NO_DRIVER; }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { (void)code; return "fake_gpu error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "580.00.00"); return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { *out = 13000; return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = setting(0, "count"); return OK; }
int nvmlDeviceGetIndex(handle gpu, unsigned *out) { *out = gpu - 1; return OK; }
int nvmlDeviceGetMinorNumber(handle gpu, unsigned *out) { *out = gpu - 1; return OK; }
int nvmlDeviceGetComputeMode(handle gpu, unsigned *out) { *out = setting(gpu, "compute_mode"); return OK; }
int nvmlDeviceGetMigMode(handle gpu, unsigned *now, unsigned *next) { (void)gpu, (void)now, (void)next; return UNSUPPORTED; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out) {
    if (index >= setting(0, "count")) return INVALID;
    *out = index + 1;
    return setting(*out, "lost") ? LOST : OK;
}

/* The last field is the number of the test cluster's node (n1, n2), so that each has its own cards. */
int nvmlDeviceGetUUID(handle gpu, char *out, unsigned size) {
    const char *node = getenv("SLURMD_NODENAME");
    snprintf(out, size, "GPU-%08x-5151-5151-5151-%012x", 0xa0000000u + ((unsigned)(gpu - 1) << 20), node ? atoi(node + 1) : 0);
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, handle *out) {
    char uuid[96];
    for (*out = 1; *out <= (handle)setting(0, "count"); ++*out)
        if (nvmlDeviceGetUUID(*out, uuid, sizeof uuid), !strcmp(uuid, wanted)) return setting(*out, "lost") ? LOST : OK;
    return NOT_FOUND;
}

int nvmlDeviceGetName(handle gpu, char *out, unsigned size) {
    snprintf(out, size, "Simulated %s%dGB", setting(0, "numa") ? "GH200 " : "", (int)(setting(gpu, "total") >> 30));
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(handle gpu, memory_v2 *out) {
    usage now;
    int code = measure(gpu, &now);
    if (code) return code;
    if (setting(0, "unified")) return UNSUPPORTED;
    uint64_t total = setting(gpu, "total");
    *out = (memory_v2){out->version, total, RESERVED, total - RESERVED - now.used, now.used};
    return OK;
}

/* As in the driver, version 1 counts the reserved memory as used. */
int nvmlDeviceGetMemoryInfo(handle gpu, memory_v1 *out) {
    memory_v2 memory = {0};
    int code = nvmlDeviceGetMemoryInfo_v2(gpu, &memory);
    *out = (memory_v1){memory.total, memory.free, memory.used + memory.reserved};
    return code;
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle gpu, unsigned *count, process *out) {
    usage now;
    int code = measure(gpu, &now);
    if (code) return code;
    unsigned room = *count;
    *count = now.count;
    if (now.count > room) return TOO_SMALL;
    if (now.count) memcpy(out, now.processes, now.count * sizeof *out);
    return OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(handle gpu, unsigned *count, process *out) {
    uint64_t mib = setting(gpu, "graphics_mib");
    unsigned room = *count;
    *count = mib > 0;
    if (*count > room) return TOO_SMALL;
    if (mib) *out = (process){1, mib << 20, ~0u, ~0u};
    return OK;
}

int nvmlDeviceGetTotalEccErrors(handle gpu, unsigned type, unsigned counter, unsigned long long *out) {
    (void)type, (void)counter;
    *out = setting(gpu, "ecc_errors");
    return OK;
}

/* Each process keeps the device `load` percent busy. */
int nvmlDeviceGetUtilizationRates(handle gpu, unsigned out[2]) {
    usage now;
    int code = measure(gpu, &now);
    if (code) return code;
    unsigned busy = now.count * setting(0, "load");
    out[0] = out[1] = busy > 100 ? 100 : busy;
    return OK;
}
