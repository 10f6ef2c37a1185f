#include "mpi/group.hpp"

#include <numeric>
#include <utility>

#include "mpi/report.hpp"

namespace dtensor::mpi {
namespace {

std::vector<int> ranks_below(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::uint64_t key_of(std::string_view call) { return detail::fingerprint_bytes(call.data(), call.size()).low; }

/// Merging a stamp twice changes nothing, so the ranks need not be a power of two.
void merge(Stamp& own, const Stamp& other) {
  const auto keep_better = [](Stamp::Witness& kept, Stamp::Witness offered, auto is_better) {
    if (kept.key == offered.key ? offered.rank < kept.rank : is_better(offered.key, kept.key)) kept = offered;
  };
  keep_better(own.lowest, other.lowest, std::less());
  keep_better(own.highest, other.highest, std::greater());
  own.faulty = std::min(own.faulty, other.faulty);
}

/// It names its rank already.
struct KnownFault : Error {
  explicit KnownFault(const Error& error) : Error(error) {}
};

/// A value that MPI writes into, and that stays alive if the channel breaks meanwhile.
template <class T>
class Landing {
 public:
  explicit Landing(Channel& channel, T value = {}) : channel_(channel), value_(std::make_shared<T>(std::move(value))) {}
  ~Landing() {
    if (channel_.is_broken()) channel_.keep(value_);
  }
  Landing(const Landing&) = delete;
  Landing& operator=(const Landing&) = delete;

  T& operator*() const { return *value_; }
  T* operator->() const { return value_.get(); }

 private:
  Channel& channel_;
  std::shared_ptr<T> value_;
};

}  // namespace

Team::Team(std::vector<int> members, int own_rank)
    : ranks(std::move(members)),
      place(static_cast<int>(std::ranges::find(ranks, own_rank) - ranks.begin())),
      key(std::max(detail::fingerprint_of(ranks).low, Stamp::left_broken + 1)) {}

Group::Group(MPI_Comm communicator, Seconds timeout, int devices)
    : channel_(Channel::open(communicator, timeout)),
      owners_(devices, channel_->size(), channel_->rank()),
      everyone_(ranks_below(channel_->size()), channel_->rank()) {}

Group::~Group() {
  channel_->close(std::uncaught_exceptions() > 0);
  sweep_channels();
}

std::unique_lock<std::mutex> Group::begin_call() {
  std::unique_lock lock(call_mutex_);
  channel_->require_usable();
  return lock;
}

void Group::agree(std::string_view call) {
  const auto lock = begin_call();
  if (devices_ != nullptr) attempt([&] { devices_->synchronize(); });
  meet(everyone_, key_of(call), call);
}

std::vector<Group::Bytes> Group::exchange(std::string_view call, std::span<const std::span<const std::byte>> outgoing) {
  if (std::ssize(outgoing) != count()) {
    throw Error("exchange: there are {} processes, but {} messages. Give one for each.", count(), outgoing.size());
  }
  agree(call);
  const auto lock = begin_call();
  const Landing sizes(*channel_, std::vector<std::uint64_t>(2 * outgoing.size()));
  std::ranges::transform(outgoing, sizes->begin(), [](auto bytes) { return bytes.size(); });
  std::uint64_t* const incoming = sizes->data() + count();
  Requests requests;
  channel_->start(requests, [&](MPI_Request* request) {
    return MPI_Ialltoall(sizes->data(), 1, MPI_UINT64_T, incoming, 1, MPI_UINT64_T, channel_->communicator(), request);
  });
  channel_->wait(requests, call);

  const Landing arrived(*channel_, std::vector<Bytes>(incoming, incoming + count()));
  std::ranges::copy(outgoing[index()], (*arrived)[index()].begin());
  for (int distance = 1; distance < count(); ++distance) {
    const int from = (index() + count() - distance) % count();
    const int to = (index() + distance) % count();
    channel_->receive(requests, from, (*arrived)[from]);
    channel_->send(requests, to, outgoing[to]);
  }
  channel_->wait(requests, call);
  return std::move(*arrived);
}

bool Group::try_alone(detail::FunctionRef<void()> work) {
  const auto goes_well = [&](detail::FunctionRef<void()> part) { return attempt(part) && !has_fault_; };
  const auto wait = [&] { devices_->synchronize(); };
  return goes_well(wait) && goes_well(work) && goes_well(wait);
}

void Group::meet(const Team& team, std::uint64_t key, std::string_view call) {
  std::optional<Error> own_fault;
  if (has_fault_) {
    const std::lock_guard lock(fault_mutex_);
    own_fault = fault_;
  }
  Stamp stamp{team.key, {key, index()}, {key, index()}, own_fault ? index() : count()};
  const int members = static_cast<int>(team.ranks.size());
  for (int distance = 1; distance < members; distance *= 2) {
    const int to = team.ranks[(team.place + distance) % members];
    const int from = team.ranks[(team.place + members - distance) % members];
    merge(stamp, channel_->pass(stamp, to, from, call));
  }
  if (stamp.faulty < count()) share_fault(team, static_cast<int>(stamp.faulty), own_fault, call);
  if (stamp.lowest.key == stamp.highest.key) return;
  const auto first = static_cast<int>(std::min(stamp.lowest.rank, stamp.highest.rank));
  const auto second = static_cast<int>(std::max(stamp.lowest.rank, stamp.highest.rank));
  const std::string first_call = hear(team, first, call, call);
  const std::string second_call = hear(team, second, call, call);
  throw Error(ErrorCode::communication, "{}", describe_mismatch(first, first_call, second, second_call));
}

void Group::share_fault(const Team& team, int faulty, const std::optional<Error>& own, std::string_view call) {
  const std::string told =
      hear(team, faulty, own ? static_cast<char>(own->code()) + std::string(own->what()) : "", call);
  const Error fault(static_cast<ErrorCode>(told[0]), "{}", told.substr(1));
  const bool is_everyone = std::ssize(team.ranks) == count();
  const std::lock_guard lock(fault_mutex_);
  fault_ = is_everyone ? std::nullopt : std::optional(fault);
  has_fault_ = !is_everyone;
  if (is_everyone) throw Error(fault);
}

std::string Group::hear(const Team& team, int speaker, std::string_view text, std::string_view call) {
  const Landing<std::pair<std::uint64_t, std::string>> speech(*channel_, {text.size(), std::string(text)});
  const auto spread = [&](std::span<std::byte> bytes) {
    Requests requests;
    if (index() != speaker) channel_->receive(requests, speaker, bytes);
    for (const int rank : team.ranks) {
      if (index() == speaker && rank != speaker) channel_->send(requests, rank, bytes);
    }
    channel_->wait(requests, call);
  };
  spread(std::as_writable_bytes(std::span(&speech->first, 1)));
  speech->second.resize(speech->first);
  spread(std::as_writable_bytes(std::span(speech->second)));
  return speech->second;
}

void Group::record_fault() {
  const std::lock_guard lock(fault_mutex_);
  if (has_fault_.exchange(true)) return;
  try {
    throw;
  } catch (const KnownFault& fault) {
    fault_ = fault;
  } catch (const Error& error) {
    fault_ = Error(error.code(), "rank {} failed: {}", index(), error.what());
  } catch (const std::exception& error) {
    fault_ = Error(ErrorCode::device_failure, "rank {} failed: {}", index(), error.what());
  } catch (...) {
    fault_ = Error(ErrorCode::device_failure, "rank {} failed: unknown exception", index());
  }
}

void Group::throw_fault() {
  if (!has_fault_) return;
  const std::lock_guard lock(fault_mutex_);
  has_fault_ = false;
  if (const std::optional<Error> fault = std::exchange(fault_, std::nullopt)) throw KnownFault(*fault);
}

}  // namespace dtensor::mpi
