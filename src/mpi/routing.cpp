#include "mpi/routing.hpp"

#include <map>
#include <set>

#include "mpi/channel.hpp"

namespace dtensor::mpi {
namespace {

using backend::Task;
using backend::View;

/// From this size on, a piece is worth a message of its own, which may spare it a copy on each side.
constexpr std::int64_t large_piece_bytes = std::int64_t{64} << 10U;
/// The most that several pieces may take if they are to be packed for a collective.
constexpr std::int64_t max_packed_bytes = std::int64_t{4} << 20U;
constexpr std::int64_t parcel_alignment = 64;

std::int64_t round_up(std::int64_t bytes, std::int64_t unit) { return detail::ceil_divide(bytes, unit) * unit; }
std::int64_t bytes_of(const View& view) { return view.shape.elements() * size_of(view.dtype); }

bool is_contiguous(const View& view) {
  std::int64_t stride = 1;
  for (int d = view.shape.rank() - 1; d >= 0; stride *= view.shape[d--]) {
    if (view.shape[d] != 1 && view.strides[d] != stride) return false;
  }
  return true;
}

bool same_elements(const View& a, const View& b) {
  return a.buffer == b.buffer && a.offset == b.offset && a.dtype == b.dtype && a.shape == b.shape &&
         a.strides == b.strides;
}

/// The sets of ranks that run a step's named pattern together. Between two ranks, a collective is a send and a receive.
std::set<std::vector<int>> collective_ranks(const backend::Move& move, const RoutingContext& context) {
  std::set<std::vector<int>> sets;
  if (!context.uses_collectives || move.pattern == Pattern::permute) return sets;
  for (const std::vector<int>& group : move.groups) {
    if (std::vector<int> ranks = context.owners.ranks_of(group); ranks.size() > 2) sets.insert(std::move(ranks));
  }
  return sets;
}

/// An input of a task that crosses between ranks, row-major.
struct Piece {
  Task* task;
  View* input;
};

/// Pieces that travel as one message.
struct Parcel {
  int peer;
  bool leaves;
  std::vector<Piece> pieces{};
  std::vector<std::int64_t> offsets{};
  std::int64_t bytes = 0;
  /// Where it lies in the program's own buffers, or else in the staging buffer.
  Place place{};

  void add(const Piece& piece) {
    pieces.push_back(piece);
    offsets.push_back(round_up(bytes, size_of(piece.input->dtype)));
    bytes = offsets.back() + bytes_of(*piece.input);
  }
  [[nodiscard]] bool is_placed() const { return place.buffer != View::no_buffer; }
  [[nodiscard]] bool carries_same(const Parcel& other) const {
    return std::ranges::equal(pieces, other.pieces, [](Piece a, Piece b) { return same_elements(*a.input, *b.input); });
  }
};

class Router {
 public:
  Router(backend::Step step, const RoutingContext& context)
      : context_(context), tasks_(std::move(step.tasks)), result_{{{step.op, step.kernel}}} {}

  Routing run() && {
    sort_tasks();
    const auto& move = std::get<backend::Move>(result_.exchange.step.kernel);
    for (const std::vector<int>& ranks : collective_ranks(move, context_)) add_collective(ranks, move.pattern);
    const std::size_t first_single = parcels_.size();
    for (auto* side : {&leaving_, &arriving_}) {
      for (const auto& [peer, whole] : *side) add_messages(whole);
    }
    stage();
    for (std::size_t i = 0; i < members_.size(); ++i) lay_out(result_.exchange.collectives[i], members_[i]);
    for (std::size_t i = first_single; i < parcels_.size(); ++i) {
      const Parcel& parcel = parcels_[i];
      (parcel.leaves ? result_.exchange.sends : result_.exchange.receives)
          .push_back({parcel.peer, parcel.place, parcel.bytes});
    }
    return std::move(result_);
  }

 private:
  [[nodiscard]] bool is_local(const View& view) const { return context_.owners.is_local(view.device); }

  void sort_tasks() {
    const auto add = [&](bool leaves, DeviceId other, const Piece& piece) {
      const int peer = context_.owners.rank_of(other);
      (leaves ? leaving_ : arriving_).try_emplace(peer, Parcel{peer, leaves}).first->second.add(piece);
    };
    for (Task& task : tasks_) {
      if (task.outputs[0].shape.elements() == 0) continue;
      const bool runs_here = context_.owners.is_local(task.device);
      bool crosses = false;
      for (View& input : task.inputs) {
        if (is_local(input) == runs_here) continue;
        add(!runs_here, runs_here ? input.device : task.device, {&task, &input});
        crosses = true;
      }
      if (runs_here && !crosses) result_.during.push_back(task);
    }
  }

  /// Where a parcel can be sent from or received into without a copy.
  [[nodiscard]] Place direct_place(const Parcel& parcel) const {
    if (!context_.host_memory || parcel.pieces.size() != 1) return {};
    const auto [task, input] = parcel.pieces[0];
    const View& view = parcel.leaves ? *input : task->outputs[0];
    if (!parcel.leaves && (task->inputs.size() != 1 || input->dtype != view.dtype)) return {};
    return is_contiguous(view) ? Place{view.buffer, view.offset} : Place{};
  }

  void add_messages(const Parcel& whole) {
    Parcel small{whole.peer, whole.leaves};
    const auto keep = [&](Parcel parcel) {
      parcel.place = direct_place(parcel);
      parcels_.push_back(std::move(parcel));
    };
    for (const Piece& piece : whole.pieces) {
      Parcel large{whole.peer, whole.leaves};
      (bytes_of(*piece.input) < large_piece_bytes ? small : large).add(piece);
      if (large.bytes > 0) keep(std::move(large));
    }
    if (small.bytes > 0) keep(std::move(small));
  }

  /// Takes over the parcels to and from `ranks`, but for those that are too large.
  void add_collective(const std::vector<int>& ranks, Pattern pattern) {
    std::vector<std::size_t>& members = members_.emplace_back();
    bool gathers = pattern == Pattern::all_gather && context_.one_device_each;
    for (auto* side : {&leaving_, &arriving_}) {
      for (const int peer : ranks) {
        const auto found = side->find(peer);
        if (found == side->end()) continue;
        const Parcel& parcel = found->second;
        const std::int64_t limit = std::min(max_message_bytes / std::ssize(ranks),
                                            parcel.pieces.size() > 1 ? max_packed_bytes : max_message_bytes);
        gathers = gathers && parcel.bytes <= limit;
        if (parcel.bytes > limit) continue;
        members.push_back(parcels_.size());
        parcels_.push_back(parcel);
        parcels_.back().place = direct_place(parcel);
        side->erase(found);
      }
    }
    result_.exchange.collectives.push_back({ranks, gathers});
    if (gathers) return place_gather(members);
    for (const bool leaves : {true, false}) {
      std::vector<std::size_t> side = members;
      std::erase_if(side, [&](std::size_t parcel) { return parcels_[parcel].leaves != leaves; });
      place_together(side);
    }
  }

  /// A collective takes one address, so its parcels are all staged unless they lie close together in one buffer.
  void place_together(const std::vector<std::size_t>& members) {
    const auto is_near_first = [&](std::size_t parcel) {
      const Place& first = parcels_[members[0]].place;
      const Place& place = parcels_[parcel].place;
      return place.buffer == first.buffer && std::abs(place.offset - first.offset) < max_message_bytes / 2;
    };
    if (std::ranges::all_of(members, is_near_first)) return;
    for (const std::size_t parcel : members) parcels_[parcel].place = {};
  }

  /// What leaves must lie among what arrives. If this rank copies it there anyway, it does so first.
  void place_gather(const std::vector<std::size_t>& members) {
    if (members.empty()) return;
    const Parcel& first = parcels_[members[0]];
    const auto own_copy = std::ranges::find_if(result_.during, [&](const Task& task) {
      return first.leaves && first.is_placed() && task.inputs.size() == 1 && is_contiguous(task.outputs[0]) &&
             same_elements(task.inputs[0], *first.pieces[0].input) && task.outputs[0].dtype == task.inputs[0].dtype;
    });
    if (own_copy != result_.during.end()) {
      for (const std::size_t parcel : members) {
        if (parcels_[parcel].leaves)
          parcels_[parcel].place = {own_copy->outputs[0].buffer, own_copy->outputs[0].offset};
      }
      result_.before.push_back(std::move(*own_copy));
      result_.during.erase(own_copy);
    }
    place_together(members);
  }

  /// Gives a place to every parcel that has none, and writes the tasks that pack and unpack them.
  void stage() {
    Exchange& exchange = result_.exchange;
    std::vector<Parcel*> staged;
    std::vector<Parcel*> filled;
    for (const bool leaves : {true, false}) {
      for (Parcel& parcel : parcels_) {
        if (parcel.leaves != leaves || parcel.is_placed()) continue;
        const bool repeats = leaves && !staged.empty() && parcel.carries_same(*staged.back());
        parcel.place =
            repeats ? staged.back()->place : Place{context_.staging_buffer, exchange.staged_out + exchange.staged_in};
        staged.push_back(&parcel);
        if (repeats) continue;
        filled.push_back(&parcel);
        (leaves ? exchange.staged_out : exchange.staged_in) += round_up(parcel.bytes, parcel_alignment);
      }
    }
    if (staged.empty()) return;
    exchange.staging_offset = context_.reserve(exchange.staged_out + exchange.staged_in);
    for (Parcel* parcel : staged) parcel->place.offset += exchange.staging_offset;

    std::set<Task*> unpacking;
    for (const Parcel* parcel : filled) {
      for (std::size_t i = 0; i < parcel->pieces.size(); ++i) {
        const auto [task, input] = parcel->pieces[i];
        const View packed{context_.owners.first(),
                          context_.staging_buffer,
                          parcel->place.offset + parcel->offsets[i],
                          input->dtype,
                          input->shape,
                          detail::row_major_strides(input->shape),
                          input->origin};
        if (parcel->leaves) {
          result_.before.push_back({packed.device, {*input}, {packed}});
        } else {
          *input = packed;
          unpacking.insert(task);
        }
      }
    }
    for (Task* task : unpacking) result_.after.push_back(std::move(*task));
  }

  void lay_out(Collective& collective, const std::vector<std::size_t>& members) const {
    const auto side_of = [&](const Parcel& parcel) -> Collective::Side& {
      return parcel.leaves && !collective.gathers ? collective.sends : collective.receives;
    };
    for (Collective::Side* side : {&collective.sends, &collective.receives}) {
      side->counts.resize(collective.ranks.size());
      side->offsets.resize(collective.ranks.size());
    }
    for (const std::size_t member : members) {
      const Place& place = parcels_[member].place;
      Place& base = side_of(parcels_[member]).base;
      if (base.buffer == View::no_buffer || place.offset < base.offset) base = place;
    }
    for (const std::size_t member : members) {
      const Parcel& parcel = parcels_[member];
      const int rank = parcel.leaves && collective.gathers ? context_.owners.rank() : parcel.peer;
      const auto slot = std::ranges::find(collective.ranks, rank) - collective.ranks.begin();
      Collective::Side& side = side_of(parcel);
      side.counts[slot] = static_cast<int>(parcel.bytes);
      side.offsets[slot] = static_cast<int>(parcel.place.offset - side.base.offset);
    }
  }

  const RoutingContext& context_;
  std::vector<Task> tasks_;
  Routing result_;
  // By peer, all that has yet to be given to a collective or to messages.
  std::map<int, Parcel> leaving_;
  std::map<int, Parcel> arriving_;
  std::vector<Parcel> parcels_;
  std::vector<std::vector<std::size_t>> members_;  // The parcels of each collective.
};

}  // namespace

bool crosses_ranks(const backend::Step& step, const RoutingContext& context) {
  const auto* move = std::get_if<backend::Move>(&step.kernel);
  if (move == nullptr) return false;
  const auto is_remote = [&](const auto& each) { return !context.owners.is_local(each.device); };
  const auto crosses = [&](const Task& task) { return is_remote(task) || std::ranges::any_of(task.inputs, is_remote); };
  return std::ranges::any_of(step.tasks, crosses) || !collective_ranks(*move, context).empty();
}

Routing route(backend::Step step, const RoutingContext& context) { return Router(std::move(step), context).run(); }

}  // namespace dtensor::mpi
