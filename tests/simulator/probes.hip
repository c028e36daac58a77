// Kernels for test_simulator.py.
#include <hip/hip_runtime.h>

#define PROBE(name, In, Out)                                                                 \
  __global__ void name(const In* in, Out* out);                                              \
  extern "C" [[gnu::visibility("default")]] const char* run_##name(                          \
      const In* in, Out* out, int blocks, int threads, int shared_bytes) {                   \
    hipLaunchKernelGGL(name, dim3(blocks), dim3(threads), shared_bytes, nullptr, in, out);   \
    const hipError_t error = hipGetLastError();                                              \
    return error == hipSuccess ? nullptr : hipGetErrorString(error);                         \
  }                                                                                          \
  __global__ void name(const In* in, Out* out)

__device__ unsigned thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

PROBE(copy, float4, float4) { out[thread()] = in[thread()]; }

PROBE(block_sum, float, float) {
  HIP_DYNAMIC_SHARED(float, sums)
  float sum = in[thread()];
  for (int mask = 32; mask; mask /= 2) sum += __shfl_xor(sum, mask);
  if (threadIdx.x % 64 == 0) sums[threadIdx.x / 64] = sum;
  __syncthreads();
  if (threadIdx.x == 0) out[blockIdx.x] = sums[0] + sums[1] + sums[2] + sums[3];
}

PROBE(diverge, float, float) {
  float value = in[thread()];
  if (threadIdx.x < 32) value = __shfl_xor(value, 1);
  out[thread()] = __shfl_xor(value, 32);
}

PROBE(ballot, float, uint64_t) { *out = __ballot(in[thread()] != 0); }

PROBE(no_barrier, float, float) {
  __shared__ float staged[128];
  staged[threadIdx.x] = in[thread()];
  out[thread()] = staged[threadIdx.x ^ 64];
}

PROBE(to_fp8, float, uint8_t) {
  out[thread()] = __builtin_amdgcn_cvt_pk_fp8_f32(in[thread()], 0, 0, false);
}
PROBE(to_bf8, float, uint8_t) {
  out[thread()] = __builtin_amdgcn_cvt_pk_bf8_f32(0, in[thread()], 0, true) >> 24;
}
PROBE(from_fp8, int, float) {
  out[thread()] = __builtin_amdgcn_cvt_pk_f32_fp8(in[thread()], false)[0];
}
PROBE(from_bf8, int, float) {
  out[thread()] = __builtin_amdgcn_cvt_pk_f32_bf8(in[thread()] << 24, true)[1];
}

PROBE(matmul, float, float) {
  using Halves = _Float16 __attribute__((ext_vector_type(4)));
  using Floats = float __attribute__((ext_vector_type(4)));
  const int near = threadIdx.x % 16, far = threadIdx.x / 16 * 4;
  Halves a, b;
  for (int i = 0; i < 4; ++i) a[i] = in[near * 16 + far + i], b[i] = in[256 + (far + i) * 16 + near];
  const Floats c = __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, Floats{}, 0, 0, 0);
  for (int i = 0; i < 4; ++i) out[(far + i) * 16 + near] = c[i];
}
