// The dot product of 16 signed bytes, for cards with an instruction that takes four at once.

alias Dot = i32;

fn dot16(a: vec4<u32>, b: vec4<u32>) -> Dot {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}
