// A stand-in for libcuda that runs nothing. It keeps the last launches, and spells a tensor map's geometry out.
#include <stdint.h>
#include <string.h>

struct launch {
  void *function, *stream, *context;
  size_t size;
  unsigned grid[3], threads, shared;
  char parameters[2048];
} launches[64];
int launch_count, launch_status, driver_version = 13000;

static __thread void *contexts[8];
static __thread int depth;

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { return *version = driver_version, 0; }
int cuGetErrorString(int status, const char **text) { return *text = "launch failure", 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) { return *context = 0x7f0000000100 + device, 0; }
int cuCtxGetCurrent(void **context) { return *context = contexts[depth], 0; }
// The last byte of a context's address is its device.
int cuCtxGetDevice(int *device) { return contexts[depth] ? *device = (uintptr_t)contexts[depth] & 0xff, 0 : 201; }
int cuCtxPushCurrent_v2(void *context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(void **context) { return *context = contexts[depth--], 0; }
// Before CUDA 13, ELF ABI version 8 is for Blackwell alone, whose number is in the second byte of the flags.
int cuLibraryLoadData(const void **library, const unsigned char *image) {
  return *library = image, driver_version < 13000 && image[8] >= 8 && image[49] < 100 ? 200 : 0;
}
int cuLibraryGetKernel(void **kernel, void *library, const char *name) { return *kernel = library, 0; }
int cuKernelGetFunction(void **function, void *kernel) { return *function = kernel, contexts[depth] ? 0 : 201; }
int cuKernelSetAttribute(int attribute, int value, void *kernel, int device) { return attribute != 8; }
// Released bundles load modules.
int cuModuleLoadData(const void **module, const void *image) { return *module = image, 0; }
int cuModuleGetFunction(void **function, void *module, const char *name) { return *function = module, 0; }
int cuFuncSetAttribute(void *function, int attribute, int value) { return 0; }

int cuTensorMapEncodeTiled(uint64_t *map, int kind, unsigned rank, uint64_t address, const uint64_t *extents,
                           const uint64_t *strides, const uint32_t *box) {
  map[0] = address, map[1] = kind;
  memcpy(map + 2, extents, 8 * rank), memcpy(map + 7, strides, 8 * (rank - 1)), memcpy(map + 11, box, 4 * rank);
  return address % 16 != 0;
}

int cuTensorMapReplaceAddress(uint64_t *map, uint64_t address) {
  return map[0] = address, (uintptr_t)map % 64 || address % 16;
}

int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared, void *stream, void **listed, void **extra) {
  if (launch_status) return launch_status;
  if (listed || threads_y * threads_z != 1 || extra[0] != (void *)1 || extra[2] != (void *)2 || extra[4]) return 1;
  struct launch *seen = &launches[launch_count++ % 64];
  *seen = (struct launch){function, stream, contexts[depth], *(size_t *)extra[3], {x, y, z}, threads, shared};
  memcpy(seen->parameters, extra[1], seen->size);
  return 0;
}

struct config {
  unsigned grid[3], block[3], shared;
  void *stream;
  struct { int id, pad, value[16]; } *attributes;
  unsigned count;
};
int dependent_count;

int cuLaunchKernelEx(const struct config *c, void *function, void **listed, void **extra) {
  if (c->count != 1 || c->attributes->id != 6 || c->attributes->value[0] != 1) return 1;
  ++dependent_count;
  return cuLaunchKernel(function, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2], c->shared,
                        c->stream, listed, extra);
}
