#include "cli/flags/spelling.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/io/file.h"
#include "hub/settings.h"
#include "text/json/json.h"

namespace sluice::cli {
namespace {

const CLI::App& command_named(const CLI::App& app, const std::string& word) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands({})) {
    if (command->check_name(word)) return *command;
    if (!command->get_group().empty()) names.push_back(command->get_name());
  }
  const std::string near = suggestion(word, names);
  throw CLI::ValidationError(fmt::format("there is no command '{}'{}", word,
                                         near.empty() ? fmt::format(": choose {}", fmt::join(names, ", ")) : near));
}

std::vector<std::string> flags_of(const CLI::App& command, const std::string& dashes) {
  std::vector<std::string> names;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back(dashes + name);
  }
  return names;
}

// A word that starts with a dash: NAME[.KEY...][=VALUE].
struct TypedFlag {
  explicit TypedFlag(const std::string& word) : typed(word.substr(0, word.find('='))) {
    static const std::map<std::string, std::string> kShortForms = {
        {"-tp", "--tensor-parallel-size"}, {"-pp", "--pipeline-parallel-size"}, {"-ep", "--enable-expert-parallel"},
        {"-dp", "--data-parallel-size"},   {"-cc", "--compilation-config"},     {"-sc", "--speculative-config"},
        {"-ac", "--attention-config"},     {"-O", "--optimization-level"},      {"-q", "--quantization"}};
    if (typed.size() < word.size()) value = word.substr(typed.size() + 1);
    keys = CLI::detail::split(typed, '.');
    name = keys.front();
    keys.erase(keys.begin());
    std::ranges::replace(name, '_', '-');
    if (name.starts_with("-O") && name.size() == 3) value = std::exchange(name, "-O").substr(2);
    if (const auto found = kShortForms.find(name); found != kShortForms.end()) name = found->second;
  }

  std::string typed;  // without the value, which may be a secret
  std::string name;
  std::vector<std::string> keys;
  std::optional<std::string> value;
};

Json json_or_text(const std::string& value) {
  try {
    return text::parse_json(value, "");
  } catch (const InvalidInput&) {
    return value;
  }
}

void set_member(Json& object, const TypedFlag& flag, const std::string& value) {
  if (flag.keys.size() > text::kMaxJsonDepth) throw CLI::ValidationError(flag.name, "too many keys after dots");
  Json* member = &object;
  for (const std::string& key : flag.keys) {
    if (!member->is_object()) *member = Json::object();
    member = &(*member)[key];
  }
  *member = json_or_text(value);
}

const CLI::Option* option_for(const TypedFlag& flag, const CLI::App& command) {
  const CLI::Option* option = command.get_option_no_throw(flag.name);
  return option != nullptr && (flag.keys.empty() || option->get_type_name() == "JSON") ? option : nullptr;
}

bool takes_value(const CLI::Option& option) { return option.get_items_expected_min() > 0; }

bool takes_several(const std::string& flag) {
  return flag == "--api-key" || flag == "--served-model-name" || flag == "--allowed-media-domains" ||
         flag == "--lora-modules";
}

// Flags that set the same thing have the same subject.
std::string subject_of(const CLI::Option& option) {
  static const std::map<std::string, std::string> kSynonyms = {{"model", "MODEL"},
                                                               {"speculative-config", "drafter"},
                                                               {"uvicorn-log-level", "log-level"},
                                                               {"gpu-memory-utilization", "gpu-memory"}};
  std::string name = option.get_single_name();
  if (name.starts_with("no-")) name.erase(0, 3);
  return kSynonyms.contains(name) ? kSynonyms.at(name) : name;
}

TypedFlag typed_flag_of(const ConfigEntry& entry) {
  return TypedFlag(entry.key.starts_with('-') && entry.key.size() > 1 ? entry.key : "--" + entry.key);
}

// What the shell and YAML's own numbers would have done to the value.
std::string as_typed_in_a_shell(std::string value, const CLI::Option& option) {
  const std::string type = option.get_type_name();
  const char* home = std::getenv("HOME");
  if (value.starts_with("~/") && home != nullptr && type != "NAME") value.replace(0, 1, home);
  if (type == "N") std::erase(value, '_');
  return value;
}

class Speller {
 public:
  explicit Speller(const CLI::App& app) : app_(app), command_(&app) {}

  CommandLine spell(const std::vector<std::string>& words) {
    const auto dashes = read_words(words);
    const std::vector<ConfigEntry> config = read_config();
    if (words.end() - dashes > 1) given_.insert("MODEL");
    settle_further_values(std::ranges::count(config, "--model", flag_of) > 0);
    for (const ConfigEntry& entry : config) add_entry(entry);
    add_dotted_flags();
    if (command_->get_name() != "launch") {
      line_.words.insert(line_.words.end(), dashes, words.end());
    } else if (dashes != words.end()) {
      line_.passed_on.assign(dashes + 1, words.end());
    }
    return std::move(line_);
  }

 private:
  // Words after a flag's first value, each of which may be another value or the model.
  struct FurtherValues {
    std::string flag;
    std::vector<std::string> words;
    size_t place = 0;  // in the line's words, just after the first value
  };

  // Returns where the flags end.
  std::vector<std::string>::const_iterator read_words(const std::vector<std::string>& words) {
    auto word = words.begin();
    for (; word != words.end() && *word != "--"; ++word) {
      if (word->size() < 2 || word->front() != '-') {
        if (command_ == &app_) {
          command_ = &command_named(app_, *word);
        } else {
          given_.insert("MODEL");
        }
        line_.words.push_back(*word);
        continue;
      }
      TypedFlag flag(*word);
      const CLI::Option* option = option_for(flag, *command_);
      if (option == nullptr) {
        throw CLI::ValidationError(
            fmt::format("{} has no flag {}{}{}", command_->get_name(), flag.typed,
                        suggestion(flag.typed, flags_of(*command_, "--")),
                        command_->get_name() == "launch" ? "; the agent's own flags go after --" : ""));
      }
      if (flag.keys.empty()) given_.insert(subject_of(*option));
      if (takes_value(*option) && !flag.value && word + 1 != words.end()) {
        flag.value = *++word;
        if (takes_several(flag.name) && command_->get_option_no_throw("MODEL") != nullptr) {
          const auto end = std::find_if(word + 1, words.end(), [](const auto& next) { return next.starts_with('-'); });
          further_.push_back({flag.name, std::vector(word + 1, end)});
          word = end - 1;
        }
      }
      // A file of flags cannot name another, which tells it from a --config that means something else.
      if (flag.name == "--config" && !option->get_configurable()) config_file_ = flag.value;
      add(flag, *option);
      if (!further_.empty() && further_.back().place == 0) further_.back().place = line_.words.size();
    }
    return word;
  }

  void add(const TypedFlag& flag, const CLI::Option& option) {
    if (!flag.value) {
      line_.words.push_back(flag.name);
    } else if (!flag.keys.empty()) {
      set_member(dotted_[flag.name], flag, *flag.value);
    } else if (takes_value(option)) {
      line_.words.insert(line_.words.end(), {flag.name, *flag.value});
    } else {
      line_.words.push_back(flag.name + "=" + *flag.value);
    }
  }

  // Unless the model is given elsewhere, it is the last of these words that can only be a model, or else the last that
  // could be one. An alias may look like a hub name, so such a name does not replace the config file's model.
  void settle_further_values(bool config_has_model) {
    const auto must_be_model = [](const std::string& word) {
      return word.starts_with('/') || word.starts_with("./") || word.starts_with("../") ||
             word.starts_with("synthetic:");
    };
    while (!further_.empty()) {  // from the last, so that the others' places hold
      const FurtherValues run = std::move(further_.back());
      further_.pop_back();
      const bool is_alias = config_has_model && run.flag == "--served-model-name";
      auto model = std::find_if(run.words.rbegin(), run.words.rend(), must_be_model);
      if (model == run.words.rend()) {
        model = std::find_if(run.words.rbegin(), run.words.rend(), [is_alias](const std::string& word) {
          return checkpoint::is_present(word) || (!is_alias && hub::parse_hub_name(word));
        });
      }
      const bool has_model = model != run.words.rend() && given_.insert("MODEL").second;
      const auto values_end = has_model ? model.base() - 1 : run.words.end();
      std::vector<std::string> spelled;
      for (auto word = run.words.begin(); word != values_end; ++word) spelled.insert(spelled.end(), {run.flag, *word});
      spelled.insert(spelled.end(), values_end, run.words.end());
      line_.words.insert(line_.words.begin() + static_cast<ptrdiff_t>(run.place), spelled.begin(), spelled.end());
    }
  }

  std::vector<ConfigEntry> read_config() const {
    try {
      return config_file_ ? read_config_file(*config_file_) : std::vector<ConfigEntry>();
    } catch (const Error& error) {
      throw CLI::ValidationError("--config", error.what());
    }
  }

  void add_entry(const ConfigEntry& entry) {
    const auto refuse = [&entry](std::string_view complaint) {
      throw CLI::ValidationError(fmt::format("{}: {}", entry.place, complaint));
    };
    TypedFlag flag = typed_flag_of(entry);
    const std::string key = entry.key.substr(0, entry.key.find_first_of("= "));  // the rest may be a secret
    const CLI::Option* option = flag.value ? nullptr : option_for(flag, *command_);
    if (option == nullptr) {
      if (!flag.value && option_for(flag, *app_.get_subcommand("serve")) != nullptr) return;  // so `chat` can share it
      refuse(fmt::format("{} has no flag '{}'{}", command_->get_name(), key,
                         suggestion(flag.name.substr(0, flag.name.find(' ')), flags_of(*command_, ""))));
    }
    if (!option->get_configurable()) refuse(key + " belongs on the command line");
    const auto [earlier, is_new] = in_config_.try_emplace({flag.name, flag.keys}, entry.place);
    if (!is_new) refuse(fmt::format("{} is already set at {}", key, earlier->second));

    // An empty value is often a template's variable that was not set, and must not leave the server open.
    const bool is_empty = entry.kind != ConfigEntry::Kind::kMapping && entry.texts.empty();
    const bool guards =
        flag.name.starts_with("--api-key") || flag.name == "--ssl-certfile" || flag.name == "--ssl-cert-reqs";
    if (is_empty && guards) refuse(key + " has no value; give it one, or remove the line");
    const bool has_port = flag.name == "--uds" && (given_.contains("host") || given_.contains("port"));
    if (is_empty || has_port || given_.contains(subject_of(*option))) return;
    line_.places[flag.name] = entry.place;

    if (!takes_value(*option)) {
      if (!entry.boolean) refuse(key + " must be true or false");
      if (!*entry.boolean) flag.name.insert(2, "no-");
      if (command_->get_option_no_throw(flag.name) != nullptr) add(flag, *option);
      return;
    }
    const std::string type = option->get_type_name();
    const bool is_structured = entry.kind != ConfigEntry::Kind::kScalar;
    std::vector<std::string> values = entry.texts;
    if (is_structured && !(takes_several(flag.name) && entry.kind == ConfigEntry::Kind::kList)) {
      const bool fits = type == (entry.kind == ConfigEntry::Kind::kList ? "LIST" : "JSON");
      if (!fits && !type.empty() && flag.keys.empty()) refuse(key + " takes a single value");
      values = {entry.json};
    }
    if (flag.name == "--api-key") return;  // api_keys_of() reads them, at each reload too
    for (const std::string& value : values) {
      flag.value = as_typed_in_a_shell(value, *option);
      if (flag.keys.empty()) {
        add(flag, *option);
      } else {
        set_member(dotted_in_config_[flag.name], flag, *flag.value);
      }
    }
  }

  void add_dotted_flags() {
    for (const auto& [name, members] : dotted_) {
      Json& merged = dotted_in_config_.try_emplace(name, members).first->second;
      merged.update(members, /*merge_objects=*/true);
    }
    std::vector<std::string>& spelled = line_.words;
    for (auto& [name, members] : dotted_in_config_) {
      if (const auto flag = std::ranges::find(spelled, name); spelled.end() - flag >= 2) {
        Json whole = json_or_text(flag[1]);
        if (!whole.is_object()) throw CLI::ValidationError(name, "must be a JSON object, to have keys set after dots");
        whole.merge_patch(members);
        members = whole;
        spelled.erase(flag, flag + 2);
      }
      spelled.insert(spelled.end(), {name, members.dump(-1, ' ', false, Json::error_handler_t::replace)});
    }
  }

  const CLI::App& app_;
  const CLI::App* command_;
  CommandLine line_;
  std::set<std::string> given_;  // the subjects of the command line, which wins
  std::vector<FurtherValues> further_;
  std::optional<std::string> config_file_;
  std::map<std::pair<std::string, std::vector<std::string>>, std::string> in_config_;
  std::map<std::string, Json> dotted_, dotted_in_config_;
};

}  // namespace

std::string CommandLine::locate(const std::string& complaint) const {
  const auto place = places.find(complaint.substr(0, complaint.find_first_of(": ")));
  return place == places.end() ? complaint : place->second + ": " + complaint;
}

CommandLine respell(const CLI::App& app, const std::vector<std::string>& words) {
  const auto dashes = std::ranges::find(words, "--");
  if (std::count(words.begin(), dashes, "--help") + std::count(words.begin(), dashes, "-h") > 0) return {words};
  return Speller(app).spell(words);
}

std::string flag_of(const ConfigEntry& entry) { return typed_flag_of(entry).name; }

}  // namespace sluice::cli
