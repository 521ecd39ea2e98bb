// A short sequence spends most of its time between launches. These two lists make fewer of those wait in
// line.
#pragma once

#include "nearops/torch/matrix_product.h"
#include "problems.h"

namespace nearops::rnn {

// Copies between tensors of three axes, all made in one launch. None may read what another writes.
class Copies {
 public:
  explicit Copies(const torch::Tensor& like) : like_(like) {}

  // See Copy. An absent `from` has no elements.
  void add(const torch::Tensor& to, const torch::Tensor& from, float padding = 0) {
    if (to.numel() == 0) return;
    copies_.push_back({.to = to.view<3>(), .from = from.view<3>(), .padding = padding});
    sources_.push_back(from);
  }

  // A new tensor, which run() fills.
  torch::Tensor copy_of(const torch::Tensor& from, const torch::Shape& shape, float padding = 0) {
    torch::Tensor to = like_.new_empty(shape);
    add(to, from, padding);
    return to;
  }

  // The same, unless `from` has that shape already, and is dense and aligned to 16 bytes.
  torch::Tensor resized(const torch::Tensor& from, const torch::Shape& shape) {
    const bool serves =
        from && from.shape() == shape && from.is_contiguous() && uintptr_t(from.data()) % 16 == 0;
    return serves ? from : copy_of(from, shape);
  }

  template <class SomeDevice>
  void run(SomeDevice& device) {
    copy_all(device, copies_);
    copies_.clear();
    sources_.clear();
  }

 private:
  const torch::Tensor& like_;
  std::vector<Copy> copies_;
  std::vector<torch::Tensor> sources_;  // kept alive
};

// Two queues of work that is independent of the other's. A GPU runs them side by side.
template <class SomeDevice>
class Queues {
 public:
  Queues(SomeDevice& device, bool allow_tf32) : device_(device), allow_tf32_(allow_tf32) {}

  // `launch` may make no tensor and run no operator of torch's.
  void add_launch(int queue, std::function<void()> launch) { queues_[queue].push_back(std::move(launch)); }

  void add(int queue, torch::Product product) {
    takes_any_stream_ &= product.takes_any_stream();
    add_launch(queue, [this, product = std::move(product)] { product.run(device_, allow_tf32_); });
  }

  // Whatever comes next waits for both.
  void run() {
    const auto drain = [&](int queue) {
      for (const auto& launch : std::exchange(queues_[queue], {})) launch();
    };
    if (takes_any_stream_ && !queues_[0].empty() && !queues_[1].empty()) return side_by_side(device_, drain);
    drain(0);
    drain(1);
  }

 private:
  SomeDevice& device_;
  const bool allow_tf32_;
  bool takes_any_stream_ = true;
  std::vector<std::function<void()>> queues_[2];
};

}  // namespace nearops::rnn
