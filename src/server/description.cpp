#include "server/description.h"

#include "api/rollout/routes.h"
#include "api/wire.h"
#include "server/page.h"

namespace sluice::server {

std::string version_json(std::string_view /*root_path*/) { return api::to_text({{"version", SLUICE_VERSION}}); }

std::string trainer_version_json() {
  return api::to_text({{"version", api::kFollowedVllmVersion}, {"sluice_version", SLUICE_VERSION}});
}

std::string openapi_json(std::string_view root_path) {
  Json description = Json::parse(embedded_file("openapi.json")->text);
  description["info"]["version"] = SLUICE_VERSION;
  description["servers"][0]["url"] = root_path.empty() ? "/" : root_path;
  return api::to_text(description);
}

}  // namespace sluice::server
