#include "text/template/jinja_python.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <utility>

#include "base/fail.h"

namespace sluice::text::python {
namespace {

using jinja::is_val, jinja::mk_val;

// The engine's numbers convert themselves between double and int64_t, which is undefined past this.
constexpr int64_t kLargestConvertible = std::numeric_limits<int64_t>::max() - 1023;

class Number final : public jinja::value_float_t {
 public:
  Number(double number, std::string text)
      : value_float_t(std::abs(number) <= static_cast<double>(kLargestConvertible) ? number : 0),
        text_(std::move(text)) {
    val_flt = number;
  }
  jinja::string as_string() const override { return text_; }

 private:
  std::string text_;
};

class Callable final : public jinja::value_func_t {
 public:
  Callable() : value_func_t("", [](const jinja::func_args&) -> Value { fail("a method cannot be called here"); }) {}
  bool as_bool() const override { return true; }
};

// The engine only passes it around, and asks what it asks of any value. Code that reads a dict calls resolved().
class LazyDict final : public jinja::value_t {
 public:
  LazyDict(const std::function<Value(size_t)>& make, size_t number) : make_(make), number_(number) {}

  Value dict() const { return make_(number_); }
  std::string type() const override { return "Object"; }
  bool as_bool() const override { return dict()->as_bool(); }
  jinja::string as_string() const override { return dict()->as_string(); }
  bool is_immutable() const override { return false; }
  jinja::hasher unique_hash() const noexcept override { return {typeid(*this)}; }

 protected:
  bool equivalent(const value_t& other) const override { return this == &other; }

 private:
  const std::function<Value(size_t)>& make_;
  size_t number_;
};

bool is_lazy(const Value& value) { return is_val<LazyDict>(value); }
bool is_sequence(const Value& value) { return is_val<jinja::value_array>(value); }
bool is_tuple(const Value& value) { return is_val<jinja::value_tuple>(value); }
bool is_whole(const Value& value) { return is_val<jinja::value_int>(value) || is_val<jinja::value_bool>(value); }
double real_of(const Value& value) { return is_whole(value) ? static_cast<double>(value->val_int) : value->val_flt; }

Value sequence_like(const Value& model, Values items) {
  return is_tuple(model) ? mk_val<jinja::value_tuple>(std::move(items)) : make_list(std::move(items));
}

bool is_printable(int code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

std::string repr(const Value& value) {
  if (value->is_undefined()) return "Undefined";
  if (!is_text(value)) return str(value);
  const std::string text = text_of(value);
  const char quote = text.find('\'') != std::string::npos && text.find('"') == std::string::npos ? '"' : '\'';
  const std::string escaped = {quote, '\\', '\n', '\r', '\t'};
  const std::string escapes = {quote, '\\', 'n', 'r', 't'};
  std::string out(1, quote);
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view before = rest;
    const int code = take_code(rest);
    if (const size_t index = escaped.find(before[0]); index != std::string::npos) {
      out += {'\\', escapes[index]};
    } else if (code < 0 || is_printable(code)) {
      out += before.substr(0, before.size() - rest.size());
    } else {
      out += fmt::format(fmt::runtime(code <= 0xFF ? "\\x{:02x}" : code <= 0xFFFF ? "\\u{:04x}" : "\\U{:08x}"), code);
    }
  }
  return out + quote;
}

Value whole_arithmetic(char sign, int64_t left, int64_t right) {
  int64_t result = 0;
  if (sign == '%') {
    result = right == -1 ? 0 : left % right;
    return make_int(result != 0 && (result < 0) != (right < 0) ? result + right : result);
  }
  const bool overflows = sign == '+'   ? __builtin_add_overflow(left, right, &result)
                         : sign == '-' ? __builtin_sub_overflow(left, right, &result)
                                       : __builtin_mul_overflow(left, right, &result);
  if (overflows) fail("an integer does not fit in 64 bits");
  return result > 0 ? make_number(static_cast<uint64_t>(result)) : make_int(result);
}

double real_arithmetic(char sign, double left, double right) {
  if (sign == '+') return left + right;
  if (sign == '-') return left - right;
  if (sign == '*') return left * right;
  if (sign == '/') return left / right;
  const double rest = std::fmod(left, right);
  return rest != 0 && (rest < 0) != (right < 0) ? rest + right : std::copysign(rest, right);
}

Value repeated(const Value& piece, int64_t times) {
  std::string text;
  Values items;
  for (; times > 0; --times) {
    text += piece->val_str.str();
    items.insert(items.end(), piece->val_arr.begin(), piece->val_arr.end());
  }
  return is_text(piece) ? make_text(text) : sequence_like(piece, std::move(items));
}

// A dict's own methods. Those that would change it are undefined in the sandbox that transformers uses.
Value method_of(const Value& whole, const Value& name) {
  constexpr auto kReading = std::to_array<std::string_view>({"copy", "fromkeys", "get", "items", "keys", "values"});
  constexpr auto kWriting = std::to_array<std::string_view>({"clear", "pop", "popitem", "setdefault", "update"});
  if (!is_dict(whole) || !is_text(name)) return nullptr;
  const std::string text = text_of(name);
  if (std::ranges::count(kWriting, text) > 0) return mk_val<jinja::value_undefined>();
  return std::ranges::count(kReading, text) > 0 ? make_callable() : nullptr;
}

}  // namespace

// The engine's constructors would copy the text once more.
Value make_text(std::string_view text) {
  Value value = mk_val<jinja::value_string>();
  value->val_str.parts.push_back({.val = std::string(text)});
  return value;
}

Value make_bool(bool truth) { return mk_val<jinja::value_bool>(truth); }
Value make_int(int64_t number) { return mk_val<jinja::value_int>(number); }
Value make_list(Values items) { return mk_val<jinja::value_array>(std::move(items)); }
Value make_callable() { return std::make_shared<Callable>(); }

Value make_number(double number) {
  std::string text = fmt::format("{}", number);  // the shortest that reads back, with an exponent where Python has one
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return std::make_shared<Number>(number, std::move(text));
}

Value make_number(uint64_t number) {
  if (number <= kLargestConvertible) return make_int(static_cast<int64_t>(number));
  return std::make_shared<Number>(static_cast<double>(number), std::to_string(number));
}

Value make_lazy_dict(const std::function<Value(size_t)>& make, size_t number) {
  return std::make_shared<LazyDict>(make, number);
}

Value resolved(const Value& value) { return is_lazy(value) ? static_cast<const LazyDict&>(*value).dict() : value; }

bool is_text(const Value& value) { return is_val<jinja::value_string>(value); }

bool is_float(const Value& value) {
  return is_val<jinja::value_float>(value) && str(value).find_first_of(".en") != std::string::npos;
}

bool is_dict(const Value& value) {
  const auto* object = jinja::cast_val<jinja::value_object>(value);
  return object != nullptr ? object->has_builtins : is_lazy(value);
}

std::vector<std::string_view> characters_of(std::string_view text) {
  std::vector<std::string_view> characters;
  for (std::string_view rest = text; !rest.empty();) {
    if (take_code(rest) < 0 && !rest.empty()) continue;
    characters.push_back(text.substr(0, text.size() - rest.size()));
    text = rest;
  }
  return characters;
}

bool is_space(int code) {
  constexpr std::array kOthers = {0x85, 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000};
  return (code >= 0x09 && code <= 0x0D) || (code >= 0x1C && code <= 0x20) || (code >= 0x2000 && code <= 0x200A) ||
         std::ranges::find(kOthers, code) != kOthers.end();
}

std::string str(const Value& value) {
  if (is_text(value)) return value->val_str.str();
  if (value->is_undefined()) return "";
  if (is_lazy(value)) return str(resolved(value));
  if (!is_sequence(value) && !is_val<jinja::value_object>(value)) return value->as_string().str();
  std::string inside;
  for (const Value& item : value->val_arr) inside += (inside.empty() ? "" : ", ") + repr(item);
  for (const auto& [key, member] : value->val_obj)
    inside += (inside.empty() ? "" : ", ") + repr(key) + ": " + repr(member);
  if (is_tuple(value)) return fmt::format("({}{})", inside, value->val_arr.size() == 1 ? "," : "");
  return is_sequence(value) ? fmt::format("[{}]", inside) : fmt::format("{{{}}}", inside);
}

std::string text_of(const Value& value) {
  if (!is_text(value)) fail("a string is needed, not {}", value->type());
  return value->val_str.str();
}

int64_t int_of(const Value& value) {
  if (!is_whole(value)) fail("an integer is needed, not {}", value->type());
  return value->val_int;
}

Values items_of(const Value& value) {
  if (is_sequence(value) || value->is_undefined()) return value->val_arr;
  if (is_lazy(value)) return items_of(resolved(value));
  if (!is_text(value) && !is_dict(value)) fail("{} has no items", value->type());
  Values items;
  const std::string text = value->val_str.str();
  for (const std::string_view character : characters_of(text)) items.push_back(make_text(character));
  for (const auto& member : value->val_obj) items.push_back(member.first);
  return items;
}

bool equal(const Value& left, const Value& right) {
  if (is_whole(left) && is_whole(right)) return left->val_int == right->val_int;
  if (left->is_numeric() && right->is_numeric()) return real_of(left) == real_of(right);
  if (is_sequence(left) && is_sequence(right)) {
    return is_tuple(left) == is_tuple(right) && std::ranges::equal(left->val_arr, right->val_arr, equal);
  }
  if (!is_dict(left) || !is_dict(right)) return left == right || *left == *right;
  if (is_lazy(left) || is_lazy(right)) return left == right || equal(resolved(left), resolved(right));
  return left->val_obj.size() == right->val_obj.size() && std::ranges::all_of(left->val_obj, [&](const auto& member) {
           return right->has_key(member.first) && equal(member.second, right->at(member.first));
         });
}

bool less(const Value& left, const Value& right) {
  if (is_whole(left) && is_whole(right)) return left->val_int < right->val_int;
  if (left->is_numeric() && right->is_numeric()) return real_of(left) < real_of(right);
  if (is_text(left) && is_text(right)) return text_of(left) < text_of(right);
  if (!is_sequence(left) || !is_sequence(right) || is_tuple(left) != is_tuple(right)) {
    fail("{} and {} have no order", left->type(), right->type());
  }
  const auto [one, other] = std::ranges::mismatch(left->val_arr, right->val_arr, equal);
  return other != right->val_arr.end() && (one == left->val_arr.end() || less(*one, *other));
}

bool contains(const Value& whole, const Value& part) {
  if (is_text(whole)) return text_of(whole).find(text_of(part)) != std::string::npos;
  if (is_dict(whole)) return !part->is_undefined() && resolved(whole)->has_key(part);
  return std::ranges::any_of(items_of(whole), [&](const Value& item) { return equal(item, part); });
}

Value arithmetic(char sign, const Value& left, const Value& right) {
  if (left->is_numeric() && right->is_numeric()) {
    if ((sign == '/' || sign == '%') && real_of(right) == 0) fail("division by zero");
    if (sign != '/' && !is_float(left) && !is_float(right)) return whole_arithmetic(sign, int_of(left), int_of(right));
    if (is_whole(left) && is_whole(right)) {  // a double would round the operands
      return make_number(static_cast<double>(static_cast<long double>(left->val_int) / right->val_int));
    }
    return make_number(real_arithmetic(sign, real_of(left), real_of(right)));
  }
  if (sign == '+' && is_text(left) && is_text(right)) return make_text(text_of(left) + text_of(right));
  if (sign == '+' && is_sequence(left) && is_sequence(right) && is_tuple(left) == is_tuple(right)) {
    Values items = left->val_arr;
    items.insert(items.end(), right->val_arr.begin(), right->val_arr.end());
    return sequence_like(left, std::move(items));
  }
  if (sign == '*' && (is_text(left) || is_sequence(left))) return repeated(left, int_of(right));
  if (sign == '*' && (is_text(right) || is_sequence(right))) return repeated(right, int_of(left));
  fail("{} {} {} has no meaning", left->type(), sign, right->type());
}

Value attribute(const Value& whole, const Value& name) {
  const Value method = method_of(whole, name);
  return method ? method : element(whole, name);
}

Value element(const Value& whole, const Value& key) {
  if (whole->is_undefined()) fail("{} is looked up in {}", repr(key), whole->type());
  if (is_lazy(whole)) return element(resolved(whole), key);
  if (is_val<jinja::value_object>(whole) && key->is_immutable() && key->is_hashable()) {
    if (whole->has_key(key)) return whole->at(key);
    if (Value method = method_of(whole, key)) return method;
  } else if (is_whole(key)) {
    const std::string text = whole->val_str.str();
    const std::vector<std::string_view> characters = characters_of(text);
    const int64_t size = is_text(whole) ? std::ssize(characters) : std::ssize(whole->val_arr);
    const int64_t index = key->val_int + (key->val_int < 0 ? size : 0);
    if (index >= 0 && index < size) return is_text(whole) ? make_text(characters[index]) : whole->val_arr[index];
  }
  return mk_val<jinja::value_undefined>();
}

Value slice(const Value& whole, const Value& start, const Value& stop, const Value& step) {
  if (!is_text(whole) && !is_sequence(whole)) fail("{} cannot be sliced", whole->type());
  const std::string text = whole->val_str.str();
  const std::vector<std::string_view> characters = characters_of(text);
  const int64_t size = is_text(whole) ? std::ssize(characters) : std::ssize(whole->val_arr);
  const int64_t stride = is_given(step) ? std::clamp(int_of(step), -size - 1, size + 1) : 1;
  if (stride == 0) fail("a slice's step is zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto place = [&](const Value& bound, bool is_lowest) {
    if (!is_given(bound)) return is_lowest ? lowest : lowest + size;
    return std::clamp(int_of(bound) + (int_of(bound) < 0 ? size : 0), lowest, lowest + size);
  };
  std::string part;
  Values items;
  const int64_t end = place(stop, stride < 0);
  for (int64_t index = place(start, stride > 0); stride > 0 ? index < end : index > end; index += stride) {
    if (is_text(whole)) {
      part += characters[index];
    } else {
      items.push_back(whole->val_arr[index]);
    }
  }
  return is_text(whole) ? make_text(part) : sequence_like(whole, std::move(items));
}

}  // namespace sluice::text::python
