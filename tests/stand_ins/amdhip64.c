// A stand-in for libamdhip64 that records launches and runs nothing. It is compiled against AMD's own header, so
// the signatures and constants that the launcher meets here are HIP's. It refuses what HIP documents as invalid.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 2, CAPACITY = 256, SHARED_LIMIT = 64 * 1024, REGISTERS = 77, LOCAL_BYTES = 12 };
#define CAPTURING_STREAM ((hipStream_t)0x7f00c0000000)

struct ihipModule_t {
  const void *image;
  int device;
};

struct ihipModuleSymbol_t {
  hipModule_t module;
  char *entry;
};

// Images and parameters are kept by address, as a driver may keep them, so a test sees if they were freed early.
struct Launch {
  const void *image, *parameters;
  const char *entry;
  hipStream_t stream;
  size_t size;
  unsigned grid[3], block[3], shared, device;
};

struct Launch launches[CAPACITY];
int launch_count, load_count, current_device, launch_status;

const char *hipGetErrorString(hipError_t error) { return error == hipErrorLaunchFailure ? "launch failure" : "refused"; }

hipError_t hipGetDevice(int *device) {
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  if (device < 0 || device >= DEVICES) return hipErrorInvalidDevice;
  current_device = device;
  return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  const uint16_t amdgpu_machine = 224;
  if (memcmp(image, "\177ELF", 4) || memcmp((const char *)image + 18, &amdgpu_machine, 2)) return hipErrorInvalidImage;
  *module = malloc(sizeof **module);
  **module = (struct ihipModule_t){image, current_device};
  ++load_count;
  return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  *function = malloc(sizeof **function);
  **function = (struct ihipModuleSymbol_t){module, strdup(name)};
  return hipSuccess;
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t function) {
  if (function->module->device != current_device) return hipErrorInvalidHandle;
  if (attribute != HIP_FUNC_ATTRIBUTE_NUM_REGS && attribute != HIP_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)
    return hipErrorInvalidValue;
  *value = attribute == HIP_FUNC_ATTRIBUTE_NUM_REGS ? REGISTERS : LOCAL_BYTES;
  return hipSuccess;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
  *status = stream == CAPTURING_STREAM ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                 unsigned bz, unsigned shared, hipStream_t stream, void **parameters, void **extra) {
  if (launch_status) return launch_status;
  if (function->module->device != current_device) return hipErrorInvalidHandle;
  if (parameters || !extra || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE ||
      extra[4] != HIP_LAUNCH_PARAM_END || (uintptr_t)extra[1] % 8)
    return hipErrorInvalidValue;
  if (!gx || !gy || !gz || bx * by * bz > 1024 || shared > SHARED_LIMIT) return hipErrorInvalidConfiguration;
  if (((uint64_t)gx * bx | (uint64_t)gy * by | (uint64_t)gz * bz) >> 32) return hipErrorInvalidConfiguration;
  launches[launch_count++ % CAPACITY] = (struct Launch){
      function->module->image, extra[1], function->entry, stream, *(size_t *)extra[3],
      {gx, gy, gz}, {bx, by, bz}, shared, current_device};
  return hipSuccess;
}
