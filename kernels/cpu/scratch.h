// Working memory that lasts from call to call.
#pragma once

#include <vector>

namespace draftwire {

// It only grows, so that a pass of a size seen before allocates nothing.
class Scratch {
 public:
  float* rows(size_t count, size_t width) {
    if (floats_.size() < count * width) floats_.resize(count * width);
    return floats_.data();
  }

 private:
  std::vector<float> floats_;
};

}  // namespace draftwire
