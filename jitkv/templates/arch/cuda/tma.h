// SM90's tensor memory accelerator: copies of a box of a strided tensor into shared memory.
#pragma once
#include <cuda.h>

#include "arch/cuda/mbarrier.h"
#include "arch/launch.h"

namespace jitkv {

using TensorMap = CUtensorMap;

struct TensorAxis {
  uint64_t size, stride;  // the stride is in bytes, and the first axis is dense
  uint32_t box;
};

// For a tensor of 16-bit elements. Its boxes arrive in one of wgmma's swizzles, and whatever lies
// outside the tensor arrives as zeros. The driver's function comes through the runtime, so that
// nothing links to the driver.
inline Status make_tensor_map(Context& context, TensorMap& map, char* address, const TensorAxis (&axes)[5],
                              int swizzle = 128) {
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, nullptr);
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5];
  for (int i = 0; i < 5; ++i) sizes[i] = axes[i].size, strides[i] = axes[i].stride, box[i] = axes[i].box, steps[i] = 1;
  const CUtensorMapSwizzle mode = swizzle == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                  : swizzle == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                  : CU_TENSOR_MAP_SWIZZLE_NONE;
  const CUresult result = !encode ? CUDA_ERROR_NOT_FOUND
                                  : encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, address, sizes, strides + 1, box,
                                           steps, CU_TENSOR_MAP_INTERLEAVE_NONE, mode,
                                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return Status::kOk;
  return context.fail(Status::kRuntimeError, "cuTensorMapEncodeTiled failed with CUDA error %d", int(result));
}

JITKV_DEVICE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

JITKV_DEVICE uint64_t l2_policy(bool is_read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return is_read_once ? first : normal;
}

// The map must be a JITKV_GRID_CONSTANT argument. The box's bytes count towards the barrier's phase.
JITKV_DEVICE void cp_async_bulk_tensor_5d(char* target, const TensorMap& map, uint64_t* barrier, uint64_t policy,
                                          int i0, int i1, int i2, int i3, int i4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(barrier)), "r"(i0), "r"(i1), "r"(i2), "r"(i3), "r"(i4), "l"(policy)
      : "memory");
}

}  // namespace jitkv
