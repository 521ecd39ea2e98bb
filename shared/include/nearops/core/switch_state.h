// The part of switches.h that needs a lock or a container. Their headers are slow to compile, so each package
// includes this once, through torch/library.h.
#pragma once

#include <mutex>
#include <set>
#include <string>

#include "nearops/core/switches.h"

namespace nearops {

struct SwitchState {
  std::mutex mutex;
  std::string trace;  // kernel names, a line each
  std::optional<Card> described_card;
};
inline SwitchState switch_state;

// Those of all this package's paths.
inline std::set<std::string>& path_names() {
  static std::set<std::string> names{"general"};
  return names;
}

void add_path_name(const char* name) { path_names().insert(name); }

std::optional<Card> described_card() {
  const std::lock_guard lock(switch_state.mutex);
  return switch_state.described_card;
}

void add_to_trace(std::string_view kernel, std::string_view suffix) {
  const std::lock_guard lock(switch_state.mutex);
  switch_state.trace.append(kernel).append(suffix).push_back('\n');
}

}  // namespace nearops
