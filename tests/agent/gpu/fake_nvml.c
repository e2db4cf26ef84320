/* A libnvidia-ml.so.1 that is scripted through files in the folder $FAKE_NVML.
 *
 * <gpu>.<key> holds a call's answer: a value, "!<NVML error>", or "hang", which blocks until the file changes.
 * A missing file means "not supported". <gpu>.all, if present, answers for every call. GPU -1 is the driver itself.
 * Lines of "<gpu> <code>" appended to the file xids become events. -DOLD_DRIVER leaves out the newer symbols. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, XID_EVENT = 8, TEXT = 96, ULONG_LONG = 3 };
typedef unsigned long long u64;
typedef char *Device;

static char devices[64], subscribed[64];
static long events_read;
#define GPU(device) ((int)((device) - devices))

static FILE *open_script(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), name);
    return fopen(path, "r");
}

static int load(int gpu, const char *key, char *text) {
    char name[128];
    snprintf(name, sizeof name, "%d.%s", gpu, key);
    FILE *file = open_script(name);
    if (!file) return 0;
    int found = fgets(text, TEXT, file) != NULL;
    fclose(file);
    return found;
}

static int answer(int gpu, const char *key, char *text) {
    for (;; usleep(10000)) {
        if (!load(gpu, "all", text) && !load(gpu, key, text)) return NOT_SUPPORTED;
        if (strcmp(text, "hang")) return text[0] == '!' ? atoi(text + 1) : OK;
    }
}

static int wide(int gpu, const char *key, u64 *out) {
    char text[TEXT];
    int status = answer(gpu, key, text);
    if (status == OK) *out = strtoull(text, NULL, 0);
    return status;
}

static int narrow(int gpu, const char *key, unsigned *out) {
    u64 value;
    int status = wide(gpu, key, &value);
    if (status == OK) *out = value;
    return status;
}

static const char *numbered(const char *name, unsigned first, unsigned second) {
    static __thread char key[64];
    snprintf(key, sizeof key, "%s_%u_%u", name, first, second);
    return key;
}

const char *nvmlErrorString(int status) { return "scripted error"; }
int nvmlInitWithFlags(unsigned flags) { return narrow(-1, "init", &flags); }
int nvmlDeviceGetCount_v2(unsigned *count) { return narrow(-1, "count", count); }
int nvmlDeviceGetUUID(Device d, char *text, unsigned size) { return answer(GPU(d), "uuid", text); }
int nvmlDeviceGetName(Device d, char *text, unsigned size) { return answer(GPU(d), "name", text); }
int nvmlDeviceGetUtilizationRates(Device d, unsigned *rates) {
    narrow(GPU(d), "memory_activity", rates + 1);
    return narrow(GPU(d), "utilization", rates);
}
int nvmlDeviceGetPowerUsage(Device d, unsigned *milliwatts) { return narrow(GPU(d), "power", milliwatts); }
int nvmlDeviceGetPcieReplayCounter(Device d, unsigned *count) { return narrow(GPU(d), "pcie_replays", count); }
int nvmlDeviceGetSupportedEventTypes(Device d, u64 *types) { return wide(GPU(d), "event_types", types); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    char text[TEXT];
    *device = devices + index;
    return answer(index, "uuid", text);
}

/* NVML gives the number of processes when asked with no room, and then fills in the list. */
int nvmlDeviceGetComputeRunningProcesses_v3(Device d, unsigned *count, void *processes) {
    int status = narrow(GPU(d), "processes", count);
    return status == OK && *count && !processes ? INSUFFICIENT_SIZE : status;
}

struct fabric { char cluster[16]; unsigned status, clique, state; };
int nvmlDeviceGetGpuFabricInfo(Device d, struct fabric *fabric) {
    narrow(GPU(d), "fabric_status", &fabric->status);
    return narrow(GPU(d), "fabric_state", &fabric->state);
}

struct pci { char legacy_id[16]; unsigned domain, bus, device; };
int nvmlDeviceGetPciInfo_v3(Device d, struct pci *pci) { return narrow(GPU(d), "bus", &pci->bus); }

struct memory { u64 total, free, used; };
int nvmlDeviceGetMemoryInfo(Device d, struct memory *memory) {
    wide(GPU(d), "memory_used", &memory->used);
    return wide(GPU(d), "memory_total", &memory->total);
}

int nvmlDeviceGetClockInfo(Device d, int type, unsigned *mhz) {
    return narrow(GPU(d), type == 1 ? "sm_clock" : type == 2 ? "memory_clock" : "other_clock", mhz);
}

int nvmlDeviceGetTotalEccErrors(Device d, int uncorrected, int aggregate, u64 *count) {
    return aggregate ? NOT_SUPPORTED : wide(GPU(d), uncorrected ? "ecc_uncorrected" : "ecc_corrected", count);
}

int nvmlDeviceGetRemappedRows(Device d, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    narrow(GPU(d), "rows_uncorrected", uncorrected);
    narrow(GPU(d), "remap_pending", pending);
    narrow(GPU(d), "remap_failed", failed);
    return narrow(GPU(d), "rows_corrected", corrected);
}

int nvmlDeviceGetNvLinkState(Device d, unsigned link, unsigned *up) {
    return narrow(GPU(d), numbered("link", link, 0), up);
}

#if defined(OLD_DRIVER) || defined(OLD_BINDINGS)
int nvmlDeviceGetTemperature(Device d, int sensor, unsigned *celsius) { return narrow(GPU(d), "temperature", celsius); }
#endif

#ifdef OLD_DRIVER
int nvmlDeviceGetCurrentClocksThrottleReasons(Device d, u64 *bits) { return wide(GPU(d), "clock_reasons", bits); }
int nvmlDeviceGetNvLinkErrorCounter(Device d, unsigned link, int counter, u64 *count) {
    return wide(GPU(d), numbered("link_counter", counter, link), count);
}
#else
struct temperature { unsigned version, sensor, celsius; };
int nvmlDeviceGetTemperatureV(Device d, struct temperature *t) { return narrow(GPU(d), "temperature", &t->celsius); }
int nvmlDeviceGetCurrentClocksEventReasons(Device d, u64 *bits) { return wide(GPU(d), "clock_reasons", bits); }

struct field { unsigned id, scope; int64_t timestamp, latency; int type, status; u64 value; };
int nvmlDeviceGetFieldValues(Device d, int count, struct field *fields) {
    for (struct field *field = fields; field < fields + count; field++) {
        field->type = ULONG_LONG;
        field->status = wide(GPU(d), numbered("field", field->id, field->scope), &field->value);
    }
    return OK;
}
#endif

int nvmlEventSetCreate(void **set) {
    *set = subscribed;
    return OK;
}

int nvmlDeviceRegisterEvents(Device d, u64 types, char *set) {
    u64 supported = 0;
    wide(GPU(d), "event_types", &supported);
    if (types & ~supported) return NOT_SUPPORTED;
    set[GPU(d)] = (types & XID_EVENT) != 0;
    return OK;
}

struct event { Device device; u64 type, data; };
int nvmlEventSetWait_v2(char *set, struct event *event, unsigned timeout_ms) {
    for (unsigned waited = 0; waited < timeout_ms; waited += 50, usleep(50000)) {
        FILE *file = open_script("xids");
        int gpu, found = 0;
        if (!file) continue;
        fseek(file, events_read, SEEK_SET);
        while (!found && fscanf(file, "%d %llu", &gpu, &event->data) == 2) {
            events_read = ftell(file);
            found = set[gpu];
        }
        fclose(file);
        if (found) {
            event->device = devices + gpu;
            event->type = XID_EVENT;
            return OK;
        }
    }
    return TIMEOUT;
}
