#include "ops/cuda/overlap.h"

#include <gtest/gtest.h>

namespace sluice::ops {
namespace {

// Queues operations on addresses that are never read.
class Overlap : public testing::Test {
 protected:
  static constexpr int kRows = 3;

  LinearArgs matmul(int input, int out, int out_stride = 128, WeightFormat format = WeightFormat::kMxfp8) {
    return {
        .input = {at(input), kRows, 128}, .weights = {{format, 128, 128}}, .out = {at(out), kRows, 128, out_stride}};
  }
  bool beside(const LinearArgs& args) { return end(tracker_.begin_linear(args, queued_)); }
  void route(int picks) {
    tracker_.begin_route({.picks = {reinterpret_cast<int32_t*>(at(picks)), kRows, 4}}, queued_);
    end(false);
  }
  ExpertMlpArgs experts(int input) {
    const MatrixShape shape{WeightFormat::kMxfp8, 128, 128};
    return {.rows = kRows, .input = at(input), .picks_per_row = 1, .slots = plan_.whole(), .shape = {shape, shape}};
  }
  bool settled(const ExpertMlpArgs& args) { return end(tracker_.begin_experts(args, queued_)); }
  bool settled(int input) { return settled(experts(input)); }
  bool post(int input) { return end(tracker_.begin_post(experts(input), queued_)); }
  void receive() {
    tracker_.begin_receive(queued_);
    end(false);
  }
  void collect() {
    tracker_.begin_collect({.device = {.plan = plan_}});
    end(false);
  }
  bool down_settled() {
    ExpertMlpArgs args = experts(0);
    args.part = ExpertPart::kDown;
    args.slots = plan_.down();
    return settled(args);
  }
  Bf16* at(int index) { return memory_.data() + index; }

  uint64_t queued_ = 0;

 private:
  bool end(bool result) {
    tracker_.end_at(++queued_);
    return result;
  }

  std::vector<Bf16> memory_ = std::vector<Bf16>(8000);
  std::array<const std::byte*, ExpertPlan::size(1)> words_{};
  ExpertPlan plan_{words_.data(), 1};
  cuda::OverlapTracker tracker_;
};

TEST_F(Overlap, TheSharedExpertRunsBesideRoutingAndTheExpertsReadAhead) {
  EXPECT_FALSE(beside(matmul(0, 1000)));
  route(2000);
  EXPECT_TRUE(beside(matmul(0, 3000)));
  EXPECT_FALSE(beside(matmul(3000, 4000)));
  EXPECT_TRUE(settled(0));
}

TEST_F(Overlap, TheMissReportKeepsNothingWaiting) {
  beside(matmul(0, 1000));
  route(2000);
  EXPECT_TRUE(post(0));
  EXPECT_TRUE(beside(matmul(0, 3000)));
  beside(matmul(3000, 4000));
  receive();
  EXPECT_TRUE(settled(0));
  collect();
  EXPECT_TRUE(down_settled());
}

TEST_F(Overlap, TheMissReportWaitsForWhatMayStillBeWritten) {
  beside(matmul(0, 1000));
  EXPECT_FALSE(post(1000));
  beside(matmul(0, 1000));
  ++queued_;
  receive();
  EXPECT_FALSE(settled(0));
  collect();
  route(2000);
  EXPECT_FALSE(down_settled());
}

TEST_F(Overlap, ExpertsKeepTheirActivationsApartFromTheMatmulBesideThem) {
  for (const auto& [inner, apart] : {std::pair(3000, false), {4000, false}, {5000, true}}) {
    beside(matmul(3000, 4000));
    ExpertMlpArgs args = experts(0);
    args.inner = at(inner);
    EXPECT_EQ(settled(args), apart) << inner;
  }
}

TEST_F(Overlap, MatmulsMayWriteOtherColumnsOfOneArray) {
  for (const auto& [column, apart] : {std::pair(128, true), {127, false}, {129, false}, {-128, true}, {256, false}}) {
    ++queued_;
    beside(matmul(0, 1000, 256));
    EXPECT_EQ(beside(matmul(0, 1000 + column, 256)), apart) << column;
  }
}

TEST_F(Overlap, AnyDoubtMakesAMatmulWait) {
  const auto after = [&](const LinearArgs& first, const std::function<void()>& between, const LinearArgs& second) {
    ++queued_;
    beside(first);
    between();
    return beside(second);
  };
  const LinearArgs first = matmul(0, 1000);
  const LinearArgs second = matmul(0, 3000);
  ASSERT_TRUE(after(first, [] {}, second));
  EXPECT_FALSE(after(first, [&] { ++queued_; }, second)) << "unknown work";
  EXPECT_FALSE(after(first, [&] { route(3100); }, second)) << "routing writes where it does";
  EXPECT_FALSE(after(first, [&] { route(100); }, second)) << "routing writes its input";
  EXPECT_FALSE(after(first, [&] { beside(matmul(0, 5000)); }, second)) << "a third at once";
  EXPECT_FALSE(after(first, [] {}, matmul(1000, 3000))) << "another input";
  EXPECT_FALSE(after(matmul(0, 1000, 128, WeightFormat::kTrellis), [] {}, second)) << "rotations";
}

TEST_F(Overlap, ExpertsWaitForWhatMayStillBeWritten) {
  beside(matmul(0, 1000));
  EXPECT_FALSE(settled(1000));
  beside(matmul(0, 1000));
  route(2000);
  EXPECT_FALSE(settled(0));
  beside(matmul(0, 1000));
  beside(matmul(0, 3000));
  EXPECT_FALSE(settled(0));
}

}  // namespace
}  // namespace sluice::ops
