#include "cli/model/hub_model.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <iterator>
#include <system_error>

#include "base/fail.h"
#include "base/input_file.h"
#include "base/log.h"
#include "base/units.h"
#include "checkpoint/config/config.h"
#include "checkpoint/gguf/source.h"
#include "checkpoint/schema/publications.h"
#include "cli/terminal/progress_bar.h"
#include "hub/gguf_choice.h"
#include "hub/snapshot.h"
#include "platform/events.h"
#include "platform/process.h"

namespace sluice::cli {
namespace {

using FileFilter = std::function<bool(const hub::HubFile&)>;

std::vector<hub::HubFile> files_where(hub::Snapshot& snapshot, const FileFilter& filter) {
  std::vector<hub::HubFile> chosen;
  std::ranges::copy_if(snapshot.files(), std::back_inserter(chosen), filter);
  return chosen;
}

bool is_licence(const hub::HubFile& file) { return file.path.starts_with("LICEN") && file.bytes < kMiB; }

bool is_read_by_sluice(const hub::HubFile& file) {
  return file.path.ends_with(".safetensors") || file.path.ends_with(".json") || file.path.ends_with(".jinja");
}

// Why Sluice cannot serve it, as far as its config tells.
std::optional<std::string> objection_to(const hub::Snapshot& snapshot) {
  const std::filesystem::path config = snapshot.folder() / "config.json";
  if (!checkpoint::is_present(config)) return "it has no config.json";
  try {
    checkpoint::parse_model_config(read_text_file(config), "config.json");
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

void note_licence(hub::Snapshot& snapshot, bool has_minimax_architecture) {
  constexpr std::string_view kCredit = "Built with MiniMax M3";
  const std::string terms = fmt::format(
      "commercial use must show \"{}\" and notify MiniMax, and needs its written permission above $20M of yearly "
      "revenue; some uses are prohibited",
      kCredit);
  const std::vector<hub::HubFile> licences = files_where(snapshot, is_licence);
  for (const hub::HubFile& licence : licences) {
    const std::filesystem::path path = snapshot.folder() / licence.path;
    const checkpoint::File file(path, checkpoint::File::Mode::kRead);  // in any encoding
    const bool is_minimax = file.read_string(0, file.size()).find(kCredit) != std::string::npos;
    log_info(fmt::format("licence: {}read {}", is_minimax ? terms + "; " : "", path.string()));
  }
  if (!licences.empty()) return;
  log_info(has_minimax_architecture
               ? "licence: the model has no licence file; if it derives from MiniMax's weights, " + terms
               : "licence: the model has no licence file; its card may give the terms");
}

enum class IfUnsupported { kRefuse, kWarn, kIgnore };

void fetch_with_progress(hub::Snapshot& snapshot, const std::vector<hub::HubFile>& files) {
  uint64_t bytes = 0;
  for (const hub::HubFile& file : files) bytes += file.bytes;
  log_info(fmt::format("{} at {:.8}: {} files, {}; {} to fetch", snapshot.name().text(), snapshot.commit(),
                       files.size(), format_bytes(bytes),
                       std::ranges::count_if(files, [&](const auto& file) { return !snapshot.has(file); })));
  ProgressBar bar("downloading");
  snapshot.fetch(files, bar.callback());
  snapshot.remember();
}

bool has_all(const hub::Snapshot& snapshot, const std::vector<hub::HubFile>& files) {
  return std::ranges::all_of(files, [&](const hub::HubFile& file) { return snapshot.has(file); });
}

// A GGUF's shapes are in its parts, so before those are here a plan can be made only for a set whose types are known.
std::optional<std::string> model_like(const hub::Snapshot& snapshot, const hub::GgufChoice& set) {
  const auto format = checkpoint::published_gguf_format(snapshot.name().repository, set.quantisation);
  return format ? std::optional("synthetic:full:" + *format) : std::nullopt;
}

// Returns the path of the first part. That comes before the others, since it says what model this is.
std::string fetch_gguf(hub::Snapshot& snapshot, const hub::GgufChoice& set, IfUnsupported if_unsupported,
                       const DownloadApproval& approve = {}) {
  const std::filesystem::path first = snapshot.folder() / set.files.front().path;
  if (has_all(snapshot, set.files)) {
    snapshot.fetch({}, {});  // stores the listing
    snapshot.remember();
    return first;
  }
  if (const auto like = model_like(snapshot, set); like && approve) approve(*like);
  snapshot.fetch(files_where(snapshot, is_licence), {});
  note_licence(snapshot, true);
  if (if_unsupported == IfUnsupported::kRefuse && !snapshot.has(set.files.front())) {
    fetch_with_progress(snapshot, {set.files.front()});
  }
  if (if_unsupported == IfUnsupported::kRefuse) checkpoint::gguf::check_first_part(first);
  fetch_with_progress(snapshot, set.files);
  return first;
}

// The config and the licence come first, so that a wrong name costs no more than they do.
void fetch_everything(hub::Snapshot& snapshot, IfUnsupported if_unsupported, const DownloadApproval& approve = {}) {
  snapshot.fetch(files_where(snapshot, [](const auto& file) { return file.path == "config.json" || is_licence(file); }),
                 {});
  const std::optional<std::string> objection = objection_to(snapshot);
  if (objection && if_unsupported != IfUnsupported::kIgnore) {
    const std::string message = fmt::format("Sluice cannot serve {}: {}", snapshot.name().text(), *objection);
    if (if_unsupported == IfUnsupported::kRefuse) throw Error(message);
    log_warning(message);
  }
  if (approve) {
    snapshot.fetch(files_where(snapshot, [](const auto& file) { return file.path == "dspark/config.json"; }), {});
    approve(snapshot.folder());
  }
  note_licence(snapshot, !objection);
  fetch_with_progress(snapshot, snapshot.files());
}

hub::Snapshot open_remembered(const hub::HubName& name) {
  const hub::HubSettings settings = hub::read_hub_settings();
  try {
    return {settings, name, hub::Snapshot::Commit::kRemembered, platform::throw_if_stopped};
  } catch (const Interrupted&) {
    throw;
  } catch (const Error& error) {
    fail("there is no folder '{}', and {}", name.text(), error.what());
  }
}

// Older clients leave no listing. If the hub cannot give one either, what they fetched is taken to be enough.
bool can_list(hub::Snapshot& snapshot) {
  try {
    snapshot.files();
    return true;
  } catch (const Interrupted&) {
    throw;
  } catch (const Error& error) {
    if (!snapshot.name().quantisation.empty() || !checkpoint::is_present(snapshot.folder() / "config.json")) throw;
    log_info(fmt::format("using the cached files, with no listing to compare them with ({})", error.what()));
    return false;
  }
}

std::string find_whole(const std::string& model, IfUnsupported if_unsupported, const DownloadApproval& approve = {}) {
  const std::optional<hub::HubName> name = as_hub_name(model);
  if (!name) return model;
  hub::Snapshot snapshot = open_remembered(*name);
  if (!can_list(snapshot)) return snapshot.folder();
  if (const auto set = hub::choose_gguf(*name, snapshot.files()))
    return fetch_gguf(snapshot, *set, if_unsupported, approve);
  const std::vector<hub::HubFile> needed = files_where(snapshot, is_read_by_sluice);
  if (!needed.empty() && has_all(snapshot, needed)) {
    snapshot.fetch({}, {});  // stores the listing
    snapshot.remember();
  } else {
    fetch_everything(snapshot, if_unsupported, approve);
  }
  return snapshot.folder();
}

std::vector<hub::HubFile> hash_snapshot(hub::Snapshot& snapshot) {
  ProgressBar bar("hashing");
  std::vector<hub::HubFile> damaged = snapshot.find_damaged(bar.callback());
  for (const hub::HubFile& file : damaged) log_warning(fmt::format("{} is damaged", file.path));
  return damaged;
}

}  // namespace

std::optional<hub::HubName> as_hub_name(const std::string& model) {
  return checkpoint::is_present(model) ? std::nullopt : hub::parse_hub_name(model);
}

std::string find_model(const std::string& model, const DownloadApproval& approve) {
  return find_whole(model, IfUnsupported::kRefuse, approve);
}

std::string find_drafter(const std::string& drafter) { return find_whole(drafter, IfUnsupported::kIgnore); }

std::string find_model_files(const std::string& model, std::initializer_list<std::string_view> paths) {
  const std::optional<hub::HubName> name = as_hub_name(model);
  if (!name) return model;
  hub::Snapshot snapshot = open_remembered(*name);
  if (can_list(snapshot)) {
    if (const auto set = hub::choose_gguf(*name, snapshot.files())) {
      if (has_all(snapshot, set->files)) return snapshot.folder() / set->files.front().path;
      if (const auto like = model_like(snapshot, *set)) return *like;
      fail("the types of {} are not known before it is downloaded: run `sluice pull {}` first", model, model);
    }
    const auto is_asked = [&](const hub::HubFile& file) { return std::ranges::count(paths, file.path) > 0; };
    snapshot.fetch(files_where(snapshot, is_asked), {});
    snapshot.remember();
  }
  return snapshot.folder();
}

std::string pull_model(const hub::HubName& name, bool verify) {
  hub::Snapshot snapshot(hub::read_hub_settings(), name, hub::Snapshot::Commit::kNewest, platform::throw_if_stopped);
  if (verify) {
    for (const hub::HubFile& file : hash_snapshot(snapshot)) snapshot.discard(file);
  }
  if (const auto set = hub::choose_gguf(name, snapshot.files()))
    return fetch_gguf(snapshot, *set, IfUnsupported::kWarn);
  fetch_everything(snapshot, IfUnsupported::kWarn);
  return snapshot.folder();
}

std::string verify_cached_model(const hub::HubName& name) {
  hub::Snapshot snapshot = open_remembered(name);
  if (const size_t damaged = hash_snapshot(snapshot).size(); damaged > 0) {
    fail("{} of the files differ from the hub's: `sluice pull --verify {}` fetches them again", damaged, name.text());
  }
  return fmt::format("all {} match the hub's hashes for {}",
                     files_where(snapshot, [&](const auto& file) { return snapshot.has(file); }).size(),
                     snapshot.commit());
}

std::string find_pocket_model() {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::path prefix = platform::program_path().parent_path().parent_path();
  const fs::path installed = prefix / "share/sluice/pocket";
  const fs::path in_checkout = prefix.parent_path() / "models/pocket";
  for (const fs::path& folder : {installed, in_checkout}) {
    if (fs::is_directory(folder, error)) return folder.string();
  }
  fail("no MODEL was given, and the pocket model is in neither {} nor {}; give a checkpoint's folder",
       installed.string(), in_checkout.string());
}

bool is_pocket_model(const checkpoint::Checkpoint& checkpoint) {
  // Its config's "_name_or_path".
  return checkpoint.read_file("config.json").value_or("").find(R"("sluice-pocket")") != std::string::npos;
}

}  // namespace sluice::cli
