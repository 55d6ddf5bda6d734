// The order of work on the stand-in's streams, kept as vector clocks.
//
// Kernels run at once, so a race could never spoil a result here. In its place, a kernel raises if CUDA would have let
// it run beside another that writes the same memory.
#pragma once
#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <mutex>
#include <unordered_map>

// Stream 0 is the default one. As in torch, new streams come from a pool in turn. fake_cuda.py has the same numbers.
constexpr int kPooledStreams = 32, kNcclStreams = 4, kStreams = 1 + kPooledStreams + kNcclStreams;

// For each stream, how many of its kernels are certain to have ended at some point.
using Clock = std::array<int64_t, kStreams>;

class Streams {
 public:
  int take_from_pool() { return 1 + taken_++ % kPooledStreams; }

  void launch(int stream) {
    std::lock_guard<std::mutex> held(lock_);
    advance(queued_[stream], host_);
    ++queued_[stream][stream];
  }

  // The stream's newest kernel reads or writes this tensor.
  void touch(int stream, const at::Tensor& t, bool writes, std::string_view kernel) {
    if (!t.defined() || !t.is_cuda() || !t.numel() || !t.has_storage()) return;
    int64_t length = 1;
    for (int64_t dim = 0; dim < t.dim(); ++dim) length += (t.size(dim) - 1) * t.stride(dim);
    int64_t begin = t.storage_offset() * t.itemsize(), end = begin + length * t.itemsize();

    std::lock_guard<std::mutex> held(lock_);
    const Clock& now = queued_[stream];
    auto& earlier = accesses_[t.storage().data()];
    std::erase_if(earlier, [&](const Access& other) {
      if (other.kernel <= host_[other.stream]) return true;
      if (other.end <= begin || end <= other.begin) return false;
      bool is_ordered = other.kernel <= now[other.stream];
      TORCH_CHECK(is_ordered || !(writes || other.writes), "a race between streams: ", kernel, " on stream ", stream,
                  writes ? " writes" : " reads", " memory that stream ", other.stream,
                  other.writes ? " writes" : " reads", ", with no event between them");
      return is_ordered && (writes || !other.writes) && begin <= other.begin && other.end <= end;
    });
    earlier.push_back({begin, end, now[stream], stream, writes});
  }

  void forget(const void* memory) {
    std::lock_guard<std::mutex> held(lock_);
    accesses_.erase(memory);
  }

  Clock record(int stream) {
    std::lock_guard<std::mutex> held(lock_);
    return queued_[stream];
  }

  Clock record_all() {
    std::lock_guard<std::mutex> held(lock_);
    Clock all{};
    for (auto& each : queued_) advance(all, each);
    return all;
  }

  void wait(int stream, const Clock& event) {
    std::lock_guard<std::mutex> held(lock_);
    advance(queued_[stream], event);
  }

  // `effect` is what the host sees of the stream's newest kernel, once it knows that this has ended.
  void when_done(int stream, std::function<void()> effect) {
    std::lock_guard<std::mutex> held(lock_);
    effects_.push_back({stream, queued_[stream][stream], std::move(effect)});
  }

  // The host has seen the device reach `event`. Returns whether that is news.
  bool reach(const Clock& event) {
    std::vector<Effect> due, later;
    std::unique_lock<std::mutex> held(lock_);
    Clock before = host_;
    advance(host_, event);
    bool is_news = before != host_;
    for (auto& each : effects_) (each.kernel <= host_[each.stream] ? due : later).push_back(std::move(each));
    effects_.swap(later);
    held.unlock();  // An effect may free a tensor, which can need the GIL.
    for (auto& each : due) each.run();
    return is_news;
  }

  bool is_idle(int stream) {
    std::lock_guard<std::mutex> held(lock_);
    return queued_[stream][stream] <= host_[stream];
  }

 private:
  struct Access {
    int64_t begin, end, kernel;
    int stream;
    bool writes;
  };
  struct Effect {
    int stream;
    int64_t kernel;
    std::function<void()> run;
  };

  static void advance(Clock& clock, const Clock& to) {
    for (int i = 0; i < kStreams; ++i) clock[i] = std::max(clock[i], to[i]);
  }

  std::mutex lock_;
  std::atomic<int> taken_ = 0;
  Clock host_{};
  std::array<Clock, kStreams> queued_{};  // What will have ended when each stream's newest kernel has.
  std::unordered_map<const void*, std::vector<Access>> accesses_;  // By allocation. Their kernels may still run.
  std::vector<Effect> effects_;
};
