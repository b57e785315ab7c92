// Stands in for the CUDA runtime where there is no GPU, through the linker's --wrap. It launches
// nothing, and prints a line of JSON for all that a host asks of it.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace {

int maps_made = 0, synchronisations = 0;
int* pinned_word = nullptr;

template <class Number>
std::string listed(const Number* numbers, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += (i ? ", " : "") + std::to_string(numbers[i]);
  return "[" + text + "]";
}

// The map holds its address, so that a launch shows which map went where.
CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  if (size_t(map) % 64 || steps[rank - 1] != 1 || interleave || fill) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(map, &address, sizeof address);
  ++maps_made;
  std::printf(R"({"map": %zu, "element_bytes": %d, "swizzle_bytes": %d, "sizes": %s, )"
              R"("byte_strides": %s, "box": %s})" "\n", size_t(address), 1 << type, 16 << swizzle,
              listed(sizes, rank).c_str(), listed(strides, rank - 1).c_str(),
              listed(box, rank).c_str());
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

cudaError_t __wrap_cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t __wrap_cudaFree(void*) { return cudaSuccess; }
cudaError_t __wrap_cudaFreeHost(void*) { return cudaSuccess; }
cudaError_t __wrap_cudaStreamCreate(cudaStream_t* stream) { return *stream = nullptr, cudaSuccess; }
cudaError_t __wrap_cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

// By the one that the environment counts to, a kernel has reported the first fault.
cudaError_t __wrap_cudaDeviceSynchronize() {
  const char* faulty = std::getenv("FAULTY_SYNCHRONISATION");
  if (faulty && ++synchronisations == std::atoi(faulty)) *pinned_word = 1;
  return cudaSuccess;
}

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? 132 : 227 * 1024;
  return cudaSuccess;
}

cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->maxThreadsPerBlock = 64;
  return cudaSuccess;
}

cudaError_t __wrap_cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t __wrap_cudaMalloc(void** pointer, size_t bytes) {
  *pointer = std::aligned_alloc(256, bytes / 256 * 256 + 256);
  std::printf(R"({"allocated": %zu, "bytes": %zu})" "\n", size_t(*pointer), bytes);
  return cudaSuccess;
}

cudaError_t __wrap_cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  *pointer = pinned_word = static_cast<int*>(std::malloc(bytes));
  std::printf(R"({"pinned": %zu})" "\n", size_t(*pointer));
  return flags & cudaHostAllocMapped ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t __wrap_cudaHostGetDevicePointer(void** mapped, void* pointer, unsigned) {
  return *mapped = pointer, cudaSuccess;
}

cudaError_t __wrap_cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t __wrap_cudaMemsetAsync(void* pointer, int, size_t bytes, cudaStream_t) {
  std::printf(R"({"cleared": %zu, "bytes": %zu})" "\n", size_t(pointer), bytes);
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned,
                                                    unsigned long long,
                                                    cudaDriverEntryPointQueryResult*) {
  *function = reinterpret_cast<void*>(encode);
  return cudaSuccess;
}

cudaError_t __wrap_cudaLaunchKernel(const void*, dim3 grid, dim3 block, void** arguments,
                                    size_t shared, cudaStream_t) {
  // The struct's size is not known here, so this reads on into the caller's stack.
  const auto* params = static_cast<const unsigned char*>(arguments[0]);
  size_t maps[8];
  for (int i = 0; i < maps_made; ++i) std::memcpy(&maps[i], arguments[1 + i], sizeof maps[i]);
  std::printf(R"({"grid": %s, "block": %s, "shared": %zu, "maps": %s, "params": %s})" "\n",
              listed(&grid.x, 3).c_str(), listed(&block.x, 3).c_str(), shared,
              listed(maps, maps_made).c_str(), listed(params, 640).c_str());
  maps_made = 0;
  return cudaSuccess;
}
}
