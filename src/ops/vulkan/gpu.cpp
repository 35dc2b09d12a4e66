#include "ops/vulkan/gpu.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "ops/vulkan/launch.h"
#include "platform/shared_library.h"

namespace sluice::ops::vulkan {
namespace {

constexpr const char* kPortabilitySubset = "VK_KHR_portability_subset";

Gpu* opened_gpu = nullptr;

std::set<std::string> names_of(const std::vector<vk::ExtensionProperties>& extensions) {
  std::set<std::string> names;
  for (const vk::ExtensionProperties& extension : extensions) names.emplace(extension.extensionName.data());
  return names;
}

vk::Instance create_instance() {
  const platform::SharedLibrary loader(platform::kVulkanLibrary, "no Vulkan device: Vulkan is not installed");
  const PFN_vkGetInstanceProcAddr find_function = loader.find("vkGetInstanceProcAddr");
  VULKAN_HPP_DEFAULT_DISPATCHER.init(find_function);
  const std::set<std::string> offered = names_of(check(vk::enumerateInstanceExtensionProperties(), "list extensions"));

  // Metal's default of fast math would undo the order of sums that the shaders write.
  constexpr int32_t kNever = 0;
  const vk::LayerSettingEXT no_fast_math{.pLayerName = "MoltenVK",
                                         .pSettingName = "MVK_CONFIG_FAST_MATH_ENABLED",
                                         .type = vk::LayerSettingTypeEXT::eInt32,
                                         .valueCount = 1,
                                         .pValues = &kNever};
  const vk::LayerSettingsCreateInfoEXT settings{.settingCount = 1, .pSettings = &no_fast_math};
  const char* extension = vk::EXTLayerSettingsExtensionName;
  const bool has_settings = offered.contains(extension);
  const vk::ApplicationInfo application{.pApplicationName = "Sluice", .apiVersion = vk::ApiVersion13};
  const auto [result, instance] = vk::createInstance({.pNext = has_settings ? &settings : nullptr,
                                                      .pApplicationInfo = &application,
                                                      .enabledExtensionCount = has_settings ? 1U : 0U,
                                                      .ppEnabledExtensionNames = &extension});
  if (result != vk::Result::eSuccess) fail("no Vulkan device: no driver was found ({})", vk::to_string(result));
  VULKAN_HPP_DEFAULT_DISPATCHER.init(instance);
  return instance;
}

// The largest that the shaders can use. Their subgroups' size is fixed, which takes Vulkan 1.3.
std::optional<MatrixSizes> find_matrices(vk::PhysicalDevice handle, uint32_t subgroup_size) {
  const auto features =
      handle.getFeatures2<vk::PhysicalDeviceFeatures2, vk::PhysicalDeviceVulkan12Features,
                          vk::PhysicalDeviceVulkan13Features, vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>();
  const auto& [core, version12, version13, matrices] = features;
  const auto limits = handle.getProperties2<vk::PhysicalDeviceProperties2, vk::PhysicalDeviceVulkan13Properties>()
                          .get<vk::PhysicalDeviceVulkan13Properties>();
  if (!matrices.cooperativeMatrix || !version12.shaderFloat16 || !version12.vulkanMemoryModelDeviceScope ||
      !version13.computeFullSubgroups || !(limits.requiredSubgroupSizeStages & vk::ShaderStageFlagBits::eCompute)) {
    return std::nullopt;
  }
  std::optional<MatrixSizes> best;
  for (const auto& offer : check(handle.getCooperativeMatrixPropertiesKHR(), "list cooperative matrices")) {
    using enum vk::ComponentTypeKHR;
    const std::array sizes{offer.MSize, offer.NSize, offer.KSize};
    const MatrixSizes found{static_cast<int>(offer.MSize), static_cast<int>(offer.NSize), static_cast<int>(offer.KSize),
                            static_cast<int>(subgroup_size),
                            static_cast<int>(handle.getProperties().limits.maxComputeSharedMemorySize)};
    const auto volume = [](const MatrixSizes& of) { return of.rows * of.columns * of.depth; };
    if (offer.scope == vk::ScopeKHR::eSubgroup && offer.AType == eFloat16 && offer.BType == eFloat16 &&
        offer.CType == eFloat32 && offer.ResultType == eFloat32 &&
        std::ranges::all_of(sizes, [](uint32_t size) { return size == 8 || size == 16; }) &&
        (!best || volume(found) > volume(*best))) {
      best = found;
    }
  }
  return best;
}

std::string first_missing(vk::PhysicalDevice handle, const vk::PhysicalDeviceLimits& limits, bool keeps_nans) {
  const auto features = handle.getFeatures2<vk::PhysicalDeviceFeatures2, vk::PhysicalDeviceVulkan11Features,
                                            vk::PhysicalDeviceVulkan12Features>();
  const auto& [core, version11, version12] = features;
  const std::initializer_list<std::pair<bool, const char*>> needs{
      {core.features.shaderInt64 != 0, "64-bit integers"},
      {version12.bufferDeviceAddress != 0, "buffer addresses"},
      {version11.storageBuffer16BitAccess && version12.storageBuffer8BitAccess, "8-bit and 16-bit storage"},
      {version12.timelineSemaphore != 0, "timeline semaphores"},
      {keeps_nans, "NaNs and infinities"},
      {limits.maxPushConstantsSize >= kArgumentBytes, "256 bytes of push constants"},
      {limits.maxComputeSharedMemorySize >= 32 * 1024, "32 KiB of shared memory"},
      {limits.maxComputeWorkGroupInvocations >= shader::kWorkgroupSize, "workgroups of 256 threads"}};
  const auto* unmet = std::ranges::find(needs, false, [](const auto& need) { return need.first; });
  return unmet == needs.end() ? "" : unmet->second;
}

GpuTraits traits_of(vk::PhysicalDevice handle) {
  GpuTraits traits{handle, handle.getProperties()};
  if (traits.properties.apiVersion < vk::ApiVersion12) {
    traits.missing = "Vulkan 1.2";
    return traits;
  }
  const std::set<std::string> extensions =
      names_of(check(handle.enumerateDeviceExtensionProperties(), "list a GPU's extensions"));
  const auto properties = handle.getProperties2<vk::PhysicalDeviceProperties2, vk::PhysicalDeviceVulkan11Properties,
                                                vk::PhysicalDeviceVulkan12Properties>();
  const auto& [core, version11, version12] = properties;
  traits.driver = fmt::format("{} {}", version12.driverName.data(), version12.driverInfo.data());
  traits.uuid.assign(version11.deviceUUID.begin(), version11.deviceUUID.end());
  traits.missing = first_missing(handle, core.properties.limits, version12.shaderSignedZeroInfNanPreserveFloat32 != 0);
  traits.largest_allocation = version11.maxMemoryAllocationSize;
  traits.has_budget = extensions.contains(vk::EXTMemoryBudgetExtensionName);
  traits.is_portability_subset = extensions.contains(kPortabilitySubset);
  if (extensions.contains(vk::EXTExternalMemoryHostExtensionName)) {
    using Import = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT;
    traits.import_alignment =
        handle.getProperties2<vk::PhysicalDeviceProperties2, Import>().get<Import>().minImportedHostPointerAlignment;
  }
  if (traits.properties.apiVersion < vk::ApiVersion13) return traits;
  using Version13 = vk::PhysicalDeviceVulkan13Properties;
  traits.largest_allocation =
      std::min(traits.largest_allocation,
               handle.getProperties2<vk::PhysicalDeviceProperties2, Version13>().get<Version13>().maxBufferSize);
  if (extensions.contains(vk::KHRCooperativeMatrixExtensionName)) {
    traits.matrices = find_matrices(handle, version11.subgroupSize);
  }
  return traits;
}

GpuTraits choose_gpu(vk::Instance instance, int index) {
  std::vector<GpuTraits> usable;
  std::string refusal = "no driver has a GPU";
  // A loader whose drivers find no GPU fails the call.
  for (const vk::PhysicalDevice handle : instance.enumeratePhysicalDevices().value) {
    GpuTraits traits = traits_of(handle);
    if (traits.missing.empty()) {
      usable.push_back(std::move(traits));
    } else {
      refusal = fmt::format("{} lacks {}", traits.name(), traits.missing);
    }
  }
  if (usable.empty()) fail("no Vulkan device: {}", refusal);
  const auto slowness = [](const GpuTraits& gpu) { return gpu.is_software() ? 2 : gpu.is_integrated() ? 1 : 0; };
  const int best = slowness(*std::ranges::min_element(usable, {}, slowness));
  std::erase_if(usable, [&](const GpuTraits& gpu) { return slowness(gpu) != best; });
  return usable[index % usable.size()];
}

// One that computes, and then one that only copies if there is such. Work on a queue without graphics does not hold up
// the desktop.
std::vector<uint32_t> choose_families(const GpuTraits& gpu) {
  using enum vk::QueueFlagBits;
  const std::vector<vk::QueueFamilyProperties> all = gpu.handle.getQueueFamilyProperties();
  const auto find = [&](vk::QueueFlags with, vk::QueueFlags without) {
    const auto fits = [&](const auto& family) { return (family.queueFlags & (with | without)) == with; };
    return static_cast<uint32_t>(std::ranges::find_if(all, fits) - all.begin());
  };
  std::vector families{find(eCompute, eGraphics)};
  if (families[0] == all.size()) families[0] = find(eCompute, {});
  if (families[0] == all.size()) fail("no Vulkan device: {} has no compute queue", gpu.name());
  const uint32_t copies = find(eTransfer, eCompute | eGraphics | eVideoDecodeKHR | eVideoEncodeKHR);
  if (copies < all.size()) families.push_back(copies);
  return families;
}

vk::Device create_device(const GpuTraits& gpu, const std::vector<uint32_t>& families) {
  std::vector<const char*> extensions;
  if (gpu.has_budget) extensions.push_back(vk::EXTMemoryBudgetExtensionName);
  if (gpu.import_alignment > 0) extensions.push_back(vk::EXTExternalMemoryHostExtensionName);
  if (gpu.is_portability_subset) extensions.push_back(kPortabilitySubset);
  if (gpu.matrices) extensions.push_back(vk::KHRCooperativeMatrixExtensionName);

  const vk::Bool32 for_matrices = gpu.matrices ? vk::True : vk::False;
  vk::PhysicalDeviceCooperativeMatrixFeaturesKHR matrices{.cooperativeMatrix = vk::True};
  vk::PhysicalDeviceVulkan13Features version13{
      .pNext = &matrices, .subgroupSizeControl = vk::True, .computeFullSubgroups = vk::True};
  vk::PhysicalDeviceVulkan12Features version12{.pNext = gpu.matrices ? &version13 : nullptr,
                                               .storageBuffer8BitAccess = vk::True,
                                               .shaderFloat16 = for_matrices,
                                               .timelineSemaphore = vk::True,
                                               .bufferDeviceAddress = vk::True,
                                               .vulkanMemoryModel = for_matrices,
                                               .vulkanMemoryModelDeviceScope = for_matrices};
  const vk::PhysicalDeviceVulkan11Features version11{.pNext = &version12, .storageBuffer16BitAccess = vk::True};
  const vk::PhysicalDeviceFeatures core{.shaderInt64 = vk::True};

  constexpr float kPriority = 0.5F;
  std::vector<vk::DeviceQueueCreateInfo> queues;
  queues.reserve(families.size());
  for (const uint32_t family : families) {
    queues.push_back({.queueFamilyIndex = family, .queueCount = 1, .pQueuePriorities = &kPriority});
  }
  const auto [result, device] =
      gpu.handle.createDevice({.pNext = &version11,
                               .queueCreateInfoCount = static_cast<uint32_t>(queues.size()),
                               .pQueueCreateInfos = queues.data(),
                               .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                               .ppEnabledExtensionNames = extensions.data(),
                               .pEnabledFeatures = &core});
  if (result != vk::Result::eSuccess) fail("no Vulkan device: {} did not open ({})", gpu.name(), vk::to_string(result));
  VULKAN_HPP_DEFAULT_DISPATCHER.init(device);
  return device;
}

}  // namespace

void check(vk::Result result, std::string_view action) {
  if (result == vk::Result::eSuccess) return;
  if (result == vk::Result::eErrorDeviceLost) {
    fail("the GPU was lost while Vulkan tried to {}: its driver has reset it, and the system's log says why", action);
  }
  fail("Vulkan failed to {}: {}", action, vk::to_string(result));
}

Gpu::Gpu(vk::Instance instance, GpuTraits traits)
    : instance_(instance),
      traits_(std::move(traits)),
      families_(choose_families(traits_)),
      device_(create_device(traits_, families_)) {
  for (size_t index = 0; index < families_.size(); ++index) {
    queues_[index].handle = device_.getQueue(families_[index], 0);
    queues_[index].family = families_[index];
  }
  queues_.front().computes = true;
}

Gpu& Gpu::open(int index, bool allow_software) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  static const vk::Instance kInstance = create_instance();
  GpuTraits chosen = choose_gpu(kInstance, index);
  if (chosen.is_software() && !allow_software) fail("no Vulkan device: {} is not a GPU", chosen.name());
  if (opened_gpu == nullptr) opened_gpu = new Gpu(kInstance, chosen);
  if (opened_gpu->traits_.handle != chosen.handle) fail("a process can use only one Vulkan device");
  return *opened_gpu;
}

Gpu& Gpu::current() { return *opened_gpu; }

}  // namespace sluice::ops::vulkan
