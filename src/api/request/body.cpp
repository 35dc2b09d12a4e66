#include "api/request/body.h"

#include <fmt/format.h>

#include "base/digest.h"
#include "base/log.h"

namespace sluice::api {
namespace {

constexpr size_t kMaxSaltBytes = 1024;

}  // namespace

Field open_body(const ApiRequest& request) {
  return Field::parse_body(request.body, [memory = request.memory](uint64_t bytes) { memory->reserve(bytes); });
}

void close_body(const ApiRequest& request, const Field& body, std::string_view api) {
  for (const std::string& warning : request.model.unknown_fields.warnings_for(body, api)) log_warning(warning);
  request.memory->keep(body.kept_bytes());
}

NamedAdapter check_model_name(const std::string& name, const ServedModel& model) {
  if (NamedAdapter adapter = model.adapters.find(name); adapter.loaded || model.has_name(name)) return adapter;
  std::string known = fmt::format("'{}'", model.name);
  for (const NamedAdapter& adapter : model.adapters.all()) known += ", " + in_quotes(adapter.name);
  throw ApiError(404, fmt::format("the model {} does not exist; this server has {}", in_quotes(name), known),
                 "model_not_found", "model");
}

NamedAdapter check_model_name(const Field& body, const ServedModel& model) {
  const Field name = body["model"];
  return name && !name.string().empty() ? check_model_name(name.string(), model) : NamedAdapter{};
}

// A client's salt is UTF-8, which has no byte 0xFF. So no salt equals a key's value, even on a server without keys that
// opens the same cache folder later.
std::string read_cache_salt(const Field& body, const ApiRequest& request) {
  const Field field = body["cache_salt"];
  std::string salt = field ? field.string_within(kMaxSaltBytes) : "";
  if (request.cache_scope.empty()) return salt;
  return '\xFF' + to_hex(Digester().text(request.cache_scope).text(salt).finish());
}

}  // namespace sluice::api
