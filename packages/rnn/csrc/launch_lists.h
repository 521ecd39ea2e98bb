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

  bool is_empty() const { return copies_.empty(); }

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

// Products and sums in two queues, each independent of the other. A GPU runs the queues side by side, or if
// the work is small, all of it in one launch.
template <class SomeDevice>
class Products {
 public:
  Products(SomeDevice& device, bool allow_tf32) : device_(device), allow_tf32_(allow_tf32) {}

  void add(int queue, torch::Product product) {
    small_.push_back({product.out.view<2>(), product.left.view<2>(), product.right.view<2>(), product.adds});
    takes_any_stream_ &= product.takes_any_stream();
    queues_[queue].push_back([this, product = std::move(product)] { product.run(device_, allow_tf32_); });
  }

  void add(int queue, const GateSums& p) {
    const auto matrix = [&](const void* all, int64_t array, int64_t rows) {
      char* const first =
          static_cast<char*>(const_cast<void*>(all)) + array * rows * p.width * bytes_of(p.dtype);
      return View<2>{.size = {rows, p.width}}.dense(first, p.dtype);
    };
    for (int64_t i = 0; i < p.arrays; ++i)
      small_.push_back({matrix(p.sums, i, 1), {}, matrix(p.grads, i, p.rows), false});
    queues_[queue].push_back([this, p] { gate_sums(device_, p); });
  }

  // Whatever comes next waits for all of it.
  void run() {
    if (!ran_as_small_products()) run_queues();
    small_.clear();
    for (auto& queue : queues_) queue.clear();
  }

 private:
  bool ran_as_small_products() {
    if constexpr (std::is_base_of_v<Cuda, SomeDevice>) {
      if (small_.empty() || !takes_small_products(device_, small_, allow_tf32_)) return false;
      small_products(device_, small_);
      return true;
    }
    return false;
  }

  void run_queues() {
    const auto drain = [&](int queue) {
      for (const auto& launch : queues_[queue]) launch();
    };
    if (takes_any_stream_ && !queues_[0].empty() && !queues_[1].empty()) return side_by_side(device_, drain);
    drain(0);
    drain(1);
  }

  SomeDevice& device_;
  const bool allow_tf32_;
  bool takes_any_stream_ = true;
  std::vector<std::function<void()>> queues_[2];
  std::vector<SmallProduct> small_;
};

}  // namespace nearops::rnn
