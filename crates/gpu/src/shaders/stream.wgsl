// Measures memory: a thread takes 16 quads, and neighbouring threads take neighbouring ones.

@group(3) @binding(0) var<storage, read_write> memory: array<vec4<u32>>;

fn quad_index(group: u32, thread: u32, i: u32) -> u32 {
    return (group * 16u + i) * 256u + thread;
}

// Writes noise, which no card can compress. Every word is even.
@compute @workgroup_size(256)
fn fill(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    for (var i = 0u; i < 16u; i++) {
        let at = quad_index(id.x, thread, i);
        let noise = at * vec4(0x9e3779b1u, 0x85ebca6bu, 0xc2b2ae35u, 0x27d4eb2fu);
        memory[at] = (noise ^ (noise >> vec4(15u))) << vec4(1u);
    }
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var sum = vec4(0u);
    for (var i = 0u; i < 16u; i++) {
        sum += memory[quad_index(id.x, thread, i)];
    }
    // Never true, but the compiler cannot know that, so it must keep the loads.
    if sum.x + sum.y + sum.z + sum.w == 1u {
        memory[0] = sum;
    }
}
