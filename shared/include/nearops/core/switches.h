// What the Python run-time sets and reads. It is process-wide, because autograd runs CUDA backward passes on
// threads of its own.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string_view>

namespace nearops {

// What paths and tile plans know of a GPU.
struct Card {
  int architecture = 0;  // that the running code was compiled for, as in 90; the card's own may be later
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that one block can have
  int l2_bytes = 0;
  bool past_hopper = false;  // code for sm_90a runs on no later card

  // Each block takes this much of a multiprocessor's shared memory beyond what it asks for.
  static constexpr int kReservedBytes = 1024;

  bool has_sm80() const { return architecture >= 80; }  // cp.async, and mma in bfloat16 and TF32
  bool has_clusters() const { return architecture >= 90; }
  bool has_wgmma() const { return architecture == 90 && !past_hopper; }
  int blocks_that_fit(int64_t bytes) const {
    return int((shared_bytes + kReservedBytes) / (bytes + kReservedBytes));
  }
};

// switch_state.h defines these three.
std::optional<Card> described_card();  // the GPU is taken to be no more than this
void add_path_name(const char* name);  // while the library loads
void add_to_trace(std::string_view kernel, std::string_view suffix);

struct Switches {
  std::atomic<const char*> forced_path{nullptr};  // a name that has been added
  std::atomic<bool> tracing{false};
  std::atomic<bool> planning{false};  // CUDA launches are traced for the described card, and nothing runs

  bool is_forced(std::string_view name) const {
    const char* forced = forced_path;
    return forced && name == forced;
  }

  void record(std::string_view kernel, std::string_view suffix = "") const {
    if (tracing) add_to_trace(kernel, suffix);
  }
};
inline Switches switches;

}  // namespace nearops
