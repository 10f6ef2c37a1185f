// Moves only those rows of a dense tensor that a matrix's entries, or a tensor of indices, name.
//
// Each *worker* numbers the rows that it names from 0, and tells their *owners* once. From then on a read takes those
// rows from the owners to a compact array of the worker's, and a write takes them back, to be summed.
#pragma once
#include <dtensor/primitives/structure.hpp>
#include <dtensor/sparse/detail/entries.hpp>

namespace dtensor::detail {

/// How the operands and then the result of a primitive lie.
struct Pinning : FixedTilings {
  [[nodiscard]] Tiling operand_tiling(int operand) const override { return tilings[operand]; }
  [[nodiscard]] Tiling result_tiling() const override { return tilings.back(); }

  std::vector<Tiling> tilings;
  /// The tensors whose rows travel: that which the rows of operand 0 name, and that which its columns do. 0 for none.
  /// A dense operand 0 holds indices, which count as columns.
  std::array<int, 2> sides{};
};

template <class P>
struct Pinned final : P, Pinning {
  Pinned(P primitive, std::vector<Tiling> all, std::array<int, 2> routed = {}) : P(std::move(primitive)) {
    std::tie(tilings, sides) = std::pair(std::move(all), routed);
  }
  void hash(Hasher& hasher) const override { P::hash(hasher.add(tilings, sides)); }
};

inline Value split_matrix(Value x, const AxisList& rows, const AxisList& columns) {
  return build::relayout(x, Layout(*x.mesh(), {axis_names(*x.mesh(), rows), axis_names(*x.mesh(), columns)}));
}

/// The distinct rows (`dim` 0) or columns of `keys`, ascending. The keys then count among those, and keep their order.
inline Numbers renumber(Numbers& keys, std::int64_t width, int dim) {
  const auto name = [&](std::int64_t key) { return dim == 0 ? key / width : key < width ? key : key % width; };
  std::int64_t low = keys.empty() ? 0 : name(keys[0]), high = low;
  for (const auto key : keys) std::tie(low, high) = std::pair(std::min(low, name(key)), std::max(high, name(key)));
  const bool sorts = (high - low) / 64 > std::ssize(keys);  // Otherwise it is faster to set a bit for each name.
  std::vector<std::uint64_t> bits(sorts ? 0 : (high - low) / 64 + 1);
  const auto bit = [&](std::int64_t i) { return std::uint64_t{1} << ((i - low) % 64); };
  Numbers named, ranks;  // Those of the first name in each word of bits.
  for (const auto key : keys) sorts ? named.push_back(name(key)) : void(bits[(name(key) - low) / 64] |= bit(name(key)));
  std::ranges::sort(named);
  named.erase(std::unique(named.begin(), named.end()), named.end());
  for (std::uint64_t rest : bits) {
    ranks.push_back(std::ssize(named));
    for (; rest != 0; rest &= rest - 1) named.push_back(low + 64 * (std::ssize(ranks) - 1) + std::countr_zero(rest));
  }
  for (std::int64_t& key : keys) {
    const std::int64_t old = name(key), word = (old - low) / 64;
    const std::int64_t rank = sorts ? std::ranges::lower_bound(named, old) - named.begin()
                                    : ranks[word] + std::popcount(bits[word] & (bit(old) - 1));
    key += (rank - old) * (dim == 0 ? width : 1);
  }
  return named;
}

inline std::int64_t row_bytes(const Tiling& dense, int position, DType dtype) {
  return with_length(dense.box_at(position).shape(), 1).elements() * size_of(dtype);
}

using ShardTable = std::vector<std::vector<SparseShard>>;

class Route {
 public:
  /// `types` are those of the operands and the result, and `keys` those of operand 0 for each lane of the result. Every
  /// process takes part. Indices have no memory for a route to stay with, so theirs is kept on the host.
  Route(Batch& batch, std::array<int, 2> sides, std::vector<TypePtr> types, std::vector<Numbers> keys)
      : serial(static_cast<std::int64_t>(batch.engine.new_identity())), types_(std::move(types)) {
    for (const int dim : {0, 1}) sides_[dim] = {sides[dim], sides[dim] == std::ssize(types_) - 1};
    std::vector<Numbers> requests(batch.processes(), {0});  // Bytes, and then (side, worker, owner, count, rows...).
    batch.alone([&] {
      for (Workbench& bench : Workbench::for_each_lane(batch, *types_.back())) {
        Numbers& own = keys[workers_.size()];
        Worker& worker = workers_.emplace_back();
        if (of_matrix() && sides == std::array{0, 1}) set_interior_aside(worker, own, bench.positions[0]);
        for (const int dim : {0, 1}) {
          if (sides[dim] == 0) continue;
          const Numbers named = renumber(own, types_[of_matrix() ? 0 : sides[1]]->stored.shape.back(), dim);
          worker.named[dim] = std::ssize(named);
          for (const int position : bench.positions) request(batch, dim, position, named, requests);
        }
        worker.keys = keep(bench, std::move(own));
      }
    });
    for (requests = batch.tell(std::exchange(requests, {})); const Numbers& message : requests) {
      bytes_moved_ += message[0];
      for (auto next = message.begin() + 1; next != message.end(); next += 4 + next[3])
        sides_[next[0]].parcels[{next[1], next[2]}].rows = {next + 4, next + 4 + next[3]};
    }
    for (Side& side : sides_) list_owned(batch, side);
  }

  /// `held` has the shards by tensor and its lane, and `in_place` by worker and tensor. Calls `work(worker, shards)`
  /// with compact arrays for the tensors whose rows travel.
  void run(Batch& batch, std::deque<Workbench>& benches, const ShardTable& held, const ShardTable& in_place,
           FunctionRef<void(std::size_t, Shards)> work) const {
    ShardTable compact = in_place;
    for (const int dim : {0, 1}) {
      const Side& side = sides_[dim];
      for (std::size_t i = 0; i < workers_.size() && side.tensor != 0; ++i) {
        Array& rows = compact[i][side.tensor].values;
        rows = benches[i].allocate(dtype_of(side), with_length(rows.shape(), workers_[i].named[dim]));
      }
      if (side.tensor != 0 && !side.is_written) carry(batch, side, compact, held[side.tensor]);
    }
    for (std::size_t i = 0; i < workers_.size(); ++i) {
      const Worker& worker = workers_[i];
      const Array keys = worker.keys.on(benches[i]);
      SparseShard& names = compact[i][0];
      of_matrix() ? names.keys = keys : names.values = keys.reshaped(names.values.shape());
      const auto multiply = [&](std::vector<SparseShard> all, Interval places, std::int64_t first, Interval rows) {
        const std::int64_t top = all[2].box[0].start;
        all[0].keys = all[0].keys.part(places.start, places.stop);
        all[0].values = all[0].values.part(first, first + places.size());
        all[2].values = all[2].values.part(rows.start - top, rows.stop - top).numbered_from(rows.start);
        work(i, all);
      };
      if (worker.rows.size() == 0) {
        work(i, compact[i]);
        continue;
      }
      const auto [start, stop] = worker.entries;
      multiply(compact[i], {0, start}, 0, {names.box[0].start, worker.rows.start});
      multiply(in_place[i], worker.entries, start, worker.rows);
      multiply(compact[i], {start, keys.length()}, stop, {worker.rows.stop, names.box[0].stop});
    }
    for (const Side& side : sides_) {
      if (side.is_written) carry(batch, side, compact, held.back());
    }
    batch.engine.count_bytes_moved(bytes_moved_);
  }

  /// The same in every process.
  std::int64_t serial;

 private:
  struct List {
    Array on(Workbench& bench) const { return device.buffer ? device : bench.upload(host); }
    Numbers host;
    Array device{};
  };
  struct Worker {
    List keys;
    std::array<std::int64_t, 2> named{};
    /// In a product, the longest run of rows that name only what the worker owns, and so read that in place. `keys`
    /// lacks their `entries`.
    Interval rows, entries;
  };
  struct Parcel {
    /// Where it is in the worker's compact array, and in the owner's list.
    Interval named, owned;
    std::span<const std::int64_t> rows;  // Only while the route is made.
  };
  struct Side {
    int tensor = 0;
    bool is_written = false;
    /// By lane of that tensor, the rows of all its parcels.
    std::vector<List> owned{};
    /// By the positions of worker and owner.
    std::map<std::pair<int, int>, Parcel> parcels{};
  };

  [[nodiscard]] bool of_matrix() const { return types_[0]->stored.sparse_rank > 0; }
  [[nodiscard]] DType dtype_of(const Side& side) const {
    return side.is_written ? widened(types_.back()->stored.dtype) : types_[side.tensor]->stored.dtype;
  }
  List keep(Workbench& bench, Numbers numbers) const {
    return of_matrix() && !numbers.empty() ? List{{}, bench.upload(numbers)} : List{std::move(numbers)};
  }

  void set_interior_aside(Worker& worker, Numbers& keys, int position) const {
    const Tiling& matrix = types_[0]->tiling;
    if ((types_[1]->tiling.axes_cutting(0).mask() & ~matrix.split_axes()) != 0) return;  // Replicas own different rows.
    const Interval owned = types_[1]->tiling.box_at(position)[0];
    const std::int64_t width = matrix.shape[1];
    std::int64_t start = matrix.box_at(position)[0].start;
    const auto end_run_at = [&](std::int64_t row) {
      if (row - start > worker.rows.size()) worker.rows = {start, row};
      start = row + 1;
    };
    for (const std::int64_t key : keys) {
      if (key % width < owned.start || key % width >= owned.stop) end_run_at(key / width);
    }
    end_run_at(matrix.box_at(position)[0].stop);
    const auto place = [&](std::int64_t row) { return std::ranges::lower_bound(keys, row * width) - keys.begin(); };
    worker.entries = {place(worker.rows.start), place(worker.rows.stop)};
    keys.erase(keys.begin() + worker.entries.start, keys.begin() + worker.entries.stop);
  }

  /// Replicas that share a buffer receive once, but each counts as having received.
  void request(const Batch& batch, int dim, int worker, const Numbers& named, std::vector<Numbers>& requests) {
    Side& side = sides_[dim];
    const Tiling& dense = types_[side.tensor]->tiling;
    const std::int64_t block = dense.box_at(0)[0].size();
    const std::int64_t bytes = row_bytes(dense, worker, dtype_of(side));
    for (auto first = named.begin(), last = first; first != named.end(); first = last) {
      last = std::lower_bound(first, named.end(), (*first / block + 1) * block);
      const int owner = dense.cuts[0].axes.moved_to(dense.mesh, worker, static_cast<int>(*first / block));
      for (Numbers& message : requests) message[0] += owner == worker ? 0 : (last - first) * bytes;
      if (const int to = side.is_written ? owner : worker; types_.back()->sharing->leader(to) != to) continue;
      side.parcels[{worker, owner}].named = {first - named.begin(), last - named.begin()};
      Numbers& message = requests[batch.process_of(dense.mesh.devices()[owner])];
      message.insert(message.end(), {dim, worker, owner, last - first});
      message.insert(message.end(), first, last);
    }
  }

  /// In the order of the workers, so that replicas of a sum come out the same.
  void list_owned(Batch& batch, Side& side) const {
    const TensorType& dense = *types_[side.tensor];
    std::vector<Numbers> lists(dense.sharing->local_leaders().size());
    for (auto& [ends, parcel] : side.parcels) {
      if (parcel.rows.empty()) continue;
      Numbers& list = lists[dense.sharing->buffer(ends.second)];
      parcel.owned = {std::ssize(list), std::ssize(list) + std::ssize(parcel.rows)};
      list.insert(list.end(), parcel.rows.begin(), parcel.rows.end());
    }
    for (Workbench& bench : Workbench::for_each_lane(batch, dense))
      side.owned.push_back(keep(bench, std::move(lists[side.owned.size()])));
  }

  /// Takes rows from the owners' `shards` to the workers' `compact` arrays, or the other way.
  void carry(Batch& batch, const Side& side, const ShardTable& compact, Shards shards) const {
    const TensorType& dense = *types_[side.tensor];
    std::deque<Workbench> owners = Workbench::for_each_lane(batch, dense);
    std::vector<Entries> owned;
    for (std::size_t i = 0; i < owners.size(); ++i) {
      const Array list = side.owned[i].on(owners[i]);
      const Shape shape = with_length(shards[i].values.shape(), list.length());
      owned.push_back({list, side.is_written ? owners[i].allocate(dtype_of(side), shape)
                                             : owners[i].gather(shards[i].values, list)});
    }
    Batch::Shipments shipments;
    for (const auto& [ends, parcel] : side.parcels) {
      const auto [worker, owner] = ends;
      const Shape shape =
          with_length(dense.tiling.box_at(owner).shape(), std::max(parcel.named.size(), parcel.owned.size()));
      const auto& devices = dense.tiling.mesh.devices();
      auto& [from, to] = shipments.emplace_back(Array::absent(devices[owner], dtype_of(side), shape),
                                                Array::absent(devices[worker], dtype_of(side), shape));
      if (const int lane = dense.sharing->buffer(owner); lane >= 0)
        from = owned[lane].values.part(parcel.owned.start, parcel.owned.stop);
      if (const int lane = types_.back()->sharing->buffer(worker); lane >= 0)
        to = compact[lane][side.tensor].values.part(parcel.named.start, parcel.named.stop);
      if (side.is_written) std::swap(from, to);
    }
    batch.ship({&shipments, 1});
    for (std::size_t i = 0; i < owners.size() && side.is_written; ++i)
      owners[i].scatter(owned[i].values, owned[i].keys, shards[i].values, true);
  }

  std::vector<TypePtr> types_;
  std::vector<Worker> workers_;
  std::array<Side, 2> sides_;
  std::int64_t bytes_moved_ = 0;
};

}  // namespace dtensor::detail
