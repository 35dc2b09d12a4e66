#include "text/template/jinja_variables.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace sluice::text::python {
namespace {

// Templates read a message with its two neighbours, and often the first or the last too.
constexpr size_t kKeptEntries = 6;

size_t count_values(const Json& json) {
  size_t count = 1;
  if (!json.is_structured()) return count;
  for (const Json& child : json) count += count_values(child);
  return count;
}

Value to_value(const Json& json) {
  if (json.is_string()) return make_text(json.get_ref<const std::string&>());
  if (json.is_boolean()) return make_bool(json.get<bool>());
  if (json.is_number_float()) return make_number(json.get<double>());
  if (json.is_number_unsigned()) return make_number(json.get<uint64_t>());
  if (json.is_number_integer()) return make_int(json.get<int64_t>());
  if (json.is_array()) {
    auto array = jinja::mk_val<jinja::value_array>();
    for (const Json& item : json) array->push_back(to_value(item));
    return array;
  }
  if (json.is_object()) {
    auto object = jinja::mk_val<jinja::value_object>();
    for (const auto& [key, member] : json.get_ref<const Json::object_t&>())
      object->insert(make_text(key), to_value(member));
    return object;
  }
  return jinja::mk_val<jinja::value_none>();
}

}  // namespace

Variables::Variables() : make_([this](size_t number) { return make(number); }) {}

size_t Variables::checked_count(const Json& json, const std::string& field) const {
  const size_t count = count_values(json);
  if (values_ + count > kMaxTemplateValues) {
    throw InvalidInput(
        field, fmt::format("{} would give the chat template over {} JSON values at once", field, kMaxTemplateValues));
  }
  return count;
}

Value Variables::plain(const std::string& name, const Json& json) {
  values_ += checked_count(json, name);
  return to_value(json);
}

Value Variables::lazy(const LazyList& list) {
  if (entries_.size() + list.size > kMaxTemplateEntries) {
    throw InvalidInput(list.name, fmt::format("the conversation has over {} messages and tools", kMaxTemplateEntries));
  }
  auto array = jinja::mk_val<jinja::value_array>();
  for (uint32_t index = 0; index < list.size; ++index) {
    const size_t count = checked_count(list.entry(index), fmt::format("{}[{}]", list.name, index));
    array->push_back(make_lazy_dict(make_, entries_.size()));
    entries_.push_back({&list, index, static_cast<uint32_t>(count)});
  }
  return array;
}

size_t Variables::lazy_values() const {
  size_t count = 0;
  for (const Entry& entry : entries_) count += entry.values;
  return count;
}

Value Variables::make(size_t number) {
  if (const auto found = std::ranges::find(recent_, number, &Made::number); found != recent_.end()) {
    std::rotate(recent_.begin(), found, found + 1);
    return recent_.front().dict;
  }
  const Entry& entry = entries_[number];
  values_ += entry.values;
  for (; recent_.size() >= kKeptEntries || values_ > kMaxTemplateValues; recent_.pop_back())
    values_ -= entries_[recent_.back().number].values;
  recent_.push_front({number, to_value(entry.list->entry(entry.index))});
  return recent_.front().dict;
}

}  // namespace sluice::text::python
