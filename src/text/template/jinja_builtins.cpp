#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "base/fail.h"
#include "text/template/jinja_python.h"

namespace sluice::text::python {
namespace {

bool is_cased(int code) { return utf8proc_tolower(code) != code || utf8proc_toupper(code) != code; }

// Marks, modifiers and the punctuation inside words: what Unicode's rule for a final sigma looks past.
bool is_case_ignorable(int code) {
  constexpr std::array kCategories = {UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME, UTF8PROC_CATEGORY_CF,
                                      UTF8PROC_CATEGORY_LM, UTF8PROC_CATEGORY_SK};
  return std::ranges::count(kCategories, utf8proc_category(code)) > 0 ||
         std::u32string_view(U"'.:\u00B7\u0387\u2018\u2019").find(static_cast<char32_t>(code)) != std::u32string::npos;
}

bool starts_cased(std::string_view text) {
  while (!text.empty()) {
    if (const int code = take_code(text); !is_case_ignorable(code)) return is_cased(code);
  }
  return false;
}

std::string lower(std::string_view text) {
  std::string out;
  bool after_cased = false;
  while (!text.empty()) {
    const char byte = text.front();
    const int code = take_code(text);
    if (code < 0) {
      out += byte;
    } else if (code == U'İ') {
      out += "i\u0307";
    } else {
      append_code(out, code == U'Σ' && after_cased && !starts_cased(text) ? int{U'ς'} : utf8proc_tolower(code));
    }
    if (!is_case_ignorable(code)) after_cased = is_cased(code);
  }
  return out;
}

// A letter whose capital is several, as with ß, also folds to several.
std::string upper(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const char byte = text.front();
    const int code = take_code(text);
    if (code < 0) {
      out += byte;
      continue;
    }
    std::array<utf8proc_int32_t, 4> folded{};
    const auto count = utf8proc_decompose_char(code, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
    const bool expands = count > 1 && utf8proc_category(code) != UTF8PROC_CATEGORY_LU;
    for (const int part : expands ? std::span<const int>(folded).first(count) : std::span(&code, 1)) {
      append_code(out, utf8proc_toupper(part));
    }
  }
  return out;
}

Value strip(std::string_view text, const Value& chars, bool left, bool right) {
  const std::string set = is_given(chars) ? text_of(chars) : "";
  size_t start = left ? text.size() : 0;
  size_t end = right ? 0 : text.size();
  for (std::string_view rest = text; !rest.empty();) {
    const size_t at = text.size() - rest.size();
    const int code = take_code(rest);
    const size_t next = text.size() - rest.size();
    if (is_given(chars) ? set.find(text.substr(at, next - at)) != std::string::npos : is_space(code)) continue;
    start = std::min(start, at);
    end = std::max(end, next);
  }
  return make_text(text.substr(start, std::max(start, end) - start));
}

// Takes the run of spaces, or of other characters, from the front.
std::string_view take_run(std::string_view& text, bool spaces) {
  const std::string_view whole = text;
  for (std::string_view rest = text; !rest.empty() && is_space(take_code(rest)) == spaces;) text = rest;
  return whole.substr(0, whole.size() - text.size());
}

Values split(std::string_view text, const Value& given_separator, int64_t splits_left) {
  Values pieces;
  if (is_given(given_separator)) {
    const std::string separator = text_of(given_separator);
    if (separator.empty()) fail("split needs a separator that is not empty");
    for (size_t end = text.find(separator); end != text.npos && splits_left-- != 0; end = text.find(separator)) {
      pieces.push_back(make_text(text.substr(0, end)));
      text.remove_prefix(end + separator.size());
    }
    pieces.push_back(make_text(text));
    return pieces;
  }
  for (take_run(text, /*spaces=*/true); !text.empty(); take_run(text, /*spaces=*/true)) {
    pieces.push_back(make_text(splits_left-- == 0 ? std::exchange(text, {}) : take_run(text, /*spaces=*/false)));
  }
  return pieces;
}

int64_t limit_of(const Value& count) { return is_given(count) ? std::max<int64_t>(int_of(count), -1) : -1; }

Value replace(std::string_view text, std::string_view old, std::string_view replacement, int64_t left) {
  std::string out;
  for (size_t at = text.find(old); at != text.npos && left-- != 0; at = text.find(old)) {
    out.append(text.substr(0, at)).append(replacement);
    text.remove_prefix(at + old.size());
    if (!old.empty()) continue;
    if (text.empty()) break;
    const std::string_view before = text;
    take_code(text);
    out += before.substr(0, before.size() - text.size());
  }
  return make_text(out.append(text));
}

Value has_affix(const Values& given, bool at_start) {
  const std::string text = text_of(given[0]);
  const Values affixes = jinja::is_val<jinja::value_tuple>(given[1]) ? given[1]->val_arr : Values{given[1]};
  return make_bool(std::ranges::any_of(affixes, [&](const Value& affix) {
    return at_start ? text.starts_with(text_of(affix)) : text.ends_with(text_of(affix));
  }));
}

Value find(const Values& given) {
  const std::string text = text_of(given[0]);
  const size_t at = text.find(text_of(given[1]));
  return make_int(at == text.npos ? -1 : std::ssize(characters_of(std::string_view(text).substr(0, at))));
}

// json.dumps(), with the arguments of transformers' `tojson`.
class JsonWriter {
 public:
  explicit JsonWriter(const Values& given) : ascii_only_(is_set(given[1])), sort_keys_(is_set(given[4])) {
    if (const Value& indent = given[2]; is_given(indent)) {
      indent_ = is_text(indent) ? text_of(indent) : std::string(std::max<int64_t>(int_of(indent), 0), ' ');
      comma_ = ",";
    }
    if (const Value& separators = given[3]; is_given(separators)) {
      comma_ = text_of(element(separators, make_int(0)));
      colon_ = text_of(element(separators, make_int(1)));
    }
    write(given[0]);
  }

  const std::string& text() const { return out_; }

  void write(const Value& item) {
    if (item->is_none()) {
      out_ += "null";
    } else if (jinja::is_val<jinja::value_bool>(item)) {
      out_ += item->as_bool() ? "true" : "false";
    } else if (item->is_numeric()) {
      out_ += str(item);
    } else if (is_text(item)) {
      write_string(text_of(item));
    } else if (jinja::is_val<jinja::value_array>(item)) {
      write_list('[', item->as_array(), ']', [&](const Value& element) { write(element); });
    } else if (is_dict(item)) {
      write_object(resolved(item)->as_ordered_object());
    } else {
      fail("tojson cannot write {}", item->type());
    }
  }

 private:
  using Member = std::pair<Value, Value>;

  void write_object(std::vector<Member> members) {
    if (sort_keys_) std::ranges::sort(members, less, &Member::first);
    write_list('{', members, '}', [&](const Member& member) {
      const bool is_word = member.first->is_none() || jinja::is_val<jinja::value_bool>(member.first);
      write_string(is_word ? lower(member.first->is_none() ? "null" : str(member.first)) : str(member.first));
      out_ += colon_;
      write(member.second);
    });
  }

  void write_list(char open, const auto& items, char close, const auto& write_item) {
    out_ += open;
    ++depth_;
    for (const auto& item : items) {
      if (&item != &items.front()) out_ += comma_;
      break_line();
      write_item(item);
    }
    --depth_;
    if (!items.empty()) break_line();
    out_ += close;
  }

  void break_line() {
    if (!indent_) return;
    out_ += '\n';
    for (int i = 0; i < depth_; ++i) out_ += *indent_;
  }

  void write_string(std::string_view text) {
    constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
    constexpr std::string_view kEscapes = "\"\\bfnrt";
    out_ += '"';
    while (!text.empty()) {
      const std::string_view before = text;
      const int code = take_code(text);
      if (const size_t index = kEscaped.find(before[0]); index != std::string_view::npos) {
        out_ += {'\\', kEscapes[index]};
      } else if (ascii_only_ && code > 0xFFFF) {
        out_ += fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
      } else if ((ascii_only_ && code > '~') || (code >= 0 && code < ' ')) {
        out_ += fmt::format("\\u{:04x}", code);
      } else {
        out_ += before.substr(0, before.size() - text.size());
      }
    }
    out_ += '"';
  }

  bool ascii_only_;
  bool sort_keys_;
  std::optional<std::string> indent_;
  std::string comma_ = ", ";
  std::string colon_ = ": ";
  int depth_ = 0;
  std::string out_;
};

Value checked_dict(const Value& value) {
  if (!is_dict(value)) fail("a dict is needed, not {}", value->type());
  return resolved(value);
}

Values pairs_of(const Value& value) {
  const Value dict = checked_dict(value);
  Values pairs;
  for (const auto& member : dict->val_obj) pairs.push_back(jinja::mk_val<jinja::value_tuple>(member));
  return pairs;
}

Value values_of(const Values& given) {
  const Value dict = checked_dict(given[0]);
  Values values;
  for (const auto& member : dict->val_obj) values.push_back(member.second);
  return make_list(std::move(values));
}

Value get(const Values& given) {
  if (const Value dict = checked_dict(given[0]); contains(dict, given[1])) return dict->at(given[1]);
  return given[2] ? given[2] : jinja::mk_val<jinja::value_none>();
}

Value dictsort(const Values& given) {
  Values pairs = pairs_of(given[0]);
  std::ranges::stable_sort(pairs, less, [](const Value& pair) {
    const Value& key = pair->val_arr[0];
    return is_text(key) ? make_text(lower(text_of(key))) : key;
  });
  return make_list(std::move(pairs));
}

Value length(const Values& given) {
  return make_int(is_text(given[0]) ? std::ssize(characters_of(text_of(given[0]))) : std::ssize(items_of(given[0])));
}

// `path` is null, an index, or keys and indexes parted by dots.
Value follow(Value item, const Value& path) {
  if (!is_given(path)) return item;
  if (!is_text(path)) return element(item, path);
  for (const Value& step : split(text_of(path), make_text("."), -1)) {
    const std::string key = text_of(step);
    const bool is_index = !key.empty() && key.find_first_not_of("0123456789") == key.npos;
    item = element(item, is_index ? make_int(std::stoll(key)) : step);
  }
  return item;
}

Value join(const Value& items, std::string_view separator, const auto& text_of_item) {
  std::string text;
  std::string_view before;
  for (const Value& item : items_of(items)) text.append(std::exchange(before, separator)).append(text_of_item(item));
  return make_text(text);
}

Value apply(Builtin::Kind kind, const Value& name, Values arguments) {
  const Builtin& builtin = *find_builtin(kind, text_of(name));
  arguments.resize(std::ranges::count(builtin.parameters, ' ') + 1);
  return builtin.function(arguments);
}

Value map(const Values& given) {
  if (!given[1] == !given[2]) fail("map needs either a filter or an attribute");
  Values items = is_set(given[0]) ? items_of(given[0]) : Values();
  for (Value& item : items) item = given[1] ? apply(Builtin::Kind::kFilter, given[1], {item}) : follow(item, given[2]);
  return make_list(std::move(items));
}

// `given` ends with a test's name and its argument.
Value select(const Values& given, const Value& path, bool wanted) {
  const Value& test = given[given.size() - 2];
  Values items = is_set(given[0]) ? items_of(given[0]) : Values();
  std::erase_if(items, [&](const Value& item) {
    const Value part = follow(item, path);
    return is_set(test ? apply(Builtin::Kind::kTest, test, {part, given.back()}) : part) != wanted;
  });
  return make_list(std::move(items));
}

Value or_default(const Values& given) {
  if (!given[0]->is_undefined() && (!is_set(given[2]) || is_set(given[0]))) return given[0];
  return given[1] ? given[1] : make_text("");
}

Value is_iterable(const Values& given) {
  const Value& value = given[0];
  return make_bool(is_text(value) || is_dict(value) || jinja::is_val<jinja::value_array>(value) ||
                   value->is_undefined());
}

bool is_boolean(const Value& value) { return jinja::is_val<jinja::value_bool>(value); }
Value are_equal(const Values& given) { return make_bool(equal(given[0], given[1])); }
Value are_unequal(const Values& given) { return make_bool(!equal(given[0], given[1])); }
Value is_in(const Values& given) { return make_bool(contains(given[1], given[0])); }

template <char kSign>
Value calculate(const Values& given) {
  return arithmetic(kSign, given[0], given[1]);
}

template <int kRemainder>
Value has_parity(const Values& given) {
  return make_bool(equal(arithmetic('%', given[0], make_int(2)), make_int(kRemainder)));
}

constexpr auto kOperators = std::to_array<Builtin>({
    {"+", "a b", calculate<'+'>},
    {"-", "a b", calculate<'-'>},
    {"*", "a b", calculate<'*'>},
    {"/", "a b", calculate<'/'>},
    {"%", "a b", calculate<'%'>},
    {"~", "a b", [](const Values& a) { return make_text(str(a[0]) + str(a[1])); }},
    {"==", "a b", are_equal},
    {"!=", "a b", are_unequal},
    {"<", "a b", [](const Values& a) { return make_bool(less(a[0], a[1])); }},
    {">", "a b", [](const Values& a) { return make_bool(less(a[1], a[0])); }},
    {"<=", "a b", [](const Values& a) { return make_bool(!less(a[1], a[0])); }},
    {">=", "a b", [](const Values& a) { return make_bool(!less(a[0], a[1])); }},
    {"in", "a items", is_in},
    {"not in", "a items", [](const Values& a) { return make_bool(!contains(a[1], a[0])); }},
    {".", "a name", [](const Values& a) { return attribute(a[0], a[1]); }},
    {"[]", "a key", [](const Values& a) { return element(a[0], a[1]); }},
    {"[:]", "a start? stop? step?", [](const Values& a) { return slice(a[0], a[1], a[2], a[3]); }},
});

constexpr auto kFilters = std::to_array<Builtin>({
    {"count", "items", length},
    {"d", "value default_value? boolean?", or_default},
    {"default", "value default_value? boolean?", or_default},
    {"dictsort", "value", dictsort},
    {"first", "items", [](const Values& a) { return element(make_list(items_of(a[0])), make_int(0)); }},
    {"items", "value", [](const Values& a) { return make_list(a[0]->is_undefined() ? Values() : pairs_of(a[0])); },
     true},
    {"join", "items d? attribute?",
     [](const Values& a) {
       return join(a[0], a[1] ? str(a[1]) : "", [&](const Value& item) { return str(follow(item, a[2])); });
     }},
    {"last", "items", [](const Values& a) { return element(make_list(items_of(a[0])), make_int(-1)); }},
    {"length", "items", length},
    {"list", "items", [](const Values& a) { return make_list(items_of(a[0])); }},
    {"lower", "s", [](const Values& a) { return make_text(lower(str(a[0]))); }},
    {"map", "items filter? * attribute?", map, true},
    {"reject", "items test? other?", [](const Values& a) { return select(a, nullptr, false); }, true},
    {"rejectattr", "items path test? other?", [](const Values& a) { return select(a, a[1], false); }, true},
    {"replace", "s old new count?",
     [](const Values& a) { return replace(str(a[0]), str(a[1]), str(a[2]), limit_of(a[3])); }},
    {"reverse", "items", [](const Values& a) { return slice(make_list(items_of(a[0])), {}, {}, make_int(-1)); }, true},
    {"select", "items test? other?", [](const Values& a) { return select(a, nullptr, true); }, true},
    {"selectattr", "items path test? other?", [](const Values& a) { return select(a, a[1], true); }, true},
    {"string", "value", [](const Values& a) { return make_text(str(a[0])); }},
    {"tojson", "x ensure_ascii? indent? separators? sort_keys?",
     [](const Values& a) { return make_text(JsonWriter(a).text()); }},
    {"trim", "value chars?", [](const Values& a) { return strip(str(a[0]), a[1], true, true); }},
    {"upper", "s", [](const Values& a) { return make_text(upper(str(a[0]))); }},
});

constexpr auto kTests = std::to_array<Builtin>({
    {"!=", "a b", are_unequal},
    {"==", "a b", are_equal},
    {"boolean", "value", [](const Values& a) { return make_bool(is_boolean(a[0])); }},
    {"defined", "value", [](const Values& a) { return make_bool(!a[0]->is_undefined()); }},
    {"eq", "a b", are_equal},
    {"equalto", "a b", are_equal},
    {"even", "value", has_parity<0>},
    {"false", "value", [](const Values& a) { return make_bool(is_boolean(a[0]) && !is_set(a[0])); }},
    {"float", "value", [](const Values& a) { return make_bool(is_float(a[0])); }},
    {"in", "value items", is_in},
    {"integer", "value",
     [](const Values& a) { return make_bool(a[0]->is_numeric() && !is_boolean(a[0]) && !is_float(a[0])); }},
    {"iterable", "value", is_iterable},
    {"mapping", "value", [](const Values& a) { return make_bool(is_dict(a[0])); }},
    {"ne", "a b", are_unequal},
    {"none", "value", [](const Values& a) { return make_bool(a[0]->is_none()); }},
    {"number", "value", [](const Values& a) { return make_bool(a[0]->is_numeric()); }},
    {"odd", "value", has_parity<1>},
    {"sequence", "value", is_iterable},
    {"string", "value", [](const Values& a) { return make_bool(is_text(a[0])); }},
    {"true", "value", [](const Values& a) { return make_bool(is_boolean(a[0]) && is_set(a[0])); }},
    {"undefined", "value", [](const Values& a) { return make_bool(a[0]->is_undefined()); }},
});

constexpr auto kMethods = std::to_array<Builtin>({
    {"endswith", "self suffix", [](const Values& a) { return has_affix(a, /*at_start=*/false); }},
    {"find", "self sub", find},
    {"get", "self key default?", get},
    {"items", "self", [](const Values& a) { return make_list(pairs_of(a[0])); }, true},
    {"join", "self items", [](const Values& a) { return join(a[1], text_of(a[0]), text_of); }},
    {"keys", "self", [](const Values& a) { return make_list(items_of(checked_dict(a[0]))); }, true},
    {"lower", "self", [](const Values& a) { return make_text(lower(text_of(a[0]))); }},
    {"lstrip", "self chars?", [](const Values& a) { return strip(text_of(a[0]), a[1], true, false); }},
    {"replace", "self old new count?",
     [](const Values& a) { return replace(text_of(a[0]), text_of(a[1]), text_of(a[2]), limit_of(a[3])); }},
    {"rstrip", "self chars?", [](const Values& a) { return strip(text_of(a[0]), a[1], false, true); }},
    {"split", "self sep? maxsplit?",
     [](const Values& a) { return make_list(split(text_of(a[0]), a[1], limit_of(a[2]))); }},
    {"startswith", "self prefix", [](const Values& a) { return has_affix(a, /*at_start=*/true); }},
    {"strip", "self chars?", [](const Values& a) { return strip(text_of(a[0]), a[1], true, true); }},
    {"upper", "self", [](const Values& a) { return make_text(upper(text_of(a[0]))); }},
    {"values", "self", values_of, true},
});

}  // namespace

const Builtin* find_builtin(Builtin::Kind kind, std::string_view name) {
  constexpr std::array<std::span<const Builtin>, 4> kTables = {kOperators, kFilters, kTests, kMethods};
  const std::span<const Builtin> table = kTables.at(static_cast<size_t>(kind));
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

}  // namespace sluice::text::python
