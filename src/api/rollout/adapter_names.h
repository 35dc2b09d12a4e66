#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "engine/generator.h"

namespace sluice::api {

struct NamedAdapter {
  std::string name;
  std::string path;                               // as it was given
  std::shared_ptr<const engine::Adapter> loaded;  // null for the base model
};

// The adapters that a request's `model` may name. A request keeps the one that it found, whatever happens here later.
// Any thread may call these.
class AdapterNames {
 public:
  NamedAdapter find(std::string_view name) const;  // empty if there is none
  std::vector<NamedAdapter> all() const;           // in the order of loading

  // Takes the place of one of the same name.
  void put(NamedAdapter adapter);
  bool remove(std::string_view name);

  // For whoever checks the names, loads an adapter and then puts it.
  std::unique_lock<std::mutex> lock_changes() { return std::unique_lock(changing_); }

 private:
  std::mutex changing_;
  mutable std::mutex mutex_;
  std::vector<NamedAdapter> adapters_;
};

// Why `name` cannot be an adapter's, or nothing.
std::string complaint_about_adapter_name(std::string_view name);

}  // namespace sluice::api
