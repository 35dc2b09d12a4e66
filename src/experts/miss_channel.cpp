#include "experts/miss_channel.h"

#include <thread>

namespace sluice::experts {
namespace {

// A layer's usual length. After it the polling thread offers its core to others between looks.
constexpr double kEagerSeconds = 200e-6;
constexpr double kSpinSeconds = std::chrono::duration<double>(kMissSpin).count();

const ops::DividedExpert* divided_expert(const ops::MissReportArgs& layer) {
  return !layer.work.is_adapted() && layer.work.shape.divides() ? layer.device.plan.divided() : nullptr;
}

// The experts that the device computes whole, from its own memory or over the link.
void run_whole_experts(ops::Backend& backend, const ops::MissReportArgs& layer) {
  ops::ExpertMlpArgs args = layer.work;
  args.slots = layer.device.plan.whole();
  args.beside_lanes = !layer.alone;
  args.divided = divided_expert(layer);
  if (args.divided != nullptr) args.inner = layer.device.inner;
  backend.expert_mlp(args);
}

// The down projections of the experts whose gate and up the CPU computed.
void run_down_projections(ops::Backend& backend, const ops::MissReportArgs& layer) {
  ops::ExpertMlpArgs args = layer.work;
  args.part = ops::ExpertPart::kDown;
  args.input = layer.device.inner;
  args.slots = layer.device.plan.down();
  args.divided = divided_expert(layer);
  backend.expert_mlp(args);
}

// Its thread never calls the device's driver, which may be blocked for as long as a kernel waits for an answer. The
// thread spins during a step and sleeps soon after.
class PollingChannel final : public MissChannel {
 public:
  PollingChannel(ops::Backend& backend, ExpertCache& cache, std::deque<MissHandler>& handlers)
      : backend_(backend), cache_(cache), lanes_(handlers.begin(), handlers.end()), thread_([this] { poll(); }) {}
  ~PollingChannel() override {
    state_ = State::kStopping;
    state_.notify_one();
    thread_.join();
  }
  PollingChannel(const PollingChannel&) = delete;
  PollingChannel& operator=(const PollingChannel&) = delete;

  bool can_be_captured() const override { return true; }

  void begin_step(int lanes) override {
    alone_ = lanes == 1;
    lanes_left_ = lanes;
    last_news_ = cache_.clock.seconds();
    state_ = State::kInStep;
    state_.notify_one();
  }

  void send_picks(const ops::MissReportArgs& layer) override { backend_.post_picks(layer); }

  void run_experts(const ops::MissReportArgs& layer) override {
    backend_.receive_plan(layer);
    run_whole_experts(backend_, layer);
    backend_.collect_picks(layer);
    if (layer.work.shape.decodes_in_integers()) run_down_projections(backend_, layer);
  }

  bool is_serving() const override { return lanes_left_ > 0 && cache_.clock.seconds() - last_news_ < kSpinSeconds; }

  void end_step() override {
    state_ = State::kIdle;
    for (Lane& lane : lanes_) {
      if (std::atomic_ref(lane.signals.timed_out) == 0) continue;
      lane.handler.record_fault(
          "the thread that serves missed experts has stalled, and the GPU gave up waiting for it");
    }
  }

 private:
  enum class State { kIdle, kInStep, kStopping };

  struct Lane {
    explicit Lane(MissHandler& own) : handler(own), signals(*own.report().signals) {}

    MissHandler& handler;
    ops::MissSignals& signals;
    uint32_t planned = 0;  // the latest post
    int layer = 0;         // of that post
    bool waiting = false;  // for its turn
    bool on_link = false;  // the CPU has done its part of the misses, and the device may not have
  };

  // While the CPU computes one lane's misses, this thread still plans for the others, whose layers mostly have none.
  void poll() {
    const std::function<void()> plan_others = [this] { plan_posts(); };
    for (Stopwatch idle; state_ != State::kStopping;) {
      bool worked = plan_posts();
      for (; !waiting_.empty(); waiting_.pop_front()) {
        Lane& lane = *waiting_.front();
        std::atomic_ref(lane.signals.started) = lane.planned;
        lane.handler.compute(lane.layer, lane.signals.rows, lane.signals.swiglu, plan_others);
        finish(lane);
        worked = true;
      }
      if (worked) idle = {};
      const double seconds = idle.seconds();
      if (seconds > kEagerSeconds) std::this_thread::yield();
      if (seconds > kSpinSeconds) state_.wait(State::kIdle);
    }
  }

  // Returns whether they have all come.
  static bool receive_picks(const ops::HostMissBuffers& buffers, uint32_t post) {
    for (int index = 0; index < buffers.signals->picks; ++index) {
      const ops::PostedPick pick = std::atomic_ref(buffers.posted_picks[index]);
      if (pick.post != post) return false;
      buffers.picks[index] = pick.expert;
    }
    return true;
  }

  // Follows each lane, and returns whether any had a new post.
  bool plan_posts() {
    bool any = false;
    for (Lane& lane : lanes_) {
      const uint32_t post = std::atomic_ref(lane.signals.posted);
      if (lane.on_link && std::atomic_ref(lane.signals.whole_done) == lane.planned) {
        lane.on_link = false;
        end_layer(lane.layer, /*missed=*/true);
        lane.handler.stop_serving();
      }
      if (std::atomic_ref passed(lane.signals.passed); passed != 0) {
        cache_.routers.router_picked(cache_.clock.seconds());
        end_layer(static_cast<int>(passed.exchange(0)) - 1, /*missed=*/false);
      }
      if (lane.waiting || post == lane.planned || !receive_picks(lane.handler.report(), post)) continue;
      any = true;
      lane.layer = lane.signals.layer;
      lane.handler.plan(lane.layer, lane.signals.rows);
      cache_.routers.router_picked(cache_.clock.seconds());
      lane.waiting = lane.handler.needs_cpu() || lane.handler.promotes();
      lane.on_link = false;
      std::atomic_ref(lane.signals.planned) = lane.planned = post;
      lane.waiting ? waiting_.push_back(&lane) : finish(lane);
    }
    return any;
  }

  void end_layer(int layer, bool missed) {
    const bool last = cache_.layout.next_layer(layer + 1) < 0;
    last_news_ = cache_.clock.seconds();
    if (alone_) cache_.routers.layer_left_link(last_news_, missed, last);
    if (last) --lanes_left_;
  }

  static void finish(Lane& lane) {
    lane.waiting = false;
    lane.on_link = true;
    std::atomic_ref(lane.signals.finished) = lane.planned;
  }

  ops::Backend& backend_;
  ExpertCache& cache_;
  std::vector<Lane> lanes_;
  std::deque<Lane*> waiting_;  // in the order of their posts, which is as good as the furthest behind first
  std::atomic<bool> alone_ = true;
  std::atomic<int> lanes_left_ = 0;  // before their last MoE layer
  std::atomic<double> last_news_ = 0;
  std::atomic<State> state_ = State::kIdle;
  std::thread thread_;
};

// A layer's picks come after all of the last layer's work, so once they are here the miss buffers and the staging slots
// are free.
class BlockingChannel final : public MissChannel {
 public:
  BlockingChannel(ops::Backend& backend, MissHandler& handler) : backend_(backend), handler_(handler) {}

  bool can_be_captured() const override { return false; }

  void send_picks(const ops::MissReportArgs& layer) override {
    const ops::ExpertMlpArgs& work = layer.work;
    device_.copy(layer.host.picks, work.picks, sizeof(int32_t) * work.rows * work.picks_per_row);
    device_.copy(layer.host.input, work.input, sizeof(Bf16) * work.rows * work.shape.hidden_width());
    device_.signal(*picks_sent_);
    layer.host.signals->adapted = work.is_adapted();
  }

  void run_experts(const ops::MissReportArgs& layer) override {
    const ops::ExpertMlpArgs& work = layer.work;
    const ops::ExpertPlan plan = layer.host.plan;
    picks_sent_->wait();
    handler_.plan(layer.layer, work.rows);
    device_.copy(static_cast<void*>(layer.device.plan.words), static_cast<const void*>(plan.words), plan.bytes());
    run_whole_experts(backend_, layer);

    bool shared = false;
    for (const Miss& miss : handler_.misses()) {
      shared |= miss.way == MissWay::kShared;
      if (miss.way != MissWay::kShared || miss.staged) continue;
      fetches_->copy(const_cast<std::byte*>(plan.down()[miss.expert]),
                     handler_.on_host(miss.expert) + work.shape.down_offset(), work.shape.down.bytes());
    }
    if (shared) fetches_->signal(*fetched_);

    handler_.compute(layer.layer, work.rows, work.swiglu);
    // The link's share was sized to end at about the same time.
    if (handler_.needs_cpu()) handler_.stop_serving();
    if (handler_.misses().empty()) return;
    for (ptrdiff_t pick = 0; pick < ptrdiff_t{work.rows} * work.picks_per_row; ++pick) {
      const auto upload = [&](Bf16* to, const Bf16* from, int width) {
        device_.copy(to + pick * width, from + pick * width, sizeof(Bf16) * width);
      };
      const int expert = layer.host.picks[pick];
      if (work.is_adapted() && plan.whole()[expert] == nullptr)
        upload(work.inner, layer.host.inner, work.shape.inner_width());
      if (plan.down()[expert] != nullptr) {
        upload(layer.device.inner, layer.host.inner, work.shape.inner_width());
      } else if (plan.whole()[expert] == nullptr) {
        upload(work.out, layer.host.out, work.shape.hidden_width());
      }
    }
    if (!shared) return;
    device_.await(*fetched_);
    run_down_projections(backend_, layer);
  }

 private:
  ops::Backend& backend_;
  MissHandler& handler_;
  device::Device& device_ = backend_.device();
  std::unique_ptr<device::Queue> fetches_ = device_.open_queue();
  std::unique_ptr<device::Event> picks_sent_ = device_.create_event();
  std::unique_ptr<device::Event> fetched_ = device_.create_event();
};

}  // namespace

std::unique_ptr<MissChannel> open_polling_channel(ops::Backend& backend, ExpertCache& cache,
                                                  std::deque<MissHandler>& handlers) {
  return std::make_unique<PollingChannel>(backend, cache, handlers);
}

std::unique_ptr<MissChannel> open_blocking_channel(ops::Backend& backend, MissHandler& handler) {
  return std::make_unique<BlockingChannel>(backend, handler);
}

}  // namespace sluice::experts
