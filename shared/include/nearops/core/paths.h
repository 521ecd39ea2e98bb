// A path is one way to solve a problem. A table lists an operator's paths, and runs the first that suits.
#pragma once

#include <vector>

#include "nearops/core/device.h"

namespace nearops {

template <class SomeDevice, class... Problem>
struct Path {
  const char* name;
  // Whether it gives the right result. It must name what it takes, so that it refuses any option added later.
  // Null for a path that takes every problem.
  bool (*accepts)(const Card&, const Problem&...) = nullptr;
  // Whether it should then be quicker than the paths after it. Null for always. Forcing a path overrides
  // this.
  bool (*pays)(const Card&, const Problem&...) = nullptr;
  void (*run)(SomeDevice&, const Problem&...);
};

template <class SomeDevice, class... Problem>
class PathTable {
 public:
  using Entry = Path<SomeDevice, Problem...>;

  // The last path must be "general". Others may share a name.
  PathTable(const char* job, std::initializer_list<Entry> paths) : job_(job), paths_(paths) {
    for (const Entry& path : paths) add_path_name(path.name);
  }

  void run(SomeDevice& device, const Problem&... problem) const {
    choose(card_of(device), problem...).run(device, problem...);
  }

  bool is_tuned(const Card& card, const Problem&... problem) const {
    return &choose(card, problem...) != &paths_.back();
  }

  const Entry& choose(const Card& card, const Problem&... problem) const {
    const auto holds = [&](auto condition) { return !condition || condition(card, problem...); };
    const Entry* forced = nullptr;
    for (const Entry& path : paths_) {
      if (!switches.is_forced(path.name)) continue;
      if (holds(path.accepts)) return path;
      forced = &path;
    }
    if (forced) require(false, "the forced path '", forced->name, "' does not accept this call of ", job_);
    for (const Entry& path : paths_) {
      if (holds(path.accepts) && holds(path.pays)) return path;
    }
    throw std::invalid_argument(std::string("nearops: no path accepts this call of ") + job_);
  }

 private:
  const char* job_;
  std::vector<Entry> paths_;
};

inline Card card_of(const Cpu&) { return {}; }

}  // namespace nearops
