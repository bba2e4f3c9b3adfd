// A task takes a few queries that share a sequence and a KV head, and reads each page once for all.
#include "attention.h"

#include <algorithm>
#include <climits>

#include "../portable/math.h"
#include "elementwise.h"
#include "require.h"
#include "serial_block.h"
#include "simd.h"
#include "threads.h"

namespace draftwire {
namespace {

constexpr int kTaskQueries = 24;
constexpr int kPageVectors = kPageSize / kLanes;
constexpr int kAccumulators = 8;
constexpr int kLineFloats = 16;

struct Query {
  const float* vector;
  const int* tail;  // tail[j] is the slot of position `last - j`
  int first, last;  // the positions that it sees
  int tail_start;   // below this, a position is its own slot
  float* scores;    // by slot, and then by position
  float* out;
};

// The pages of one KV head of one sequence.
struct Head {
  const Pages& pages;
  const int* table;
  int index;

  size_t offset(int page) const {
    return (size_t(table[page]) * pages.kv_heads + index) * pages.head_dim * kPageSize;
  }
  float* keys(int page) const { return pages.keys + offset(page); }
  float* value(int slot) const {
    return pages.values + offset(slot / kPageSize) + slot % kPageSize * pages.head_dim;
  }
};

// Pages are scattered, so the hardware cannot foresee the next one: `ahead` is prefetched.
template <int Queries>
void score_page(const Query* queries, const float* keys, const float* ahead, int head_dim,
                int page) {
  Vec sums[Queries][kPageVectors] = {};
  for (int d = 0; d < head_dim; ++d) {
    __builtin_prefetch(ahead + d * kPageSize);
#pragma GCC unroll 8
    for (int q = 0; q < Queries; ++q) {
      const Vec element = broadcast(queries[q].vector[d]);
#pragma GCC unroll 4
      for (int v = 0; v < kPageVectors; ++v) {
        sums[q][v] = multiply_add(element, load(keys + d * kPageSize + v * kLanes), sums[q][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int q = 0; q < Queries; ++q) {
#pragma GCC unroll 4
    for (int v = 0; v < kPageVectors; ++v)
      store(queries[q].scores + page * kPageSize + v * kLanes, sums[q][v]);
  }
}

// Puts the scores in position order and turns them into probabilities.
void softmax(const Query& query, const AttentionShape& shape) {
  // A slot is never below its position, so going upwards overwrites nothing that is still needed.
  for (int p = query.tail_start; p <= query.last; ++p)
    query.scores[p] = query.scores[query.tail[query.last - p]];
  const SerialBlock block;
  float* scores = query.scores + query.first;
  const int n = query.last + 1 - query.first;
  const float scale = shape.scale, cap = shape.cap / scale;  // the scores are scaled below
  if (cap > 0) block.each(n, [=](int i) { scores[i] = soft_capped(scores[i], cap); });
  const float top = value_of(block.max(n, [=](int i) { return rank_of(scores[i]); }));
  block.each(n, [=](int i) { scores[i] = exp_nonpositive((scores[i] - top) * scale); });
  const float share = 1 / block.sum(n, [=](int i) { return scores[i]; });
  block.each(n, [=](int i) { scores[i] *= share; });
}

template <int Vectors>
inline void add_columns(float* out, const float* probs, const float* values, int count,
                        int head_dim, int lanes = kLanes) {
  Vec sums[Vectors];
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) sums[v] = load(out + v * kLanes, lanes);
  for (int i = 0; i < count; ++i) {
    const Vec prob = broadcast(probs[i]);
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      sums[v] = multiply_add(prob, load(values + i * head_dim + v * kLanes, lanes), sums[v]);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) store(out + v * kLanes, sums[v], lanes);
}

// out += probs[i] * values[i], for i in order.
void add_values(float* out, const float* probs, const float* values, int count, int head_dim) {
  int d = 0;
  while (head_dim - d >= kLanes) {
    with_constant<kAccumulators>(
        std::min(kAccumulators, (head_dim - d) / kLanes), [&](auto vectors) {
          add_columns<vectors>(out + d, probs, values + d, count, head_dim);
          d += vectors * kLanes;
        });
  }
  if (d < head_dim) add_columns<1>(out + d, probs, values + d, count, head_dim, head_dim - d);
}

void attend_queries(Query* queries, int count, const Head& head, const AttentionShape& shape) {
  const int head_dim = head.pages.head_dim, page_floats = head_dim * kPageSize;
  int first_page = INT_MAX, last_page = 0;
  for (int q = 0; q < count; ++q) {
    first_page = std::min(first_page, queries[q].first / kPageSize);
    last_page = std::max(last_page, queries[q].tail[0] / kPageSize);
  }
  thread_local std::vector<float> scores;
  const size_t slots = size_t(last_page + 1) * kPageSize;
  if (scores.size() < count * slots) scores.resize(count * slots);
  for (int q = 0; q < count; ++q) queries[q].scores = scores.data() + q * slots;

  constexpr int kTile = kAccumulators / kPageVectors;
  for (int page = first_page; page <= last_page; ++page) {
    const float* ahead =
        page < last_page ? head.keys(page + 1) : head.value(first_page * kPageSize);
    for (int q = 0; q < count; q += kTile) {
      with_constant<kTile>(std::min(kTile, count - q), [&](auto tile) {
        score_page<tile>(queries + q, head.keys(page), ahead, head_dim, page);
      });
    }
  }
  for (int q = 0; q < count; ++q) {
    softmax(queries[q], shape);
    std::fill_n(queries[q].out, head_dim, 0.0f);
  }
  const int share = ceil_div(page_floats, count * kLineFloats) * kLineFloats;
  for (int page = first_page; page <= last_page; ++page) {
    const float* ahead = head.value(std::min(page + 1, last_page) * kPageSize);
    for (int q = 0; q < count; ++q) {
      for (int i = q * share; i < std::min(page_floats, (q + 1) * share); i += kLineFloats) {
        __builtin_prefetch(ahead + i);
      }
      const Query& query = queries[q];
      const int from = std::max(query.first, page * kPageSize);
      const int to = std::min(query.tail_start, (page + 1) * kPageSize);
      if (from < to)
        add_values(query.out, query.scores + from, head.value(from), to - from, head_dim);
    }
  }
  for (int q = 0; q < count; ++q) {
    const Query& query = queries[q];
    for (int p = query.tail_start; p <= query.last; ++p) {
      add_values(query.out, query.scores + p, head.value(query.tail[query.last - p]), 1, head_dim);
    }
  }
}

void store_kv(const Head& head, int slot, const float* key, const float* value) {
  float* column = head.keys(slot / kPageSize) + slot % kPageSize;
  for (int d = 0; d < head.pages.head_dim; ++d) column[d * kPageSize] = key[d];
  std::copy_n(value, head.pages.head_dim, head.value(slot));
}

}  // namespace

void Layout::validate() {
  require(sequences() > 0 && row_starts.front() == 0 && row_starts.back() == rows() &&
              std::is_sorted(row_starts.begin(), row_starts.end()),
          "row_starts must rise from 0 to the number of rows");
  require(tail_width > 0 && tails.size() == size_t(rows()) * tail_width &&
              depths.size() == positions.size() &&
              page_tables.size() == size_t(sequences()) * table_width,
          "every row needs a tail and a depth, and every sequence a page table");
  for (const int page : page_tables) {
    require(page >= 0, "a page number is negative");
    pages_needed = std::max(pages_needed, page + 1);
  }
  for (int row = 0; row < rows(); ++row) {
    require(positions[row] >= 0 && depths[row] >= 0, "a position or a depth is negative");
    for (int j = 0, above = table_width * kPageSize; j < tail_width && j <= positions[row]; ++j) {
      const int slot = tails[size_t(row) * tail_width + j];
      require(slot < above && slot >= positions[row] - j,
              "a tail must descend within its page table");
      above = slot;
    }
  }
}

void attend(const float* qkv, const Layout& layout, const Pages& pages, const AttentionShape& shape,
            float* out) {
  const int head_dim = pages.head_dim, kv_heads = pages.kv_heads, group = shape.heads / kv_heads;
  const auto part = [&](size_t row, int head) {
    return qkv + (row * (shape.heads + 2 * kv_heads) + head) * head_dim;
  };
  const auto tail = [&](size_t row) { return &layout.tails[row * layout.tail_width]; };
  const auto head_of = [&](size_t sequence, int index) {
    return Head{pages, &layout.page_tables[sequence * layout.table_width], index};
  };

  parallel_for(layout.sequences() * kv_heads, [&](int task) {
    const int sequence = task / kv_heads, index = task % kv_heads;
    for (int row = layout.row_starts[sequence]; row < layout.row_starts[sequence + 1]; ++row) {
      store_kv(head_of(sequence, index), tail(row)[0], part(row, shape.heads + index),
               part(row, shape.heads + kv_heads + index));
    }
  });

  // The queries of one KV head are numbered row * group + member.
  struct Task {
    int sequence, index, begin, end;
  };
  std::vector<Task> tasks;
  for (int sequence = 0; sequence < layout.sequences(); ++sequence) {
    const int end = layout.row_starts[sequence + 1] * group;
    for (int index = 0; index < kv_heads; ++index) {
      for (int begin = layout.row_starts[sequence] * group; begin < end; begin += kTaskQueries) {
        tasks.push_back({sequence, index, begin, std::min(end, begin + kTaskQueries)});
      }
    }
  }
  parallel_for(tasks.size(), [&](int t) {
    const Task& task = tasks[t];
    Query queries[kTaskQueries];
    for (int q = task.begin; q < task.end; ++q) {
      const int row = q / group, head = task.index * group + q % group;
      // Every node of a block sees what its last one does.
      const bool in_block = shape.visibility == Visibility::kBlock && layout.depths[row];
      const int viewer = in_block ? layout.row_starts[task.sequence + 1] - 1 : row;
      const int last = layout.positions[viewer];
      const int anchor =
          last - (shape.visibility == Visibility::kCausal ? 0 : layout.depths[viewer]);
      const int first = shape.window ? std::max(0, anchor + 1 - shape.window) : 0;
      queries[q - task.begin] = {part(row, head),
                                 tail(viewer),
                                 first,
                                 last,
                                 std::max(first, last + 1 - layout.tail_width),
                                 nullptr,
                                 out + (size_t(row) * shape.heads + head) * head_dim};
    }
    attend_queries(queries, task.end - task.begin, head_of(task.sequence, task.index), shape);
  });
}

}  // namespace draftwire
