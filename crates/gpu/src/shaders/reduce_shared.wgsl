// Sums and maxima over a workgroup of THREADS, a multiple of 8, without subgroup operations. Every
// thread calls them together and gets the same result. They also act as barriers.

struct Thread {
    @builtin(local_invocation_index) index: u32,
}

var<workgroup> terms: array<vec4<f32>, THREADS>;
var<workgroup> partials: array<vec4<f32>, 8>;

fn join(a: vec4<f32>, b: vec4<f32>, is_max: bool) -> vec4<f32> {
    return select(a + b, max(a, b), is_max);
}

fn reduce(thread: Thread, value: vec4<f32>, is_max: bool) -> vec4<f32> {
    terms[thread.index] = value;
    workgroupBarrier();
    if thread.index < 8u {
        var partial = value;
        for (var i = 8u; i < THREADS; i += 8u) {
            partial = join(partial, terms[thread.index + i], is_max);
        }
        partials[thread.index] = partial;
    }
    workgroupBarrier();
    var result = partials[0];
    for (var i = 1u; i < 8u; i++) {
        result = join(result, partials[i], is_max);
    }
    return result;
}

fn workgroup_sum(thread: Thread, value: vec4<f32>) -> vec4<f32> {
    return reduce(thread, value, false);
}

fn workgroup_max(thread: Thread, value: vec4<f32>) -> vec4<f32> {
    return reduce(thread, value, true);
}
