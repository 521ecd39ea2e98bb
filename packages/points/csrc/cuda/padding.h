// The `packed` kernels move heads in aligned packets. Other heads reach them as copies, with channels of
// zeros added.
#pragma once

#include <vector>

#include "nearops/core/copy.h"
#include "problems.h"

namespace nearops::points {

constexpr int kPacketBytes = 16;

// Each method points its argument at a copy, unless it is null or serves as it is.
class Padding {
 public:
  // Gives the graph the padded head_dim.
  Padding(Cuda& device, Graph& graph);

  template <class Void>
  void read_own(Void*& rows) {
    rows = read(rows, graph_.own_count);
  }
  void read_table(const void*& table) { table = read(table, 3 * graph_.table_length); }
  void read_far(FarEnd& far) {
    far.rows = read(far.rows, graph_.other_count);
    read_table(far.table);
  }

  // The copy starts as zeros.
  void write_own(void*& rows) { write(rows, graph_.own_count); }
  void write_other(void*& rows) { write(rows, graph_.other_count); }

  // Calls launch() between the copies.
  template <class Launch>
  void run(Launch launch) {
    copy(before_);
    launch();
    copy(after_);
  }

 private:
  bool serves(const void* rows) const;
  View<3> view_of(const void* rows, int64_t count, int head_dim) const;
  View<3> new_copy(int64_t count);
  void* read(const void* rows, int64_t count);
  void write(void*& rows, int64_t count);
  void copy(const std::vector<Copy>& copies);

  Cuda& device_;
  const Graph& graph_;
  const int given_head_dim_;
  std::vector<Copy> before_, after_;
};

}  // namespace nearops::points
