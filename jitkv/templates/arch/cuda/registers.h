// The hints of AMD's header of this name. Here instructions read a kernel's arguments where they lie.
#pragma once
#include "arch/base.h"

namespace jitkv {

template <class Argument>
JITKV_DEVICE const Argument& reloaded(const Argument& argument) {
  return argument;
}

}  // namespace jitkv
