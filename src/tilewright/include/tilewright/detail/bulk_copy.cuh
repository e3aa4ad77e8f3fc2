// TMA's copies of plain runs of bytes, which need no tensor map. Sizes and addresses are multiples of 16.
#pragma once
#include <tilewright/tma.cuh>

namespace tw {

template <class T>
TW_DEVICE void bulk_load(T& shared, const T* global, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(&shared)), "l"(global), "n"(sizeof(T)), "r"(done.address())
               : "memory");
}

template <class T>
TW_DEVICE void bulk_store(T* global, const T& shared) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               :
               : "l"(global), "r"(shared_address(&shared)), "n"(sizeof(T))
               : "memory");
}

// Waits until this thread's stores have reached global memory, and orders all of them with its plain accesses there.
TW_DEVICE void settle_stores() { asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory"); }

// Adds, atomically, a T that is all floats. It is a store like any other: see `store_fence` and `store_commit`.
template <class T>
TW_DEVICE void bulk_add(T* global, const T& shared) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(global), "r"(shared_address(&shared)), "n"(sizeof(T))
               : "memory");
}

// The same for four floats, straight from the registers.
TW_DEVICE void add_to(float4* global, float4 value) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(global), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

}  // namespace tw
