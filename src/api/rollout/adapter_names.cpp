#include "api/rollout/adapter_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace sluice::api {

NamedAdapter AdapterNames::find(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(adapters_, name, &NamedAdapter::name);
  return found == adapters_.end() ? NamedAdapter{} : *found;
}

std::vector<NamedAdapter> AdapterNames::all() const {
  const std::lock_guard lock(mutex_);
  return adapters_;
}

void AdapterNames::put(NamedAdapter adapter) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(adapters_, adapter.name, &NamedAdapter::name);
  (found == adapters_.end() ? adapters_.emplace_back() : *found) = std::move(adapter);
}

bool AdapterNames::remove(std::string_view name) {
  const std::lock_guard lock(mutex_);
  return std::erase_if(adapters_, [name](const NamedAdapter& adapter) { return adapter.name == name; }) > 0;
}

// A name goes into the log as it is.
std::string complaint_about_adapter_name(std::string_view name) {
  constexpr size_t kMaxNameBytes = 256;
  const auto is_control = [](unsigned char letter) { return letter < ' ' || letter == 0x7F; };
  if (!name.empty() && name.size() <= kMaxNameBytes && std::ranges::none_of(name, is_control)) return {};
  return fmt::format("must have 1 to {} bytes, and no control characters", kMaxNameBytes);
}

}  // namespace sluice::api
