// Sums and maxima over a workgroup of THREADS, with subgroup operations. Every thread calls them
// together and gets the same result. They also act as barriers. The first one brings together lanes
// that have left a loop at different times, and ends the reading of the last call's partials.

struct Thread {
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
}

// A subgroup has at least 4 lanes.
var<workgroup> partials: array<vec4<f32>, THREADS / 4u>;

fn publish(thread: Thread, partial: vec4<f32>) {
    if thread.lane == 0u {
        partials[thread.subgroup] = partial;
    }
    workgroupBarrier();
}

fn workgroup_sum(thread: Thread, value: vec4<f32>) -> vec4<f32> {
    workgroupBarrier();
    publish(thread, subgroupAdd(value));
    var sum = partials[0];
    for (var i = 1u; i < thread.subgroups; i++) {
        sum += partials[i];
    }
    return sum;
}

fn workgroup_max(thread: Thread, value: vec4<f32>) -> vec4<f32> {
    workgroupBarrier();
    publish(thread, subgroupMax(value));
    var top = partials[0];
    for (var i = 1u; i < thread.subgroups; i++) {
        top = max(top, partials[i]);
    }
    return top;
}
