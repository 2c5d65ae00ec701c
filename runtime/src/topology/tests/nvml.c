/* Stands in for libnvidia-ml.so.1. Four cards, listed against the order of the bus. Defines:
 * SWITCHED (else pairs are bridged), OLD_DRIVER, MIG (on card 0), MIXED (card 3 is newer), BROKEN. */
#include <stdint.h>
#include <stdio.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NO_PERMISSION = 4, NOT_FOUND = 6, MISMATCH = 18 };
enum { CARDS = 4, FIRST_INSTANCE = 100 };

typedef uintptr_t Device; /* the card's place on the bus, or an instance */
typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} PciInfo;

static int is_newer(Device device) { return MIXED && device == 3; }

int nvmlInit_v2(void) { return BROKEN ? MISMATCH : SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

/* The last one belongs to another container. */
int nvmlDeviceGetCount_v2(unsigned* count) {
    *count = CARDS + 1;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device* device) {
    *device = CARDS - 1 - index;
    return index < CARDS ? SUCCESS : NO_PERMISSION;
}

int nvmlDeviceGetName(Device device, char* name, unsigned length) {
    snprintf(name, length, "%s", is_newer(device) ? "NVIDIA H100" : "NVIDIA A100");
    return SUCCESS;
}

int nvmlDeviceGetUUID(Device device, char* uuid, unsigned length) {
    snprintf(uuid, length, "%s-ab%u-0000", device < CARDS ? "GPU" : "MIG", (unsigned)device);
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(Device device, PciInfo* pci) {
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%XB:00.0", (unsigned)device);
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(Device device, int* major, int* minor) {
    *major = is_newer(device) ? 9 : 8;
    *minor = 0;
    return SUCCESS;
}

/* Twelve links, of which the last two are down. */
int nvmlDeviceGetNvLinkState(Device device, unsigned link, int* active) {
    *active = link < 10;
    return device < CARDS && link < 12 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device device, unsigned link, PciInfo* pci) {
    if (!SWITCHED) return nvmlDeviceGetPciInfo_v3(device ^ 1, pci);
    snprintf(pci->bus_id, sizeof pci->bus_id, link % 2 ? "FFFFFFFF:FF:FF.0" : "00000000:C0:00.0");
    return SUCCESS;
}

#if !OLD_DRIVER
int nvmlDeviceGetNvLinkRemoteDeviceType(Device device, unsigned link, int* type) {
    *type = SWITCHED ? 2 : 0;
    return device < CARDS && link < 12 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetMigMode(Device device, unsigned* current, unsigned* pending) {
    *current = MIG && device == 0;
    *pending = 1;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned* count) {
    *count = device == 0 ? 7 : 0;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned index, Device* instance) {
    *instance = FIRST_INSTANCE + index;
    return device == 0 && (index == 1 || index == 4) ? SUCCESS : NOT_FOUND;
}
#endif
