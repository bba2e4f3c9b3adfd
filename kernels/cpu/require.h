// Argument checks, which reach Python as ValueError.
#pragma once

#include <stdexcept>

namespace draftwire {

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

}  // namespace draftwire
