// decode and decode_mla on tensor cores.
#include "common/gpu.h"

namespace jitkv {

JITKV_PARAMS;

}  // namespace jitkv

#include "platform/attention_tiles.h"
#include "attention/attend.h"
