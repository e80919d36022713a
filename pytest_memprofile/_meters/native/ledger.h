// The use of a set of virtual devices, shared between processes through a mapped file.
//
// Each process writes one row and holds a POSIX lock on it. The kernel drops the lock however the
// process ends, so a row that nobody locks is memory to give back.
#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

namespace memprofile {

constexpr int kDevices = 16;

class Ledger {
 public:
  // Returns false and leaves errno set on failure.
  bool open(const char* path) {
    int fd = ::open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return false;
    // Reserved now, since a store to a mapped page on a full disk is a SIGBUS.
    int error = posix_fallocate(fd, 0, sizeof(Table));
    void* mapped = MAP_FAILED;
    if (!error) mapped = mmap(nullptr, sizeof(Table), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED) {
      if (!error) error = errno;
      close(fd);
      errno = error;
      return false;
    }
    if (table_) {
      munmap(table_, sizeof(Table));
      close(fd_);
    }
    fd_ = fd;
    table_ = static_cast<Table*>(mapped);
    row_ = -1;
    return true;
  }

  // A forked child holds none of its parent's locks, and takes a row when it first needs one.
  void forget_row() { row_ = -1; }

  bool has_row() { return row_ >= 0 || take_row(); }

  void add(int device, int64_t bytes) { table_->rows[row_][device] += bytes; }

  bool take(int device, int64_t bytes, int64_t capacity) {
    return try_to_take(device, bytes, capacity) ||
           (reclaim(), try_to_take(device, bytes, capacity));
  }

  int64_t used_here(int device) const { return row_ < 0 ? 0 : table_->rows[row_][device].load(); }

  // May still count the dead: call reclaim() before trusting a high figure.
  int64_t used(int device) const {
    int64_t sum = 0;
    for (int row = 0, end = table_->rows_taken; row < end; ++row) sum += table_->rows[row][device];
    return sum;
  }

  void reclaim() {
    for (int row = 0, end = table_->rows_taken; row < end; ++row) {
      if (row == row_ || !set_lock(row, F_WRLCK)) continue;
      clear(row);
      set_lock(row, F_UNLCK);
    }
  }

  // Calls visit(pid, bytes) for each live process that holds some of the device.
  template <typename Visit>
  void each_process(int device, Visit visit) const {
    for (int row = 0, end = table_->rows_taken; row < end; ++row) {
      int64_t bytes = table_->rows[row][device];
      if (bytes == 0) continue;
      struct flock range = {};
      range.l_type = F_WRLCK;
      range.l_start = row;
      range.l_len = 1;
      if (row == row_) {
        visit(getpid(), bytes);  // a process is never told of its own locks
      } else if (fcntl(fd_, F_GETLK, &range) == 0 && range.l_type != F_UNLCK) {
        visit(range.l_pid, bytes);
      }
    }
  }

 private:
  static constexpr int kRows = 256;
  struct Table {
    alignas(64) std::atomic<int> rows_taken;
    alignas(64) std::atomic<int64_t> rows[kRows][kDevices];
  };

  // Checked before, so that a hopeless request never shows in another process's reading, and after,
  // so that two processes cannot both get the last byte.
  bool try_to_take(int device, int64_t bytes, int64_t capacity) {
    while (bytes <= capacity - used(device)) {
      add(device, bytes);
      if (used(device) <= capacity) return true;
      add(device, -bytes);
      sched_yield();
    }
    return false;
  }

  bool take_row() {
    for (int row = 0; row < kRows; ++row) {
      if (!set_lock(row, F_WRLCK)) continue;
      clear(row);
      int taken = table_->rows_taken;
      while (taken <= row && !table_->rows_taken.compare_exchange_weak(taken, row + 1)) {
      }
      row_ = row;
      return true;
    }
    return false;
  }

  bool set_lock(int row, short type) const {
    struct flock range = {};
    range.l_type = type;
    range.l_whence = SEEK_SET;
    range.l_start = row;
    range.l_len = 1;
    return fcntl(fd_, F_SETLK, &range) == 0;
  }

  void clear(int row) {
    for (auto& bytes : table_->rows[row]) bytes = 0;
  }

  int fd_ = -1;
  int row_ = -1;
  Table* table_ = nullptr;
};

}  // namespace memprofile
