#pragma once

// Python's meaning for the values of llama.cpp's Jinja engine, whose own differs in how they print, compare and add up.
// All throw Error where Python raises. A byte that is not UTF-8 passes through, as part of the character after it.

#include <jinja/runtime.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/utf8.h"

namespace sluice::text::python {

using Value = jinja::value;
using Values = std::vector<Value>;

Value make_text(std::string_view text);
Value make_bool(bool truth);
Value make_int(int64_t number);
Value make_list(Values items);
// These numbers print in full. The engine's own keep six digits, and stop at the largest signed integer.
Value make_number(double number);
Value make_number(uint64_t number);
// Stands for a function or a method that is named but not called. It is true, and good for nothing else.
Value make_callable();

// Stands for the dict `make(number)`, which is made only when it is read. `make` must outlive it.
Value make_lazy_dict(const std::function<Value(size_t)>& make, size_t number);
// What a lazy dict stands for. Any other value is returned as it is.
Value resolved(const Value& value);

bool is_text(const Value& value);
bool is_float(const Value& value);
// False for a namespace and for `loop`, which the engine also keeps as objects.
bool is_dict(const Value& value);

std::vector<std::string_view> characters_of(std::string_view text);
bool is_space(int code);

std::string str(const Value& value);
// The text of a string, or the value of an integer. Anything else is an error.
std::string text_of(const Value& value);
int64_t int_of(const Value& value);
// What a loop over it visits.
Values items_of(const Value& value);

bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);
bool contains(const Value& whole, const Value& part);
// `sign` is one of + - * / %.
Value arithmetic(char sign, const Value& left, const Value& right);

// `whole.name`, `whole[key]`, and `whole[start:stop:step]` with null for a bound that is left out.
Value attribute(const Value& whole, const Value& name);
Value element(const Value& whole, const Value& key);
Value slice(const Value& whole, const Value& start, const Value& stop, const Value& step);

// Whether an optional argument is there, and is not `none`.
inline bool is_given(const Value& argument) { return argument && !argument->is_none(); }
inline bool is_set(const Value& argument) { return argument && argument->as_bool(); }

// The operators, filters, tests and methods that a template may use. tests/python/text/test_jinja.py compares each with
// jinja2, and one that is not here is refused.

struct Builtin {
  enum class Kind : uint8_t { kOperator, kFilter, kTest, kMethod };

  std::string_view name;
  // Names parted by spaces, the operand's first. An optional one ends in `?`, and those after `*` must be passed by
  // name. Three names have a meaning: `items` is only looped over, and `test` and `filter` name another Builtin.
  std::string_view parameters;
  // Gets an argument for each parameter, or null for one that was left out.
  Value (*function)(const Values& arguments);
  // Python gives an iterator or a view, which is like the list that `function` gives only when it is looped over.
  bool is_lazy = false;
};

// Null if there is none.
const Builtin* find_builtin(Builtin::Kind kind, std::string_view name);

}  // namespace sluice::text::python
