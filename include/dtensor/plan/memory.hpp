// Gives every stored value a home: an argument, buffers of its own, or a place in its mesh's workspace.
#pragma once
#include <dtensor/plan/offsets.hpp>
#include <dtensor/plan/plan.hpp>
#include <dtensor/primitives/control.hpp>
#include <map>

namespace dtensor::detail {

class MemoryPlanner {
 public:
  /// `guide` is a plan whose offsets to keep, or null. If `is_guarded`, no argument is overwritten before a guard.
  MemoryPlanner(Plan& plan, const Plan* guide, bool is_guarded)
      : plan_(plan), guide_(guide), is_guarded_(is_guarded), lives_(plan.values.size()) {}

  void run() && {
    find_lifetimes();
    chain_updates();
    for (const PlanStep& step : plan_.steps) allocate_for_host(step);
    for (const PlanOutput& output : plan_.outputs) overwrite_argument(output);
    for (const PlanOutput& output : plan_.outputs) allocate(output.value, output.type);
    for (const PlanOutput& output : plan_.outputs) lend_result(root_of(output.value));
    place_temporaries();
    for (const PlanValueId value : plan_.values.ids())
      plan_.values[value].home = plan_.values[lives_[value].alias_root].home;
  }

 private:
  static constexpr StepId forever{std::numeric_limits<int>::max()};

  /// Of a stored value.
  struct Life {
    /// None for an argument.
    StepId producer;
    StepId last_use;
    /// The value whose memory it takes over, or itself.
    PlanValueId alias_root;
    /// Whether a region may hand its memory on under another name, so that it must never change.
    bool is_shared = false;
  };

  [[nodiscard]] PlanValueId root_of(PlanValueId value) const { return lives_[plan_.base_of(value)].alias_root; }
  static bool updates(const PlanStep& step, PlanValueId value) {
    return step.updates_operand() && step.inputs[0] == value;
  }

  void find_lifetimes() {
    for (const PlanValueId value : plan_.values.ids()) lives_[value].alias_root = value;
    for (const StepId id : plan_.steps.ids()) {
      const PlanStep& step = plan_.steps[id];
      for (const PlanValueId input : step.inputs) {
        StepId& last_use = lives_[plan_.base_of(input)].last_use;
        last_use = std::max({last_use, id, step.done_before + -1});
      }
      if (step.kind == PlanStep::Kind::guard && is_guarded_) first_overwrite_ = id;
      if (step.kind == PlanStep::Kind::control) note_sharing(step);
      if (step.kind == PlanStep::Kind::view) continue;
      for (const PlanValueId output : step.outputs) lives_[output].producer = lives_[output].last_use = id;
    }
    for (const PlanOutput& output : plan_.outputs) lives_[plan_.base_of(output.value)].last_use = forever;
  }

  /// The inputs of a control step whose memory may come back as a result, from however deep a region.
  static std::vector<PlanValueId> handed_on(const PlanStep& step) {
    std::vector<PlanValueId> found;
    if (dynamic_cast<const Loop*>(step.primitive.get()) != nullptr)
      found.assign(step.inputs.begin(), step.inputs.begin() + std::ssize(step.outputs));
    for (const std::shared_ptr<const Plan>& region : step.regions) {
      Table<PlanValueId, bool> leaves(region->values.size());
      for (const PlanOutput& output : region->outputs) leaves[region->base_of(output.value)] = true;
      for (StepId id = region->steps.ids().back(); id; --id) {
        const PlanStep& inner = region->steps[id];
        if (std::ranges::none_of(inner.outputs, [&](PlanValueId output) { return leaves[output]; })) continue;
        for (const PlanValueId input : handed_on(inner)) leaves[region->base_of(input)] = true;
      }
      const auto operands = std::span(step.inputs).last(region->arguments.size());
      for (std::size_t i = 0; i < operands.size(); ++i) {
        if (leaves[region->argument_values[i]]) found.push_back(operands[i]);
      }
    }
    return found;
  }

  void note_sharing(const PlanStep& step) {
    for (const PlanValueId output : step.outputs) lives_[output].is_shared = true;
    for (const PlanValueId input : handed_on(step)) lives_[plan_.base_of(input)].is_shared = true;
  }

  /// Whether step `id` may write `result` over the stored value `old`.
  [[nodiscard]] bool may_overwrite(StepId id, PlanValueId old, PlanValueId result) const {
    const PlanValue& a = plan_.values[old];
    const PlanValue& b = plan_.values[result];
    if (lives_[old].last_use > id || lives_[old].is_shared) return false;
    if (a.tiling != b.tiling || a.dtype != b.dtype || a.order != b.order) return false;
    const PlanStep& step = plan_.steps[id];
    for (std::size_t i = 0; i < step.inputs.size(); ++i) {
      const bool in_step = step.inputs[i] == old && (step.maps(i, result) || (i == 0 && step.updates_operand()));
      if (plan_.base_of(step.inputs[i]) == old && !in_step) return false;
    }
    return a.sparse_rank == 0;
  }

  void chain_updates() {
    for (const StepId id : plan_.steps.ids()) {
      PlanStep& step = plan_.steps[id];
      if (!step.updates_operand()) continue;
      const PlanValueId old = step.inputs[0];
      step.copies_operand = !lives_[old].producer || !may_overwrite(id, old, step.outputs[0]);
      if (step.copies_operand) continue;
      lives_[step.outputs[0]].alias_root = root_of(old);
      lives_[root_of(old)].last_use = lives_[step.outputs[0]].last_use;
    }
  }

  void overwrite_argument(const PlanOutput& output) {
    const PlanValueId old = output.replaces < 0 ? PlanValueId() : plan_.argument_values[output.replaces];
    const PlanValueId root = root_of(output.value);
    // An old value that nothing reads is not worth the copy that it takes if somebody else still holds it.
    if (!old || !lives_[old].last_use || !take_over(old, root)) return;
    plan_.overwritten.push_back(output.replaces);
    // A slice that is written, and then changed elementwise, is in place from the start.
    const PlanStep& last = plan_.steps[lives_[root].producer];
    for (const PlanValueId input : last.inputs) {
      if (!last.is_map() || !lives_[input].producer || !may_overwrite(lives_[root].producer, input, root)) continue;
      if (updates(plan_.steps[lives_[root_of(input)].producer], old)) take_over(old, root_of(input));
    }
  }

  /// Gives the temporary `root` the home of the argument `old`, unless that is still needed.
  bool take_over(PlanValueId old, PlanValueId root) {
    const StepId producer = lives_[root].producer;
    if (plan_.values[root].home.kind != Home::Kind::workspace || producer < first_overwrite_ ||
        !may_overwrite(producer, old, root))
      return false;
    PlanStep& step = plan_.steps[producer];
    if (updates(step, old)) step.copies_operand = false;
    plan_.values[root].home = plan_.values[old].home;
    return true;
  }

  void allocate_for_host(const PlanStep& step) {
    for (const auto* values : {&step.inputs, &step.outputs}) {
      for (const PlanValueId value : *values) {
        if (step.kind == PlanStep::Kind::control || plan_.values[value].sparse_rank > 0)
          allocate(value, plan_.values[value].stored_type());
      }
    }
  }

  void allocate(PlanValueId value, const StoredType& type) {
    const Life& life = lives_[root_of(value)];
    Home& home = plan_.values[root_of(value)].home;
    if (home.kind != Home::Kind::workspace) return;
    home = {Home::Kind::allocation, static_cast<int>(plan_.allocations.size())};
    plan_.allocations.push_back({type, life.producer, life.last_use == forever ? StepId() : life.last_use});
  }

  /// What becomes a result by elementwise steps, as a sum of gradients does, lives in the result's buffers all along.
  void lend_result(PlanValueId value) {
    const Home home = plan_.values[value].home;
    if (home.kind != Home::Kind::allocation || plan_.allocations[home.index].first_step != lives_[value].producer)
      return;
    for (StepId id = lives_[value].producer; plan_.steps[id].is_map(); id = lives_[value].producer) {
      const auto earlier = std::ranges::find_if(plan_.steps[id].inputs, [&](PlanValueId input) {
        return lives_[input].producer && plan_.values[root_of(input)].home.kind == Home::Kind::workspace &&
               may_overwrite(id, input, value);
      });
      if (earlier == plan_.steps[id].inputs.end()) return;
      value = root_of(*earlier);
      plan_.values[value].home = home;
      plan_.allocations[home.index].first_step = lives_[value].producer;
    }
  }

  int workspace_of(const Mesh& mesh) {
    const auto [entry, is_new] = workspace_by_mesh_.try_emplace(mesh.fingerprint(), plan_.workspaces.size());
    if (is_new) plan_.workspaces.push_back({mesh});
    return entry->second;
  }

  void place_temporaries() {
    constexpr std::int64_t alignment = 64;
    std::vector<PlanValueId> temporaries;
    for (const StepId id : plan_.steps.ids()) {
      for (const PlanValueId output : plan_.steps[id].outputs) {
        const PlanValue& value = plan_.values[output];
        const Life& life = lives_[output];
        if (!life.producer || life.alias_root != output || value.home.kind != Home::Kind::workspace) continue;
        plan_.reservations.push_back({workspace_of(value.tiling.mesh), id, life.last_use,
                                      ceil_divide(value.shard_bytes(), alignment) * alignment});
        temporaries.push_back(output);
      }
    }
    if (!keep_guide_offsets()) choose_offsets();
    for (std::size_t i = 0; i < temporaries.size(); ++i) {
      const Reservation& room = plan_.reservations[i];
      plan_.values[temporaries[i]].home = {Home::Kind::workspace, room.workspace, room.offset};
      std::int64_t& bytes = plan_.workspaces[room.workspace].bytes;
      if (room.bytes > 0) bytes = std::max(bytes, saturating_add(room.offset, room.bytes));
    }
  }

  /// False unless each temporary fits the room that it has in the guide.
  bool keep_guide_offsets() {
    const auto fits = [](const Reservation& room, const Reservation& guide) {
      return room.workspace == guide.workspace && room.first_step == guide.first_step &&
             room.last_step == guide.last_step && room.bytes <= guide.bytes;
    };
    std::vector<Reservation>& rooms = plan_.reservations;
    if (guide_ == nullptr) return false;
    const std::vector<Reservation>& guide = guide_->reservations;
    if (!std::equal(rooms.begin(), rooms.end(), guide.begin(), guide.end(), fits)) return false;
    for (std::size_t i = 0; i < rooms.size(); ++i) rooms[i].offset = guide[i].offset;
    return true;
  }

  /// Activations that wait for a backward pass would settle in the holes that gathered weights leave, and make them too
  /// small for the next. So what outlasts its phase gets a region of its own, if that takes less room in all.
  void choose_offsets() {
    struct Rooms {
      std::vector<Reservation*> all, lasting, passing;
    };
    std::vector<Rooms> by_workspace(plan_.workspaces.size());
    const auto phase_at = [&](StepId step) {
      return plan_.steps[std::min(step, plan_.steps.ids().back())].origin.phase;
    };
    for (Reservation& room : plan_.reservations) {
      if (room.bytes == 0) continue;
      Rooms& rooms = by_workspace[room.workspace];
      rooms.all.push_back(&room);
      (phase_at(room.first_step) == phase_at(room.last_step) ? rooms.passing : rooms.lasting).push_back(&room);
    }
    for (const auto& [all, lasting, passing] : by_workspace) {
      const std::int64_t together = pack(all, 0);
      if (!lasting.empty() && pack(passing, pack(lasting, 0)) >= together) pack(all, 0);
    }
  }

  /// Gives `rooms`, which are in order of birth, offsets from `start` on. Returns where the last ends.
  static std::int64_t pack(const std::vector<Reservation*>& rooms, std::int64_t start) {
    OffsetAllocator allocator;
    std::int64_t end = start;
    std::multimap<StepId, std::pair<std::int64_t, std::int64_t>> dying;  // Offsets and lengths by last step.
    for (Reservation* room : rooms) {
      for (; !dying.empty() && dying.begin()->first < room->first_step; dying.erase(dying.begin())) {
        allocator.give_back(dying.begin()->second.first, dying.begin()->second.second);
      }
      const std::int64_t offset = allocator.take(room->bytes);
      dying.emplace(room->last_step, std::pair(offset, room->bytes));
      room->offset = saturating_add(start, offset);
      end = std::max(end, saturating_add(room->offset, room->bytes));
    }
    return end;
  }

  Plan& plan_;
  const Plan* guide_;
  bool is_guarded_;
  StepId first_overwrite_;
  Table<PlanValueId, Life> lives_;
  std::unordered_map<Fingerprint, int> workspace_by_mesh_;
};

}  // namespace dtensor::detail
