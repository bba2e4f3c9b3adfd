// Plain loops, which the compiler vectorises, threaded over rows.
#include "elementwise.h"

#include <algorithm>
#include <cmath>

#include "../portable/math.h"
#include "serial_block.h"
#include "simd.h"
#include "threads.h"

namespace draftwire {
namespace {

template <class F>
void each_row(int rows, int width, F f) {
  constexpr int kTaskElements = 16384;  // fewer are not worth handing to another thread
  const int rows_per_task = ceil_div(kTaskElements, std::max(width, 1));
  parallel_for(ceil_div(rows, rows_per_task), [&](int task) {
    const size_t end = std::min(rows, (task + 1) * rows_per_task);
    for (size_t row = task * rows_per_task; row < end; ++row) f(row);
  });
}

}  // namespace

void rms_norm(const float* x, const float* weight, float epsilon, int rows, int width, float* out) {
  each_row(rows, width, [=](size_t row) {
    const float* in = x + row * width;
    const double squares = SerialBlock{}.sum(width, [=](int i) { return in[i] * in[i]; });
    const float scale = 1 / std::sqrt(float(squares / width) + epsilon);
    for (int i = 0; i < width; ++i) out[row * width + i] = weight[i] * (in[i] * scale);
  });
}

void gated_silu(const float* x, int rows, int width, float* out) {
  each_row(rows, width, [=](size_t row) {
    const float *gate = x + 2 * row * width, *up = gate + width;
    for (int i = 0; i < width; ++i) {
      const float decay = exp_nonpositive(-std::fabs(gate[i]));
      out[row * width + i] = gate[i] * (gate[i] < 0 ? decay : 1.0f) / (1 + decay) * up[i];
    }
  });
}

void rotate(float* x, int rows, int row_stride, int heads, int head_dim, const float* cos,
            const float* sin) {
  const int half = head_dim / 2;
  each_row(rows, heads * head_dim, [=](size_t row) {
    const float *c = cos + row * head_dim, *s = sin + row * head_dim;
    for (int head = 0; head < heads; ++head) {
      float *first = x + row * row_stride + head * head_dim, *second = first + half;
      for (int i = 0; i < half; ++i) {
        const float a = first[i], b = second[i];
        first[i] = a * c[i] - b * s[i];
        second[i] = b * c[i] + a * s[i];
      }
    }
  });
}

}  // namespace draftwire
