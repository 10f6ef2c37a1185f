// Stands for a GPU: the host cannot touch its memory, and its work is only queued.
#pragma once
#include <deque>
#include <functional>

#include "mpi/world.hpp"

class MockDevice : dt::backend::Link {
 public:
  struct Options {
    bool has_link = false;
  };
  struct Executable {
    dt::Cpu::Executable program;
    int products = 0;
  };

  MockDevice(const dt::RuntimeOptions& options, const Options& own) : cpu_(options), has_link_(own.has_link) {}
  ~MockDevice() override { finish_queue(); }
  MockDevice(const MockDevice&) = delete;
  MockDevice& operator=(const MockDevice&) = delete;

  std::byte* allocate(dt::DeviceId device, std::size_t bytes) {
    std::byte* address = cpu_.allocate(device, bytes);
    return address != nullptr ? flipped(address) : nullptr;
  }
  void deallocate(dt::DeviceId device, std::byte* address, std::size_t bytes) {
    queue_.emplace_back([=, this] { cpu_.deallocate(device, flipped(address), bytes); });
  }
  void write(dt::DeviceId device, std::byte* address, std::span<const std::byte> host) {
    finish_queue();
    cpu_.write(device, flipped(address), host);
  }
  void read(dt::DeviceId device, const std::byte* address, std::span<std::byte> host) {
    synchronize();
    cpu_.read(device, flipped(address), host);
  }
  [[nodiscard]] Executable compile(dt::backend::Program program) const {
    const auto products = std::ranges::count_if(program.steps, [](const dt::backend::Step& step) {
      return std::holds_alternative<dt::backend::Contract>(step.kernel);
    });
    return {cpu_.compile(std::move(program)), static_cast<int>(products)};
  }
  void run(const Executable& executable, const dt::backend::Frame& frame) {
    operations_before_products.insert(operations_before_products.end(), executable.products, traffic().operations());
    std::vector<dt::backend::Buffer> buffers;
    for (const dt::backend::Buffer* buffer : frame.buffers) buffers.push_back({flipped(buffer->data), buffer->bytes});
    queue_.emplace_back([=, this, scalars = std::vector(frame.scalars.begin(), frame.scalars.end())]() mutable {
      std::vector<dt::backend::Buffer*> pointers;
      for (dt::backend::Buffer& buffer : buffers) pointers.push_back(&buffer);
      cpu_.run(executable.program, {pointers, scalars});
    });
  }
  void synchronize() {
    finish_queue();
    if (fault_) std::rethrow_exception(std::exchange(fault_, nullptr));
  }
  dt::backend::Link* link() { return has_link_ ? this : nullptr; }

  /// For each product that was queued, how many operations MPI had been given by then.
  std::vector<int> operations_before_products;
  int link_messages = 0;

 private:
  /// Turns a host address into one that faults, and back.
  static std::byte* flipped(const std::byte* address) {
    constexpr std::uintptr_t bit = std::uintptr_t{1} << 54U;
    return std::bit_cast<std::byte*>(std::bit_cast<std::uintptr_t>(address) ^ bit);
  }

  void finish_queue() {
    for (; !queue_.empty(); queue_.pop_front()) {
      try {
        queue_.front()();
      } catch (const dt::Error&) {
        if (!fault_) fault_ = std::current_exception();
      }
    }
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    constexpr int tag = 99;
    finish_queue();
    std::deque<MPI_Request> requests;
    for (const auto& [peer, address, bytes] : sends) {
      MPI_Isend(flipped(address), static_cast<int>(bytes), MPI_BYTE, peer, tag, MPI_COMM_WORLD,
                &requests.emplace_back());
    }
    for (const auto& [peer, address, bytes] : receives) {
      MPI_Irecv(flipped(address), static_cast<int>(bytes), MPI_BYTE, peer, tag, MPI_COMM_WORLD,
                &requests.emplace_back());
    }
    for (MPI_Request& request : requests) wait_for(request);
    link_messages += static_cast<int>(requests.size());
  }

  dt::Cpu cpu_;
  bool has_link_;
  std::deque<std::function<void()>> queue_;
  std::exception_ptr fault_;
};
