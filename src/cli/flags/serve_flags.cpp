#include "cli/flags/serve_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <map>
#include <string_view>

#include "api/openai/conversation.h"
#include "api/prompt/media_parts.h"
#include "api/request/reply_options.h"
#include "base/fail.h"
#include "base/log.h"
#include "base/log_fields.h"
#include "checkpoint/config/json.h"
#include "cli/flags/engine_flags.h"
#include "cli/flags/rollout_flags.h"
#include "cli/flags/spelling.h"
#include "cli/flags/values.h"

namespace sluice::cli {
namespace {

constexpr const char* kKeyVariable = "SLUICE_API_KEY";

// vLLM's flags take a JSON list, which this reads too.
std::vector<std::string> split_list(std::string_view list) {
  std::vector<std::string> entries;
  constexpr std::string_view kBetween = "\", ";
  if (list.starts_with('[') && list.ends_with(']')) list = list.substr(1, list.size() - 2);
  for (size_t start = list.find_first_not_of(kBetween); start != std::string_view::npos;) {
    const size_t end = list.find_first_of(kBetween, start);
    entries.emplace_back(list.substr(start, end - start));
    start = list.find_first_not_of(kBetween, end);
  }
  return entries;
}

void add_list(CLI::App& command, const std::string& flag, std::vector<std::string>& entries, const std::string& help) {
  command
      .add_option_function<std::string>(
          flag, [&entries](const std::string& list) { entries = split_list(list); },
          help + ", parted by commas, or * (default: none)")
      ->check(complaint_if_empty)
      ->type_name("LIST");
}

// For Option::check: refuses a value for which `read` throws an Error.
CLI::Validator readable_by(void (*read)(const std::string& json)) {
  const auto complaint = [read](const std::string& json) -> std::string {
    try {
      read(json);
      return {};
    } catch (const Error& error) {
      return error.what();
    }
  };
  return {complaint, ""};
}

// Takes uvicorn's levels too. Flags are read in the order of adding, so this one goes before any that log.
CLI::Option* add_log_level_flag(CLI::App& command, const std::string& flag) {
  static const std::map<std::string, LogLevel> levels = {{"trace", LogLevel::kInfo},  {"debug", LogLevel::kInfo},
                                                         {"info", LogLevel::kInfo},   {"warning", LogLevel::kWarning},
                                                         {"error", LogLevel::kError}, {"critical", LogLevel::kError}};
  return command
      .add_option_function<std::string>(flag, [](const std::string& name) { set_log_level(levels.at(name)); })
      ->transform(CLI::IsMember(levels, CLI::ignore_case).description(""))
      ->type_name("LEVEL");
}

void add_log_flags(CLI::App& command) {
  const auto set_format = [](const std::string& format) {
    if (format != "text" && format != "json") refuse_choice("--log-format", format, {"text", "json"});
    if (format == "json") log_as_json();
  };
  offer_choices(command.add_option_function<std::string>("--log-format", set_format, "text (the default) or json"),
                {"text", "json"})
      ->type_name("FORMAT");
  offer_choices(add_log_level_flag(command, "--log-level"), {"info", "warning", "error"})
      ->description("info, warning or error (default: info)");
  add_log_level_flag(command, "--uvicorn-log-level")->group("");
}

// It goes into a header and into JSON as it is.
void add_root_path_flag(CLI::App& command, std::string& root_path) {
  const auto read = [&root_path](const std::string& path) {
    const auto is_plain = [](unsigned char letter) {
      return std::isalnum(letter) != 0 || std::string_view("/-._~").find(letter) != std::string_view::npos;
    };
    if (!std::ranges::all_of(path, is_plain) || path.find("//") != std::string::npos) {
      throw CLI::ValidationError("--root-path", fmt::format("expected a path such as /llm, not '{}'", path));
    }
    root_path = path.starts_with('/') ? path : '/' + path;
    if (root_path.ends_with('/')) root_path.pop_back();
  };
  command.add_option_function<std::string>("--root-path", read, "The path under which a proxy serves it, such as /llm")
      ->type_name("PREFIX");
}

void add_tls_flags(CLI::App& command, ServeOptions& options) {
  using Demand = server::TlsOptions::ClientCertificate;
  server::TlsOptions& tls = options.tls;
  CLI::Option* certificate = add_nonempty(command, "--ssl-certfile", "FILE", tls.certificate_file,
                                          "Serve HTTPS with this certificate chain; SIGHUP reads it again");
  add_nonempty(command, "--ssl-keyfile", "FILE", tls.key_file, "Its private key (default: in the same file)")
      ->needs(certificate);
  add_nonempty(command, "--ssl-ca-certs", "FILE", tls.authorities_file, "The authorities of clients' certificates")
      ->needs(certificate);
  add_choice<Demand>(command, "--ssl-cert-reqs", tls.client_certificate,
                     {{"0", Demand::kNone}, {"1", Demand::kOptional}, {"2", Demand::kRequired}},
                     "A client's certificate is ignored (0, the default), optional (1) or required (2)")
      ->type_name("N");
  add_nonempty(command, "--ssl-ciphers", "CIPHERS", tls.ciphers, "OpenSSL's list of those for TLS 1.2")
      ->needs(certificate);
  command.add_flag("--enable-ssl-refresh", options.refreshes_tls, "Read those files again whenever they change")
      ->needs(certificate);
}

void add_repetition_flag(CLI::App& command, text::RepetitionRule& rule) {
  const std::string flag = "--default-repetition-detection";
  const auto read = [flag, &rule](const std::string& json) {
    try {
      rule = api::read_repetition_rule(api::Field::parse_body(json));
    } catch (const Error& error) {
      throw CLI::ValidationError(flag, error.what());
    }
    // A mistyped key would otherwise leave it off.
    if (rule.max_pattern_size == 0) throw CLI::ValidationError(flag, "max_pattern_size must be at least 1");
  };
  command
      .add_option_function<std::string>(
          flag, read, R"(End replies that loop, such as {"max_pattern_size": 200, "min_count": 30} (default: off))")
      ->type_name("JSON");
}

void add_media_flags(CLI::App& command, media::MediaOptions& options) {
  const std::string flag = "--limit-mm-per-prompt";
  const auto read = [flag, &options](const std::string& text) {
    try {
      api::read_media_counts(text, options);
    } catch (const Error& error) {
      throw CLI::ValidationError(flag, error.what());
    }
  };
  command
      .add_option_function<std::string>(
          flag, read,
          fmt::format(
              R"(The most in a request; 0 for both leaves out the vision tower (default: {{"image": {}, "video": {}}}))",
              options.most_images, options.most_videos))
      ->type_name("JSON");
  static const std::map<std::string, media::ResizeRule> rules = {{"aligned", media::ResizeRule::kAligned},
                                                                 {"area", media::ResizeRule::kArea},
                                                                 {"long-side", media::ResizeRule::kLongSide}};
  command
      .add_option_function<std::string>(
          "--resize-rule", [&options](const std::string& name) { options.rule = rules.at(name); },
          "How pictures are sized: aligned, long-side or area (default: aligned for M3.1, long-side for M3)")
      ->check(CLI::IsMember(rules).description(""))
      ->type_name("RULE");
  offer_choices(command.get_option("--resize-rule"), {"aligned", "area", "long-side"});
  add_size(
      command, "--media-memory", options.memory,
      fmt::format("The most host memory for decoded images and videos (default: {})", format_bytes(options.memory)));
  command.add_flag("--fetch-media", options.fetching.public_hosts,
                   "Fetch images and videos from http(s) URLs that have public addresses");
  command
      .add_option_function<std::vector<std::string>>(
          "--allowed-media-domains",
          [&options](const std::vector<std::string>& lists) {
            for (const std::string& list : lists) {
              for (const std::string& host : split_list(list)) options.fetching.allowed_hosts.push_back(host);
            }
          },
          "Hosts to fetch media from, even at private addresses, parted by commas (default: none)")
      ->allow_extra_args(false)
      ->type_name("LIST");
}

}  // namespace

void add_model_flags(CLI::App& command, ModelOptions& options) {
  add_nonempty(command, "--config", "FILE", options.config_file, "A YAML file of flags; the command line wins")
      ->configurable(false);
  add_log_flags(command);
  add_nonempty(command, "MODEL", "", options.model,
               "A checkpoint's folder, a Hugging Face name (ORG/NAME[@REVISION]), or random weights: "
               "synthetic:tiny, synthetic:slice or synthetic:full (default: Pocket, a small demonstration model)");
  command.add_option("--chat-template", options.template_path, "A Jinja file to use instead of the checkpoint's")
      ->check(CLI::Validator(CLI::ExistingFile).description(""))
      ->type_name("FILE");
  command
      .add_option("--default-chat-template-kwargs", options.template_variables,
                  R"(Template variables for requests that omit them, such as {"thinking_mode": "enabled"})")
      ->check(readable_by([](const std::string& json) { api::read_chat_defaults(json); }))
      ->type_name("JSON");
  command
      .add_option("--default-reasoning-effort", options.effort,
                  "low, medium, high, xhigh or max, for requests that name none (default: no effort is named)")
      ->check(CLI::IsMember(std::vector<std::string>(text::kEfforts.begin(), text::kEfforts.end())).description(""))
      ->type_name("EFFORT");
  offer_choices(command.get_option("--default-reasoning-effort"), {text::kEfforts.begin(), text::kEfforts.end()});
  add_repetition_flag(command, options.repetition);
  command
      .add_option("--hf-overrides", options.overrides.model,
                  R"(Changes to config.json, such as {"rope_scaling": {"rope_type": "yarn", "factor": 2}})")
      ->check(readable_by([](const std::string& json) { const checkpoint::JsonFile checked(json, "its value"); }))
      ->type_name("JSON");
  command
      .add_option("--override-generation-config", options.overrides.generation,
                  R"(Changes to generation_config.json, such as {"temperature": 0.7, "max_new_tokens": 8192})")
      ->check(readable_by([](const std::string& json) { checkpoint::parse_generation_overrides(json, "its value"); }))
      ->type_name("JSON");
  command.add_flag_callback(
      "--language-model-only", [&options] { options.media.most_images = options.media.most_videos = 0; },
      "Leave out the vision tower, and take no images or videos");
  add_engine_flags(command, options.engine);
  add_vllm_flags(command, options);
}

void add_serve_flags(CLI::App& command, ServeOptions& options) {
  add_nonempty(command, "--host", "HOST", options.host, "Address to listen on (default: 127.0.0.1)");
  add_count(command, "--port", options.port, 0, 65535, "Port to listen on; 0 picks a free one (default: 8000)");
  add_nonempty(command, "--uds", "FILE", options.socket_file, "Listen on this Unix socket instead");
  add_root_path_flag(command, options.root_path);
  add_nonempty(command, "--served-model-name", "NAME", options.served_names,
               "The names that clients may use, one or more (default: the folder's)")
      ->allow_extra_args(false);
  add_nonempty(command, "--api-key", "KEY", options.api_keys,
               "Require a key; takes one or more (default: $SLUICE_API_KEY)")
      ->allow_extra_args(false);
  add_nonempty(command, "--api-key-file", "FILE", options.api_key_file,
               "Require one of this file's keys, one on each line; SIGHUP reads it again");
  add_tls_flags(command, options);
  add_list(command, "--allowed-origins", options.allowed_origins, "Web pages that may call the server");
  add_list(command, "--allowed-hosts", options.allowed_hosts, "Public names that may reach it without a key");
  add_count(command, "--max-queued-requests", options.max_queued, 0, 1'000'000,
            fmt::format("How many may wait for a slot before the answer is 429 (default: {})", options.max_queued));
  add_count(command, "--shutdown-timeout", options.shutdown_seconds, 0, 86'400,
            fmt::format("Time for requests to finish after a stop signal (default: {})", options.shutdown_seconds))
      ->type_name("SECONDS");
  add_nonempty(command, "--routing-trace", "FILE", options.engine.routing_trace,
               "Record the router's picks and scores in a new file, for replay; implies --enforce-eager");
  add_media_flags(command, options.media);
  add_rollout_flags(command, options);
  add_model_flags(command, options);
}

std::optional<server::ApiKeys> api_keys_of(const ServeOptions& options) {
  server::ApiKeys keys;
  for (const std::string& key : options.api_keys) keys.add(key, "--api-key");
  if (options.api_keys.empty() && options.config_file) {
    for (const ConfigEntry& entry : read_config_file(*options.config_file)) {
      if (flag_of(entry) != "--api-key") continue;
      if (entry.texts.empty()) fail("{}: api-key holds no key", entry.place);
      for (const std::string& key : entry.texts) keys.add(key, entry.place);
    }
  }
  if (options.api_key_file) keys.add_file(*options.api_key_file);
  if (keys.size() == 0) {
    const char* lines = std::getenv(kKeyVariable);
    if (lines == nullptr) {
      if (std::getenv("VLLM_API_KEY") != nullptr) {
        log_warning(fmt::format("VLLM_API_KEY is not read, so no key is needed; set {} instead", kKeyVariable));
      }
      return std::nullopt;
    }
    keys.add_lines(lines, kKeyVariable);
  }
  return keys;
}

}  // namespace sluice::cli
