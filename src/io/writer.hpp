// The protocol of a save, in any format: every process writes, then one commits.
#pragma once
#include "source.hpp"

namespace dtensor::detail::io {

/// One format's part in a save. Its constructor refuses what the format cannot hold, and touches no file.
class Writer {
 public:
  explicit Writer(const SavePlan& plan) : plan_(plan) {}
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  virtual ~Writer() = default;

  /// Writes this process's share where no reader looks. Returns what `commit` must know of it.
  virtual std::string write() = 0;
  /// In the leading process, once all have written: makes the files the checkpoint.
  virtual void commit(const std::vector<std::string>& reports) = 0;
  /// In the leading process, after a failure: removes what was written and is not part of a checkpoint.
  virtual void abandon() noexcept = 0;
  /// A file in which a process may leave its report, and that `commit` and `abandon` remove. Empty if there is none.
  [[nodiscard]] virtual fs::path report_file(int /*process*/, bool /*is_draft*/) const { return {}; }

 protected:
  [[nodiscard]] const SavePlan& plan() const { return plan_; }

 private:
  const SavePlan& plan_;
};

/// For other people's formats, whose files have fixed names: writes them in a hidden folder, then moves them out.
class StagedWriter : public Writer {
 public:
  /// Refuses sparse tensors.
  StagedWriter(const SavePlan& plan, fs::path folder);

  void abandon() noexcept override;

 protected:
  /// Makes the hidden folder, and gives the path of `name` in it.
  [[nodiscard]] fs::path staged(const std::string& name) const;
  /// Writes a file of `header` and then each tensor whole. All processes share it.
  void write_shared(const std::string& name, std::string_view header, const std::vector<const SourceTensor*>& tensors,
                    ProgressMeter& meter) const;
  /// Moves out every staged file. If they have an `index`, the old one goes first and the new one comes last, so that
  /// no reader takes old and new files for one checkpoint.
  void publish(const std::string& index = "");
  void refuse_metadata() const;

 private:
  fs::path folder_;
  fs::path stage_;
};

/// Any exception, as an Error.
Error error_of(const std::exception_ptr& failure);

/// The format that `SaveOptions::format` describes for a path.
FileFormat format_for(const fs::path& path, std::optional<FileFormat> chosen);

/// One save, from start to end. The constructor and `finish` are collective; `write` may run on another thread.
class SaveJob {
 public:
  using MakeWriter = std::unique_ptr<Writer> (*)(const SavePlan&);

  /// By default the writer is that of the plan's format.
  explicit SaveJob(SavePlan plan, MakeWriter make_writer = nullptr);

  /// Keeps any failure for `finish`.
  void write() noexcept;
  /// After `write`, lets processes that are busy with other calls commit all the same: each leaves its report in a
  /// file, and the leader looks for them, calling `pause` between looks until that returns false. `finish` must follow.
  void commit_through_files(FunctionRef<bool()> pause) noexcept;
  /// Commits, or throws in every process if any of them failed.
  void finish();
  void run() {
    write();
    finish();
  }

 private:
  /// Every process's `text`. Throws if any has a failure.
  std::vector<std::string> agree(const std::string& text);
  void attempt(FunctionRef<void()> step) noexcept;

  SavePlan plan_;
  std::unique_ptr<Writer> writer_;
  std::string report_;
  std::exception_ptr failure_;
  bool committed_ = false;
};

}  // namespace dtensor::detail::io
