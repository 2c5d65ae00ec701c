/* Stands in for libnvidia-ml.so.1, with three cards on a switch. NVML_FAULTS lists what is wrong
 * with them, as in "1:ecc 2:hot". */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, CARDS = 3, LINKS = 18 };

typedef uintptr_t Device;
typedef struct {
    char legacy_bus_id[16];
    unsigned numbers[5];
    char bus_id[32];
} PciInfo;
typedef struct {
    unsigned pid;
    unsigned long long bytes;
    unsigned gpu_instance, compute_instance;
} ProcessInfo;

static int has(Device card, const char* fault) {
    char word[32];
    snprintf(word, sizeof word, "%u:%s", (unsigned)card, fault);
    return getenv("NVML_FAULTS") && strstr(getenv("NVML_FAULTS"), word);
}

static int answer(unsigned* out, unsigned value) { return *out = value, SUCCESS; }

int nvmlInit_v2(void) {
    while (has(0, "init-hangs")) pause();
    return SUCCESS;
}
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char* text, unsigned length) {
    return snprintf(text, length, "580.1"), SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, CARDS); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device* card) { return *card = index, SUCCESS; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Device* card) {
    return *card = (Device)(id[6] - '0'), SUCCESS;
}
int nvmlDeviceGetPciInfo_v3(Device card, PciInfo* pci) {
    return snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:F%u:00.0", (unsigned)card), SUCCESS;
}
int nvmlDeviceGetName(Device card, char* name, unsigned length) {
    (void)card;
    const char* hostile = "\033[2J\033]0;title\007<script>";
    return snprintf(name, length, "%s", has(0, "hostile") ? hostile : "NVIDIA H100"), SUCCESS;
}

int nvmlDeviceGetNvLinkState(Device card, unsigned link, unsigned* active) {
    return link < LINKS ? answer(active, link > 1 || !has(card, "nvlink")) : INVALID_ARGUMENT;
}

int nvmlDeviceGetTotalEccErrors(Device card, int uncorrected, int lifetime, uint64_t* count) {
    while (has(card, "query-hangs")) pause();
    return *count = uncorrected && (lifetime || has(card, "ecc")) ? 4 : 0, SUCCESS;
}
int nvmlDeviceGetRemappedRows(Device card, unsigned* corrected, unsigned* uncorrected,
                              unsigned* pending, unsigned* failed) {
    *corrected = *uncorrected = 1;
    return *pending = has(card, "row"), answer(failed, 0);
}

/* Idle and under its power cap, neither of which is a fault. */
int nvmlDeviceGetCurrentClocksEventReasons(Device card, uint64_t* reasons) {
    return *reasons = 0x1 | 0x4 | (has(card, "hot") ? 0x48 : 0), SUCCESS;
}
int nvmlDeviceGetTemperature(Device card, int sensor, unsigned* celsius) {
    return sensor ? INVALID_ARGUMENT : answer(celsius, has(card, "hot") ? 91 : 35);
}

int nvmlDeviceGetCurrPcieLinkWidth(Device card, unsigned* width) {
    return answer(width, has(card, "pcie") ? 4 : 16);
}
int nvmlDeviceGetMaxPcieLinkWidth(Device card, unsigned* width) {
    return (void)card, answer(width, 16);
}

int nvmlDeviceGetComputeRunningProcesses_v2(Device card, unsigned* count, ProcessInfo* list) {
    list[0] = (ProcessInfo){1, 3ull << 30, ~0u, ~0u};
    list[1] = (ProcessInfo){~0u - 1, ~0ull, ~0u, ~0u};
    return answer(count, has(card, "busy") ? 2 : 0);
}
