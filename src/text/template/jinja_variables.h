#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "text/template/jinja_python.h"
#include "text/template/jinja_template.h"

namespace sluice::text::python {

// Makes the engine's values for one run of a template, and must outlive them. A value takes many times the memory of
// its JSON, so a LazyList's entries are made when they are read, and only the latest few are kept.
class Variables {
 public:
  Variables();
  Variables(const Variables&) = delete;
  Variables& operator=(const Variables&) = delete;

  // Both throw InvalidInput past a limit of jinja_template.h. The plain variables come first.
  Value plain(const std::string& name, const Json& json);
  Value lazy(const LazyList& list);
  size_t lazy_values() const;  // in all the lists' entries

 private:
  struct Entry {
    const LazyList* list;
    uint32_t index;
    uint32_t values;
  };
  struct Made {
    size_t number;  // in entries_
    Value dict;
  };

  size_t checked_count(const Json& json, const std::string& field) const;
  Value make(size_t number);

  std::function<Value(size_t)> make_;
  std::vector<Entry> entries_;
  std::deque<Made> recent_;  // the latest first
  size_t values_ = 0;        // of the plain variables and of recent_
};

}  // namespace sluice::text::python
