// When a low-VRAM plan is chosen, and that the model then takes no more of the GPU than the plan says.

#include "checkpoint/load/open.h"
#include "engine/startup/forwarding_backend.h"
#include "engine/startup/requirements.h"
#include "support/errors.h"
#include "support/labels.h"

namespace sluice::engine {
namespace {

// The CPU as a GPU that counts what is allocated on it.
class CountingBackend final : public ForwardingBackend, private device::Device {
 public:
  uint64_t allocated = 0;

  device::Device& device() override { return *this; }
  void reserve(const ops::OpLimits& limits) override {
    allocated += scratch_bytes(limits);
    ForwardingBackend::reserve(limits);
  }

 private:
  const device::DeviceInfo& info() const override { return info_; }
  uint64_t free_bytes() const override { return UINT64_MAX; }
  device::Buffer allocate(uint64_t bytes) override {
    allocated += bytes;
    return cpu_.allocate(bytes);
  }
  device::Buffer allocate_staging(uint64_t bytes) override { return cpu_.allocate_staging(bytes); }
  device::Pinning pin(std::span<std::byte> memory) override { return cpu_.pin(memory); }
  std::unique_ptr<device::Queue> open_queue() override { return cpu_.open_queue(); }
  std::unique_ptr<device::Event> create_event() override { return cpu_.create_event(); }
  void copy(void* to, const void* from, uint64_t bytes) override { cpu_.copy(to, from, bytes); }
  void copy_now(void* to, const void* from, uint64_t bytes) override { cpu_.copy_now(to, from, bytes); }
  void signal(device::Event& /*event*/) override {}
  void await(device::Event& /*event*/) override {}
  void synchronize() override {}

  device::Device& cpu_ = ForwardingBackend::device();
  device::DeviceInfo info_{.name = "Card", .is_gpu = true};
};

class LowVramPlan : public testing::Test {
 protected:
  EngineRequirements find(uint64_t gpu_bytes, bool unified = false) {
    const Machine machine{"Card", {gpu_bytes, unified}, gpu_bytes, 2 * kGiB};
    return find_engine_requirements(backend_, machine, *checkpoint_, options_);
  }

  CountingBackend backend_;
  EngineOptions options_{.max_num_seqs = 2, .max_num_batched_tokens = 256};
  std::unique_ptr<checkpoint::Checkpoint> checkpoint_ = checkpoint::open_checkpoint("synthetic:tiny");
};

TEST_F(LowVramPlan, IsChosenOnlyInPlaceOfARefusalOrOfAShorterWindow) {
  SLOW_UNDER_SANITIZERS();
  int rescued = 0;
  int usual_plans = 0;
  for (uint64_t bytes = 520 * kMiB; bytes < 1200 * kMiB; bytes += 40 * kMiB) {
    const auto window_with = [&](LowVramUse use) {
      options_.low_vram = use;
      try {
        return memory::plan_memory(find(bytes).memory).window;
      } catch (const memory::DoesNotFit&) {
        return 0;
      }
    };
    const int usual = window_with(LowVramUse::kOff);
    const int chosen = window_with(LowVramUse::kAuto);
    if (usual >= memory::kUsefulWindow && chosen == usual) {
      EXPECT_FALSE(find(bytes).low_vram) << bytes;
      ++usual_plans;
    }
    EXPECT_GE(chosen, usual);
    rescued += chosen > usual ? 1 : 0;
  }
  EXPECT_GT(rescued, 0);
  EXPECT_GT(usual_plans, 0);
}

TEST_F(LowVramPlan, CannotBeForcedWhereItWouldFreeNothing) {
  options_.low_vram = LowVramUse::kOn;
  EXPECT_TRUE(fails_with([&] { find(2 * kGiB, /*unified=*/true); }, {"--low-vram on", "memory of its own"}));
}

TEST_F(LowVramPlan, HasNoLongChunksWhereAnOffloadedPlanDoes) {
  const auto long_chunk_rows = [&] {
    const EngineRequirements required = find(2 * kGiB);
    return planned_limits(*checkpoint_, options_, required, memory::plan_memory(required.memory)).long_chunk_rows;
  };
  options_.max_model_len = 1024;
  options_.gpu_expert_percent = 50;
  EXPECT_EQ(long_chunk_rows(), 16384);
  options_.gpu_expert_percent.reset();
  options_.low_vram = LowVramUse::kOn;
  EXPECT_EQ(long_chunk_rows(), INT_MAX);
}

TEST_F(LowVramPlan, TheModelStaysWithinIt) {
  SLOW_UNDER_SANITIZERS();
  options_.low_vram = LowVramUse::kOn;
  options_.max_model_len = 1024;
  options_.drafter = "synthetic:dspark";
  const EngineRequirements required = find(2 * kGiB);
  const memory::MemoryPlan plan = memory::plan_memory(required.memory);
  model::ModelLimits limits = planned_limits(*checkpoint_, options_, required, plan);
  limits.offload.rates = experts::MissRates{.link = 1};
  model::Model model(backend_, *checkpoint_, limits, 2, {});
  EXPECT_NE(model.cache().host(), nullptr);
  const MemoryUse use = memory::memory_uses(required.memory, plan).front();
  const uint64_t planned = use.dense_bytes + use.expert_bytes + use.lent_bytes + use.cache_bytes + use.scratch_bytes;
  EXPECT_NEAR(backend_.allocated, planned, 0.1 * planned);
  // The store's check of the tensor core comes and goes, and the headroom has its few small arrays.
  EXPECT_LE(backend_.allocated, planned + kMiB);
}

}  // namespace
}  // namespace sluice::engine
