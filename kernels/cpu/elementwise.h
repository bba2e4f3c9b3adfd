// Norms, activations and rotary embedding. Each works on a row alone.
#pragma once

namespace draftwire {

void rms_norm(const float* x, const float* weight, float epsilon, int rows, int width, float* out);

// x is [rows, 2 * width], gate then up; out is silu(gate) * up, [rows, width].
void gated_silu(const float* x, int rows, int width, float* out);

// Rotates the first `heads` heads of each row in place, pairing element i with i + head_dim / 2.
// cos and sin are [rows, head_dim].
void rotate(float* x, int rows, int row_stride, int heads, int head_dim, const float* cos,
            const float* sin);

}  // namespace draftwire
