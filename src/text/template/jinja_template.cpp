#include "text/template/jinja_template.h"

#include <jinja/parser.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <utility>

#include "base/fail.h"
#include "base/strings.h"
#include "text/template/jinja_python.h"
#include "text/template/jinja_variables.h"

namespace sluice::text {
namespace python {
namespace {

using jinja::cast_stmt, jinja::is_stmt, jinja::mk_val;
using Node = jinja::statement_ptr;
using Nodes = jinja::statements;
using Kind = Builtin::Kind;

constexpr int kMaxMacroDepth = 300;  // about where Python's own limit falls
constexpr auto kFunctions =
    std::to_array<std::string_view>({"dict", "namespace", "raise_exception", "range", "strftime_now"});
constexpr auto kLoopFields = std::to_array<std::string_view>(
    {"first", "index", "index0", "last", "length", "nextitem", "previtem", "revindex", "revindex0"});

// The engine hands a block's text up when the block ends, which loses it on `break` and `continue`. So text goes here.
thread_local std::string* current_output = nullptr;
thread_local int macro_depth = 0;

template <typename T>
class Override {
 public:
  Override(T& place, T value) : place_(place), before_(std::exchange(place, value)) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { place_ = before_; }

 private:
  T& place_;
  T before_;
};

// Runs statements that the Adapter has seen, and returns what they print.
std::string output_of(const jinja::statements& body, jinja::context& context, size_t expected_bytes = 0) {
  std::string output;
  output.reserve(expected_bytes);
  const Override capture(current_output, &output);
  for (const Node& node : body) node->execute(context);
  return output;
}

// A node that runs our code on its children.
class Action final : public jinja::expression {
 public:
  using Code = std::function<Value(const Nodes& children, jinja::context& context)>;

  Action(Nodes children, Code code) : children_(std::move(children)), code_(std::move(code)) {}
  Value execute_impl(jinja::context& context) const override { return code_(children_, context); }

 private:
  Nodes children_;
  Code code_;
};

Node action(size_t position, Nodes children, Action::Code code) {
  Node node = std::make_unique<Action>(std::move(children), std::move(code));
  node->pos = position;
  return node;
}

Nodes nodes_of(auto... nodes) {
  Nodes list;
  (list.push_back(std::move(nodes)), ...);
  return list;
}

// Nothing changes a string or a number, so all threads share it.
Node constant(size_t position, Value value) {
  return action(position, {}, [value = std::move(value)](const Nodes&, jinja::context&) { return value; });
}

Value nothing() {
  thread_local const Value undefined = mk_val<jinja::value_undefined>();
  return undefined;
}

Value run_print(const Nodes& children, jinja::context& context) {
  const Value value = children[0]->execute(context);
  *current_output += str(value);
  return nothing();
}

// The engine would keep what each statement of a loop's body returns, until the loop ends.
Value run_block(const Nodes& body, jinja::context& context) {
  for (const Node& node : body) node->execute(context);
  return nothing();
}

// A variable that `body` sets does not outlast it. The engine would keep it for a loop's next iteration.
Value run_scope(const Nodes& body, jinja::context& context) {
  jinja::context scope(context);
  return run_block(body, scope);
}

Value run_capture(const Nodes& body, jinja::context& context) {
  jinja::context scope(context);
  return make_text(output_of(body, scope));
}

Value run_namespace_check(const Nodes& children, jinja::context& context) {
  Value value = children[0]->execute(context);
  if (is_dict(value)) fail("only a namespace's attributes can be set");
  return value;
}

struct Macro {
  std::string name;
  std::vector<std::string> parameters;
  Nodes defaults;  // null where there is none
  Nodes body;

  // A macro sees the template's top-level variables. The engine would show it its caller's.
  Value call(const jinja::func_args& arguments, const jinja::context& top_level) const {
    const Override depth(macro_depth, macro_depth + 1);
    if (macro_depth > kMaxMacroDepth) fail("macros are nested over {} deep", kMaxMacroDepth);
    Values given(parameters.size());
    size_t next = 0;
    for (const Value& argument : arguments.get_args()) {
      const auto* named = jinja::cast_val<jinja::value_kwarg>(argument);
      const size_t slot = named != nullptr ? std::ranges::find(parameters, named->key) - parameters.begin() : next++;
      if (slot >= given.size() || given[slot]) fail("the macro {} does not take these arguments", name);
      given[slot] = named != nullptr ? named->val : argument;
    }
    jinja::context scope(top_level);
    for (size_t slot = 0; slot < given.size(); ++slot) {
      if (!given[slot]) given[slot] = defaults[slot] ? defaults[slot]->execute(scope) : nothing();
      scope.set_val(parameters[slot], given[slot]);
    }
    return make_text(output_of(body, scope));
  }
};

std::string name_in(const Node& node) {
  const auto* identifier = cast_stmt<jinja::identifier>(node);
  return identifier == nullptr ? "" : identifier->val;
}

struct Signature {
  explicit Signature(const Builtin& builtin) {
    std::istringstream words{std::string(builtin.parameters)};
    for (std::string word; words >> word;) {
      if (word == "*") {
        positional = names.size();
      } else {
        required += word.ends_with('?') ? 0 : 1;
        names.push_back(word.substr(0, word.find('?')));
      }
    }
    positional = std::min(positional, names.size());
  }

  std::vector<std::string> names;
  size_t required = 0;
  size_t positional = SIZE_MAX;
};

// The engine has no way to register a filter or to change a rule of scope, so this edits the syntax tree to run as it
// does in jinja2. It visits every node, so a branch that seldom runs is checked too, and throws Error, with the line,
// at the first construct that is not known to give jinja2's result.
class Adapter {
 public:
  explicit Adapter(const jinja::lexer_result& lexed) : lexed_(lexed) {
    for (size_t index = 0; index + 1 < lexed.tokens.size(); ++index) {
      const jinja::token& token = lexed.tokens[index];
      if (token.t == jinja::token::identifier && token.value == "macro") macros_.insert(lexed.tokens[index + 1].value);
    }
    for (const jinja::token& token : lexed.tokens) check_token(token);
  }

  void adapt_block(Nodes& body) {
    for (Node& node : body) node = statement(std::move(node));
  }

 private:
  [[noreturn]] void refuse(size_t position, std::string_view construct) const {
    const std::string_view before = std::string_view(lexed_.source).substr(0, position);
    fail("line {}: Sluice does not support {}", std::ranges::count(before, '\n') + 1, construct);
  }

  // What the engine's lexer reads otherwise than jinja2's.
  void check_token(const jinja::token& token) const {
    const std::string_view source = std::string_view(lexed_.source).substr(token.pos);
    if (token.t == jinja::token::comment && (token.value.starts_with('+') || token.value.ends_with('+'))) {
      refuse(token.pos, "+ at a comment's edge");
    }
    if (token.t == jinja::token::open_expression && source.starts_with("{{--")) refuse(token.pos, "{{--");
    if (token.t == jinja::token::numeric_literal && source.substr(token.value.size()).find_first_of("eE_xXoObB") == 0) {
      refuse(token.pos, "a number that is not plain digits");
    }
    if (token.t != jinja::token::text || is_blank(token.value)) return;
    std::vector<std::string_view> characters = characters_of(trimmed(token.value));
    for (std::string_view edge : {characters.front(), characters.back()}) {
      if (is_space(take_code(edge))) refuse(token.pos, "a no-break or other unusual space next to a tag");
    }
  }

  Nodes inner_block(Nodes body) {
    const Override nested(at_top_level_, false);
    adapt_block(body);
    return body;
  }

  Node statement(Node node) {
    const size_t position = node->pos;
    if (auto* branch = cast_stmt<jinja::if_statement>(node)) {
      branch->test = expression(std::move(branch->test));
      adapt_block(branch->body);
      adapt_block(branch->alternate);
    } else if (auto* loop = cast_stmt<jinja::for_statement>(node)) {
      adapt_loop(*loop);
    } else if (auto* set = cast_stmt<jinja::set_statement>(node)) {
      adapt_set(*set);
    } else if (auto* macro = cast_stmt<jinja::macro_statement>(node)) {
      return define(*macro);
    } else if (auto* block = cast_stmt<jinja::filter_statement>(node)) {
      Node text = action(position, inner_block(std::move(block->body)), run_capture);
      return action(position, nodes_of(apply_named(Kind::kFilter, std::move(text), std::move(block->filter), false)),
                    run_print);
    } else if (is_stmt<jinja::call_statement>(node)) {
      refuse(position, "{% call %}");
    } else if (is_stmt<jinja::expression>(node)) {
      // Anywhere else, `safe` can make jinja2 escape the text that is added to it.
      auto* filter = cast_stmt<jinja::filter_expression>(node);
      const bool is_safe = filter != nullptr && name_in(filter->filter) == "safe";
      return action(position, nodes_of(expression(std::move(is_safe ? filter->operand : node))), run_print);
    }
    return node;
  }

  void check_target(const Node& target) const {
    const auto is_name = [](const Node& node) { return !name_in(node).empty(); };
    const auto* tuple = cast_stmt<jinja::tuple_literal>(target);
    if (tuple != nullptr ? !std::ranges::all_of(tuple->val, is_name) : !is_name(target)) {
      refuse(target->pos, "assigning to anything but names, or a namespace's attribute");
    }
  }

  void adapt_loop(jinja::for_statement& loop) {
    check_target(loop.loopvar);
    auto* filtered = cast_stmt<jinja::select_expression>(loop.iterable);
    if (filtered != nullptr) filtered->test = expression(std::move(filtered->test));
    Node& items = filtered != nullptr ? filtered->lhs : loop.iterable;
    items = call_builtin(Kind::kFilter, "list", loop.pos, nodes_of(std::move(items)));
    for (Nodes* body : {&loop.body, &loop.default_block}) {
      const int sets_before = sets_;
      *body = inner_block(std::move(*body));
      *body = nodes_of(action(loop.pos, std::move(*body), sets_ > sets_before ? run_scope : run_block));
    }
  }

  void adapt_set(jinja::set_statement& set) {
    auto* member = cast_stmt<jinja::member_expression>(set.assignee);
    if (member != nullptr && !member->computed && !name_in(member->object).empty()) {
      check_target(member->property);
      member->object = action(set.pos, nodes_of(expression(std::move(member->object))), run_namespace_check);
    } else {
      check_target(set.assignee);
      ++sets_;
    }
    set.val = set.val ? expression(std::move(set.val)) : action(set.pos, inner_block(std::move(set.body)), run_capture);
  }

  Node define(jinja::macro_statement& parsed) {
    if (!at_top_level_) refuse(parsed.pos, "a macro that is defined in a loop or in another macro");
    const auto macro =
        std::make_shared<Macro>(Macro{name_in(parsed.name), {}, {}, inner_block(std::move(parsed.body))});
    for (Node& parameter : parsed.args) {
      auto* optional = cast_stmt<jinja::keyword_argument_expression>(parameter);
      macro->parameters.push_back(name_in(optional != nullptr ? optional->key : parameter));
      if (macro->parameters.back().empty()) refuse(parsed.pos, "a macro's parameter that is not a name");
      macro->defaults.push_back(optional != nullptr ? expression(std::move(optional->val)) : nullptr);
    }
    return action(parsed.pos, {}, [macro](const Nodes&, jinja::context& top_level) {
      const auto call = [&top_level, macro](const jinja::func_args& given) { return macro->call(given, top_level); };
      top_level.set_val(macro->name, mk_val<jinja::value_func>(macro->name, call));
      return nothing();
    });
  }

  void adapt_all(auto&... nodes) { ((nodes = expression(std::move(nodes))), ...); }

  // `is_looped` says that the value is only looped over.
  Node expression(Node node, bool is_looped = false) {
    const size_t position = node->pos;
    if (const auto* text = cast_stmt<jinja::string_literal>(node)) return constant(position, make_text(text->val));
    if (const auto* number = cast_stmt<jinja::float_literal>(node)) return constant(position, make_number(number->val));
    if (const auto* name = cast_stmt<jinja::identifier>(node)) return variable(*name);
    if (auto* member = cast_stmt<jinja::member_expression>(node)) return look_up(*member);
    if (is_stmt<jinja::call_expression>(node)) return call(std::move(node), is_looped);
    if (is_stmt<jinja::binary_expression>(node)) return binary(std::move(node));
    if (auto* filter = cast_stmt<jinja::filter_expression>(node)) {
      return apply_named(Kind::kFilter, std::move(filter->operand), std::move(filter->filter), is_looped);
    }
    if (auto* test = cast_stmt<jinja::test_expression>(node)) {
      Node result = apply_named(Kind::kTest, std::move(test->operand), std::move(test->test), false);
      if (!test->negate) return result;
      return call_builtin(Kind::kTest, "false", position, nodes_of(std::move(result)));
    }
    if (auto* unary = cast_stmt<jinja::unary_expression>(node); unary != nullptr && unary->op.value != "not") {
      return action(position, nodes_of(expression(std::move(unary->argument))),
                    [sign = unary->op.value == "-" ? -1 : 1](const Nodes& children, jinja::context& context) {
                      const Value number = children[0]->execute(context);
                      if (!number->is_numeric()) fail("{} has no sign", number->type());
                      return arithmetic('*', number, make_int(sign));
                    });
    }
    adapt_operands(node);
    return node;
  }

  // The nodes that the engine runs as jinja2 does.
  void adapt_operands(Node& node) {
    if (auto* negation = cast_stmt<jinja::unary_expression>(node)) {
      adapt_all(negation->argument);
    } else if (auto* choice = cast_stmt<jinja::ternary_expression>(node)) {
      adapt_all(choice->condition, choice->true_expr, choice->false_expr);
    } else if (auto* option = cast_stmt<jinja::select_expression>(node)) {
      adapt_all(option->lhs, option->test);
    } else if (auto* named = cast_stmt<jinja::keyword_argument_expression>(node)) {
      adapt_all(named->val);
    } else if (auto* list = cast_stmt<jinja::array_literal>(node)) {
      for (Node& item : list->val) adapt_all(item);
    } else if (auto* tuple = cast_stmt<jinja::tuple_literal>(node)) {
      for (Node& item : tuple->val) adapt_all(item);
    } else if (auto* dict = cast_stmt<jinja::object_literal>(node)) {
      for (auto& [key, member] : dict->val) adapt_all(key, member);
    } else if (!is_stmt<jinja::integer_literal>(node) && !is_stmt<Action>(node)) {
      refuse(node->pos, is_stmt<jinja::spread_expression>(node) ? "* before an argument" : "this expression");
    }
  }

  Node variable(const jinja::identifier& identifier) const {
    const std::string& name = identifier.val;
    if (name == "caller" || name == "varargs" || name == "kwargs") refuse(identifier.pos, name);
    if (std::ranges::count(kFunctions, name) == 0) {
      return action(identifier.pos, {},
                    [name](const Nodes&, jinja::context& context) { return context.get_val(name); });
    }
    return action(identifier.pos, {}, [name](const Nodes&, jinja::context& context) {
      const Value found = context.get_val(name);
      return found->is_undefined() ? make_callable() : found;
    });
  }

  Node look_up(jinja::member_expression& member) {
    if (auto* range = cast_stmt<jinja::slice_expression>(member.property)) {
      return call_builtin(Kind::kOperator, "[:]", member.pos,
                          nodes_of(std::move(member.object), std::move(range->start_expr), std::move(range->stop_expr),
                                   std::move(range->step_expr)));
    }
    if (member.computed || is_stmt<jinja::integer_literal>(member.property)) {
      return call_builtin(Kind::kOperator, "[]", member.pos,
                          nodes_of(std::move(member.object), std::move(member.property)));
    }
    const std::string name = name_in(member.property);
    if (name.empty()) refuse(member.pos, "an attribute that is not a name");
    if (name_in(member.object) == "loop" && std::ranges::count(kLoopFields, name) == 0)
      refuse(member.pos, "loop." + name);
    return call_builtin(Kind::kOperator, ".", member.pos,
                        nodes_of(std::move(member.object), constant(member.pos, make_text(name))));
  }

  // The tree keeps no brackets. Whether one closes round `inner` before the operator of `outer`.
  bool is_bracketed(const jinja::binary_expression& inner, const jinja::binary_expression& outer) const {
    int depth = 0;
    auto token = std::ranges::lower_bound(lexed_.tokens, inner.op.pos, {}, &jinja::token::pos);
    for (; token != lexed_.tokens.end() && token->pos < outer.op.pos; ++token) {
      depth += static_cast<int>(token->t == jinja::token::open_paren) -
               static_cast<int>(token->t == jinja::token::close_paren);
    }
    return depth < 0;
  }

  // The engine reads `a + b ~ c` from left to right, and jinja2 as `a + (b ~ c)`.
  void bind_tilde_first(Node& node) const {
    auto* outer = cast_stmt<jinja::binary_expression>(node);
    if (outer == nullptr || outer->op.value != "~") return;
    const auto* first = cast_stmt<jinja::binary_expression>(outer->left);
    if (first == nullptr || is_bracketed(*first, *outer)) return;
    bind_tilde_first(outer->left);
    auto* sum = cast_stmt<jinja::binary_expression>(outer->left);
    if (sum->op.value != "+" && sum->op.value != "-") return;
    Node whole = std::exchange(outer->left, nullptr);
    outer->left = std::move(sum->right);
    sum->right = std::exchange(node, std::move(whole));
  }

  static bool compares(const jinja::token& sign) {
    return sign.t == jinja::token::comparison_binary_operator || sign.value.ends_with("in");
  }

  Node binary(Node node) {
    bind_tilde_first(node);
    auto& pair = *cast_stmt<jinja::binary_expression>(node);
    const std::string& sign = pair.op.value;
    if (sign == "and" || sign == "or") {
      adapt_all(pair.left, pair.right);
      return node;
    }
    const auto* first = cast_stmt<jinja::binary_expression>(pair.left);
    if (first != nullptr && compares(pair.op) && compares(first->op) && !is_bracketed(*first, pair)) {
      refuse(pair.pos, "a chain of comparisons; join them with `and`");
    }
    if (sign == "%" && (is_stmt<jinja::string_literal>(pair.left) || !is_stmt<jinja::integer_literal>(pair.right))) {
      refuse(pair.pos, "% except for the remainder by a whole number; join text with ~");
    }
    return call_builtin(Kind::kOperator, sign, pair.pos, nodes_of(std::move(pair.left), std::move(pair.right)));
  }

  Node call(Node node, bool is_looped) {
    auto& parsed = *cast_stmt<jinja::call_expression>(node);
    if (auto* method = cast_stmt<jinja::member_expression>(parsed.callee); method != nullptr && !method->computed) {
      parsed.args.insert(parsed.args.begin(), std::move(method->object));
      return call_builtin(Kind::kMethod, name_in(method->property), parsed.pos, std::move(parsed.args), is_looped);
    }
    const std::string name = name_in(parsed.callee);
    parsed.callee = macros_.contains(name) ? expression(std::move(parsed.callee)) : function(name, parsed, is_looped);
    for (Node& argument : parsed.args) adapt_all(argument);
    return node;
  }

  // One of the Jinja engine's own global functions.
  Node function(const std::string& name, const jinja::call_expression& parsed, bool is_looped) const {
    if (std::ranges::count(kFunctions, name) == 0)
      refuse(parsed.pos, name.empty() ? "this call" : "the function " + name);
    if (name == "range" && !is_looped) refuse(parsed.pos, "range outside a loop; add `| list`");
    if (name == "strftime_now") {
      const auto* format = parsed.args.size() == 1 ? cast_stmt<jinja::string_literal>(parsed.args[0]) : nullptr;
      const auto has = [&](const char* field) { return format->val.find(field) != std::string::npos; };
      if (format == nullptr || has("%f") || has("%z") || has("%Z") || has("%:"))
        refuse(parsed.pos, "this format of a time");
    }
    const auto code = [engines = jinja::global_builtins().at(name),
                       is_namespace = name == "namespace"](const jinja::func_args& given) {
      jinja::func_args arguments(given.ctx);
      arguments.func_name = given.func_name;
      for (const Value& argument : given.get_args()) arguments.push_back(resolved(argument));
      Value result = engines(arguments);
      if (is_namespace) jinja::cast_val<jinja::value_object>(result)->has_builtins = false;
      return result;
    };
    return constant(parsed.pos, mk_val<jinja::value_func>(name, code));
  }

  // `named` is a filter's or a test's name, or a call of it.
  Node apply_named(Kind kind, Node operand, Node named, bool is_looped) {
    auto* with_arguments = cast_stmt<jinja::call_expression>(named);
    Nodes arguments = with_arguments != nullptr ? std::move(with_arguments->args) : Nodes();
    arguments.insert(arguments.begin(), std::move(operand));
    const std::string name = name_in(with_arguments != nullptr ? with_arguments->callee : named);
    return call_builtin(kind, name, named->pos, std::move(arguments), is_looped);
  }

  static std::string describe(Kind kind, std::string_view name) {
    constexpr std::array kNames = {"operator", "filter", "test", "method"};
    return fmt::format("the {} `{}`", kNames.at(static_cast<size_t>(kind)), name);
  }

  // The filter that `map` applies, or the test of `select`, must be written out, so that it can be checked here.
  void check_named(Kind kind, const Node& name, size_t argument_count) const {
    const auto* text = cast_stmt<jinja::string_literal>(name);
    if (text == nullptr) refuse(name->pos, "a filter or a test that a variable names");
    const Builtin* builtin = find_builtin(kind, text->val);
    if (builtin == nullptr || builtin->is_lazy || Signature(*builtin).required != argument_count) {
      refuse(name->pos, describe(kind, text->val) + " here");
    }
  }

  Node call_builtin(Kind kind, const std::string& name, size_t position, Nodes arguments, bool is_looped = false) {
    const Builtin* builtin = find_builtin(kind, name);
    if (builtin == nullptr) refuse(position, describe(kind, name));
    if (builtin->is_lazy && !is_looped) refuse(position, describe(kind, name) + " outside a loop; add `| list`");

    const Signature signature(*builtin);
    const std::vector<std::string>& names = signature.names;
    Nodes slots(names.size());
    size_t next = 0;
    bool fits = true;
    for (Node& argument : arguments) {
      auto* named = cast_stmt<jinja::keyword_argument_expression>(argument);
      const size_t slot = named != nullptr ? std::ranges::find(names, name_in(named->key)) - names.begin() : next++;
      fits = fits && slot < slots.size() && next <= signature.positional && !slots[slot];
      if (fits) slots[slot] = std::move(named != nullptr ? named->val : argument);
    }
    for (size_t slot = 0; slot < signature.required; ++slot) fits = fits && slots[slot];
    if (!fits) refuse(position, describe(kind, name) + " with these arguments");

    for (size_t slot = 0; slot < slots.size(); ++slot) {
      if (!slots[slot]) continue;
      if (names[slot] == "filter") check_named(Kind::kFilter, slots[slot], 1);
      if (names[slot] == "test") check_named(Kind::kTest, slots[slot], slots.back() ? 2 : 1);
      slots[slot] = expression(std::move(slots[slot]), names[slot] == "items");
    }
    return action(position, std::move(slots), [builtin](const Nodes& children, jinja::context& context) {
      Values values;
      values.reserve(children.size());
      for (const Node& child : children) values.push_back(child ? child->execute(context) : nullptr);
      return builtin->function(values);
    });
  }

  const jinja::lexer_result& lexed_;
  std::set<std::string> macros_;
  bool at_top_level_ = true;
  int sets_ = 0;  // of plain names, so far
};

// The engine reports "... at line 3, column 9 in source:", an excerpt with an arrow under it, then "Error: REASON".
std::string one_line(std::string_view report) {
  constexpr std::string_view kBeforeReason = "\nError: ";
  constexpr std::string_view kRaised = "Jinja Exception: ";
  const size_t line = report.find("line ");
  const size_t end_of_excerpt = report.find(kBeforeReason);
  if (line == report.npos || end_of_excerpt == report.npos) return std::string(report);
  const std::string_view reason = report.substr(end_of_excerpt + kBeforeReason.size());
  if (reason.starts_with(kRaised)) return std::string(reason.substr(kRaised.size()));
  return fmt::format("{}: {}", report.substr(line, report.find(',', line) - line), reason);
}

// The engine's lexer loses a template's first character if only white space parts it from a tag.
std::string with_empty_start(std::string_view source) {
  const std::string_view first = source.substr(std::min(source.find_first_not_of(" \t"), source.size()), 2);
  return std::string(first == "{%" || first == "{#" ? "" : "{{''}}").append(source);
}

}  // namespace
}  // namespace python

struct JinjaTemplate::Impl {
  std::string source;
  jinja::program program;
  // The engine copies every variable into each scope, so only those that the template names are handed to it.
  std::set<std::string> names;
};

JinjaTemplate::JinjaTemplate(std::string_view source, const Edit& edit) {
  auto impl = std::make_unique<Impl>();
  jinja::lexer_result lexed;
  try {
    lexed = jinja::lexer().tokenize(python::with_empty_start(source));
    for (jinja::token& token : lexed.tokens) {
      if (token.t == jinja::token::identifier) impl->names.insert(token.value);
      if (token.t == jinja::token::text || token.t == jinja::token::string_literal) token.value = edit(token.value);
    }
    impl->program = jinja::parse_from_tokens(lexed);
  } catch (const std::exception& error) {
    fail("it does not parse, or has syntax that Sluice does not support: {}", error.what());
  }
  python::Adapter(lexed).adapt_block(impl->program.body);
  impl->source = lexed.source;
  // To the engine these are variables like any other, which a request must not redefine.
  for (const char* literal : {"true", "True", "false", "False", "none", "None"}) impl->names.erase(literal);
  impl_ = std::move(impl);
}

JinjaTemplate::~JinjaTemplate() = default;

std::string JinjaTemplate::render(const Json& variables, std::span<const LazyList> lists) const {
  python::Variables given;
  jinja::context context(impl_->source);
  for (const auto& [name, variable] : variables.get_ref<const Json::object_t&>()) {
    if (impl_->names.contains(name)) context.set_val(name, given.plain(name, variable));
  }
  for (const LazyList& list : lists) {
    const python::Value value = given.lazy(list);
    if (impl_->names.contains(list.name)) context.set_val(list.name, value);
  }
  // Room for the markup round each value, since a string that grows holds its text twice.
  constexpr size_t kMarkupBytesPerValue = 64;
  try {
    return python::output_of(impl_->program.body, context, kMarkupBytesPerValue * given.lazy_values());
  } catch (const std::exception& error) {
    throw Error(python::one_line(error.what()));
  }
}

}  // namespace sluice::text
