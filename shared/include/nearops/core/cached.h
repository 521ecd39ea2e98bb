// Answers that are slow to get, and never change.
#pragma once

#include <map>
#include <mutex>

namespace nearops {

// Gives compute(), which runs once for each key.
template <class Key, class Compute>
auto cached(const Key& key, Compute compute) {
  static std::mutex mutex;
  static std::map<Key, decltype(compute())> known;
  const std::lock_guard lock(mutex);
  auto found = known.find(key);
  if (found == known.end()) found = known.emplace(key, compute()).first;
  return found->second;
}

}  // namespace nearops
