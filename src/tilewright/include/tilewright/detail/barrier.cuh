// The mbarrier: a barrier in shared memory that counts arriving threads and arriving bytes.
#pragma once
#include <tilewright/detail/base.cuh>

namespace tw {

// A phase ends when all expected arrivals and bytes have come. Phases alternate in parity, starting with 0.
struct Barrier {
  u64 state;

  TW_DEVICE u32 address() const { return shared_address(this); }

  TW_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // The condition is a predicate, not a branch, so that it does not split the caller's schedule.
  TW_DEVICE void arrive(bool condition = true) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 :
                 : "r"(address()), "r"(u32(condition))
                 : "memory");
  }

  // Arrives, and makes the phase wait for this many more bytes from TMA.
  TW_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Returns once the phase of this parity has ended. On a new barrier, parity 1 counts as ended.
  TW_DEVICE void wait(u32 parity) {
    asm volatile("{.reg .pred p; RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra RETRY;}"
                 :
                 : "r"(address()), "r"(parity)
                 : "memory");
  }
};

// Call between `init` and the synchronization that publishes the barriers.
TW_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

}  // namespace tw
