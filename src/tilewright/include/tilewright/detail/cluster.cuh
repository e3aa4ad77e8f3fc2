// How the blocks of a cluster reach each other's shared memory.
#pragma once
#include <tilewright/tma.cuh>

namespace tw {

// Where the block of this rank has what lies at `own` in this one.
TW_DEVICE u32 address_in(u32 rank, const void* own) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// A store whose bytes are counted at a barrier, as TMA's are, so that it needs no fence.
TW_DEVICE void send(u32 rank, float4& to, float4 value, Barrier& done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(address_in(rank, &to)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
                 "r"(address_in(rank, &done))
               : "memory");
}

TW_DEVICE void arrive_in(u32 rank, Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, &barrier)) : "memory");
}

// After `fence_barrier_init`, this shows the new barriers to the cluster. It orders nothing else, and so is quick.
TW_DEVICE void publish_barriers() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

}  // namespace tw
