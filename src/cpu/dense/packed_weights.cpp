#include "cpu/dense/packed_weights.hpp"

#include <deque>
#include <mutex>

#include "cpu/pool.hpp"

namespace dtensor::cpu::dense {
namespace {

/// Limits for one buffer, which ever new slices of it would otherwise multiply. The bytes allow for 16-bit weights that
/// are used both plain and transposed.
constexpr std::size_t most_views = 256;
constexpr std::size_t most_packed_bytes_per_byte = 5;

struct FreeBlock {
  std::size_t bytes;
  void operator()(float* block) const { free_block(reinterpret_cast<std::byte*>(block), bytes); }
};
using Block = std::unique_ptr<float, FreeBlock>;

struct Entry {
  Matrix view;
  Index panel_width = 0;
  detail::SmallVector<DeviceId> seen_by{};
  bool claimed = false;
  /// Set once it is written.
  Block panels{};
};

struct Entries {
  std::deque<Entry> entries;
  std::size_t bytes = 0;

  Entry* find_or_add(const Matrix& view, Index panel_width) {
    for (Entry& entry : entries) {
      if (entry.view == view && entry.panel_width == panel_width) return &entry;
    }
    return entries.size() < most_views ? &entries.emplace_back(Entry{view, panel_width}) : nullptr;
  }
};

/// Guards the `derived` of every buffer. It is never held while packing.
std::mutex guard;

}  // namespace

Packed packed_weights(backend::Buffer& buffer, const Matrix& b, DeviceId device, const Multiplier& multiplier,
                      const Context& context) {
  const Index panel_width = multiplier.routines().panel_width;
  const Index columns = round_up(b.columns, panel_width);
  const auto bytes = static_cast<std::size_t>(b.rows * columns * size_of(DType::f32));

  std::unique_lock lock(guard);
  if (buffer.derived == nullptr) buffer.derived = std::make_shared<Entries>();
  auto& all = *static_cast<Entries*>(buffer.derived.get());
  Entry* const entry = all.find_or_add(b, panel_width);
  if (entry == nullptr) return {};
  if (entry->claimed) return {entry->panels.get()};
  if (!entry->seen_by.contains(device)) {
    entry->seen_by.push_back(device);
    return {};
  }
  if (all.bytes + bytes > most_packed_bytes_per_byte * buffer.bytes) return {};
  entry->claimed = true;
  all.bytes += bytes;
  lock.unlock();

  Block panels(reinterpret_cast<float*>(allocate_block(bytes)), {bytes});
  if (panels == nullptr) return {};
  const Pieces pieces{b.columns, Multiplier::block_columns};
  context.parallel_for(pieces.count(), [&](Index i) {
    multiplier.pack(b.column_range(pieces[i]), {panels.get(), pieces[i].start});
  });
  lock.lock();
  entry->panels = std::move(panels);
  return {entry->panels.get()};
}

}  // namespace dtensor::cpu::dense
