// A stand-in for the driver's header: tensor maps.
#pragma once
#include "sm90.h"

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_FOUND = 500 };

struct alignas(64) CUtensorMap {
  cuuint64_t opaque[16];
};
static_assert(sizeof(simulator::TensorMap) <= sizeof(CUtensorMap));

// Here a type's value is its size, and a swizzle's its span.
enum CUtensorMapDataType {
  CU_TENSOR_MAP_DATA_TYPE_UINT8 = 1,
  CU_TENSOR_MAP_DATA_TYPE_UINT16 = 2,
  CU_TENSOR_MAP_DATA_TYPE_FLOAT16 = 2,
  CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 = 2,
  CU_TENSOR_MAP_DATA_TYPE_UINT32 = 4,
  CU_TENSOR_MAP_DATA_TYPE_FLOAT32 = 4,
};
enum CUtensorMapSwizzle {
  CU_TENSOR_MAP_SWIZZLE_NONE,
  CU_TENSOR_MAP_SWIZZLE_32B = 32,
  CU_TENSOR_MAP_SWIZZLE_128B = 128
};
enum CUtensorMapInterleave { CU_TENSOR_MAP_INTERLEAVE_NONE };
enum CUtensorMapFloatOOBfill { CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE };
enum CUtensorMapL2promotion {
  CU_TENSOR_MAP_L2_PROMOTION_NONE,
  CU_TENSOR_MAP_L2_PROMOTION_L2_64B,
  CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
  CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
};

inline CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                       const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                       const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                       CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  const bool is_valid = simulator::encode_tensor_map((simulator::TensorMap*)map, type, rank, address, sizes, strides,
                                                     box, steps, swizzle);
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
