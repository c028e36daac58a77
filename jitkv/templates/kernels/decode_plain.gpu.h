// decode and decode_mla for the layouts, formats and widths that decode.gpu.h does not take.
#include "common/gpu.h"

namespace jitkv {

JITKV_PARAMS;

}  // namespace jitkv

#include "attention/plain_tiles.h"
#include "attention/attend.h"
