// The TMA unit's copies of boxes between a tensor and shared memory.
#pragma once
#include <tilewright/barrier.cuh>

namespace tw {

// A box's first element, innermost axis first.
struct Origin {
  int x, y, z, w;
};

// Made on the host and passed as a `const __grid_constant__` parameter. Loads fill what lies outside the tensor with
// zeros, and stores leave it out.
struct alignas(64) TensorMap {
  u64 opaque[16];

  TW_DEVICE void load(void* box, Origin at, Barrier& done) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
        "[%6];"
        :
        : "r"(shared_address(box)), "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address())
        : "memory");
  }

  TW_DEVICE void prefetch_to_l2(Origin at) const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
                 :
                 : "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
  }

  TW_DEVICE void store(const void* box, Origin at) const {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
                 :
                 : "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(box))
                 : "memory");
  }

  TW_DEVICE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// Each thread that wrote a box calls this, before the synchronization that precedes the box's store.
TW_DEVICE void store_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Closes the group of stores that this thread has issued since its last commit.
TW_DEVICE void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest PENDING groups have been read out of shared memory.
template <int PENDING>
TW_DEVICE void store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

}  // namespace tw
