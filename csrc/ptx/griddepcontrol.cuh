// Programmatic dependent launch (PDL). A kernel whose route is `dependent` may start before the kernel ahead of it in
// the stream has ended, on the SMs that this one leaves idle.
#pragma once
#include "common/base.cuh"

// The next kernel may start once every thread block has called this or has ended.
DEVICE void griddepcontrol_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Waits until the kernel ahead has ended and its writes are visible. Some thread of a dependent kernel must call this,
// even if it reads none of them, because later kernels wait only for the dependent one.
DEVICE void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
