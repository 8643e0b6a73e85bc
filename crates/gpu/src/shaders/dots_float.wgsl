// The dot product of 16 signed bytes, for cards that multiply floats faster than integers. The sums
// stay below 2^24, so they are exact.

alias Dot = f32;

fn dot4(a: u32, b: u32) -> Dot {
    return dot(signed_bytes(a), signed_bytes(b));
}

fn dot16(a: vec4<u32>, b: vec4<u32>) -> Dot {
    return dot4(a.x, b.x) + dot4(a.y, b.y) + dot4(a.z, b.z) + dot4(a.w, b.w);
}
