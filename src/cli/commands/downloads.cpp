// `pull`, `list` and `rm`, which keep the Hugging Face cache.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <memory>

#include "base/fail.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/units.h"
#include "cli/commands/commands.h"
#include "cli/model/hub_model.h"
#include "cli/terminal/terminal.h"
#include "hub/cached_models.h"
#include "platform/events.h"

namespace sluice::cli {
namespace {

hub::HubName hub_name_in(const std::string& argument) {
  const std::optional<hub::HubName> name = hub::parse_hub_name(argument);
  if (!name)
    throw CLI::ValidationError("NAME", fmt::format("expected ORG/NAME or ORG/NAME@REVISION, not '{}'", argument));
  return *name;
}

std::string revisions_text(const hub::CachedModel& model) {
  std::vector<std::string> texts;
  for (const hub::CachedRevision& revision : model.revisions) {
    std::vector<std::string> notes = revision.refs;
    if (revision.is_partial) notes.emplace_back("partial");
    texts.push_back(revision.commit.substr(0, 8) + (notes.empty() ? "" : fmt::format(" ({})", fmt::join(notes, ", "))));
  }
  return without_controls(fmt::format("{}", fmt::join(texts, ", ")));
}

void list_downloads() {
  const std::filesystem::path cache = hub::read_hub_settings().cache;
  const std::vector<hub::CachedModel> models = hub::list_cached_models(cache);
  if (models.empty())
    return log_info(fmt::format("there are no models in {}; `sluice pull` fetches one", cache.string()));
  size_t width = 4;
  for (const hub::CachedModel& model : models) width = std::max(width, model.repository.size());
  fmt::print("{:<{}}  {:>10}  {}\n", "NAME", width, "SIZE", "REVISIONS");
  for (const hub::CachedModel& model : models) {
    fmt::print("{:<{}}  {:>10}  {}\n", model.repository, width, format_bytes(model.bytes), revisions_text(model));
  }
  flush_results();
}

bool is_confirmed(const std::string& question) {
  std::cerr << question << " [y/N] ";
  std::string answer;
  std::getline(std::cin, answer);
  answer = in_lower_case(trimmed(answer));
  return answer == "y" || answer == "yes";
}

void remove_download(const std::string& argument, bool is_sure) {
  const bool whole = argument.find('@') == std::string::npos;
  if (const hub::HubName name = hub_name_in(argument); !name.quantisation.empty()) {
    fail("rm cannot delete one set of GGUF files: `sluice rm {}` deletes all that were fetched", name.repository);
  }
  const hub::Removal removal(hub::read_hub_settings().cache, hub_name_in(argument), whole);
  const std::string size = format_bytes(removal.bytes());
  if (!is_sure && isatty(STDIN_FILENO) == 1 && !is_confirmed(fmt::format("Delete {} ({})?", argument, size))) {
    fail("nothing was deleted");
  }
  removal.carry_out();
  log_info(fmt::format("removed {}, which had {}", argument, size));
}

}  // namespace

void add_download_commands(CLI::App& app) {
  struct Arguments {
    std::string name;
    bool verify = false;
    bool is_sure = false;
  };
  const auto arguments = std::make_shared<Arguments>();

  CLI::App& pull = *app.add_subcommand("pull", "Download a model into the Hugging Face cache, and print its folder");
  pull.add_option("NAME", arguments->name, "ORG/NAME, with :QUANT for a set of GGUF files, or @REVISION")
      ->required()
      ->type_name("");
  pull.add_flag("--verify", arguments->verify, "Hash what is already cached too, and fetch again what is damaged");
  pull.callback([arguments] {
    const hub::HubName name = hub_name_in(arguments->name);
    platform::catch_stop_signals();
    fmt::print("{}\n", pull_model(name, arguments->verify));
  });

  app.add_subcommand("list", "List the models in the Hugging Face cache")->callback(list_downloads);

  CLI::App& remove = *app.add_subcommand("rm", "Delete a model from the Hugging Face cache");
  remove.add_option("NAME", arguments->name, "ORG/NAME for all of it, or ORG/NAME@REVISION")->required()->type_name("");
  remove.add_flag("-y,--yes", arguments->is_sure, "Do not ask first, even at a terminal");
  remove.callback([arguments] { remove_download(arguments->name, arguments->is_sure); });
}

}  // namespace sluice::cli
