// decode_mla with many query heads, on the chips that have a kernel for it.
#include "common/gpu.h"

namespace jitkv {

JITKV_PARAMS;

}  // namespace jitkv

#include "platform/attention_wide.h"
